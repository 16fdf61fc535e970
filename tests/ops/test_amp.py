import itertools
from unittest import mock

import numpy as np
import paddle
from support import HALVES, OpTest, forced_amp, needs_gpu

from paddle_ext import functional, quant
from paddle_ext._runtime.dispatch import dtype_name
from paddle_ext.check import reference, samples
from paddle_ext.check.arrays import to_array


class TestAmp(OpTest):
    def test_linear_runs_in_16_bits_and_its_gradients_come_back_in_32(self):
        for dtype in HALVES:
            arrays = [self.normal(shape, dtype).astype("float32") for shape in [(4, 8), (8, 3), 3]]
            leaves, dy = self.tensors(*arrays, trainable=True), self.normal((4, 3), dtype)
            with forced_amp("O1", dtype):
                out = functional.linear(*leaves)
            x, weight, bias = (array.astype(dtype) for array in arrays)
            self.assert_close(out, reference.linear(x, weight, bias), dtype)
            weight_grad = to_array(paddle.grad(out, leaves[1], self.tensor(dy))[0])
            self.assertEqual(weight_grad.dtype, "float32")
            self.assert_close(weight_grad.astype(dtype), reference.linear_grad(x, weight, dy)[1])

    def test_the_lists_decide(self):
        x, scale, weight = self.tensors(
            self.normal((4, 8), "float16"), self.normal(8), self.normal((8, 3))
        )
        for level, dtype in [("O1", "float32"), ("O2", "float16")]:
            with forced_amp(level, "float16"):
                self.assertEqual(dtype_name(functional.layer_norm(x, 8, scale)), dtype)
                self.assertEqual(dtype_name(functional.rms_norm(x, 8, scale)), dtype)
        with forced_amp("O1", "float16", custom_black_list=["matmul_v2"]):
            self.assertEqual(dtype_name(functional.linear(x, weight)), "float32")

    def test_ops_with_one_width_get_it(self):
        packed, scale = quant.weight_quantize(self.tensor(self.normal((64, 16), "bfloat16")))
        x, table = self.normal((3, 64)), samples.page_views(self.rng, 3, 3, [3])
        attention = self.tensors(x.astype("float16"), table, self.normal((576, 2)))
        with forced_amp("O1", "bfloat16"):
            out = functional.weight_only_linear(self.tensor(x), packed, None, scale)
            self.assertEqual(dtype_name(out), "bfloat16")
            self.assertEqual(dtype_name(functional.rank_attention(*attention)), "float32")

    def test_a_weight_on_fp16_scales_has_the_range_of_bf16_amp(self):
        packed, scale = quant.weight_quantize(self.tensor(self.normal((64, 16), "float16")))
        weight = reference.weight_dequantize(
            to_array(packed), to_array(scale.astype("bfloat16")), 8
        )
        for level, dtype in itertools.product(("O1", "O2"), ("bfloat16", "float32")):
            x = self.normal((20, 64), "bfloat16", spread=1e5)
            dy = self.normal((20, 16), "bfloat16", spread=1e-8)
            leaf = self.tensor(x.astype(dtype), trainable=True)
            with forced_amp(level, "bfloat16"):
                out = functional.weight_only_linear(leaf, packed, None, scale)
            self.assert_close(out, reference.linear(x, weight), "bfloat16")
            x_grad = to_array(paddle.grad(out, leaf, self.tensor(dy))[0])
            self.assert_close(x_grad.astype("bfloat16"), reference.linear(dy, weight.T))


@needs_gpu
class TestLossScalerOnGpu(OpTest):
    """`auto_cast` and `GradScaler` turn themselves off on a CPU."""

    device = "gpu"

    def setUp(self):
        super().setUp()
        self.need_builtins()
        # Paddle 2.6's scaler calls float() on a vector of one element, which NumPy 2.5 refuses.
        patcher = mock.patch.object(paddle.Tensor, "__float__", lambda x: x.numpy().item())
        patcher.start()
        self.addCleanup(patcher.stop)
        self.x, self.target = self.tensors(self.normal((32, 64)), self.normal((32, 64)))
        self.arrays = [np.ones(64, "float32"), self.normal((64, 64), spread=0.1), self.normal(64)]
        self.packed = quant.weight_quantize(self.tensor(self.normal((64, 64), "float16", 0, 0.1)))

    def train(self, steps, loss_scale, loss_weight=1.0):
        """A norm, a float layer and a quantized one. Returns the losses and the parameters."""
        initializers = map(paddle.nn.initializer.Assign, self.arrays)
        gamma, weight, bias = parameters = [
            paddle.create_parameter(array.shape, "float32", default_initializer=initializer)
            for array, initializer in zip(self.arrays, initializers, strict=True)
        ]
        optimizer = paddle.optimizer.SGD(1 / loss_weight, parameters)
        scaler = paddle.amp.GradScaler(init_loss_scaling=loss_scale, decr_every_n_nan_or_inf=1)
        losses = []
        for _ in range(steps):
            with paddle.amp.auto_cast(dtype="float16"):
                hidden = functional.linear(functional.layer_norm(self.x, 64, gamma), weight, bias)
                out = functional.weight_only_linear(hidden, self.packed[0], None, self.packed[1])
            self.assertEqual([dtype_name(hidden), dtype_name(out)], ["float16"] * 2)
            loss = (out.astype("float32") - self.target).square().mean()
            scaler.scale(loss * loss_weight).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.clear_grad()
            losses.append(float(loss))
        return losses, parameters

    def test_the_scale_saves_gradients_that_fp16_would_lose(self):
        expected = self.train(8, 2.0**10)[0]
        self.assertLess(expected[-1], 0.8 * expected[0])
        np.testing.assert_allclose(self.train(8, 2.0**34, 2.0**-24)[0], expected, rtol=1e-3)
        self.assertEqual(self.train(8, 1.0, 2.0**-24)[0], expected[:1] * 8)

    def test_an_overflow_reaches_the_scaler_which_skips_the_step_and_recovers(self):
        for parameter, array in zip(self.train(2, 2.0**30)[1], self.arrays, strict=True):
            self.assert_same_bits(parameter, array)
        losses = self.train(30, 2.0**30)[0]
        self.assertLess(losses[-1], 0.8 * losses[0])

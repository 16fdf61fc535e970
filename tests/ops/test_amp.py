import paddle
from support import HALVES, OpTest, forced_amp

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

import itertools

import numpy as np
from support import HALVES, MODES, OpTest, also_as_sm80, also_on_gpu

from paddle_ext import ops
from paddle_ext.check import reference, samples
from paddle_ext.check.arrays import to_array
from paddle_ext.check.families.base import rounds_weights

INT2, INT25 = "weight_only_int2", "weight_only_int2.5"
WEIGHTS = {INT2: samples.int2_weight, INT25: samples.int25_weight}


def int2_linear(x, zipped, local, code_scale, code_zp, scale, bias):
    return ops.wintx_linear(x, zipped, local, code_scale, code_zp, scale, INT2, bias=bias)


def int25_linear(x, zipped, local, code_scale, code_zp, scale, bias):
    return ops.wintx_linear(x, zipped, local, code_scale, code_zp, scale, INT25, bias=bias)


def forward(x, weight, bias=None):
    method = INT2 if weight[0].dtype == "uint8" else INT25
    rounded = rounds_weights(method, np.prod(x.shape[:-1]), weight[0].shape[-1])
    return reference.linear(x, reference.dequantize(method, weight, rounded), bias)


@also_as_sm80
@also_on_gpu
class TestWintxLinear(OpTest):
    def check(self, rows, k, n, method, dtype):
        arrays = WEIGHTS[method](self.rng, k, n, dtype)
        dense, weight = reference.unzip(*arrays), self.tensors(*arrays)
        for m in rows:
            with self.subTest(m=m, k=k, n=n, method=method, dtype=dtype):
                x, dy, bias = (self.normal(shape, dtype) for shape in [(m, k), (m, n), n])
                inputs = [self.tensor(x), *weight]
                out = ops.wintx_linear(*inputs, method, bias=self.tensor(bias))
                self.assert_close(out, forward(x, arrays, bias), dtype)
                x_grad = ops.wintx_linear_grad(*inputs, self.tensor(dy), method)
                self.assert_close(x_grad, reference.linear(dy, dense.T), dtype)

    def test_odd_group_counts_and_ragged_columns(self):
        sizes = [(64, 16), (192, 144), (448, 272), (1024, 48), (128, 67), (64, 8)]
        for (k, n), method, dtype in itertools.product(sizes, WEIGHTS, HALVES):
            self.check([1, 8, 9, 17, 70], k, n, method, dtype)

    def test_every_tile_at_its_edges(self):
        rows = [15, 16, 31, 33, 64, 127, 129, 175, 255, 257, 350, 511, 1020]
        for method, (k, n) in itertools.product(WEIGHTS, [(320, 8208), (8256, 336)]):
            self.check(rows if self.device == "gpu" else rows[:1], k, n, method, "bfloat16")

    def test_a_weight_in_several_panels(self):
        if self.device == "cpu":
            self.skipTest("the CPU's panels are small, and the other tests cross them")
        for method in WEIGHTS:
            self.check([3], 6208, 4100, method, "float16")

    def test_weights_are_those_of_unzip_to_the_bit(self):
        """A row of the identity picks a row of the weight, wild codes included."""
        for method, dtype in itertools.product(WEIGHTS, HALVES):
            arrays = WEIGHTS[method](self.rng, 192, 192, dtype)
            arrays[4][:3] = [2.0**-24, 0, 1]
            if method == INT2:
                arrays[2][3:9] = [1e20, -1e20, np.nan, -300.7, 1e6, 0]
            inputs = self.tensors(np.eye(192, dtype=dtype), *arrays)
            dense = to_array(ops.winx_unzip(*inputs[1:], method))
            np.testing.assert_array_equal(to_array(ops.wintx_linear(*inputs, method)), dense)
            x_grad = ops.wintx_linear_grad(*inputs, inputs[0], method)
            np.testing.assert_array_equal(to_array(x_grad), dense.T)

    def test_the_spare_nibble_is_not_read(self):
        arrays = samples.int2_weight(self.rng, 64, 16, "float16")
        arrays[1][:], arrays[3][:], arrays[4][:] = 0x1F, 0, 200
        x = self.normal((3, 64), "float16", spread=1e-3)
        out = ops.wintx_linear(*self.tensors(x, *arrays), INT2)
        self.assert_close(out, forward(x, arrays))

    def test_autograd_in_every_mode(self):
        for function, make in zip([int2_linear, int25_linear], WEIGHTS.values(), strict=True):
            weight = make(self.rng, 128, 32, "float16")
            x, bias, dy = (self.normal(s, "float16") for s in [(2, 3, 128), 32, (2, 3, 32)])
            dense = reference.unzip(*weight)
            x_grad, _, bias_grad = reference.linear_grad(x, dense, dy)
            cases = [(None, (0,)), (bias, ()), (bias, (0,)), (bias, (6,)), (bias, (0, 6))]
            for mode, (given, trainable) in itertools.product(MODES, cases):
                with self.subTest(mode=mode, trainable=trainable, function=function.__name__):
                    out, grads = self.differentiate(
                        mode, function, [x, *weight, given], trainable, dy
                    )
                    self.assert_close(out, forward(x, weight, given))
                    exact = {0: x_grad, 6: bias_grad}
                    self.assert_all_close(
                        grads, [exact[i] if i in trainable else None for i in range(7)]
                    )

    def test_a_stack_of_one_and_nothing(self):
        for m, k, n in [(2, 64, 16), (0, 64, 16), (2, 0, 16), (2, 64, 0)]:
            arrays = samples.int2_weight(self.rng, k, n, "float16")
            x, dy, dense = (
                self.normal((m, k), "float16"),
                self.normal((m, n), "float16"),
                reference.unzip(*arrays),
            )
            inputs = self.tensors(x, *(a[None] for a in arrays))
            self.assert_close(ops.wintx_linear(*inputs, INT2), forward(x, arrays))
            self.assert_close(
                ops.wintx_linear_grad(*inputs, self.tensor(dy), INT2), reference.linear(dy, dense.T)
            )

    def test_bad_arguments(self):
        x, weight = (
            self.normal((2, 64), "float16"),
            samples.int2_weight(self.rng, 64, 16, "float16"),
        )
        for pattern, arrays in [
            (r"x has shape \[2, 32\]; it must be \[2, 64\]", [x[:, :32], *weight]),
            ("x has dtype bfloat16; it must be float16", [x.astype("bfloat16"), *weight]),
            (r"it must be \[1, 16, 16\] \(one matrix\)", [x, *(np.stack([a, a]) for a in weight)]),
            ("code_zp is None", [x, *weight[:3], None, weight[4]]),
        ]:
            self.assert_refused(pattern, ops.wintx_linear, *self.tensors(*arrays), INT2)

import itertools

import numpy as np
from support import FLOATS, HALVES, MODES, OpTest, also_on_gpu

from paddle_ext import ops
from paddle_ext.check import reference


def add_twice(x, dout, dweight, dbias):
    dweight, dbias = ops.linear_param_grad_add(x, dout, dweight, dbias)
    return ops.linear_param_grad_add(x, dout, dweight, dbias)[0]


@also_on_gpu
class TestParamGradAdd(OpTest):
    def exact(self, x, dout):
        return reference.linear_grad(x, np.zeros((x.shape[-1], dout.shape[-1])), dout)[1:]

    def test_every_combination_of_upstreams_test(self):
        for dtype, *flags in itertools.product(FLOATS, *[(False, True)] * 4):
            has_dweight, has_dbias, has_bias, multi_precision = flags
            wide = "float32" if multi_precision and dtype in HALVES else dtype
            x, dout = (self.rng.integers(-4, 5, (3, 4, size)).astype(dtype) for size in (32, 128))
            starts = [self.rng.integers(-4, 5, shape).astype(wide) for shape in [(32, 128), 128]]
            given = self.tensors(
                starts[0] if has_dweight else None, starts[1] if has_dbias else None
            )
            results = ops.linear_param_grad_add(
                *self.tensors(x, dout), *given, multi_precision, has_bias
            )
            weight_grad, bias_grad = self.exact(x, dout)
            with self.subTest(dtype=dtype, flags=flags):
                self.assert_close(results[0], weight_grad + has_dweight * starts[0], wide)
                self.assertIs(results[0] is given[0], has_dweight)
                if has_bias:
                    self.assert_close(results[1], bias_grad + has_dbias * starts[1], wide)
                    self.assertIs(results[1] is given[1], has_dbias)
                else:
                    self.assertIsNone(results[1])

    def test_main_grad_gathers_micro_batches(self):
        for dtype, (m, k, n) in itertools.product(
            HALVES, [(700, 520, 264), (3000, 16, 40), (33, 7, 9), (0, 8, 8)]
        ):
            x, dout = self.normal((3, m, k), dtype), self.normal((3, m, n), dtype)
            starts = [self.normal((k, n)), self.normal(n)]
            main_grads = self.tensors(*starts)
            for batch in zip(x, dout, strict=True):
                ops.linear_param_grad_add(*self.tensors(*batch, trainable=True), *main_grads)
            self.assert_all_close(
                main_grads, [a + b for a, b in zip(starts, self.exact(x, dout), strict=True)]
            )

    def test_a_slice_of_a_flat_buffer_is_updated(self):
        x, dout, flat = self.normal((5, 8)), self.normal((5, 16)), self.normal(18)
        buffer = self.tensor(flat)
        ops.linear_param_grad_add(*self.tensors(x, dout), None, buffer._slice(1, 17))
        self.assert_close(buffer, flat + np.pad(self.exact(x, dout)[1], 1))

    def test_every_mode(self):
        x, dout = self.normal((5, 8), "float16"), self.normal((5, 4), "float16")
        for mode, start in itertools.product(MODES, [None, self.normal((8, 4))]):
            with self.subTest(mode=mode, given=start is not None):
                arrays = [x, dout, None if start is None else start.copy(), None]
                out, _ = self.differentiate(mode, add_twice, arrays, (), None)
                self.assert_close(out, 2 * self.exact(x, dout)[0] + (0 if start is None else start))

    def test_bad_arguments(self):
        x, dout, short = self.tensors(
            *(self.normal(s, "float16") for s in [(5, 8), (5, 4), (4, 4)])
        )
        add = ops.linear_param_grad_add
        self.assert_refused(r"dout has shape \[4, 4\]; it must be \[5, 4\]", add, x, short)
        self.assert_refused("dweight has dtype float16; it must be float32", add, x, dout, short)
        self.assert_refused(
            r"dweight has shape \[4, 4\]; it must be \[8, 4\]", add, x, dout, short, None, False
        )

    def test_a_strided_accumulator_is_refused(self):
        self.need_strided_views()
        add, (x, dout) = (
            ops.linear_param_grad_add,
            self.tensors(self.normal((5, 8)), self.normal((5, 4))),
        )
        view = self.tensor(self.normal((4, 8))).transpose([1, 0])
        self.assert_refused("dweight is a strided view", add, x, dout, view)

"""A layer on fp16 scales multiplies in bf16 unless x is fp16, and so has the range of x's dtype."""

import itertools

import numpy as np
import paddle
import pytest
from support import MODES, OpTest, also_as_sm80, also_on_gpu

from paddle_ext import fastdeploy, nn, ops
from paddle_ext._runtime.compat import traceable
from paddle_ext._runtime.loading import native
from paddle_ext.check.arrays import to_array
from paddle_ext.formats import INT2, INT25, QuantConfig
from paddle_ext.library import H100
from paddle_ext.ops.lora import ON_WEIGHT_ONLY

INT4, INT8, *WITH_ZERO_POINT = (
    QuantConfig(f"weight_only_int{bits}", 64, zero_point).format
    for zero_point in (False, True)
    for bits in (4, 8)
)
KINDS = [INT4, INT8, *WITH_ZERO_POINT, INT2, INT25]
K, N, RANK = 256, 80, 8
ROWS = (3, 12, 40, 300)
"""For both direct kernels and a tiled one; and for cuBLAS, on a GPU other than Hopper."""


def relative_error(result, exact):
    return np.linalg.norm(to_array(result).astype("float64") - exact) / np.linalg.norm(exact)


@traceable
def int4_layer(x, codes, scales):
    return INT4.linear(x, INT4.tensors(codes, scales), None, (K, N))


@also_on_gpu
@also_as_sm80
class TestRange(OpTest):
    def packed(self, kind, k=K, n=N):
        """A weight on fp16 scales, and the same with its scales rounded to bf16."""
        stored = kind.pack(self.tensor(self.normal((k, n), "float16", spread=0.1)))
        scales = to_array(getattr(stored, kind.scale)).astype("bfloat16")
        return stored, stored._replace(**{kind.scale: self.tensor(scales)})

    def run_layer(self, kind, weight, x, dy, bias=None, adapter=(), precision=None):
        """The result, and the gradients of x, of the bias and of the adapter's two matrices."""
        x, bias, *adapter = leaves = self.tensors(x, bias, *adapter, trainable=True)
        adapter = (*adapter, None, 1.0, 0.0) if adapter else None
        out = kind.linear(x, weight, bias, (x.shape[-1], dy.shape[-1]), precision, adapter)
        return [out, *paddle.grad(out, [t for t in leaves if t is not None], self.tensor(dy))]

    def adapter(self):
        return self.normal((K, RANK), spread=0.1), self.normal((RANK, N), spread=0.1)

    def test_inputs_of_1e5_and_gradients_of_1e_minus_8_survive(self):
        cases = itertools.product(KINDS, ("bfloat16", "float32"), ROWS, (False, True))
        for kind, dtype, rows, adapted in cases:
            weight, adapter = self.packed(kind)[0], self.adapter() if adapted else ()
            x, dy = self.normal((rows, K), dtype, 0, 1e5), self.normal((rows, N), dtype, 0, 1e-8)
            results = self.run_layer(kind, weight, x, dy, np.zeros(N, dtype), adapter)

            x, dy, dense = (to_array(a).astype("float64") for a in (x, dy, kind.unpack(weight)))
            if adapted:
                a, b = adapter
                dense += a @ b
            exact = [x @ dense, dy @ dense.T, dy.sum(0)]
            exact += [x.T @ dy @ b.T, (x @ a).T @ dy] if adapted else []
            with self.subTest(kind=kind, dtype=dtype, rows=rows, adapted=adapted):
                self.assertEqual([to_array(t).dtype for t in results[:2]], [dtype] * 2)
                for result, expected in zip(results, exact, strict=True):
                    self.assertLess(relative_error(result, expected), 2**-7)

    def test_the_results_have_the_bits_of_a_layer_on_the_rounded_scales(self):
        cases = itertools.product(KINDS, ("bfloat16", "float32", "float64"), ROWS, (False, True))
        for kind, dtype, rows, adapted in cases:
            arrays = [self.normal(shape, dtype) for shape in [(rows, K), (rows, N), N]]
            adapter = self.adapter() if adapted else ()
            results = [self.run_layer(kind, w, *arrays, adapter) for w in self.packed(kind)]
            with self.subTest(kind=kind, dtype=dtype, rows=rows, adapted=adapted):
                for result, expected in zip(*results, strict=True):
                    self.assert_same_bits(result, expected)

    def test_the_fp8_gradient(self):
        # A GPU takes fp8 only where that is faster, as it is here with few SMs.
        native().limit_sms(4)
        rows, k, n = 2100, 2112, 400
        x, dy = self.normal((rows, k), "bfloat16"), self.normal((rows, n), "bfloat16", 0, 1e-8)
        for kind in (INT4, INT8):
            weights = self.packed(kind, k, n)
            stored, rounded = (self.run_layer(kind, w, x, dy, precision="fp8")[1] for w in weights)
            self.assert_same_bits(stored, rounded)
            dense = to_array(kind.unpack(weights[0])).astype("float64")
            self.assertLess(relative_error(stored, dy.astype("float64") @ dense.T), 0.05)

    def test_every_finite_scale_rounds_to_nearest_even(self):
        scales = np.arange(2**16, dtype="uint16").view("float16")
        scales = scales[np.isfinite(scales)]
        for grouped, rows in itertools.product((INT4, INT8), (1, 9, 17)):
            kind = QuantConfig(grouped.algo).format
            ones = kind.pack_levels(np.ones((64, len(scales)), "int8"))
            weight = kind.tensors(*self.tensors(ones, scales))
            x = self.tensor(np.eye(rows, 64, dtype="bfloat16"))
            out = to_array(kind.linear(x, weight, None, (64, len(scales))))
            np.testing.assert_array_equal(out, np.tile(scales.astype("bfloat16"), (rows, 1)))

    def test_an_fp16_x_keeps_the_precision_of_fp16(self):
        for kind in KINDS:
            weight, x = self.packed(kind)[0], self.tensor(np.eye(K, dtype="float16"))
            out = kind.linear(x, weight, None, (K, N))
            np.testing.assert_array_equal(to_array(out), to_array(kind.unpack(weight)))

    def test_hidden_has_the_dtype_of_the_gemm(self):
        (codes, scales), (a, b) = self.packed(INT4)[0], self.tensors(*self.adapter())
        for dtype, half in [("float16",) * 2, ("bfloat16",) * 2, ("float32", "bfloat16")]:
            inputs = (self.tensor(self.normal((3, K), dtype)), codes, None, scales, a, b, None)
            _, hidden = ON_WEIGHT_ONLY(inputs, ("int4", 64, K, N, False, 1.0, 0.0))
            self.assertEqual(to_array(hidden).dtype, half)

    def test_every_mode(self):
        def layer(x, codes, scales):
            return int4_layer(x, codes, scales)

        stored, rounded = self.packed(INT4)
        x, dy = self.normal((40, K), spread=1e5), self.normal((40, N), spread=1e-8)
        expected = self.run_layer(INT4, rounded, x, dy)
        for mode in MODES if self.has_builtins else MODES[:1]:
            out, gradients = self.differentiate(mode, layer, [x, *map(to_array, stored)], [0], dy)
            self.assert_same_bits(out, expected[0])
            self.assert_same_bits(gradients[0], expected[1])

    def test_experts_on_fp16_scales(self):
        floats = [self.normal(shape, "float16", 0, 0.1) for shape in [(3, K, 256), (3, 128, K)]]
        gate = self.tensor(self.normal((K, 3), spread=1e-6))
        for kind, dtype in itertools.product((INT4, INT8, INT2), ("bfloat16", "float32")):
            stored = fastdeploy.encode_experts(*self.tensors(*floats), algo=kind.algo)
            scales = [getattr(weight, kind.scale) for weight in stored[:2]]
            self.assertEqual([each.dtype for each in scales], [paddle.float16] * 2)
            up_gate, down = (
                weight._replace(**{kind.scale: each.astype("bfloat16")})
                for weight, each in zip(stored[:2], scales, strict=True)
            )
            x = self.tensor(self.normal((9, K), dtype, 0, 1e5))
            out, expected = (
                nn.WintxMoE(gate, experts, 2)(x)
                for experts in (stored, stored._replace(up_gate=up_gate, down=down))
            )
            with self.subTest(kind=kind, dtype=dtype):
                self.assertTrue(1e8 < np.abs(to_array(out).astype("float64")).max() < np.inf)
                self.assert_same_bits(out, expected)

    def test_upstreams_op_still_needs_one_dtype(self):
        codes, scales = self.packed(INT8)[0]
        x = self.tensor(self.normal((3, K), "bfloat16"))
        with self.assertRaisesRegex(ValueError, "x has dtype bfloat16; it must be float16"):
            ops.weight_only_linear(x, codes, None, scales, group_size=64)


@pytest.mark.parametrize(("rows", "converts"), [(1, 0), (16, 0), (17, 1)])
@pytest.mark.parametrize("zero_point", [False, True])
def test_decoding_takes_no_launch_to_round_the_scales(rows, converts, zero_point):
    op = native().find_op("weight_only_layer" + "_zero_point" * zero_point)
    inputs = [([rows, 4096], "bfloat16"), ([2048, 4096], "int8"), None, ([32, 4096], "float16")]
    inputs += [([32, 4096], "int8")] * zero_point
    launched = op.kernels(inputs, ("int4", 128, 4096, 4096), native().Gpu(*H100))
    *before, gemm = (name for name, _ in launched)
    assert (before, "direct" in gemm) == (["convert"] * converts, not converts)

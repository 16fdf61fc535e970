import itertools
import os
from unittest import mock

import numpy as np
import paddle
from support import FLOATS, HALVES, PADDLE_3, OpTest, also_as_sm80, also_on_gpu

from paddle_ext import functional, ops
from paddle_ext.check import reference
from paddle_ext.check.arrays import to_array
from paddle_ext.ops.norm import resolve_variant


class NormTest(OpTest):
    def sample(self, rows, width, dtype="float32", param_dtype=None):
        """x, scale, bias and out_grad."""
        return (
            self.normal((rows, width), dtype, 0.3, 2),
            self.normal(width, param_dtype or dtype, 1, 0.5),
            self.normal(width, param_dtype or dtype),
            self.normal((rows, width), dtype, 0.1),
        )

    def variants(self):
        return ("auto", "generic") if self.device == "gpu" else ("auto",)


@also_on_gpu
@also_as_sm80
class TestLayerNorm(NormTest):
    def compare(self, x, scale, bias, dy, epsilon=1e-5):
        exact = reference.layer_norm(x, scale, bias, epsilon)
        x_grad, scale_grad, bias_grad = reference.layer_norm_grad(x, scale, dy, epsilon)
        exact_grads = (
            x_grad,
            None if scale is None else scale_grad,
            None if bias is None else bias_grad,
        )
        *inputs, out_grad = self.tensors(x, scale, bias, dy)
        for variant in self.variants():
            with self.subTest(shape=x.shape, dtype=x.dtype, variant=variant):
                results = ops.layer_norm(*inputs, epsilon, variant=variant)
                self.assert_all_close(results, exact)
                grads = ops.layer_norm_grad(
                    *inputs, *results[1:], out_grad, epsilon, variant=variant
                )
                self.assert_all_close(grads, exact_grads)
                self.assertEqual(results[0].dtype, inputs[0].dtype)
                for grad, tensor in zip(grads, inputs, strict=True):
                    self.assertEqual(getattr(grad, "dtype", None), getattr(tensor, "dtype", None))

    def test_widths_around_every_team_size(self):
        widths = [3, 7, 8, 9, 16, 24, 63, 64, 129, 192, 256, 264, 505, 512, 520, 768, 1024, 1032]
        widths += [1133, 1134, 2048, 2304, 4096, 4104, 5120, 8185, 8191, 8192, 8200, 12288]
        widths += [11, 19, 21, 39, 41, 47, 1280, 1281]
        for width, dtype in itertools.product(widths, FLOATS):
            self.compare(*self.sample(11, width, dtype))

    def test_rows_that_span_a_cluster_or_do_not_fit(self):
        for width, dtype in itertools.product(
            [16384, 16391, 32768, 65536, 65544, 131080], FLOATS[1:]
        ):
            self.compare(*self.sample(3, width, dtype))
        self.compare(*self.sample(2, 2**20 + 1, "bfloat16"))

    def test_many_rows_for_each_team(self):
        shapes = [
            (70001, 8),
            (40003, 21),
            (9001, 192),
            (3001, 1133),
            (700, 4096),
            (300, 9001),
            (140, 20480),
        ]
        for shape, dtype in itertools.product(shapes, ["bfloat16", "float64"]):
            self.compare(*self.sample(*shape, dtype))

    def test_row_counts_around_a_block(self):
        for rows in [1, 2, 31, 33, 131, 132, 133, 1055, 1057]:
            self.compare(*self.sample(rows, 40, "float32"))
            self.compare(*self.sample(rows, 41, "float16"))

    def test_float32_parameters_with_16_bit_x(self):
        for dtype, width in itertools.product(HALVES, [20, 1024, 1133]):
            self.compare(*self.sample(10, width, dtype, "float32"))

    def test_absent_parameters(self):
        for dtype, width in itertools.product(FLOATS, [108, 256]):
            x, scale, bias, dy = self.sample(5, width, dtype)
            for parameters in [(scale, None), (None, bias), (None, None)]:
                self.compare(x, *parameters, dy)

    def test_each_set_of_wanted_gradients(self):
        x, scale, bias, dy = self.sample(300, 1133)
        names = ("x", "scale", "bias")
        exact = dict(zip(names, reference.layer_norm_grad(x, scale, dy), strict=True))
        inputs = self.tensors(x, scale, bias)
        saved = (*ops.layer_norm(*inputs)[1:], self.tensor(dy))
        for variant, size in itertools.product(self.variants(), range(3)):
            for wanted in itertools.combinations(names, size):
                grads = ops.layer_norm_grad(*inputs, *saved, variant=variant, wanted=wanted)
                self.assert_all_close(grads, [exact[n] if n in wanted else None for n in names])

    def test_epsilon_keeps_all_its_bits(self):
        x, scale, bias, dy = self.sample(4, 32, "float64")
        self.compare(x * 1e-3, scale, bias, dy, epsilon=1e-4 / 3)
        out = ops.layer_norm(self.tensor(x * 1e-3, trainable=True), epsilon=1e-4 / 3)[0]
        self.assert_close(out, reference.layer_norm(x * 1e-3, None, None, 1e-4 / 3)[0])

    def test_a_mean_far_larger_than_the_spread(self):
        for width, variant in itertools.product([100, 4096, 40000], self.variants()):
            x = self.normal((6, width), "float32", 1e4, 0.1)
            self.assert_all_close(
                ops.layer_norm(self.tensor(x), variant=variant), reference.layer_norm(x, None, None)
            )

    def test_a_constant_row_normalizes_to_zero(self):
        out, mean, variance = ops.layer_norm(self.tensor(np.full((2, 1000), 1234.567, "float32")))
        np.testing.assert_allclose(out.numpy(), 0, atol=1e-6)
        np.testing.assert_allclose(variance.numpy(), 0, atol=1e-12)
        np.testing.assert_array_equal(mean.numpy(), np.float32(1234.567))

    def test_nan_stays_in_its_row_and_column(self):
        for width, variant in itertools.product([13, 64], self.variants()):
            x, scale, bias, dy = self.sample(9, width, "float16")
            dy[4, -1] = dy[6, 0] = np.nan
            inputs = self.tensors(x, scale, bias)
            saved = (*ops.layer_norm(*inputs)[1:], self.tensor(dy))
            grads = ops.layer_norm_grad(*inputs, *saved, variant=variant)
            for grad, exact in zip(grads, reference.layer_norm_grad(x, scale, dy), strict=True):
                np.testing.assert_array_equal(np.isnan(grad.numpy()), np.isnan(exact))

    def test_the_same_bits_every_time(self):
        *inputs, dy = self.tensors(*self.sample(2000, 1024, "bfloat16", "float32"))
        saved = (*ops.layer_norm(*inputs)[1:], dy)
        first = ops.layer_norm_grad(*inputs, *saved)
        for _ in range(5):
            for again, expected in zip(ops.layer_norm_grad(*inputs, *saved), first, strict=True):
                self.assert_same_bits(again, expected)


@also_on_gpu
@also_as_sm80
class TestResidualAndRms(NormTest):
    def run_norm(self, centered, x, scale, bias, **options):
        if centered:
            return functional.layer_norm(x, x.shape[-1], scale, bias, **options)
        return functional.rms_norm(x, x.shape[-1], scale, **options)

    def cases(self):
        shapes = [(37, 24), (700, 1133), (9, 4096), (150, 10240), (2, 140000)]
        for case in itertools.product(shapes, FLOATS, self.variants()):
            with self.subTest(case=case):
                yield self.sample(*case[0], case[1]), case[2]

    def test_rms_norm(self):
        for (x, scale, _, dy), variant in self.cases():
            leaves = self.tensors(x, scale, trainable=True)
            out = self.run_norm(False, *leaves, None, variant=variant)
            self.assert_close(out, reference.layer_norm(x, scale, None, centered=False)[0], x.dtype)
            self.assert_all_close(
                paddle.grad(out, leaves, self.tensor(dy)),
                reference.layer_norm_grad(x, scale, dy, centered=False)[:2],
            )

    def test_residual(self):
        for index, ((x, scale, bias, dy), variant) in enumerate(self.cases()):
            centered = index % 3 > 0
            residual, sum_grad = self.normal((2, *x.shape), x.dtype)
            leaves = self.tensors(x, scale, residual, trainable=True)
            out, total = self.run_norm(
                centered, *leaves[:2], self.tensor(bias), residual=leaves[2], variant=variant
            )
            rounded = (x.astype("float64") + residual.astype("float64")).astype(x.dtype)
            self.assert_same_bits(total, rounded)
            exact = reference.layer_norm(rounded, scale, bias * centered, centered=centered)
            self.assert_close(out, exact[0])
            x_grad, scale_grad, _ = reference.layer_norm_grad(rounded, scale, dy, centered=centered)
            x_grad += sum_grad.astype("float64")
            grads = paddle.grad([out, total], leaves, self.tensors(dy, sum_grad))
            self.assert_all_close(grads, [x_grad, scale_grad, x_grad])

    def test_a_mean_far_larger_than_the_spread(self):
        """The backward reads a float32 mean, whose rounding is that of one element of x."""
        for width, variant in itertools.product([100, 4096, 40000], self.variants()):
            x, residual = self.normal((2, 6, width), "float32", 500, 1)
            leaf, dy = self.tensor(x, trainable=True), self.normal(x.shape)
            outs = self.run_norm(
                True, leaf, None, None, residual=self.tensor(residual), variant=variant
            )
            self.assert_close(outs[0], reference.layer_norm(x + residual, None, None)[0])
            x_grad = paddle.grad(list(outs), leaf, self.tensors(dy, 0 * dy))[0]
            exact = reference.layer_norm_grad(x + residual, None, dy)[0]
            np.testing.assert_allclose(x_grad.numpy(), exact, 0, np.spacing(np.float32(1000)))

    def test_only_the_sum_is_used(self):
        x, scale, bias, dy = self.sample(4, 32)
        leaf = self.tensor(x, trainable=True)
        _, total = self.run_norm(True, leaf, *self.tensors(scale, bias), residual=self.tensor(x))
        self.assert_close(paddle.grad(total, leaf, self.tensor(dy))[0], dy)


@also_on_gpu
class TestLayerNormInterface(NormTest):
    def test_shapes_of_upstreams_tests(self):
        shapes = [
            ((2, 6, 6, 3), 1),
            ((2, 3), 1),
            ((2, 3, 4, 5), 1),
            ((2, 3, 4, 5), 3),
            ((1, 3, 4, 5), 1),
        ]
        shapes += [((92, 513, 129), 2), ((3, 34, 1134), 2), ((3, 2, 1133), 2), ((512, 1024), 1)]
        shapes += [
            ((92, 513, 1134), 2),
            ((1, 128, 256, 256), 3),
            ((1, 256, 384), 2),
            ((17, 129), 1),
        ]
        shapes += [((4, 10, 16, 16), 1), ((8, 512), 1), ((2, 768), 1)]
        for shape, axis in shapes:
            x, scale, bias, dy = self.sample(np.prod(shape[:axis]), np.prod(shape[axis:]))
            *inputs, out_grad = self.tensors(x.reshape(shape), scale, bias, dy.reshape(shape))
            results = ops.layer_norm(*inputs, begin_norm_axis=axis)
            out, mean, variance = reference.layer_norm(x, scale, bias)
            rows = shape[:axis]
            self.assert_all_close(
                results, [out.reshape(shape), mean.reshape(rows), variance.reshape(rows)]
            )
            x_grad, *others = reference.layer_norm_grad(x, scale, dy)
            grads = ops.layer_norm_grad(*inputs, *results[1:], out_grad, begin_norm_axis=axis)
            self.assert_all_close(grads, [x_grad.reshape(shape), *others])

    def test_against_the_builtin(self):
        self.need_builtins()
        for dtype in ("float32", "float64"):
            *arrays, dy = self.sample(33, 200, dtype)
            results = []
            for norm in (functional.layer_norm, paddle.nn.functional.layer_norm):
                leaves = self.tensors(*arrays, trainable=True)
                out = norm(leaves[0], 200, *leaves[1:], epsilon=2.0**-17)
                results.append([out, *paddle.grad(out, leaves, self.tensor(dy))])
            self.assert_all_close(*results)

    def test_one_row_with_a_frozen_scale(self):
        x, _, _, dy = self.sample(1, 8)
        grads = []
        for value in (1, 2):
            leaf = self.tensor(x, trainable=True)
            out = ops.layer_norm(leaf, self.tensor(np.full(8, value, "float32")))[0]
            grads.append(paddle.grad(out, leaf, self.tensor(dy))[0].numpy())
        np.testing.assert_array_equal(grads[1], 2 * grads[0])

    def test_variance_as_rstd(self):
        x, scale, _, dy = self.sample(7, 96)
        _, mean, variance = reference.layer_norm(x, None, None)
        saved = self.tensors(
            mean.astype("float32"), (variance + 1e-5).astype("float32") ** -0.5, dy
        )
        for variant in self.variants():
            grads = ops.layer_norm_grad(
                *self.tensors(x, scale, scale), *saved, 1e-3, variant=variant, variance_is_rstd=True
            )
            self.assert_all_close(grads, reference.layer_norm_grad(x, scale, dy))

    def test_empty(self):
        for shape, trainable in itertools.product([(0, 4), (2, 0, 4), (2, 0)], [False, True]):
            x, parameter = np.zeros(shape, "float32"), np.ones(shape[-1], "float32")
            inputs = self.tensors(x, parameter, parameter, trainable=trainable)
            axis = len(shape) - 1
            results = ops.layer_norm(*inputs, begin_norm_axis=axis)
            self.assert_all_close(results, [x, np.zeros(shape[:-1]), np.zeros(shape[:-1])])
            grads = ops.layer_norm_grad(*inputs, *results[1:], inputs[0], begin_norm_axis=axis)
            self.assert_all_close(grads, [x, 0 * parameter, 0 * parameter])

    def test_functional_takes_several_axes(self):
        x, scale, bias, _ = self.sample(2, 12)
        exact = reference.layer_norm(x, scale, bias)[0]
        inputs = self.tensors(x.reshape(2, 3, 4), scale.reshape(3, 4), bias)
        out = functional.layer_norm(inputs[0], [3, 4], *inputs[1:])
        self.assert_close(to_array(out).reshape(2, 12), exact)
        self.assert_refused(
            r"normalized_shape is \[4, 3\]", functional.layer_norm, inputs[0], [4, 3]
        )

    def test_bad_arguments(self):
        x, scale, bias, dy = self.tensors(*self.sample(4, 6))
        _, mean, variance = ops.layer_norm(x)
        short, half, wide = self.tensors(np.ones(5, "float32"), np.ones(6, "float16"), np.ones(4))
        for pattern, arguments, options in [
            (r"scale has shape \[5\]; it must be \[6\]", (x, short), {}),
            (r"bias has shape \[5\]", (x, None, short), {}),
            ("scale has dtype float16; it must be float32", (x, half), {}),
            ("x has dtype int32", (self.tensor(np.ones((2, 2), "int32")),), {}),
            ("x is None", (None,), {}),
            ("scale is a ndarray", (x, np.ones(6)), {}),
            (r"begin_norm_axis is 1 and x has shape \[6\]", (scale,), {}),
            ("begin_norm_axis is -1", (x,), {"begin_norm_axis": -1}),
            ("begin_norm_axis is 1.5; it must be a 32-bit int", (x,), {"begin_norm_axis": 1.5}),
            ("epsilon is 0.1; it must be from 0 to 0.001", (x,), {"epsilon": 0.1}),
            ("epsilon is nan", (x,), {"epsilon": float("nan")}),
            (
                "variant is 'quick'; it must be 'auto', 'fast' or 'generic'",
                (x,),
                {"variant": "quick"},
            ),
        ]:
            self.assert_refused(pattern, ops.layer_norm, *arguments, **options)
        grad = ops.layer_norm_grad
        self.assert_refused(r"mean has shape \[5\]", grad, x, scale, bias, short, variance, dy)
        self.assert_refused("variance has dtype float64", grad, x, scale, bias, mean, wide, dy)
        self.assert_refused(
            r"out_grad has shape \[6\]", grad, x, scale, bias, mean, variance, scale
        )
        self.assert_refused("wanted is 'x'", grad, x, scale, bias, mean, variance, dy, wanted="x")


class TestFlags(OpTest):
    def test_flags_set_the_default_variant(self):
        self.assertEqual(resolve_variant(None), "auto")
        accuracy = "FLAGS_use_accuracy_compatible_kernel"
        if PADDLE_3:
            paddle.set_flags({accuracy: True})
            self.addCleanup(paddle.set_flags, {accuracy: False})
        with mock.patch.dict(os.environ, {} if PADDLE_3 else {accuracy: "1"}):
            self.assertEqual(resolve_variant(None), "generic")
            self.assertEqual(resolve_variant("auto"), "auto")
            with mock.patch.dict(os.environ, FLAGS_use_apex_layer_norm_kernel="true"):
                self.assertEqual(resolve_variant(None), "fast")

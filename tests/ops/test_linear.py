import itertools

import numpy as np
import paddle
from support import FLOATS, HALVES, PADDLE_3, OpTest, also_as_sm80, also_on_gpu, needs_gpu

from paddle_ext import functional, ops
from paddle_ext._runtime.loading import native
from paddle_ext.check import reference
from paddle_ext.library import local_gpu


class LinearTest(OpTest):
    def sample(self, shape, n, dtype):
        """input, weight as [K, N], bias and out_grad."""
        shapes = [shape, (shape[-1], n), n, (*shape[:-1], n)]
        return [self.normal(size, dtype, 0.05) for size in shapes]

    def compare(self, x, weight, bias, dy):
        out = reference.linear(x, weight, bias)
        x_grad, weight_grad, bias_grad = reference.linear_grad(x, weight, dy)
        if bias is not None and bias.size != bias_grad.size:
            bias_grad = bias_grad.sum()
        bias_grad = None if bias is None else np.reshape(bias_grad, bias.shape)
        for transposed in (False, True):
            with self.subTest(x=x.shape, weight=weight.shape, dtype=x.dtype, transposed=transposed):
                inputs = self.tensors(x, weight.T if transposed else weight, bias)
                self.assert_close(ops.linear_v2(*inputs, transposed), out, x.dtype)
                self.assert_all_close(
                    ops.linear_v2_grad(*inputs, self.tensor(dy), transposed),
                    [x_grad, weight_grad.T if transposed else weight_grad, bias_grad],
                )


@also_on_gpu
@also_as_sm80
class TestLinear(LinearTest):
    def test_shapes_of_upstreams_tests(self):
        shapes = [((4, 3), 5), ((3,), 5), ((10,), 1), ((2, 4, 3), 5), ((31, 63), 127), ((1, 1), 1)]
        shapes += [((128, 512), 256), ((3, 1, 2), 2), ((2, 1, 2, 3, 8), 16)]
        for (shape, n), dtype in itertools.product(shapes, FLOATS):
            self.compare(*self.sample(shape, n, dtype))
        self.compare(*self.sample((128, 4096), 7168, "float32"))

    def test_the_bias_is_added_before_the_one_rounding(self):
        sizes = [(1, 128, 64), (5, 1030, 1024), (300, 128, 67), (1600, 9, 2050), (2, 1, 1600001)]
        for (m, k, n), dtype in itertools.product(sizes, HALVES):
            self.compare(*self.sample((m, k), n, dtype))

    def test_bias_sums_around_their_tiles(self):
        for m, n in [
            (1, 8),
            (63, 24),
            (65, 256),
            (1024, 264),
            (1025, 264),
            (20001, 8),
            (3000, 33),
            (600, 1032),
        ]:
            for dtype in FLOATS[1:]:
                self.compare(*self.sample((m, 16), n, dtype))

    def test_narrow_layers_around_their_tiles(self):
        sizes = [
            (8, 8),
            (64, 64),
            (72, 56),
            (128, 128),
            (136, 72),
            (40, 136),
            (256, 256),
            (248, 200),
        ]
        for (k, n), m, dtype in itertools.product(sizes, [1, 64, 129, 1000], HALVES):
            self.compare(*self.sample((m, k), n, dtype))
        for k, n in [(64, 64), (24, 128), (256, 256)]:
            self.compare(*self.sample((50001, k), n, "bfloat16"))

    def test_wide_layers(self):
        for m, k, n in [(8192, 768, 768), (5200, 760, 1144), (512, 1024, 1024), (4097, 264, 40)]:
            for dtype in HALVES:
                self.compare(*self.sample((m, k), n, dtype))

    def test_the_last_rows_count_where_cublas_would_split_them_off(self):
        """cuBLASLt 13.1 on an H100 drops the last rows of weight_grad's sum at these sizes."""
        for m, k, n in [(8961, 1536, 384), (7681, 512, 512), (4994, 264, 328)]:
            x, weight, _, dy = self.sample((m, k), n, "bfloat16")
            grads = ops.linear_v2_grad(*self.tensors(x, weight, None, dy))
            self.assert_close(grads[1], reference.linear_grad(x, weight, dy)[1])

    def test_few_rows(self):
        for m, (k, n), dtype in itertools.product(
            [1, 7, 100, 1024], [(264, 8), (8, 264), (520, 776)], HALVES
        ):
            self.compare(*self.sample((m, k), n, dtype))

    def test_a_bias_of_one_value_or_none(self):
        for dtype in FLOATS:
            x, weight, bias, dy = self.sample((9, 16), 24, dtype)
            for other in (None, bias[:1], bias[:1].reshape(())):
                self.compare(x, weight, other, dy)

    def test_empty(self):
        for (shape, n), dtype in itertools.product([((0, 3), 5), ((4, 0), 5), ((4, 3), 0)], FLOATS):
            self.compare(*self.sample(shape, n, dtype))

    def test_each_set_of_wanted_gradients(self):
        names = ("input", "weight", "bias")
        for shape, n in [((300, 64), 64), ((70, 520), 264)]:
            x, weight, bias, dy = self.sample(shape, n, "bfloat16")
            exact = dict(zip(names, reference.linear_grad(x, weight, dy), strict=True))
            for wanted in [*itertools.combinations(names, 1), *itertools.combinations(names, 2)]:
                grads = ops.linear_v2_grad(*self.tensors(x, weight, bias, dy), wanted=wanted)
                self.assert_all_close(grads, [exact[n] if n in wanted else None for n in names])

    def test_against_the_builtin(self):
        self.need_builtins()
        *arrays, dy = self.sample((5, 7, 48), 40, "float64")
        builtins = [paddle.nn.functional.linear]
        if PADDLE_3:
            builtins.append(lambda *inputs: paddle._C_ops.linear_v2(*inputs, False))
        results = []
        for linear in (functional.linear, *builtins):
            leaves = self.tensors(*arrays, trainable=True)
            out = linear(*leaves)
            results.append([out, *paddle.grad(out, leaves, self.tensor(dy))])
        for builtin in results[1:]:
            self.assert_all_close(results[0], builtin)

    def test_tf32_is_opt_in(self):
        x, weight, _, _ = self.sample((256, 256), 256, "float32")
        exact = reference.linear(x, weight)
        rough = ops.linear_v2(*self.tensors(x, weight), allow_tf32=True).numpy()
        error = np.abs(rough - exact).max() / np.abs(exact).max()
        self.assertLess(error, 2e-3)
        self.assertEqual(error > 2e-5, self.device == "gpu")

    def test_bad_arguments(self):
        x, weight, bias, dy = self.tensors(*self.sample((4, 3), 5, "float32"))
        scalar, half = self.tensors(np.float32(1), np.ones((3, 5), "float16"))
        for pattern, arguments in [
            (r"input has shape \[4, 5\]; it must be \[4, 3\]", (dy, weight)),
            (r"input has shape \[4, 3\]; it must be \[4, 5\]", (x, weight, None, True)),
            (r"input has shape \[\]", (scalar, weight)),
            (r"weight has shape \[5\]; it must be 2-D", (x, bias)),
            (r"bias has shape \[4, 5\]; it must be \[5\]", (x, weight, dy)),
            ("weight has dtype float16; it must be float32, as input is", (x, half)),
            ("transpose_weight is 'no'; it must be a bool", (x, weight, None, "no")),
        ]:
            self.assert_refused(pattern, ops.linear_v2, *arguments)
        self.assert_refused(r"out_grad has shape \[4, 3\]", ops.linear_v2_grad, x, weight, bias, x)


@needs_gpu
class TestLargeWeights(LinearTest):
    device = "gpu"

    def test_a_last_wave_that_is_split(self):
        for m, k, n, dtype in [(4100, 1280, 3840, "bfloat16"), (4200, 2560, 2560, "float16")]:
            self.compare(*self.sample((m, k), n, dtype))
        native().limit_sms(4)
        for (k, n), dtype in itertools.product([(576, 328), (640, 248), (1216, 384)], HALVES):
            self.compare(*self.sample((2600, k), n, dtype))

    def test_long_sums_in_one_thread_block(self):
        """On Hopper, one accumulator for all 70,001 rows would miss the tolerance."""
        if local_gpu().arch != 90:
            self.skipTest("cuBLAS does the product on this GPU")
        native().limit_sms(4)
        for m, k, n, dtype in [(70001, 256, 512, "float16"), (40000, 640, 256, "bfloat16")]:
            self.compare(*self.sample((m, k), n, dtype))

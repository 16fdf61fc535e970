import itertools

import numpy as np
from support import HALVES, MODES, OpTest, also_as_sm80, also_on_gpu
from support.experts import assert_near, assert_right_gradients

from paddle_ext import ops
from paddle_ext.check import reference, samples
from paddle_ext.check.arrays import error_in_tolerances, to_array
from paddle_ext.check.families.base import rounds_int2_experts


def ffn(x, counts, w1, w2, bias, s1, s2, local1, scale1, zp1, local2, scale2, zp2):
    return ops.moe_expert_ffn_wint2(
        x, counts, w1, w2, bias, s1, s2, local1, scale1, zp1, local2, scale2, zp2
    )


def there_and_back(x, logits):
    by_expert, _, weights, rows = ops.moe_dispatch(x, logits, 2)
    return ops.moe_combine(by_expert, weights, rows)


@also_as_sm80
@also_on_gpu
class TestExperts(OpTest):
    def layer(self, experts, hidden, inner, dtype, has_bias=True):
        self.stacks = [
            samples.int2_experts(self.rng, experts, k, n, dtype)
            for k, n in [(hidden, 2 * inner), (inner, hidden)]
        ]
        self.bias = self.normal((experts, 2 * inner), dtype) if has_bias else None
        return samples.expert_arguments(*self.stacks, self.bias)

    def assert_experts(self, out, x, starts, sizes):
        rounded = rounds_int2_experts(out.shape[-2], len(sizes), len(out.shape) == 3)
        up_gate, down = (
            reference.unshuffle(reference.dequantize("weight_only_int2", stack, rounded))
            for stack in self.stacks
        )
        exact, slack = np.zeros((2, *x.shape))
        for e, (start, size) in enumerate(zip(starts, sizes, strict=True)):
            rows, bias = slice(start, start + size), None if self.bias is None else self.bias[e]
            exact[rows], slack[rows] = reference.expert_ffn(x[rows], up_gate[e], down[e], bias)
        out = to_array(out).reshape(x.shape)
        self.assertEqual(out.dtype, x.dtype)
        self.assertLessEqual(error_in_tolerances(out, exact, slack), 1)
        self.assertLess(slack.mean(), 2e-3 * np.abs(exact).mean())

    def test_every_tile_with_idle_experts_and_spare_rows(self):
        counts = [[1], [0, 3, 0, 1], [5, 0, 17, 16], [30, 15, 33], [40, 65, 0, 64], [129, 70, 90]]
        counts += [[177, 100, 130], [257, 200, 0, 400], [1, 0] * 40, [19, 0, 0, 1, 0, 0]]
        shapes = itertools.cycle([(64, 64), (192, 320), (448, 128), (256, 192)])
        for sizes, dtype in itertools.product(counts, HALVES):
            with self.subTest(sizes=sizes, dtype=dtype):
                hidden, inner = next(shapes)
                arguments = self.layer(len(sizes), hidden, inner, dtype, has_bias=len(sizes) != 3)
                ends, x = np.cumsum(sizes), self.normal((sum(sizes) + 2, hidden), dtype)
                x[-2:] = np.nan
                self.assert_experts(ffn(*self.tensors(x, ends, *arguments)), x, ends - sizes, sizes)

    def test_more_tiles_than_blocks(self):
        sizes = self.rng.integers(0, 20, 40 if self.device == "gpu" else 2)
        arguments, x = (
            self.layer(len(sizes), 1088, 576, "bfloat16"),
            self.normal((sizes.sum(), 1088), "bfloat16"),
        )
        ends = sizes.cumsum()
        self.assert_experts(ffn(*self.tensors(x, ends, *arguments)), x, ends - sizes, sizes)

    def test_the_low_latency_form(self):
        for capacity, sizes in [(4, [4, 0, 1]), (150, [0, 150, 33, 1])]:
            arguments = self.layer(len(sizes), 128, 192, "float16")
            x = self.normal((len(sizes), capacity, 128), "float16")
            x[np.arange(capacity) >= np.array(sizes)[:, None]] = np.nan
            out = ops.moe_expert_ffn_wint2(*self.tensors(x, np.int64(sizes), *arguments), True)
            self.assertEqual(out.shape, list(x.shape))
            self.assert_experts(out, x.reshape(-1, 128), capacity * np.arange(len(sizes)), sizes)

    def test_every_mode(self):
        arrays = [
            self.normal((5, 64), "float16"),
            np.int64([2, 5]),
            *self.layer(2, 64, 64, "float16", False),
        ]
        for mode in MODES:
            self.assert_experts(
                self.differentiate(mode, ffn, arrays, (), None)[0], arrays[0], [0, 2], [2, 3]
            )

    def test_no_rows(self):
        arguments = self.layer(2, 64, 64, "float16")
        for rows in (0, 3):
            out = ffn(
                *self.tensors(self.normal((rows, 64), "float16"), np.int64([0, 0]), *arguments)
            )
            self.assert_same_bits(out, np.zeros((rows, 64), "float16"))

    def test_counts_that_do_not_fit_raise_on_the_cpu_and_give_nan_on_a_gpu(self):
        arguments, x = self.layer(2, 64, 64, "float16"), self.normal((2, 3, 64), "float16")
        cases = [
            ([3, 2], False),
            ([-1, 2], False),
            ([2, 2**40], False),
            ([1, 4], True),
            ([-1, 1], True),
        ]
        for counts, low_latency in cases:
            tensors = self.tensors(x if low_latency else x[0], np.int64(counts), *arguments)
            if self.device == "cpu":
                pattern = r"tokens_expert_prefix_sum\[\d\] is -?\d+; it must be from"
                self.assert_refused(pattern, ops.moe_expert_ffn_wint2, *tensors, low_latency)
            else:
                self.assertTrue(
                    np.isnan(ops.moe_expert_ffn_wint2(*tensors, low_latency).numpy()).all()
                )

    def test_bad_arguments(self):
        good = [
            self.normal((5, 64), "float16"),
            np.int64([2, 5]),
            *self.layer(2, 64, 128, "float16"),
        ]
        for pattern, index, array in [
            (r"permute_input has shape \[5, 32\]; it must be \[5, 64\]", 0, good[0][:, :32]),
            ("tokens_expert_prefix_sum has dtype int32", 1, np.int32([2, 5])),
            ("H and I multiples of 64", 2, good[2][..., :64]),
            (
                r"down_proj_weight has shape \[2, 16, 64\]; it must be \[2, 32, 64\]",
                3,
                good[3][:, :16],
            ),
            ("up_gate_proj_bias has dtype float32", 4, good[8]),
            ("down_proj_code_zp is None", 12, None),
        ]:
            self.assert_refused(
                pattern, ffn, *self.tensors(*good[:index], array, *good[index + 1 :])
            )


@also_on_gpu
class TestRouting(OpTest):
    def test_dispatch_and_combine(self):
        sizes = [
            (1, 64, 8, 128),
            (300, 5, 5, 7),
            (1500, 70, 3, 16),
            (9, 40, 35, 8),
            (0, 4, 2, 8),
            (3, 1, 1, 0),
        ]
        for (tokens, experts, top_k, width), biased in itertools.product(sizes, (False, True)):
            x, logits = self.normal((tokens, width), HALVES[biased]), self.normal((tokens, experts))
            bias = self.normal(experts, spread=0.05) if biased else None
            by_expert, *results = ops.moe_dispatch(
                *self.tensors(x, logits), top_k, bias=self.tensor(bias), normalize=not biased
            )
            prefix_sum, weights, rows = reference.route(logits, top_k, bias, not biased)
            self.assert_same_bits(results[0], prefix_sum)
            self.assert_close(results[1], weights)
            self.assert_same_bits(results[2], rows.astype("int32"))
            self.assert_same_bits(to_array(by_expert)[rows], np.repeat(x[:, None], top_k, 1))
            y = self.normal(by_expert.shape, x.dtype)
            self.assert_close(
                ops.moe_combine(self.tensor(y), *results[1:]), reference.combine(y, weights, rows)
            )

    def test_the_bias_may_be_one_row_as_fastdeploy_holds_it(self):
        x, logits, bias = self.normal((6, 8), "float16"), self.normal((6, 4)), self.normal((1, 4))
        rows = ops.moe_dispatch(*self.tensors(x, logits), 2, bias=self.tensor(bias))[3]
        self.assert_same_bits(rows, reference.route(logits, 2, bias[0])[2].astype("int32"))

    def test_ties_go_to_the_lower_expert_and_nan_stays_in_its_token(self):
        logits = np.float32(
            [[1, 2, 2, 2], [0, -0.0, 0, 0], [np.nan, 1, 0, 2], [-np.inf, 0, -np.inf, -np.inf]]
        )
        _, prefix_sum, weights, _ = ops.moe_dispatch(
            *self.tensors(np.ones((4, 8), "float16"), logits), 2
        )
        self.assertEqual(np.diff(prefix_sum.numpy(), prepend=0).tolist(), [2, 4, 1, 1])
        np.testing.assert_array_equal(
            weights.numpy(), [[0.5, 0.5], [0.5, 0.5], [np.nan] * 2, [1, 0]]
        )

    def test_every_mode(self):
        arrays = [self.normal((6, 8), "float16"), self.normal((6, 4))]
        for mode in MODES:
            self.assert_close(
                self.differentiate(mode, there_and_back, arrays, (), None)[0], arrays[0]
            )

    def test_gradients_reach_x_and_the_logits_through_the_experts(self):
        for bits, normalize in [(4, True), (8, False), (2, False)]:
            assert_right_gradients(self, f"weight_only_int{bits}", normalize)

    def test_each_gradient_alone_in_every_mode(self):
        x, logits, dy = (
            self.normal((6, 8), "float16"),
            self.normal((6, 4)),
            self.normal((6, 8), "float16"),
        )
        for mode in MODES:
            _, (x_grad, _) = self.differentiate(mode, there_and_back, [x, logits], (0,), dy)
            assert_near(
                x_grad, reference.wide(dy), 2**-10
            )  # The weights add up to one, whatever the logits.
            _, (_, logits_grad) = self.differentiate(mode, there_and_back, [x, logits], (1,), dy)
            self.assertLess(np.abs(to_array(logits_grad)).max(), 1e-5)

    def test_a_combination_may_read_a_row_twice_or_never(self):
        y, dy = self.normal((5, 77), "bfloat16"), self.normal((4, 77), "bfloat16")
        weights, rows = self.normal((4, 2)), np.int32([[4, 0], [2, 2], [0, 1], [2, 0]])
        _, grads = self.differentiate("dygraph", ops.moe_combine, [y, weights, rows], (0, 1), dy)
        expected = np.zeros(y.shape)
        np.add.at(expected, rows, weights[..., None] * reference.wide(dy)[:, None])
        self.assert_close(grads[0], expected)
        self.assert_close(
            grads[1], np.einsum("tjh,th->tj", reference.wide(y)[rows], reference.wide(dy))
        )

    def test_bad_arguments(self):
        x, logits = self.tensors(self.normal((2, 8), "float16"), self.normal((2, 4)))
        self.assert_refused(
            "top_k is 5; it must be from 1 to the number of experts, 4",
            ops.moe_dispatch,
            x,
            logits,
            5,
        )
        self.assert_refused("logits has dtype float16", ops.moe_dispatch, x, x, 1)
        weights, rows = self.tensors(np.ones((2, 1), "float32"), np.int32([[1], [2]]))
        if self.device == "cpu":
            self.assert_refused(r"rows\[1, 0\] is 2", ops.moe_combine, x, weights, rows)
        else:
            out = ops.moe_combine(x, weights, rows).numpy()
            np.testing.assert_array_equal(out, [x.numpy()[1], np.full(8, np.nan)])

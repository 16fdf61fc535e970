import itertools

import numpy as np
from support import OpTest, also_as_sm80, also_as_sm86, also_on_gpu, needs_gpu
from support.families import FEW_SMS

from paddle_ext import functional, ops
from paddle_ext.check import reference
from paddle_ext.check.samples import page_views


@also_on_gpu
@also_as_sm80
@also_as_sm86
class TestRankAttention(OpTest):
    def sample(self, table, d, c, dtype="float32"):
        """x, rank_offset, rank_param and out_grad."""
        rows, max_rank = len(table), table.shape[1] // 2
        x, param = self.normal((rows, d), dtype), self.normal((max_rank**2 * d, c), dtype)
        return x, table, param, self.normal((rows, c), dtype)

    def any_table(self, rows, max_rank):
        """Slots that are not ranks, repeated ranks, and peers that do not name each other."""
        table = self.rng.integers(-1, max_rank + 1, (rows, 2 * max_rank + 1), "int32")
        table[:, 2::2] = self.rng.integers(0, rows, (rows, max_rank))
        table[:, 2::2][table[:, 1::2] < 1] = 2**31 - 1  # A dead slot's row is never read.
        return table

    def zipf(self, rows):
        return (rows * self.rng.random((rows, 3)) ** 4).astype("int32")

    def results(self, arrays, **options):
        """out, x_grad and rank_param_grad."""
        *inputs, dy = self.tensors(*arrays)
        options["max_rank"] = arrays[1].shape[1] // 2
        grads = ops.rank_attention_grad(*inputs, None, None, dy, input_grad=True, **options)
        return [t.numpy() for t in (functional.rank_attention(*inputs, **options), *grads)]

    def exact(self, arrays):
        return [reference.rank_attention(*arrays[:3]), *reference.rank_attention_grad(*arrays)]

    def compare(self, table, d, c, dtype="float32"):
        arrays = self.sample(table, d, c, dtype)
        with self.subTest(table=table.shape, d=d, c=c, dtype=dtype):
            self.assert_all_close(self.results(arrays), self.exact(arrays))

    def test_upstreams_configuration(self):
        x, table, param, dy = self.sample(
            page_views(self.rng, 250, 3, [1, 2, 3, 4]), 10, 15, "float64"
        )
        inputs = self.tensors(x, table, param)
        input_help, out, ins_rank = ops.rank_attention(*inputs, 3, 700)
        live = (table[:, :1] > 0) & (table[:, 1::2] > 0)
        gathered = np.where(live[..., None], x[table[:, 2::2]], 0).reshape(250, 30)
        self.assert_same_bits(input_help, np.pad(gathered, [(0, 450), (0, 0)]))
        self.assert_same_bits(
            ins_rank, np.pad(table[:, :1] * 1.0, [(0, 450), (0, 0)], constant_values=-1)
        )
        self.assert_close(out, reference.rank_attention(x, table, param))

        # Upstream files each term by its slot, and reads x for its shape alone.
        by_slot = [gathered[table[:, 0] == rank].T @ dy[table[:, 0] == rank] for rank in (1, 2, 3)]
        inputs[0] = self.tensor(0 * x)
        grad = ops.rank_attention_grad(*inputs, input_help, ins_rank, self.tensor(dy), 3, 700)
        self.assert_close(grad, np.concatenate(by_slot))

    def test_a_slot_that_is_not_its_rank(self):
        one, param = np.ones((1, 1), "float32"), np.float32([[10], [20], [30], [40]])
        out, x_grad, param_grad = self.results([one, np.int32([[1, 2, 0, -1, -1]]), param, one])
        self.assertEqual((out.item(), x_grad.item()), (20, 20))
        self.assertEqual(param_grad.ravel().tolist(), [0, 1, 0, 0])

    def test_sizes_around_the_tiles(self):
        sizes = [
            (2, 3),
            (16, 64),
            (17, 65),
            (63, 128),
            (64, 132),
            (65, 130),
            (128, 128),
            (200, 256),
        ]
        for (d, c), rows, dtype in itertools.product(sizes, [1, 64, 197], ["float32", "float64"]):
            self.compare(page_views(self.rng, rows, 3, [2, 3, 4]), d, c, dtype)

    def test_enough_rows_for_wide_tiles_and_long_slices(self):
        self.compare(page_views(self.rng, 9000, 3, [3]), 128, 128)
        self.compare(page_views(self.rng, 9000, 3, [3]), 127, 255)
        self.compare(page_views(self.rng, 9000, 3, [3]), 150, 90)
        self.compare(page_views(self.rng, 100000, 3, [3]), 4, 8)
        self.compare(page_views(self.rng, 300, 2, [2]), 1100, 2000)

    def test_any_table(self):
        for rows, max_rank in [(50, 1), (300, 2), (2000, 3), (500, 5), (200, 8), (70, 32)]:
            self.compare(self.any_table(rows, max_rank), 12, 20)
        self.compare(self.any_table(100, 3).astype("int64"), 12, 20, "float64")

    def test_any_table_in_wide_tiles(self):
        """Tiles of many rounds and of none, and steps that read a hot row's sum."""
        table = self.any_table(9000, 3)
        self.compare(table, 61, 67)
        table[:, 2::2] = self.zipf(9000)
        self.compare(table, 90, 62)

    def test_skewed_and_missing_ranks(self):
        self.compare(page_views(self.rng, 3000, 3, [1] * 50 + [2]), 32, 32)
        self.compare(np.full((40, 7), -1, "int32"), 8, 8)
        one_peer = self.any_table(600, 3)
        one_peer[:, 2::2] = 5
        self.compare(one_peer, 8, 8)

    def test_rows_that_many_pairs_name(self):
        """Runs around the shortest that is summed first, and trees of one to four levels."""
        for rows, d, c, dtype in [(300, 20, 130, "float64"), (40000, 12, 9, "float32")]:
            for peers in [0, self.rng.integers(0, rows // 15, (rows, 3)), self.zipf(rows)]:
                table = page_views(self.rng, rows, 3, [3])
                table[:, 2::2] = peers
                self.compare(table, d, c, dtype)
        table[:, 0] = table[:, 1::2] = 1
        table[:, 2::2] = rows - 1
        self.compare(table, 4, 4)

    def test_tensor_cores_keep_the_accuracy_of_float32(self):
        """Positive terms, on which truncation would add up, and values of every magnitude."""
        for (rows, d, c), scale in itertools.product([(9000, 128, 128), (70, 900, 20)], (1, 1e-15)):
            x, table, param, dy = self.sample(page_views(self.rng, rows, 3, [3]), d, c)
            arrays = [np.abs(x) * np.float32(scale), table, np.abs(param), np.abs(dy)]
            for result, exact in zip(self.results(arrays), self.exact(arrays), strict=True):
                np.testing.assert_allclose(result, exact, rtol=3e-6)

    def test_empty(self):
        for rows, d, c in [(0, 4, 8), (5, 0, 8), (5, 4, 0)]:
            table = page_views(self.rng, rows, 3, [3])
            self.compare(table, d, c)
            input_help, _, ins_rank = ops.rank_attention(
                *self.tensors(*self.sample(table, d, c)[:3]), 3, 6
            )
            self.assertEqual(input_help.shape, [6, 3 * d])
            self.assertEqual(ins_rank.numpy().ravel().tolist(), [*table[:, 0], *[-1] * (6 - rows)])

    def test_tf32_is_opt_in(self):
        for rows, d, c in [(200, 37, 50), (9000, 128, 128)]:
            arrays = self.sample(page_views(self.rng, rows, 3, [2, 3]), d, c)
            for rough, exact in zip(
                self.results(arrays, allow_tf32=True), self.exact(arrays), strict=True
            ):
                error = np.abs(rough - exact).max() / np.abs(exact).max()
                self.assertLess(error, 2e-3)
                self.assertEqual(error > 2e-5, self.device == "gpu")

    def test_inf_and_nan_reach_only_what_depends_on_them(self):
        for rows, d, c in [(200, 8, 12), (9000, 128, 128), (9000, 61, 67)]:
            arrays = self.sample(page_views(self.rng, rows, 3, [1, 2, 3]), d, c)
            arrays[2][2 * d + 1, 5] = np.inf
            arrays[3][17, 3] = np.nan
            with np.errstate(invalid="ignore"):
                for result, exact in zip(self.results(arrays), self.exact(arrays), strict=True):
                    np.testing.assert_array_equal(np.isfinite(result), np.isfinite(exact))

    def test_the_same_bits_every_time(self):
        hot_rows = self.any_table(5000, 3)
        hot_rows[:, 2::2] = self.zipf(5000)
        for table, c in [(self.any_table(5000, 3), 48), (hot_rows, 128)]:
            arrays = self.sample(table, 32, c)
            first = self.results(arrays)
            for _ in range(5):
                for again, expected in zip(self.results(arrays), first, strict=True):
                    self.assert_same_bits(again, expected)

    def test_indices_out_of_range(self):
        wrong = [(0, 4), (1, 4), (2, 90), (2, -1), (2, 2**40)]
        for rows, width, column, value in [*((90, 8, *each) for each in wrong), (9000, 131, 2, -1)]:
            table = page_views(self.rng, rows, 3, [3]).astype("int64")
            table[7, column] = value
            arrays = self.sample(table, width, width)
            if self.device == "cpu":
                self.assert_refused(rf"rank_offset\[7\] is .*{value}", self.results, arrays)
                continue
            out, x_grad, param_grad = self.results(arrays)
            for result in (out, x_grad):
                np.testing.assert_array_equal(
                    np.isnan(result), np.tile(np.arange(rows)[:, None] == 7, width)
                )
            self.assertTrue(np.isnan(param_grad).all())

    def test_bad_arguments(self):
        x, table, param, dy = self.tensors(*self.sample(page_views(self.rng, 6, 3, [3]), 4, 5))
        half = self.tensor(np.ones((6, 4), "float16"))
        for pattern, arguments in [
            (r"rank_offset has shape \[6, 7\]; it must be \[6, 5\]", (x, table, param, 2)),
            (r"rank_param has shape \[6, 5\]; it must be \[36, 5\]", (x, table, dy)),
            ("rank_offset has dtype float32; it must be int32 or int64", (x, x, param)),
            ("x has dtype float16; it must be float32 or float64", (half, table, param)),
            ("max_rank is 0", (x, table, param, 0)),
            ("max_size is -1", (x, table, param, 3, -1)),
        ]:
            self.assert_refused(pattern, ops.rank_attention, *arguments)
        grad = ops.rank_attention_grad
        self.assert_refused(r"input_help has shape \[6, 4\]", grad, x, table, param, x, None, dy)
        self.assert_refused(r"out_grad has shape \[6, 4\]", grad, x, table, param, None, None, x)


@needs_gpu
class TestRankAttentionOnFewSms(TestRankAttention):
    """Each of Hopper's thread blocks then takes many tiles."""

    device, sm_limit = "gpu", FEW_SMS

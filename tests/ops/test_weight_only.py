import itertools

import ml_dtypes
import numpy as np
from support import HALVES, OpTest, also_as_sm80, also_on_gpu, forward_weight, needs_gpu
from support.families import TILE_ROWS

from paddle_ext import kernel_for, ops, quant
from paddle_ext._runtime.loading import native
from paddle_ext.check import reference
from paddle_ext.check.arrays import to_array
from paddle_ext.library import H100

FORMATS = list(itertools.product(HALVES, (8, 4), (-1, 64, 128)))


class WeightOnlyTest(OpTest):
    def compare(self, rows, k, n, dtype, bits, group):
        """Any codes, and scales that differ widely from group to group."""
        packed = self.rng.integers(-128, 128, (n * bits // 8, k), "int8")
        scale_shape = n if group < 0 else (-(-k // group), n)
        scale = (2 ** self.rng.uniform(-5, 0, scale_shape) / 2**bits).astype(dtype)
        weight = reference.weight_dequantize(packed, scale, bits, group).astype("float64")
        options = (f"int{bits}", None, group)
        for index, leading in enumerate(rows):
            leading = leading if isinstance(leading, tuple) else (leading,)
            x, dy = self.normal((*leading, k), dtype), self.normal((*leading, n), dtype)
            bias = self.normal(n, dtype) if index % 2 == 0 else None
            inputs = self.tensors(x, packed, bias, scale)
            with self.subTest(x=x.shape, n=n, dtype=dtype, options=options):
                out = ops.weight_only_linear(*inputs, *options)
                few = np.prod(leading) <= 16  # Only then can it differ, and it is slow to make.
                forward = forward_weight(x, packed, scale, bits, group) if few else weight
                self.assert_close(out, reference.linear(x, forward, bias), dtype)
                x_grad = ops.weight_only_linear_grad(*inputs, self.tensor(dy), *options)
                self.assert_close(x_grad, reference.linear(dy, weight.T), dtype)


def kernels(rows, k, n):
    """The kernels of both directions on an H100, for int4."""
    for m in rows:
        tensors = {
            "x": ([m, k], "float16"),
            "weight": ([n // 2, k], "int8"),
            "weight_scale": ([n], "float16"),
            "weight_dtype": "int4",
        }
        yield "forward", kernel_for("weight_only_linear", gpu=H100, **tensors).name
        tensors["out_grad"] = ([m, n], "float16")
        yield "backward", kernel_for("weight_only_linear_grad", gpu=H100, **tensors).name


class TestEveryTile(WeightOnlyTest):
    SIZES = ((TILE_ROWS, 448, 16784), (TILE_ROWS, 16832, 464))
    SIZES += ((TILE_ROWS, 2112, 2064), (TILE_ROWS, 3136, 1040))
    SIZES += (((90,), 704, 4240), ((190,), 512, 16784), ((120,), 4160, 6208), ((120,), 6208, 4160))

    def test_the_sizes_reach_every_tile(self):
        reached = {kernel for size in self.SIZES for kernel in kernels(*size)}
        tiles = [name for name in native().kernel_names() if name.startswith("fused, wgmma")]
        self.assertEqual(len(tiles), 16)
        self.assertEqual(set(itertools.product(["forward", "backward"], tiles)) - reached, set())


@needs_gpu
class TestEveryTileOnGpu(WeightOnlyTest):
    device = "gpu"

    def in_every_format(self, size):
        for layout in FORMATS:
            self.compare(*TestEveryTile.SIZES[size], *layout)

    def test_a_wide_weight(self):
        self.in_every_format(0)

    def test_a_deep_weight(self):
        self.in_every_format(1)

    def test_a_square_weight(self):
        self.in_every_format(2)

    def test_a_weight_of_few_tiles(self):
        self.in_every_format(3)

    def test_the_tiles_that_those_miss(self):
        self.in_every_format(4)
        self.in_every_format(5)

    def test_a_cluster(self):
        self.compare(*TestEveryTile.SIZES[6], "bfloat16", 4, 128)
        self.compare(*TestEveryTile.SIZES[7], "float16", 4, 32)

    def test_many_rows(self):
        self.compare([2040, 4100], 2112, 2192, "bfloat16", 4, 128)  # Several deep parts to a block.
        self.compare([32769], 128, 80, "float16", 8, 64)  # Past the crossover.

    def test_long_sums_in_several_waves_of_clusters(self):
        native().limit_sms(8)
        self.compare([700], 28672, 512, "bfloat16", 4, 128)
        self.compare([300], 512, 40960, "float16", 8, -1)


@also_on_gpu
@also_as_sm80
class TestWeightOnly(WeightOnlyTest):
    def test_shapes_of_upstreams_tests(self):
        for (k, n), layout in itertools.product([(64, 256), (128, 288)], FORMATS):
            self.compare([1, 2, 32, 300, (), (2, 3)], k, n, *layout)

    def test_upstreams_gradient_size(self):
        self.compare([128], 4096, 12288, "float16", 8, -1)

    def test_sizes_of_real_models(self):
        self.compare([1, 5], 10944, 32, "bfloat16", 4, 128)  # A short last group.
        self.compare([1, 5], 64, 48, "float16", 8, -1)
        self.compare([1, 5], 64, 96, "float16", 4, -1)

    def test_rows_and_sizes_around_every_tile(self):
        rows = [1, 7, 8, 9, 16, 17, 32, 33, 64, 65, 127, 128, 129, 256, 257, 513]
        for (k, n), layout in itertools.product([(64, 16), (192, 144), (704, 1040)], FORMATS):
            self.compare(rows, k, n, *layout)

    def test_a_weight_of_several_panels(self):
        if self.device == "cpu":
            self.compare([70], 576, 592, "bfloat16", 4, 128)
        else:
            self.compare([3, 1100], 4160, 6160, "bfloat16", 4, 128)

    def test_weights_are_those_of_dequantize_to_the_bit(self):
        """A row of the identity picks a row of the weight, from subnormal scales to the largest."""
        for (dtype, bits, _), rows in itertools.product(FORMATS, (1, 24, 64)):
            packed = self.rng.integers(-128, 128, (512 * bits // 8, 64), "int8")
            most = np.array(ml_dtypes.finfo(dtype).max / 2**bits, dtype).view("uint16")
            scale = self.rng.integers(0, most, 512, "uint16").view(dtype)
            inputs = self.tensors(np.eye(rows, 64, dtype=dtype), packed, None, scale)
            dense = reference.weight_dequantize(packed, scale, bits)
            out = ops.weight_only_linear(*inputs, f"int{bits}")
            np.testing.assert_array_equal(to_array(out), dense[:rows])

    def test_empty(self):
        for rows, k, n in [(0, 64, 16), (3, 0, 16), (3, 64, 0)]:
            self.compare([rows, rows], k, n, "float16", 8, -1)

    def test_the_same_bits_every_time(self):
        packed, scale = quant.weight_quantize(
            self.tensor(self.normal((3584, 512), "float16")), "weight_only_int4"
        )
        x, dy = self.tensors(self.normal((16, 3584), "float16"), self.normal((16, 512), "float16"))
        for call in [
            lambda: ops.weight_only_linear(x, packed, None, scale, "int4"),
            lambda: ops.weight_only_linear_grad(x, packed, None, scale, dy, "int4"),
        ]:
            first = call()
            for _ in range(100):
                self.assert_same_bits(call(), first)

    def test_every_arch_shares_one_layout(self):
        packed, scale = quant.weight_quantize(self.tensor(self.normal((64, 16), "float16")))
        x = self.tensor(self.normal((2, 64), "float16"))
        expected = ops.weight_only_linear(x, packed, None, scale)
        for arch in (75, 80, 86, 89, 90, 100):
            self.assert_same_bits(
                ops.weight_only_linear(x, packed, None, scale, arch=arch), expected
            )

    def test_bad_arguments(self):
        packed, scale = quant.weight_quantize(self.tensor(np.ones((128, 32), "float16")))
        x, short, single = self.tensors(
            np.ones((2, 128), "float16"), np.ones(16, "float16"), np.ones(32, "float32")
        )
        good = {"x": x, "weight": packed, "bias": None, "weight_scale": scale}
        for pattern, change in [
            ("weight_scale is None", {"weight_scale": None}),
            (r"weight_scale has shape \[16\]; it must be \[32\]", {"weight_scale": short}),
            ("weight_scale has dtype float32; it must be float16", {"weight_scale": single}),
            (r"weight_scale has shape \[32\]; it must be \[2, 32\]", {"group_size": 64}),
            (r"weight_scale has shape \[32\]; it must be \[64\]", {"weight_dtype": "int4"}),
            (r"bias has shape \[16\]", {"bias": short}),
            (r"x has shape \[16\]; it must be \[128\]", {"x": short}),
            ("x has dtype float32; it must be float16 or bfloat16", {"x": single}),
            ("weight has dtype float16; it must be int8", {"weight": x}),
            ("K = 96 and N = 32", {"weight": self.tensor(np.ones((32, 96), "int8"))}),
            ("weight_dtype is 'int2'", {"weight_dtype": "int2"}),
            ("arch is 70; .*convert_arch70", {"arch": 70}),
            ("arch is 61", {"arch": 61}),
            ("group_size is 0", {"group_size": 0}),
        ]:
            self.assert_refused(pattern, ops.weight_only_linear, **(good | change))
        self.assert_refused(
            r"out_grad has shape \[2, 128\]", ops.weight_only_linear_grad, **good, out_grad=x
        )

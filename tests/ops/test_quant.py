import itertools
import unittest

import numpy as np
import paddle
from support import HALVES, PADDLE_3, OpTest, also_on_gpu

from paddle_ext import quant
from paddle_ext.check import reference
from paddle_ext.check.arrays import to_array, to_tensor

FORMATS = list(itertools.product(HALVES, (8, 4), (-1, 64, 128)))


@also_on_gpu
class TestQuantize(OpTest):
    def weight(self, k, n, dtype):
        weight = self.normal((k, n), dtype, spread=0.1)
        weight[:, 3] = 0
        weight[:, 5] = self.normal(k, dtype, spread=2e-7)  # Its float16 scale underflows.
        return weight

    @unittest.skipUnless(PADDLE_3, "Paddle 2.6 rounds its scales another way")
    def test_the_bytes_of_paddles_cpu_quantizer(self):
        for (dtype, bits, group), arch in itertools.product(FORMATS, (70, 80, 90)):
            for k, n in [(64, 256), (192, 48), (128, 288)]:
                weight, options = self.weight(k, n, dtype), (f"weight_only_int{bits}", arch, group)
                ours = quant.weight_quantize(self.tensor(weight), *options)
                paddle.set_device("cpu")
                theirs = paddle.nn.quant.weight_quantize(to_tensor(weight, "cpu"), *options)
                with self.subTest(dtype=dtype, options=options, k=k):
                    self.assert_same_bits(ours[1], theirs[1])
                    self.assert_same_bits(ours[0], theirs[0])

    def test_weights_from_paddles_quantizer_work_as_they_are(self):
        weight = self.normal((128, 64), "float16")
        paddle.set_device("cpu")
        for algo, levels in [("weight_only_int8", 127), ("weight_only_int4", 7)]:
            theirs = paddle.nn.quant.weight_quantize(to_tensor(weight, "cpu"), algo, 80)
            restored = quant.weight_dequantize(*self.tensors(*map(to_array, theirs)), algo)
            error = np.abs(restored.numpy() - weight) / np.abs(weight).max(0)
            self.assertLess(error.max(), 0.5 / levels + 2e-3)

    def test_values_follow_the_rule(self):
        for dtype, bits, group in FORMATS:
            weight, algo = self.normal((192, 48), dtype), f"weight_only_int{bits}"
            packed, scale = quant.weight_quantize(self.tensor(weight), algo, group_size=group)
            wide, limit, size = weight.astype("float32"), 2 ** (bits - 1) - 1, max(group, 0) or 192
            peaks = np.stack([np.abs(wide[k : k + size]).max(0) for k in range(0, 192, size)])
            steps = (peaks / np.float32(limit)).astype(dtype)
            self.assert_same_bits(scale, steps[0] if group < 0 else steps)
            steps = steps.astype("float32")[np.arange(192) // size]
            ratio = (wide / steps).astype("float64")
            levels = np.clip(np.trunc(ratio + np.copysign(0.5, ratio)), -limit, limit) + 0
            restored = quant.weight_dequantize(packed, scale, algo, group_size=group)
            self.assert_same_bits(restored, (levels * steps).astype(dtype))

    def test_every_device_writes_the_same_bytes(self):
        for (dtype, bits, group), arch in itertools.product(FORMATS, (70, None)):
            weight, options = self.weight(192, 80, dtype), (f"weight_only_int{bits}", arch, group)
            here = quant.weight_quantize(self.tensor(weight), *options)
            on_cpu = quant.weight_quantize(to_tensor(weight, "cpu"), *options)
            for result, expected in zip(here, on_cpu, strict=True):
                self.assert_same_bits(result, expected)

    def test_dequantize_every_code(self):
        for (dtype, bits, group), (k, n) in itertools.product(FORMATS, [(64, 16), (320, 1040)]):
            packed = self.rng.integers(-128, 128, (n * bits // 8, k), "int8")
            scale = self.normal(n if group < 0 else (-(-k // group), n), dtype)
            result = quant.weight_dequantize(
                *self.tensors(packed, scale), f"weight_only_int{bits}", group_size=group
            )
            self.assert_same_bits(result, reference.weight_dequantize(packed, scale, bits, group))

    def test_spot_values_of_the_layout(self):
        spots = {(0, 0): (0, 0), (1, 0): (2, 4), (8, 0): (1, 1), (0, 1): (64, 64)}
        spots |= {(64, 0): (128, 256), (77, 5): (715, 853)}
        for (k, n), (byte, nibble) in spots.items():
            weight = np.ones((128, 16), "float16")
            weight[k, n] = -1
            int8 = quant.weight_quantize(self.tensor(weight))[0].numpy().view("uint8").ravel()
            self.assertEqual(np.nonzero(int8 == 1)[0].tolist(), [byte])
            int4 = (
                quant.weight_quantize(self.tensor(weight), "weight_only_int4")[0]
                .numpy()
                .view("uint8")
            )
            self.assertEqual(
                np.nonzero(np.stack([int4 & 15, int4 >> 4], -1).ravel() == 1)[0].tolist(), [nibble]
            )

    def test_round_trip_at_upstreams_size(self):
        weight = self.rng.random((4096, 12288), "float32").astype("float16")
        for algo, tolerance in [("weight_only_int8", 1e-2), ("weight_only_int4", 1e-1)]:
            restored = quant.weight_dequantize(
                *quant.weight_quantize(self.tensor(weight), algo), algo
            )
            self.assertLess(np.abs(restored.numpy() - weight).max(), tolerance)

    def test_arch_70_converts(self):
        weight = self.tensor(self.weight(128, 48, "float16"))
        for algo in ("weight_only_int8", "weight_only_int4"):
            old, new = (quant.weight_quantize(weight, algo, arch)[0] for arch in (70, 80))
            self.assert_same_bits(quant.convert_arch70(old, algo), new)

    def test_nan_reaches_the_scale(self):
        weight = self.normal((64, 16), "float16")
        weight[7, 2] = np.nan
        scale = quant.weight_quantize(self.tensor(weight))[1].numpy()
        self.assertEqual(np.nonzero(np.isnan(scale))[0].tolist(), [2])

    def test_empty(self):
        for k, n in [(0, 16), (64, 0)]:
            packed, scale = quant.weight_quantize(self.tensor(np.zeros((k, n), "float16")))
            self.assertEqual((packed.shape, scale.shape), ([n, k], [n]))
            self.assertEqual(quant.weight_dequantize(packed, scale).shape, [k, n])

    def test_bad_arguments(self):
        for k, n in [(32, 16), (96, 16), (7392, 16), (64, 24)]:
            weight = self.tensor(np.ones((k, n), "float16"))
            self.assert_refused(
                f"K = {k} and N = {n}; the packed layout needs", quant.weight_quantize, weight
            )
        weight, single = self.tensors(np.ones((64, 16), "float16"), np.ones((64, 16), "float32"))
        self.assert_refused(
            "x has dtype float32; it must be float16 or bfloat16", quant.weight_quantize, single
        )
        self.assert_refused("algo is 'llm.int8'", quant.weight_quantize, weight, "llm.int8")
        self.assert_refused("arch is 91", quant.weight_quantize, weight, arch=91)
        self.assert_refused("group_size is 16", quant.weight_quantize, weight, group_size=16)

import itertools

import numpy as np
from support import HALVES, OpTest, also_on_gpu

from paddle_ext import ops
from paddle_ext.check import reference, samples

INT2, INT25 = "weight_only_int2", "weight_only_int2.5"
SIZES = [(1, 64, 1), (2, 128, 256), (3, 192, 67), (1, 448, 1032), (2, 256, 2048)]


def stack(matrices):
    return [None if parts[0] is None else np.stack(parts) for parts in zip(*matrices, strict=True)]


@also_on_gpu
class TestUnzip(OpTest):
    def unzip(self, arrays, method):
        return ops.winx_unzip(*self.tensors(*arrays), method)

    def test_int2_to_the_bit(self):
        for (batch, k, n), dtype in itertools.product(SIZES, HALVES):
            matrices = [samples.int2_weight(self.rng, k, n, dtype) for _ in range(batch)]
            exact = np.stack([reference.unzip_int2(*matrix) for matrix in matrices])
            self.assert_same_bits(self.unzip(stack(matrices), INT2), exact)
            self.assert_same_bits(self.unzip(matrices[0], INT2), exact[0])

    def test_int25_to_the_bit(self):
        for (batch, k, n), dtype in itertools.product(SIZES, HALVES):
            matrices = [samples.int25_weight(self.rng, k, n, dtype) for _ in range(batch)]
            exact = np.stack([reference.unzip_int25(matrix[0], matrix[4]) for matrix in matrices])
            self.assert_same_bits(self.unzip(stack(matrices), INT25), exact)
            self.assert_same_bits(self.unzip(matrices[0], INT25), exact[0])

    def test_nibbles_that_run_on_across_the_batch(self):
        arrays = stack([samples.int2_weight(self.rng, 192, 16, "float16") for _ in range(3)])
        expected = self.unzip(arrays, INT2)
        nibbles = np.stack([arrays[1] >> 4, arrays[1] & 15], 2).reshape(3, 4, 16)[:, :3]
        nibbles = np.pad(nibbles.reshape(9, 16), [(0, 1), (0, 0)])
        arrays[1] = nibbles[0::2] << 4 | nibbles[1::2]
        self.assert_same_bits(self.unzip(arrays, INT2), expected)

    def column(self, byte, code_scale, code_zp, local=0x11, super_scale=1.0):
        """128 decoded rows of one column whose packed bytes are all `byte`."""
        arrays = [np.full((32, 1), byte, "uint8"), np.uint8([[local]])]
        arrays += [np.float32([code_scale]), np.float32([code_zp]), np.float16([super_scale])]
        return self.unzip(arrays, INT2).numpy()[:, 0]

    def test_int2_worked_example(self):
        for byte, row, expected in [
            (0, 0, [-1.2109375, -0.6640625, 1.1328125, 0.3515625]),
            (131, 0, [0, -1.015625, 0.703125, -0.5078125]),
            (255, 0, [1.1328125, 0.5859375, 1.171875, 0.6640625]),
            (131, 64, [0, -0.3046875, 0.2109375, -0.15234375]),
        ]:
            self.assertEqual(
                self.column(byte, 120.5, 1001, 0xA3, 1 / 256)[row : row + 4].tolist(), expected
            )

    def test_codes_come_from_a_fused_multiply_add_and_saturate(self):
        for byte, code_scale, code_zp, code in [
            (5, float.fromhex("0x1.4ec046p+6"), float.fromhex("0x1.ad03e8p+10"), 2134),
            (1, float.fromhex("0x1.ebe1d8p+6"), float.fromhex("0x1.fff0eep+11"), 4218),
            (1, 1, -4, -3),
            (2, 1e20, 0, 2**31 - 1),
            (2, -1e20, 0, -(2**31)),
            (2, np.nan, 0, 0),
        ]:
            levels = [(code >> shift & 63) - 32 for shift in (9, 6, 3, 0)]
            self.assertEqual(self.column(byte, code_scale, code_zp)[:4].tolist(), levels)

    def test_zeros_are_signed_and_float16_overflows(self):
        self.assert_same_bits(self.column(0, 0, 0, local=0)[:1], np.float16([-0.0]))
        self.assertEqual(self.column(0, 0, 0, local=0xFF, super_scale=1000)[0], -np.inf)

    def test_int25_worked_example(self):
        words = np.zeros((10, 1), "uint16")
        words[0], words[9] = 0xB4E1, 0xE00C
        out = self.unzip(
            [words.view("int16"), None, None, None, np.float16([1 / 16])], INT25
        ).numpy()[:, 0]
        self.assertEqual([*out[:7], out[63]], [0.75, 1.5, -1.5, -0.75, 1.5, -3, -2.25, 2.25])

    def test_empty(self):
        for k, n in [(0, 8), (64, 0)]:
            self.assertEqual(
                self.unzip(samples.int2_weight(self.rng, k, n, "float16"), INT2).shape, [k, n]
            )
        arrays = [np.zeros((0, 10, 8), "int16"), None, None, None, np.zeros((0, 8), "float16")]
        self.assertEqual(self.unzip(arrays, INT25).shape, [0, 64, 8])

    def test_bad_arguments(self):
        good = samples.int2_weight(self.rng, 128, 8, "float16")
        for pattern, index, array in [
            ("its rows must be a multiple of 16", 0, good[0][:20]),
            (r"zipped_weight has shape \[8\]", 0, good[0][0]),
            ("local_scale is None; it must be a tensor for weight_only_int2", 1, None),
            (r"local_scale has shape \[2, 8\]; it must be \[1, 8\]", 1, good[0][:2]),
            ("code_scale has dtype float16; it must be float32", 2, good[4]),
            (r"code_zp has shape \[4\]; it must be \[8\]", 3, good[3][:4]),
            ("super_scale is None", 4, None),
            ("super_scale has dtype float32", 4, good[3]),
        ]:
            self.assert_refused(
                pattern, self.unzip, [*good[:index], array, *good[index + 1 :]], INT2
            )
        self.assert_refused(
            "zipped_weight has dtype uint8; it must be int16", self.unzip, good, INT25
        )
        self.assert_refused("quant_method is 'int3'", self.unzip, good, "int3")

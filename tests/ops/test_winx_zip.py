import itertools

import numpy as np
from support import HALVES, MODES, OpTest, also_on_gpu

from paddle_ext import ops, quant
from paddle_ext.check import reference
from paddle_ext.check.arrays import to_array

INT2, INT25 = "weight_only_int2", "weight_only_int2.5"
GAUSSIAN_ERROR = {INT2: 0.105, INT25: 0.096}


def round_trip(weight):
    zipped, local, code_scale, code_zp, scale = quant.winx_zip(weight, INT2)
    return ops.winx_unzip(zipped, local, code_scale, code_zp, scale, INT2)


@also_on_gpu
class TestZip(OpTest):
    def encode(self, weight, method, importance=None):
        tensors = quant.winx_zip(self.tensor(weight), method, importance=self.tensor(importance))
        return [None if tensor is None else to_array(tensor) for tensor in tensors]

    def squared_errors(self, weight, method, importance=None):
        decoded = reference.unzip(*self.encode(weight, method, importance))
        self.assertEqual((decoded.shape, decoded.dtype), (weight.shape, weight.dtype))
        return np.square(decoded.astype("float64") - weight.astype("float64"))

    def relative_error(self, weight, method, axis=None):
        return self.squared_errors(weight, method).mean(axis) / np.square(
            weight.astype("float64")
        ).mean(axis)

    def test_the_error_on_gaussian_weights(self):
        for (method, limit), dtype in itertools.product(GAUSSIAN_ERROR.items(), HALVES):
            self.assertLess(
                self.relative_error(self.normal((2, 960, 35), dtype, spread=0.02), method), limit
            )

    def test_estimates_choose_a_codebook_as_well_as_the_whole_search(self):
        """Any importance turns the estimates off."""
        for weight in (self.rng.normal(size=(4096, 24)), self.rng.standard_t(5, (4096, 24))):
            estimated, searched = (
                self.squared_errors(weight.astype("float16"), INT2, importance).mean()
                for importance in (None, np.ones(4096, "float32"))
            )
            self.assertLess(estimated, 1.005 * searched)

    def test_no_other_byte_is_nearer(self):
        weight = self.normal((128, 5), "float16")
        zipped, local, code_scale, code_zp, scale = self.encode(weight, INT2)

        def errors(codes):
            exact = reference.unzip(codes, local, code_scale, code_zp, scale.astype("float64"))
            return np.square(exact - weight).reshape(32, 4, 5).sum(1)

        least = np.min([errors(np.full_like(zipped, byte)) for byte in range(256)], 0)
        np.testing.assert_allclose(errors(zipped), least, atol=1e-5)

    def test_no_other_word_is_nearer(self):
        weight = self.normal((64, 3), "float16")
        zipped, *_, scale = self.encode(weight, INT25)
        step = (zipped[9].view("uint16") & 0x1FFF) * scale.astype("float64")
        every = (np.arange(2**16)[:, None] >> np.array([13, 11, 9, 6, 4, 2, 0]) & 7) - 4
        for word, n in np.ndindex(9, 3):
            errors = np.square(every * step[n] - weight[7 * word : 7 * word + 7, n]).sum(1)
            self.assertAlmostEqual(errors[zipped.view("uint16")[word, n]], errors.min(), 4)

    def test_every_decoder_agrees_on_the_codes(self):
        _, _, code_scale, code_zp, _ = self.encode(self.normal((64, 40), "float16"), INT2)
        byte = np.arange(256, dtype="float32")[:, None]
        exact = byte.astype("float64") * code_scale + code_zp + 0.5
        np.testing.assert_array_equal(byte * code_scale + code_zp + np.float32(0.5), exact)
        self.assertTrue(exact.min() >= 0 and exact.max() < 2**15)

    def test_columns_of_any_scale(self):
        spreads = {"float16": [3e-6, 1e-5, 1e-4, 1, 1e4], "bfloat16": [1e-36, 1e-20, 1, 1e20, 1e37]}
        for (method, limit), dtype in itertools.product(GAUSSIAN_ERROR.items(), HALVES):
            weight = (self.normal((2048, 5), "float64") * spreads[dtype]).astype(dtype)
            np.testing.assert_array_less(self.relative_error(weight, method, 0), 1.15 * limit)

    def test_zeros_stay_zero_and_the_largest_values_finite(self):
        for method in GAUSSIAN_ERROR:
            weight = self.normal((192, 3), "float16")
            weight[:, 0] = weight[64:128, 1] = 0
            weight[:, 2] = np.sign(weight[:, 2]) * 65504
            errors = self.squared_errors(weight, method)
            self.assertEqual((errors[:, 0].max(), errors[64:128, 1].max()), (0, 0))
            self.assertLess(errors[:, 2].mean(), 0.25 * 65504.0**2)

    def test_an_outlier_spares_the_other_groups(self):
        for method, limit in GAUSSIAN_ERROR.items():
            weight = self.normal((2048, 16), "bfloat16")
            weight[5] = 12
            errors = self.squared_errors(weight, method)
            self.assertLess(errors[64:].mean(), 1.2 * limit)
            self.assertLess(
                errors[:64].mean(), np.square(weight[:64].astype("float64")).mean() / 1.5
            )

    def test_importance_moves_the_error_to_other_rows(self):
        weight = self.normal((512, 16), "float16")
        importance = self.rng.lognormal(0, 2, 512).astype("float32") * np.float32(1e30)
        importance[:64] = 0
        for method in GAUSSIAN_ERROR:
            plain, weighted = (
                self.squared_errors(weight, method, i).mean(1) for i in (None, importance)
            )
            self.assertLess(weighted @ importance, 0.6 * plain @ importance)
            self.assertLess(weighted[:64].mean(), 0.15)

    def test_every_mode(self):
        weight = self.normal((64, 8), "float16")
        expected = round_trip(self.tensor(weight))
        for mode in MODES[1:]:
            self.assert_same_bits(
                self.differentiate(mode, round_trip, [weight], (), None)[0], expected
            )

    def test_nothing(self):
        for shape, method in itertools.product([(0, 8), (64, 0), (0, 64, 8)], GAUSSIAN_ERROR):
            tensors = quant.winx_zip(self.tensor(np.zeros(shape, "float16")), method)
            self.assertEqual(ops.winx_unzip(*tensors, method).shape, list(shape))

    def test_bad_arguments(self):
        good, ones = self.normal((2, 64, 4), "float16"), np.ones(64, "float32")
        for method, bad in itertools.product(GAUSSIAN_ERROR, (np.nan, np.inf, -np.inf)):
            weight, importance = good.copy(), ones.copy()
            weight[1, 9, 2] = importance[7] = bad
            self.assert_refused(r"weight\[1, :, 2\] holds NaN or Inf", self.encode, weight, method)
            self.assert_refused(r"importance\[7\] is", self.encode, good, method, importance)
        self.assert_refused("its K must be a multiple of 64", self.encode, good[:, :32], INT2)
        self.assert_refused("weight has dtype float32", self.encode, good.astype("float32"), INT2)
        self.assert_refused(r"importance has shape \[4\]", self.encode, good, INT2, ones[:4])
        self.assert_refused("quant_method is 'int2'", self.encode, good, "int2")

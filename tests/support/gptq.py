"""Runs the op behind calibration, and checks each of its choices in float64."""

import numpy as np

from paddle_ext._runtime.arrays import to_array
from paddle_ext.ops.calibration import gptq_levels


def assert_right_levels(test, k, n, bits, group_size, zero_point, half="bfloat16"):
    weight, importance = test.normal((k, n)), test.rng.uniform(0.1, 2, k).astype("float32")
    feedback = np.tril(test.normal((k, k), spread=k**-0.5), -1) + np.triu(
        np.full((k, k), np.nan, "float32")
    )
    order = test.rng.permutation(k).astype("int32")
    inputs = test.tensors(weight, feedback, importance, order)
    results = gptq_levels(*inputs, f"int{bits}", group_size, zero_point, half)
    levels, scales, zeros = (to_array(each).astype("float64") for each in results)
    np.testing.assert_array_equal(scales.astype(half).astype("float64"), scales)
    test.assertEqual(zeros.any(), zero_point)
    size, lowest, highest = (
        group_size if group_size > 0 else k,
        -(2 ** (bits - 1)),
        2 ** (bits - 1) - 1,
    )
    steps, offsets = (each.repeat(size, 0)[:k] for each in (scales, zeros))

    def error_with(steps, offsets):
        rounded = (np.clip(np.rint(weight / steps + offsets), lowest, highest) - offsets) * steps
        return np.add.reduceat(importance[:, None] * (rounded - weight) ** 2, range(0, k, size))

    peaks = np.maximum.reduceat(np.abs(weight), range(0, k, size)).repeat(size, 0)[:k]
    test.assertLess(
        error_with(steps, offsets).sum(),
        (0.85 if bits == 4 else 1) * error_with(peaks / highest, 0).sum(),
    )

    errors = (weight - (levels - offsets) * steps)[order]
    wanted = (weight[order] + np.tril(feedback, -1) @ errors) / steps[order] + offsets[order]
    test.assertLessEqual(np.abs(np.clip(wanted, lowest, highest) - levels[order]).max(), 0.501)

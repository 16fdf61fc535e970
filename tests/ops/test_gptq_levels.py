import itertools

import numpy as np
from support import OpTest, also_on_gpu
from support.gptq import assert_right_levels

from paddle_ext.ops.calibration import gptq_levels


@also_on_gpu
class TestLevels(OpTest):
    def test_each_row_gets_the_level_nearest_to_it_and_its_feedback(self):
        sizes = itertools.cycle([(200, 77), (64, 300), (333, 40)])
        for bits, group_size, zero_point in itertools.product((4, 8), (-1, 32, 128), (False, True)):
            with self.subTest(bits=bits, group_size=group_size, zero_point=zero_point):
                assert_right_levels(self, *next(sizes), bits, group_size, zero_point, "float16")

    def arguments(self, weight):
        k = len(weight)
        others = np.zeros((k, k), "float32"), np.ones(k, "float32"), np.arange(k, dtype="int32")
        return self.tensors(weight, *others)

    def test_a_weight_on_the_levels_is_kept_and_one_of_zeros_too(self):
        exact = self.rng.integers(-8, 8, (64, 5))
        exact[0], exact[:, 0] = -8, 0
        weight = (exact * [1, 0.5, -4, 2**-20, 2**20]).astype("float32")
        levels, scales, _ = gptq_levels(*self.arguments(weight), "int4", -1, False, "bfloat16")
        np.testing.assert_array_equal(levels.numpy() * scales.numpy(), weight)

    def test_bad_arguments(self):
        weight, feedback, importance, order = self.arguments(self.normal((4, 3)))
        settings = "int4", -1, False, "bfloat16"
        self.assert_refused(
            r"feedback has shape \[4, 3\]",
            gptq_levels,
            weight,
            weight,
            importance,
            order,
            *settings,
        )
        self.assert_refused(
            "group_size is 0",
            gptq_levels,
            weight,
            feedback,
            importance,
            order,
            "int4",
            0,
            *settings[2:],
        )

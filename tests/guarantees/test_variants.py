"""Launches every GPU kernel once, at ragged edges. tools/sanitize.py runs this file."""

from support import also_as_sm80, also_as_sm86, also_on_gpu
from support.experts import assert_right_gradients
from support.families import FEW_SMS, VARIANTS, of_kind
from support.family_test import FamilyTest, for_each_family, native_calls
from support.gptq import assert_right_levels

from paddle_ext._runtime.loading import native
from paddle_ext.library import A100, H100, Gpu


@also_on_gpu
@also_as_sm80
@also_as_sm86
@for_each_family
class TestVariants(FamilyTest):
    def each_variant(self, kind):
        for case in of_kind(kind, VARIANTS):
            with self.subTest(case=case):
                self.check(case)

    def test_the_gradients_of_the_experts_steps(self):
        assert_right_gradients(self, "weight_only_int4", True)

    def test_calibration(self):
        assert_right_levels(self, 136, 45, 4, 32, True)


class TestTheTable(FamilyTest):
    def test_the_variants_reach_every_kernel(self):
        with native_calls() as calls:
            for case in VARIANTS:
                self.run_case(case, case.inputs(self.rng))
            assert_right_levels(self, 64, 16, 4, -1, False)
        gpus = [H100, A100, Gpu(86, 0, 99 * 1024)]
        gpus = [gpu._replace(sm_count=FEW_SMS) for gpu in gpus]
        reached = {name for call in calls for gpu in gpus for name in call.kernels(gpu)}
        # Only forward ops can be asked for their kernels, and this one is dropout's gradient.
        if any(getattr(case, "dropout", 0) and case.uses_autograd for case in VARIANTS):
            reached.add("adapter, masked update")
        self.assertEqual(reached, set(native().kernel_names()))

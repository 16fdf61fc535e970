"""Launches every GPU kernel once, at ragged edges. tools/sanitize.py runs this file."""

from families import FEW_SMS, VARIANTS
from family_support import FamilyTest, kernel_names, native_calls
from support import also_as_sm80, also_on_gpu

from paddle_ext.report import H100


@also_on_gpu
@also_as_sm80
class TestVariants(FamilyTest):
    def test_every_kernel(self):
        with native_calls() as calls:
            for case in VARIANTS:
                with self.subTest(case=case):
                    self.check(case)
        gpus = [H100._replace(arch=arch, sm_count=FEW_SMS) for arch in (80, 90)]
        reached = {name for call in calls for gpu in gpus for name in call.kernels(gpu)}
        self.assertEqual(reached, kernel_names())

"""Hypothesis draws sizes, dtypes, options and strides, and float64 judges. See --cases."""

from dataclasses import replace

import numpy as np
from hypothesis import assume
from hypothesis import strategies as st
from support import also_as_sm80, also_as_sm86, also_on_gpu
from support.families import FEW_SMS, VARIANTS, of_kind, strategy_for
from support.family_test import FamilyTest, for_each_family, native_calls

from paddle_ext._runtime.loading import native
from paddle_ext.library import H100, local_gpu


def anywhere(kind):
    fields = kind.fields_of("size", "option", "attribute")
    return st.builds(kind, **{name: strategy_for(field) for name, field in fields.items()})


@st.composite
def near_a_variant(draw, kind):
    """Its sizes, nudged, with some options drawn anew. These reach the rarer kernels."""
    case, changes = draw(st.sampled_from(of_kind(kind, VARIANTS)[1:])), {}
    for name, field in kind.fields_of("size").items():
        step = 8 if field["step"] == 1 and getattr(case, name) % 8 == 0 else field["step"]
        changes[name] = max(getattr(case, name) + step * draw(st.integers(-2, 2)), 0)
    for name, field in kind.fields_of("option", "attribute").items():
        changes[name] = draw(st.just(getattr(case, name)) | strategy_for(field))
    return replace(case, **changes)


@also_on_gpu
@also_as_sm80
@also_as_sm86
@for_each_family
class TestRandomInputs(FamilyTest):
    def each_against_float64(self, kind):
        layouts = ["tensor", "shifted", *(["strided", "transposed"] if self.has_builtins else [])]

        def test(case, layout, sm_limit, seed):
            # Autograd fills in an empty out_grad with a built-in.
            empty = any(getattr(case, name) == 0 for name in kind.fields_of("size"))
            assume(self.has_builtins or not (empty and case.uses_autograd))
            self.rng = np.random.default_rng(seed)
            native().limit_sms(sm_limit)
            with native_calls() as calls:
                self.check(case, getattr(self, layout))
            self.cases_run[kind.__name__] += 1
            launches = [name for call in calls for name in call.kernels(local_gpu() or H100)]
            if self.device == "gpu":  # Elsewhere they are only planned, which must not fail either.
                self.kernels_run.update(launches)

        self.search(
            test,
            case=anywhere(kind) | near_a_variant(kind),
            layout=st.sampled_from(layouts),
            sm_limit=st.sampled_from([FEW_SMS, 0] if self.device == "gpu" else [0]),
            seed=st.integers(0, 2**32),
        )

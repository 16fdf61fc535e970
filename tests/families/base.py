"""What a family is, and how its fields are declared."""

from dataclasses import dataclass, field, fields
from typing import ClassVar

import numpy as np
from hypothesis import strategies as st

FEW_SMS = 4
"""`variants` are planned for so few SMs, which lets small cases reach the kernels of large ones."""

family = dataclass(frozen=True, kw_only=True)


def size(typical, most, step=1):
    """A multiple of `step` from 0 to `most`; often whole vectors, or next to a power of two."""
    edges = [2**power + offset for power in range(most.bit_length()) for offset in (-1, 0, 1)]
    steps = st.integers(0, most // step) | st.sampled_from([e for e in edges if e * step <= most])
    draw = steps.map(lambda count: count * step)
    if step == 1 and most > 8:
        draw |= st.integers(1, most // 8).map(lambda count: count * 8)
    return field(default=typical, metadata={"kind": "size", "draw": draw, "step": step})


def option(*values, kind="option"):
    return field(default=values[0], metadata={"kind": kind, "draw": st.sampled_from(values)})


def attribute(*values):
    """An option that `run` hands to the op as it is. It is also tried with bad values."""
    return option(*values, kind="attribute")


class Family:
    uses_autograd = False
    """Such a case cannot be put in a static or CUDA graph."""
    codes: ClassVar = ()
    """Float inputs that only make integers, so that no NaN passes through them."""
    term = 0
    """The size of a sum's terms, where they may cancel in every element of an output at once."""

    def inputs(self, rng):
        """NumPy arrays by name, with None for an absent one."""
        raise NotImplementedError

    def run(self, **tensors):
        """The forward's and the gradient's outputs, in one list. Leaves its inputs unchanged."""
        raise NotImplementedError

    def exact(self, **arrays):
        """The same in float64. Where a NaN spreads here says which outputs depend on an input.

        An output whose definition rounds on the way is a pair: its value, and how far it may move.
        """
        raise NotImplementedError

    @staticmethod
    def variants():
        """Small cases with ragged edges, which between them launch each of the GPU kernels."""
        raise NotImplementedError

    @staticmethod
    def large():
        """(case, size, length, arch): with `size` grown to `length`, a tensor passes 2^32."""
        raise NotImplementedError

    def spread_apart(self, arrays, gap):
        """The inputs as they must read once `gap` rows stand between their two halves."""
        return arrays

    @classmethod
    def fields_of(cls, *kinds):
        return {f.name: f.metadata for f in fields(cls) if f.metadata["kind"] in kinds}


def normal(rng, shape, dtype, mean=0):
    return np.asarray(rng.normal(mean, 1, shape)).astype(dtype)


def factors(rng, dtype, sizes, tf32=False):
    """Draws the operands of products with these sizes.

    Quarters, whose sums are exact in float32 and TF32, stand in where rounding alone could exceed
    the tolerance: in very long sums, and in results so small that all of one may cancel.
    """
    if tf32 or min(sizes) < 16 or max(sizes) > 2**15:
        return lambda *shape: np.asarray(rng.integers(-8, 9, shape) / 4).astype(dtype)
    return lambda *shape: normal(rng, shape, dtype)

"""Knows which live tensors an RMS norm has made, and from what.

A norm saves its input for its own backward. So a later op that would save the norm's output can
save that input in its place, and make the output again (custom_ops/layers/common_steps.h).
"""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

from paddle_ext._runtime.compat import Tensor


class Origin(NamedTuple):
    given: Tensor
    """The norm's input as its caller has it, or with a residual their sum."""
    x: Tensor
    """The same as the op has it, after any cast."""
    scale: Tensor | None
    epsilon: float


_ORIGINS: dict[int, tuple[Any, Origin, int]] = {}


def _version(out: Tensor, origin: Origin) -> int:
    scale = 0 if origin.scale is None else origin.scale.inplace_version
    return out.inplace_version + origin.given.inplace_version + scale


def note(out: Tensor, origin: Origin) -> None:
    """The note lasts as long as `out` does. Paddle 2.6's tensors take no attributes."""
    key, origins = id(out), _ORIGINS
    origins[key] = weakref.ref(out, lambda _: origins.pop(key, None)), origin, _version(out, origin)


def origin_of(out: Tensor) -> Origin | None:
    """None also if any of the tensors has since been changed in place."""
    found = _ORIGINS.get(id(out))
    return found[1] if found and found[2] == _version(out, found[1]) else None

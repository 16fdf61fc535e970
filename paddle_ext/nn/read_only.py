"""The `weight` of a layer that does not store one: computed on demand, and read-only."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import paddle

from paddle_ext._runtime.compat import Tensor, as_subclass, traceable

_READ_ONLY = (
    "weight is computed on demand, so a change to it would be lost; change it before quantize "
    "or add_lora, or after merge_lora"
)


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise AttributeError(_READ_ONLY)


class _ReadOnlyTensor(paddle.Tensor):
    set_value = __setitem__ = _refuse


for _name in dir(paddle.Tensor):
    if _name.endswith("_") and not _name.startswith("_"):  # Paddle's methods that work in place.
        setattr(_ReadOnlyTensor, _name, _refuse)


@traceable
def _read_only(tensor: Tensor) -> Tensor:
    return as_subclass(tensor, _ReadOnlyTensor) if isinstance(tensor, paddle.Tensor) else tensor


def computed_weight(compute: Callable[[Any], Tensor]) -> Any:
    """A property that refuses to be assigned, and whose value refuses to be changed in place."""

    def get(layer: Any) -> Tensor:
        return _read_only(compute(layer))

    return property(get, _refuse, doc=compute.__doc__)

"""Patches a layer that is made of linear layers, such as an MLP, to run them as one op.

It gets a subclass with another `forward`, and nothing else changes. That `forward` looks at the
linear layers in each call, so it follows whatever a tool or a hook does to them later.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NamedTuple

from paddle.nn import Layer

from paddle_ext._runtime import compat, replay
from paddle_ext.models.layers.kinds import class_named


class _Patched:
    _our_forward: ClassVar[Any]
    _their_class: ClassVar[Any]


class Block(NamedTuple):
    source: type[Layer] | str
    """The class whose `forward` we know, or its full name."""
    forward: Callable[..., Any]
    """Takes that `forward`, the layer, and the call's arguments."""
    shown: str
    """What the report says that the layer has become."""
    unsupported_reason: Callable[[Any], str | None] = lambda layer: None


BLOCKS: list[Block] = []
"""An integration adds its own."""


class Replacing:
    """A layer as its own `forward` sees it, with some attributes replaced."""

    def __init__(self, layer: Layer, **replaced: Any) -> None:
        vars(self).update(replaced, _layer=layer)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_layer"], name)


def known_block(layer: Layer) -> Block | None:
    def is_its(block: Block) -> bool:
        cls = class_named(block.source)
        return cls is not None and isinstance(layer, cls) and type(layer).forward is cls.forward

    return next(filter(is_its, BLOCKS), None)


def class_before_patch(layer: Layer) -> type[Layer] | None:
    return layer._their_class if isinstance(layer, _Patched) else None


def _blank(theirs: Any, ours: Callable[..., Any]) -> Layer:
    return object.__new__(_with_forward(theirs, ours))


@functools.cache
def _with_forward(theirs: Any, ours: Callable[..., Any]) -> type[Layer]:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        # It has no closure, which Paddle 2.6's `to_static` would lose.
        if not hasattr(self, "_our_forward"):  # A wrapper has kept this method past `unpatch`.
            return self.forward(*args, **kwargs)
        return self._our_forward(self._their_class.forward, self, *args, **kwargs)

    def reduce(self: Layer, protocol: Any) -> tuple[Any, ...]:
        """pickle cannot find a class that was made at run time, so it makes the class again."""
        return _blank, (theirs, ours), vars(self)

    replay.watch_recompute()
    # Trainers read the signature, and `to_static` would follow `__wrapped__`.
    forward.__signature__ = inspect.signature(theirs.forward)  # type: ignore[attr-defined]
    members = {"forward": forward, "__reduce_ex__": reduce, "__module__": theirs.__module__}
    members |= {"_our_forward": staticmethod(ours), "_their_class": theirs}
    return type(theirs)(theirs.__name__, (theirs, _Patched), members)


def rebind_forwards(layers: Iterable[Layer]) -> None:
    """A wrapper, such as PaddleFormers' `LoRAModel`, may hold its model's `forward` as its own."""
    for layer in layers:
        held: Any = vars(layer).get("forward")
        owner = getattr(held, "__self__", None)
        if (
            isinstance(owner, _Patched)
            and owner is not layer
            and held.__func__ is owner._their_class.forward
        ):
            vars(layer)["forward"] = owner.forward  # type: ignore[attr-defined]


def patch_block(layer: Layer, block: Block) -> str | None:
    """Returns the reason if it cannot."""
    if compat.overrides_forward(layer):
        return f"{type(layer).__name__} has its own forward"
    if not (reason := block.unsupported_reason(layer)):
        theirs: Any = type(layer)
        compat.set_class(layer, _with_forward(theirs, block.forward))
    return reason

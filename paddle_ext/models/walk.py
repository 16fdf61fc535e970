"""Finding layers in a model, putting others in their place, and saying what was done."""

from __future__ import annotations

import fnmatch
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import paddle
from paddle.nn import Layer

from paddle_ext import nn

Patterns = str | Sequence[str]
_HOOKS = ("_forward_pre_hooks", "_forward_post_hooks")


@dataclass
class Report:
    """By layer name: what each became, or why it was left alone."""

    replaced: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = [f"{len(self.replaced)} layers replaced, {len(self.skipped)} skipped"]
        lines += [f"  {name or '(the model)'}: {what}" for name, what in self.replaced.items()]
        lines += [
            f"  {name or '(the model)'}: skipped, {why}" for name, why in self.skipped.items()
        ]
        return "\n".join(lines)


def named_layers(model: Layer) -> Iterator[tuple[str, Layer]]:
    """The model and each layer in it, once."""
    if not isinstance(model, Layer):
        raise TypeError(f"model is a {type(model).__name__}; it must be a paddle.nn.Layer")
    return model.named_sublayers(include_self=True)


def layer_at(model: Layer, name: str) -> Layer | None:
    """By any of its names: a model may hold a layer twice."""
    parts = name.split(".") if name else []
    return functools.reduce(
        lambda layer, key: getattr(layer, "_sub_layers", {}).get(key), parts, model
    )


def matches(name: str, patterns: Patterns) -> bool:
    """A pattern is a shell-style one, for the whole name or for its last parts."""
    patterns = [patterns] if isinstance(patterns, str) else patterns
    return any(
        fnmatch.fnmatchcase(name, p) or fnmatch.fnmatchcase(name, f"*.{p}") for p in patterns
    )


def has_forward_of(layer: Layer, *classes: type) -> bool:
    return "forward" not in vars(layer) and any(type(layer).forward is c.forward for c in classes)  # type: ignore[attr-defined]


def why_not_replaceable(name: str, layer: Layer) -> str | None:
    if not name:
        return "it has no parent to hold its replacement"
    if not has_forward_of(layer, paddle.nn.Linear, nn.Linear, nn.QuantizedLinear):
        return f"{type(layer).__name__} has its own forward"
    if isinstance(layer, paddle.nn.Linear) and "weight" not in layer._parameters:
        return "its weight is computed, as by weight_norm"
    return None


def why_skipped(name: str, layer: Layer, include: Patterns, exclude: Patterns) -> str | None:
    if not matches(name, include) or matches(name, exclude):
        return "the patterns leave it out"
    return why_not_replaceable(name, layer)


def replace(model: Layer, replacements: Mapping[Layer, Layer]) -> None:
    """Everywhere that the model holds an old layer. Its hooks and training mode move to the new."""
    for _, parent in list(named_layers(model)):
        for key, child in parent._sub_layers.items():
            parent._sub_layers[key] = replacements.get(child, child)
    for old, new in replacements.items():
        new.training = old.training
        for hooks in [name for name in vars(old) if name.startswith(_HOOKS)]:
            # A swap, so that the hooks' handles can still remove them.
            vars(new)[hooks], vars(old)[hooks] = vars(old)[hooks], vars(new)[hooks]

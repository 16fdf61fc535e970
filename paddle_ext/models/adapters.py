"""LoRA adapters for a whole model."""

from __future__ import annotations

from paddle.nn import Layer

from paddle_ext._runtime import compat
from paddle_ext.models import freezing, in_place
from paddle_ext.models.kinds import Kind, kind_of
from paddle_ext.models.patterns import Patterns
from paddle_ext.models.report import Report, warn
from paddle_ext.models.walk import choose_linear_layers, join, layers_of_kind, prepare_to_change
from paddle_ext.nn.lora import scaling_for


def _described(rank: int, scaling: float) -> str:
    return f"rank {rank} and alpha {rank * scaling:g}"


def add_lora(
    model: Layer,
    rank: int = 8,
    alpha: float | None = None,
    *,
    include: Patterns = "*",
    exclude: Patterns = (),
) -> Report:
    """Turn float and quantized linear layers into LoRALinear, and freeze all but the adapters."""
    wanted, report = _described(rank, scaling_for(rank, alpha)), Report()
    adapted = layers_of_kind(model, Kind.ADAPTED)
    bases = {id(layer.base) for layer in adapted.values()}
    chosen: dict[str, Layer] = {}
    otherwise: dict[str, str] = {}
    for name, layer in choose_linear_layers("add_lora", model, include, exclude, report).items():
        if kind_of(layer) is Kind.ADAPTED:
            found = _described(layer.lora_a.shape[1], layer.scaling)
            report.skipped[name] = f"it already has an adapter of {found}"
            otherwise |= {name: found} if found != wanted else {}
        elif id(layer) in bases:
            continue
        elif reason := in_place.why_unchangeable(layer, "base", "scaling", "lora_a", "lora_b"):
            report.skipped[name] = reason
        else:
            chosen[name] = layer
    for name in adapted:
        report.skipped.pop(join(name, "base"), None)
    if not chosen and not adapted:
        raise ValueError(
            f"include is {include!r}; it must match one of the model's linear layers, "
            f"and exclude must not. {report}"
        )
    if otherwise:
        name, found = next(iter(otherwise.items()))
        warn(
            f"add_lora: {len(otherwise)} layers already have other adapters, and do not get "
            f"{wanted}; {name or 'the model'} keeps {found}. Call merge_lora first"
        )
    prepare_to_change(model)
    for name, layer in chosen.items():
        in_place.become_adapted(layer, rank, alpha)
        report.replaced[name] = f"LoRA of rank {rank}"
    freezing.freeze_all_but_adapters(model)
    return report


def _why_unmergeable(layer: Layer) -> str | None:
    if in_place.has_own_forward(layer):
        return f"{type(layer).__name__} has its own forward"
    if reason := in_place.why_unchangeable(layer.base):
        return f"its base cannot be merged: {reason}"
    if any(compat.forward_hooks(layer.base)):
        return "its base has hooks, which would be lost"
    return None


def merge_lora(model: Layer) -> Report:
    """Turn each LoRALinear into a float Linear with the update folded in, in place.

    Once no adapter is left, what `add_lora` froze is trainable again.
    """
    adapted, report = layers_of_kind(model, Kind.ADAPTED), Report()
    report.skipped = {n: why for n, layer in adapted.items() if (why := _why_unmergeable(layer))}
    prepare_to_change(model)
    if not report.skipped:
        freezing.thaw(model)
    for name, layer in adapted.items():
        if name not in report.skipped:
            in_place.become_merged(layer)
            report.replaced[name] = "paddle_ext.nn.Linear"
    if report.skipped or not adapted:
        warn(f"merge_lora: {report}" if adapted else "merge_lora: the model has no adapters")
    return report

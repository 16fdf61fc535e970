"""How the tools see a model's experts: as separate linear layers, which are grouped afterwards.

So patterns, reports, calibration and every file have a layer for each expert, under the name
`<experts>.<index>.up_gate_proj` or `.down_proj`, whatever holds them between the tools' calls.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from paddle.nn import Layer, LayerList

from paddle_ext import nn
from paddle_ext._runtime import compat
from paddle_ext.models.layers import originals, parallel, stacks
from paddle_ext.models.layers.kinds import class_named
from paddle_ext.models.layers.report import Report
from paddle_ext.models.layers.walk import FORMER_STACKS, SEPARATED, named_layers
from paddle_ext.nn.plain import is_called_plainly


class ExpertList(NamedTuple):
    """A class of block whose `experts` is a list of MLPs, each with the two layers named above."""

    source: str
    activation: Callable[[Any], str | None]
    unsupported_reason: Callable[[Any], str | None]
    prepare: Callable[[Any], None]
    """Makes the block call its `experts` as one layer, once they are grouped."""


class FloatStacks(NamedTuple):
    """A class that holds `stacks.FLOAT_STACKS`, and is called as `GroupedExperts` is."""

    source: str
    activation: Callable[[Any], str | None]


EXPERT_LISTS: list[ExpertList] = []
FLOAT_STACKS: list[FloatStacks] = []
"""An integration adds its own."""

Wanted = Callable[[str, Layer], bool]
"""Takes the name of a layer that holds stacks, and that layer."""


def _entry_for(layer: Layer, entries: Collection[Any]) -> Any:
    return next((e for e in entries if isinstance(layer, class_named(e.source) or ())), None)


def _float_activation(layer: Layer) -> str | None:
    """None unless the layer is float stacks that separate layers can stand for."""
    entry, held = _entry_for(layer, FLOAT_STACKS), compat.own_parameters(layer)
    if not entry or type(layer).forward is not class_named(entry.source).forward:
        return None
    if list(held) != list(stacks.FLOAT_STACKS.values()) or not is_called_plainly(layer):
        return None
    return (
        None if any(originals.is_trained(layer, key) for key in held) else entry.activation(layer)
    )


def is_stacked(layer: Layer) -> bool:
    return isinstance(layer, nn.GroupedExperts) and bool(layer.quant_configs)


def is_grouped_list(layer: Layer) -> bool:
    return is_stacked(layer) and issubclass(vars(layer).get(stacks.ORIGIN, object), LayerList)


def stacks_of_models(name: str, layer: Layer) -> bool:
    """All but a `GroupedExperts` that a user has made."""
    return not is_stacked(layer) or stacks.ORIGIN in vars(layer)


def packed_stacks(name: str, layer: Layer) -> bool:
    return is_stacked(layer)


def stacks_for_files(name: str, layer: Layer) -> bool:
    """A `GroupedExperts` that a user has made is stored as its own tensors, until it is adapted."""
    return is_stacked(layer) and (stacks.ORIGIN in vars(layer) or bool(layer.adapter_settings))


def stacks_with_layers_in(names: Collection[str]) -> Wanted:
    """Those whose experts are separate layers in a file that has these tensors."""
    owners = {name[:at] for name in names for at in range(len(name)) if name.startswith(".0.", at)}
    owners |= {""} if any(name.startswith("0.") for name in names) else set()
    return lambda name, layer: name in owners or stacks_for_files(name, layer)


class _Found(NamedTuple):
    name: str
    owner: Any
    block: Layer | None
    """The one that routes to a list."""
    is_split: bool
    """By tensor or expert parallelism."""


def _find(model: Layer) -> Iterator[_Found]:
    layers = named_layers(model)
    blocks = {id(m.experts): m for _, m in layers if _entry_for(m, EXPERT_LISTS)}
    has_shards = any(parallel.split_axis(layer) is not None for _, layer in layers)
    for name, layer in layers:
        block = blocks.get(id(layer))
        if block or isinstance(layer, nn.GroupedExperts) or _float_activation(layer):
            yield _Found(name, layer, block, has_shards or parallel.is_split_across_ranks(layer))


def _regroup(found: _Found, before: Any) -> str | None:
    """Returns the reason why quantized experts stay separate layers."""
    _, owner, block, is_split = found
    if not stacks.has_quantized(owner):
        was_float = not block and stacks.ORIGIN in vars(owner) and not stacks.has_adapters(owner)
        if was_float and all(map(compat.has_values, owner.parameters())):
            stacks.stack_floats(owner)
        return None
    entry = block and _entry_for(block, EXPERT_LISTS)
    if is_split:
        return "the model is split across ranks"
    if reason := (entry and entry.unsupported_reason(block)) or stacks.ungroupable_reason(owner):
        return reason
    if before and before != stacks.layouts(owner):
        return "the layer was made for another layout"
    stacks.group(owner, entry.activation(block) if entry else owner.activation)
    if entry:
        entry.prepare(block)
    return None


def _separate(found: _Found, wanted: Wanted) -> bool:
    """Whether the experts are now separate layers that may be grouped."""
    name, owner, _, is_split = found
    activation = _float_activation(owner)
    if not activation and not is_stacked(owner):
        return True
    if not wanted(name, owner) or (activation and is_split):
        return False
    stacks.separate_floats(owner, activation) if activation else stacks.separate_packed(owner)
    return True


@contextlib.contextmanager
def separated(
    model: Layer, wanted: Wanted = packed_stacks, report: Report | None = None
) -> Iterator[None]:
    """Afterwards, quantized experts are grouped where they can be. The report says why not."""
    everything = [found for found in _find(model) if SEPARATED not in vars(found.owner)]

    def regroup(found: _Found, before: Any, had_own_adapters: bool) -> None:
        del vars(found.owner)[SEPARATED]
        if had_own_adapters and stacks.has_adapters(found.owner):
            return  # An optimizer may hold them.
        if (reason := _regroup(found, before)) and report is not None:
            report.skipped[found.name] = f"its experts stay separate layers, as {reason}"
        vars(found.owner).pop(FORMER_STACKS, None)

    with contextlib.ExitStack() as stack:
        for found in everything:
            is_users = is_stacked(found.owner) and stacks.ORIGIN not in vars(found.owner)
            had_own_adapters = stacks.has_adapters(found.owner)
            if _separate(found, wanted):
                vars(found.owner)[SEPARATED] = True
                stack.callback(
                    regroup, found, is_users and stacks.layouts(found.owner), had_own_adapters
                )
        yield


def separate_experts(model: Layer) -> contextlib.AbstractContextManager[None]:
    """Within this block, each `GroupedExperts` is separate layers, with their `state_dict` keys."""
    return separated(model)


def separate_for_good(model: Layer) -> None:
    """For a library that needs a layer for each expert."""
    for _, owner, *_ in list(_find(model)):
        if is_stacked(owner) and stacks.ORIGIN in vars(owner):
            stacks.separate_packed(owner)
            vars(owner).pop(FORMER_STACKS)
            vars(owner)[SEPARATED] = True

"""PEFT's adapters on experts, which transformers 5 holds as two stacked parameters.

PEFT wraps the experts once for each parameter. A is [E * rank, K], with the expert first, and B is
[N, rank * E], with the expert last.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

from paddle.nn import Layer

from paddle_ext._runtime.arrays import Array
from paddle_ext.models.layers.kinds import LINEAR_KINDS, features_of, kind_of
from paddle_ext.models.layers.stacks import FLOAT_STACKS
from paddle_ext.models.layers.walk import join, layer_at

_WRAPPER = ".base_layer"


def owner_of(name: str) -> str:
    """The experts that an adapter of this name may be on."""
    return name.removesuffix(_WRAPPER)


def count_of(model: Layer, name: str) -> int:
    """The number of experts, if the adapter of this name is on a stack; and otherwise 0."""
    first = layer_at(model, join(owner_of(name), "0.down_proj"))
    owner = layer_at(model, owner_of(name))
    return (
        len(list(owner.children())) if owner is not None and kind_of(first) in LINEAR_KINDS else 0
    )


def unstacked(
    model: Layer, name: str, down: Array, up: Array, path: Path
) -> tuple[str, dict[str, tuple[Array, Array]]]:
    """From [K, E * rank] and [rank * E, N]: the parameter's name, and each expert's pair."""
    owner, count, sizes = owner_of(name), count_of(model, name), (len(down), up.shape[1])
    for ours, theirs in FLOAT_STACKS.items():
        layer = layer_at(model, join(owner, f"0.{ours}"))
        if layer is not None and features_of(layer) == sizes and len(up) % count == 0:
            downs = down.reshape(sizes[0], count, -1)
            pairs = {join(owner, f"{e}.{ours}"): (downs[:, e], up[e::count]) for e in range(count)}
            return join(owner, theirs), pairs
    raise ValueError(
        f"{name} in {path} has the shapes {list(down.shape)} and {list(up.shape)}; "
        f"they must be those of a stack of the {count} experts of {owner}"
    )


def targets(names: Iterable[str]) -> list[str]:
    """By these further names, PEFT puts adapters with a layer for each expert onto its stacks."""
    stacked = (re.subn(r"(\bexperts)\.\d+\.", r"\1.", name) for name in names)
    return list(dict.fromkeys(name for name, is_expert in stacked if is_expert))

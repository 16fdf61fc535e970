"""The layers of a PaddleFormers model that are several layers in Hugging Face's.

ERNIE's `qkv_proj`, for one, holds the columns of `q_proj`, `k_proj` and `v_proj`. The model's class
states such joins in the rules by which it loads a checkpoint.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np
from paddle.nn import Layer

from paddle_ext._runtime.arrays import Array
from paddle_ext.models.layers.integrations import Parts
from paddle_ext.models.layers.kinds import LINEAR_KINDS, features_of, kind_of
from paddle_ext.models.layers.walk import join, named_layers
from paddle_ext.paddleformers.compat.rules import loading_rules


def _joins(model: Layer) -> Iterator[tuple[re.Pattern[str], list[str], list[str]]]:
    """For each rule that joins weights: the fused layers' names, their parts' and its options."""
    for rule in loading_rules(model) or ():
        left, _, right = rule.replace(" ", "").partition("->")
        sources, (target, *options) = left.split(","), right.split(",")
        if len(sources) > 1 and target.endswith(".weight"):
            pattern = re.sub(r"\\\$\w+_ID", r"\\d+", re.escape(target.removesuffix(".weight")))
            yield re.compile(pattern), [source.split(".")[-2] for source in sources], options


def _columns(name: str, n: int, options: list[str]) -> list[Array]:
    columns = np.arange(n)
    if "fused_ffn" in options:
        return np.split(columns, 2)
    if "fused_qkv" in options:  # Each group has its query heads, then its key and its value.
        settings = dict(option.split("=") for option in options if "=" in option)
        heads, groups = int(settings["num_heads"]), int(settings["num_key_value_groups"])
        by_head = columns.reshape(groups, heads // groups + 2, -1)
        return [part.ravel() for part in np.split(by_head, [-2, -1], 1)]
    raise ValueError(f"{name} is fused by the rule {options}; it must be fused_qkv or fused_ffn")


def fused_layers(model: Layer) -> dict[str, Parts]:
    """Empty for a model that is not PaddleFormers'."""
    joins, found = list(_joins(model)), {}
    for name, layer in named_layers(model):
        for pattern, parts, options in joins:
            if pattern.fullmatch(name) and kind_of(layer) in LINEAR_KINDS:
                names = [join(name.rpartition(".")[0], part) for part in parts]
                columns = _columns(name, features_of(layer)[1], options)
                found[name] = dict(zip(names, columns, strict=True))
    return found

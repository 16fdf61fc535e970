"""A model as Hugging Face names and lays out its tensors, from which each format starts."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from paddle.nn import Layer

from paddle_ext import nn
from paddle_ext._runtime.arrays import Array, to_array
from paddle_ext.formats import LayerSpec
from paddle_ext.formats.weight_only import Levels
from paddle_ext.models.io.model_files import check_values
from paddle_ext.models.layers.integrations import as_in_pytorch, fused_layers
from paddle_ext.models.layers.kinds import Kind, kind_of
from paddle_ext.models.layers.walk import join, layer_at
from paddle_ext.models.lora.state import plain_state
from paddle_ext.nn.quantized import stored_weight

_KEYS = ("weight", "bias", "e_score_correction_bias")


class Part(NamedTuple):
    """Some columns of a quantized layer."""

    layer: nn.QuantizedLinear
    columns: Array

    @property
    def spec(self) -> LayerSpec:
        whole = self.layer.packed_spec()
        return LayerSpec(whole.config, whole.in_features, len(self.columns), whole.permuted)

    def scales(self) -> Array:
        return to_array(stored_weight(self.layer))[..., self.columns]

    def levels(self) -> Levels:
        """For int8 and int4. There is no padding in them."""
        kind: Any = self.spec.config.format
        levels, *others = kind.to_levels(kind.weight(self.layer.packed()))
        k = self.layer.in_features
        arrays = levels[:k], *(each[: -(-k // kind.rows_per_group(k)) or 1] for each in others)
        return Levels(*(array.take(self.columns, 1) for array in arrays))


class Unfused(NamedTuple):
    config: dict[str, Any]
    layers: dict[str, Part]
    tensors: dict[str, Array]
    """All the others. A tied one is there under its first name alone."""


def unfuse(model: Layer, config: dict[str, Any]) -> Unfused:
    """Adapters are left out."""
    found, fused, seen = Unfused(config, {}, {}), fused_layers(model), set[int]()
    for name, (_, tensor) in plain_state(model).items():
        if id(tensor) in seen:
            continue
        seen.add(id(tensor))
        check_values(name, tensor)
        owner, _, key = name.rpartition(".")
        layer: Any = layer_at(model, owner)
        base = layer.base if kind_of(layer) is Kind.ADAPTED else layer
        if kind_of(base) is Kind.QUANTIZED and key in base.packed():
            parts = fused.get(owner, {owner: np.arange(base.out_features)})
            found.layers.update({part: Part(base, columns) for part, columns in parts.items()})
            continue
        if key not in _KEYS:
            raise ValueError(
                f"the model has the tensor {name}, which a server would pass over; its adapters "
                "and quantized layers must be paddle_ext's, as from load_lora and quantize"
            )
        for part, array in as_in_pytorch(model, owner, key, to_array(tensor), fused).items():
            found.tensors[join(part, key)] = array
    return found


def narrowed(array: Array, half: str) -> Array:
    """A float32 array in 16 bits if that loses nothing, as when it was widened for the CPU."""
    if array.dtype != "float32":
        return array
    with np.errstate(over="ignore"):
        return narrow if np.array_equal(narrow := array.astype(half), array) else array

"""Writes compressed-tensors' `pack-quantized` format, which vLLM, SGLang and transformers load.

docs/serving.md describes it. W = (q - zero) * scale, as in our own int8 and int4.
"""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from paddle_ext._runtime.arrays import Array
from paddle_ext.checkpoint import Spec
from paddle_ext.formats import QuantConfig
from paddle_ext.formats.base import CHUNK
from paddle_ext.formats.weight_only import WeightOnlyFormat
from paddle_ext.models.io.packed_layers import ORIGINS
from paddle_ext.models.io.writing import KIND, Contents, spec_of
from paddle_ext.models.serving.unfusing import Part, Unfused, narrowed

NAME = "compressed-tensors"
_TABLE, _HEAD = "model.embed_tokens", "lm_head"
_EXPERT = re.compile(r".*\.experts\.\d+\.\w+_proj")


class _Scheme(NamedTuple):
    num_bits: int
    group_size: int | None
    symmetric: bool

    def described(self) -> dict[str, Any]:
        strategy = "group" if self.group_size else "channel"
        return self._asdict() | {"type": "int", "strategy": strategy, "dynamic": False}


def check_layer(name: str, config: QuantConfig) -> None:
    if not isinstance(config.format, WeightOnlyFormat):
        raise ValueError(f"{name} is {config}; {NAME} needs int4 or int8")


def _kind(name: str, part: Part) -> Any:
    check_layer(name, (spec := part.spec).config)
    if spec.permuted:
        raise ValueError(f"{name} is in act-order, which {NAME} no longer reads; it must not be")
    kind = spec.config.format
    if kind.group_size > 0 and spec.in_features % min(kind.group_size, CHUNK):
        raise ValueError(
            f"{name} has {spec.in_features} inputs in groups of {kind.group_size}; {NAME} needs "
            "whole groups, so give the layer one scale a channel, or leave it in float"
        )
    return kind


def _schemes(layers: dict[str, Part]) -> dict[str, _Scheme]:
    """A negative scale becomes a positive one with a zero point.

    A server fuses q, k and v, and stacks the experts, and then needs one scheme for them. So if one
    layer gets zero points, all that are otherwise like it do.
    """
    kinds = {name: _kind(name, part) for name, part in layers.items()}
    asymmetric = {
        (kind.bits, kind.group_size)
        for name, kind in kinds.items()
        if kind.has_zero_point or (layers[name].scales() < 0).any()
    }
    # Where a layer's last group of 128 is half full, each of its groups becomes two.
    halved = {n for n, kind in kinds.items() if layers[n].spec.in_features % abs(kind.group_size)}
    halved |= set(filter(_EXPERT.match, layers)) if any(map(_EXPERT.match, halved)) else set()
    schemes = {}
    for name, kind in kinds.items():
        size = min(kind.group_size, CHUNK) if name in halved else kind.group_size
        is_symmetric = (kind.bits, kind.group_size) not in asymmetric
        schemes[name] = _Scheme(kind.bits, size if size > 0 else None, is_symmetric)
    return schemes


def _words(levels: Array, bits: int) -> Array:
    """int32 words along the last axis, of unsigned fields. The first is in the lowest bits."""
    fields = levels.view("uint8") + np.uint8(1 << bits - 1)
    fields = np.pad(fields, [(0, 0), (0, -fields.shape[1] % (32 // bits))])
    octets = fields if bits == 8 else fields[:, 0::2] | fields[:, 1::2] << 4
    return np.ascontiguousarray(octets).view("int32")


def _specs(part: Part, scheme: _Scheme) -> dict[str, Spec]:
    (k, n), bits = part.spec.features, scheme.num_bits
    groups = k // (scheme.group_size or k)
    zeros = {"weight_zero_point": Spec([-(-n * bits // 32), groups], "int32")}
    return ({} if scheme.symmetric else zeros) | {
        "weight_packed": Spec([n, -(-k * bits // 32)], "int32"),
        "weight_scale": Spec([n, groups], part.scales().dtype.name),
        "weight_shape": Spec([2], "int64"),
    }


def _arrays(part: Part, scheme: _Scheme) -> dict[str, Array]:
    kind: Any = part.spec.config.format
    (k, n), bits, weight = part.spec.features, scheme.num_bits, part.levels()
    size = kind.rows_per_group(k)
    levels, scales, zeros = weight.mirrored(weight.scales < 0, size)
    groups = np.arange(0, k, scheme.group_size or k) // size
    return {
        "weight_zero_point": _words(zeros[groups], bits).T,
        "weight_packed": _words(levels.T, bits),
        "weight_scale": scales[groups].T,
        "weight_shape": np.array([n, k], "int64"),
    }


def _targets(model: Unfused, schemes: dict[str, _Scheme]) -> dict[_Scheme, list[str]]:
    if len(found := set(schemes.values())) == 1 and _HEAD not in schemes:
        return {found.pop(): ["Linear"]}  # In a server, the head is not of that class.
    # transformers finds the experts' scheme only by a regular expression that has their name.
    of_experts = {scheme for name, scheme in schemes.items() if _EXPERT.match(name)}
    by_pattern = len(of_experts) == 1 and not any(map(_EXPERT.match, model.tensors))
    targets = defaultdict(list, {of_experts.pop(): [f"re:{_EXPERT.pattern}"]} if by_pattern else {})
    for name, scheme in schemes.items():
        if not (by_pattern and _EXPERT.match(name)):
            targets[scheme].append(name)
    return targets


def _quantization_config(model: Unfused, schemes: dict[str, _Scheme]) -> dict[str, Any]:
    matrices = (
        n for n, array in model.tensors.items() if n.endswith(".weight") and array.ndim == 2
    )
    in_float = {_HEAD, *(name.removesuffix(".weight") for name in matrices)}
    return {
        "quant_method": NAME,
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {
            f"group_{index}": {
                "targets": names,
                "weights": scheme.described(),
            }
            for index, (scheme, names) in enumerate(_targets(model, schemes).items())
        },
        "ignore": sorted(in_float - {_TABLE, *schemes}),
    }


def _dtype(model: Unfused) -> str:
    """That of the embedding before any widening. The scales' dtype wins a tie."""
    table, scales = model.tensors[f"{_TABLE}.weight"], next(iter(model.layers.values())).scales()
    for half in (scales.dtype.name, "bfloat16", "float16"):
        table = narrowed(table, half)
    return table.dtype.name


def convert(model: Unfused) -> tuple[dict[str, Any], Contents]:
    """The config and the weights."""
    schemes, dtype = _schemes(model.layers), _dtype(model)
    tensors = {name: narrowed(array, dtype) for name, array in model.tensors.items()}
    specs = {name: spec_of(array) for name, array in tensors.items()}
    for name, part in model.layers.items():
        specs |= {f"{name}.{key}": spec for key, spec in _specs(part, schemes[name]).items()}

    def arrays() -> Iterator[tuple[str, Array]]:
        yield from tensors.items()
        for name, part in model.layers.items():
            named = {f"{name}.{key}": a for key, a in _arrays(part, schemes[name]).items()}
            yield from ((key, array) for key, array in named.items() if key in specs)

    config = {"torch_dtype": dtype, "quantization_config": _quantization_config(model, schemes)}
    origins = {
        name: {"group_size": part.layer.group_size, "zero_point": part.spec.config.zero_point}
        for name, part in model.layers.items()
    }
    metadata = {"format": "pt", KIND: NAME, ORIGINS: json.dumps(origins)}
    return model.config | config, Contents(specs, arrays(), metadata)

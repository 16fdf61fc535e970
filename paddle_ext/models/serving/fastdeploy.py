"""Writes an ERNIE-4.5 model as a stock FastDeploy server loads it. docs/serving.md has the keys.

Under the method "wint2" the server takes quantized experts: int4 or int8 ones up to some layer, and
2-bit ones after it. Its 2-bit kernel pairs the rows of a weight with its inputs in a shuffled
order, and packed rows cannot be moved. So the inputs move instead. For `down_proj`, those are the
columns of `up_gate_proj`. For `up_gate_proj`, they are the model's hidden features, which take that
order in every tensor that reads or writes them. The model computes the same.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from paddle_ext._runtime.arrays import Array, to_array
from paddle_ext.checkpoint import Spec
from paddle_ext.formats import INT2, INT4, INT8, Format, QuantConfig
from paddle_ext.formats.base import CHUNK
from paddle_ext.formats.expert_layout import row_of_feature
from paddle_ext.formats.weight_only import Levels
from paddle_ext.models.io.writing import KIND, Contents, spec_of
from paddle_ext.models.serving.unfusing import Part, Unfused

NAME = "fastdeploy"
ARCHITECTURES = {"ernie4_5": "Ernie4_5_ForCausalLM", "ernie4_5_moe": "Ernie4_5_MoeForCausalLM"}
_EXPERT = re.compile(r"model\.layers\.(\d+)\.mlp\.experts\.")
_TABLE, _HEAD, _ROUTER = "model.embed_tokens.weight", "lm_head.weight", ".mlp.gate.weight"
_ROUTER_BIAS = ".e_score_correction_bias"


def check_config(config: dict[str, Any], ranks: int) -> None:
    """Refuses what the server would pass over, and a number of ranks that it cannot split into."""
    if (family := config.get("model_type")) not in ARCHITECTURES:
        raise ValueError(f"model_type is {family!r}; {NAME} needs {' or '.join(ARCHITECTURES)}")
    last = config["num_hidden_layers"] - 1
    needed = {"use_bias": False, "hidden_act": "silu", "rope_scaling": None}
    needed |= {"moe_layer_interval": 1, "moe_layer_end_index": last}
    for key, value in needed.items():
        if config.get(key, value) != value:
            raise ValueError(f"{key} is {config[key]!r:.60}; {NAME} needs {value!r}")
    heads, shared = config["num_attention_heads"], config["num_key_value_heads"]
    if heads % ranks or (shared % ranks and ranks % shared) or config["vocab_size"] % ranks:
        raise ValueError(
            f"ranks is {ranks}; it must divide the {heads} heads and the vocabulary of "
            f"{config['vocab_size']}, and divide the {shared} key heads or be a multiple of them"
        )
    widths = {key: config.get(key, 0) for key in ("intermediate_size", "moe_intermediate_size")}
    widths["num_attention_heads * head_dim"] = heads * config["head_dim"]
    steps = dict.fromkeys(widths, CHUNK * ranks) | {"hidden_size": CHUNK, "head_dim": 16}
    for key, step in steps.items():
        if (width := widths[key] if key in widths else config[key]) % step:
            raise ValueError(
                f"{key} is {width}, and ranks is {ranks}; {NAME} needs a multiple of {step}"
            )


def check_layer(name: str, config: QuantConfig, is_expert: bool) -> None:
    if config.format not in (INT8, INT4) and not (is_expert and config.algo == INT2.algo):
        raise ValueError(
            f"{name} is {config}; {NAME} needs int8 or int4 with one scale a channel and no zero "
            "points, or for an expert int2"
        )


def _check_layers(model: Unfused) -> None:
    for name in model.tensors:
        if name.endswith("_proj.weight"):
            raise ValueError(
                f"{name} is in float; {NAME} needs every layer of the blocks quantized, "
                "so call quantize(model) for the rest"
            )
    for name, part in model.layers.items():
        if not name.endswith("_proj") or part.spec.permuted:
            raise ValueError(
                f"{name} is {part.spec}; {NAME} needs the head in float, and no layer in act-order"
            )
        check_layer(name, part.spec.config, is_expert=bool(_EXPERT.match(name)))


class _Formats(NamedTuple):
    half: str
    experts: Format
    """Of the experts up to `last_wide_layer`. The later ones are int2."""
    last_wide_layer: int

    def of(self, name: str) -> Format:
        """int4 levels are int8 levels too."""
        if not (match := _EXPERT.match(name)):
            return INT8
        return self.experts if int(match[1]) <= self.last_wide_layer else INT2

    def described(self, layers: int) -> dict[str, Any]:
        wide = {"quant_type": "wint8" if self.experts is INT8 else "wint4"}
        wide |= {"quant_granularity": "per_channel"}
        two_bit = {"quant_type": "wint2", "quant_granularity": "pp_acc", "quant_group_size": CHUNK}

        def span(first: int, last: int) -> dict[str, Any]:
            return {"quant_start_layer": first, "quant_end_layer": last}

        return {
            "quantization": "wint2",
            "is_quantized": True,
            "dense_quant_type": "wint8",
            "moe_quant_type": "w4w2",
            "moe_quant_config": {
                "moe_w4_quant_config": wide | span(0, self.last_wide_layer),
                "moe_w2_quant_config": two_bit | span(self.last_wide_layer + 1, layers - 1),
            },
        }


def _formats(model: Unfused) -> _Formats:
    if len(halves := {part.scales().dtype.name for part in model.layers.values()}) > 1:
        raise ValueError(f"the layers' scales are {' and '.join(halves)}; {NAME} needs one dtype")
    experts = {
        name: (int(match[1]), part.spec.config.algo)
        for name, part in model.layers.items()
        if (match := _EXPERT.match(name))
    }
    two_bit = (index for index, algo in experts.values() if algo == INT2.algo)
    first_two_bit = min(two_bit, default=model.config["num_hidden_layers"])
    for name, (index, algo) in experts.items():
        if index >= first_two_bit and algo != INT2.algo:
            raise ValueError(
                f"{name} is {algo}; {NAME} needs all experts in int2 from the first layer that "
                f"has such a one, which is {first_two_bit}"
            )
    has_int8 = any(algo == INT8.algo for _, algo in experts.values())
    return _Formats(halves.pop(), INT8 if has_int8 else INT4, first_two_bit - 1)


class _Shard(NamedTuple):
    """One rank's part of a layer, with its rows and its columns in the server's order."""

    part: Part
    rows: Array
    kind: Any

    def arrays(self, half: str) -> dict[str, Array]:
        if self.kind is not INT2:
            levels, *others = self.part.levels()
            return self.kind.from_levels(Levels(levels[self.rows], *others), half)
        weight = INT2.weight(self.part.layer.packed())
        weight = INT2.take_rows(weight, range(self.rows.min(), self.rows.max() + 1))
        weight = INT2.take_columns(weight, self.part.columns)
        return {key: to_array(tensor) for key, tensor in weight._asdict().items()}


def _in_server(name: str) -> str:
    return re.sub(r"^model\.", "ernie.", name)


class _Rank:
    def __init__(self, model: Unfused, formats: _Formats, rank: int, ranks: int) -> None:
        self.model, self.formats, self.rank, self.ranks = model, formats, rank, ranks
        has_two_bit = any(formats.of(name) is INT2 for name in model.layers)
        size = model.config["hidden_size"]
        self.hidden = row_of_feature(size) if has_two_bit else np.arange(size)
        """For each of the server's hidden features, the model's."""

    def _share(self, array: Array, count: int | None = None) -> Array:
        """Of `count` equal parts, by default one a rank. With fewer, ranks hold the same one."""
        count = min(count or self.ranks, self.ranks)
        return np.split(array, count)[self.rank * count // self.ranks]

    def _shards(self) -> Iterator[tuple[str, _Shard]]:
        layers, key_heads = self.model.layers, self.model.config["num_key_value_heads"]
        for name, (layer, columns) in layers.items():
            (owner, _, key), kind = name.rpartition("."), self.formats.of(name)
            rows = self.hidden
            if key in ("o_proj", "down_proj"):
                rows, columns = self._share(np.arange(layer.in_features)), columns[self.hidden]
            elif key == "q_proj":
                shared = (self._share(layers[f"{owner}.{k}_proj"].columns, key_heads) for k in "kv")
                key, columns = "qkv_proj", np.concatenate([self._share(columns), *shared])
            elif key == "gate_proj":
                both = self._share(columns), self._share(layers[f"{owner}.up_proj"].columns)
                key, columns = "up_gate_proj", np.concatenate(both)
                columns = columns[row_of_feature(len(columns))] if kind is INT2 else columns
            else:
                continue
            yield f"{owner}.{key}", _Shard(Part(layer, columns), rows, kind)

    def _float(self, name: str, array: Array) -> Array:
        if name.endswith(_ROUTER_BIAS):
            return array.astype("float32")
        array = (self._share(array) if name in (_TABLE, _HEAD) else array)[..., self.hidden]
        array = array.astype("float32" if name.endswith(_ROUTER) else self.formats.half)
        return array.T if name == _HEAD or name.endswith(_ROUTER) else array

    def contents(self) -> Contents:
        shards, half = (
            {_in_server(name): shard for name, shard in self._shards()},
            self.formats.half,
        )
        floats = {_in_server(name): self._float(name, a) for name, a in self.model.tensors.items()}
        specs = {name: spec_of(array) for name, array in floats.items()}
        for name, (part, rows, kind) in shards.items():
            for key, spec in kind.layout(len(rows), len(part.columns), half).items():
                specs[kind.checkpoint_key(name, key)] = Spec(*spec)

        def arrays() -> Iterator[tuple[str, Array]]:
            yield from floats.items()
            for name, shard in shards.items():
                for key, array in shard.arrays(half).items():
                    yield shard.kind.checkpoint_key(name, key), array

        return Contents(specs, arrays(), {"format": "np", KIND: NAME})


def convert(model: Unfused, ranks: int) -> tuple[dict[str, Any], list[Contents]]:
    """The config, and each rank's weights. The model's config must have passed `check_config`."""
    _check_layers(model)
    formats, config = _formats(model), dict(model.config)
    del config["torch_dtype"]  # With that key, the server takes the folder for PyTorch's.
    config["dtype"], config["architectures"] = formats.half, [ARCHITECTURES[config["model_type"]]]
    config["quantization_config"] = formats.described(config["num_hidden_layers"])
    if "moe_num_experts" in config:
        config["moe_use_aux_free"] = True  # The server then reads the routers' biases.
    return config, [_Rank(model, formats, rank, ranks).contents() for rank in range(ranks)]

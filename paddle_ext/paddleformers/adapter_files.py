"""The folders of PaddleFormers' `LoRAModel`. They have the live model's names and layouts."""

from __future__ import annotations

import math
import re
from pathlib import Path

import numpy as np
from paddle.nn import Layer

from paddle_ext.checkpoint import Checkpoint, read_json
from paddle_ext.models.io.folders import Folder
from paddle_ext.models.io.model_files import checked_scaling
from paddle_ext.models.io.writing import KIND, Contents
from paddle_ext.models.layers.kinds import PLAIN, Kind, role_of
from paddle_ext.models.layers.walk import layers_of_kind
from paddle_ext.models.lora.state import (
    Adapter,
    Tuning,
    name_or_path,
    read_pair,
    statistics,
)
from paddle_ext.nn.quantized import float_dtype

CONFIG, _KIND = "lora_config.json", "PaddleFormers adapter"
_INDEX, _WEIGHTS = "peft_model.safetensors.index.json", "peft_model-00001-of-00001.safetensors"
_DOWN, _UP = ".lora_A", ".lora_B"
_LACKED = ["loraga", "do_qat", "enable_lora_list"]
_LACKED += ["pissa", "lora_use_mixer", "use_mora", "lorapro", "nola"]  # In earlier releases.


def read(model: Layer, folder: Path) -> Tuning:
    config, pickle = read_json(folder / CONFIG), folder / "lora_model_state.pdparams"
    for key in filter(config.get, _LACKED):
        raise ValueError(
            f"{folder / CONFIG} has {key} {config[key]!r:.60}, which we lack; it must be off"
        )
    is_pickle = pickle.exists() and not (folder / _INDEX).exists()
    file = Checkpoint(pickle if is_pickle else folder / _INDEX)  # It says why not a pickle.
    tuning, rest = Tuning(), set(file.specs)
    for name in (key.removesuffix(_DOWN) for key in file.specs if key.endswith(_DOWN)):
        down, up = read_pair(file, name + _DOWN, name + _UP, False)
        if (rank := config.get("r", 8)) != len(up):
            raise ValueError(
                f"{name} in {file.path} has rank {len(up)}; it must be {rank!r}, as {CONFIG} says"
            )
        alpha = checked_scaling(config.get("lora_alpha", 8), name, file.path)
        scaling = alpha / (math.sqrt(rank) if config.get("rslora") else rank)
        tuning.adapters[name] = Adapter(down, up, scaling)
        rest -= {name + _DOWN, name + _UP}
    if not tuning.adapters:
        raise ValueError(f"{file.path} has no tensor named *{_DOWN}; it must hold LoRA adapters")
    tuning.tensors = {name: file.read(name) for name in sorted(rest)}
    return tuning


def write(model: Layer, tuning: Tuning, folder: Path) -> None:
    """The config has one rank and one alpha. So we pad with zeros, and scale B where needed."""
    layers = layers_of_kind(model, Kind.ADAPTED)
    for name, layer in layers.items():
        role = role_of(type(layer))
        if not name or (role is not PLAIN and role.split_axis is None):
            raise ValueError(
                f"{name or 'the model itself'} has an adapter, and PaddleFormers cannot give one "
                "to such a layer; use the format 'peft'"
            )
    for name in statistics(model):
        raise ValueError(f"the model has {name}, and PaddleFormers saves no batch norm statistics")
    rank = max(adapter.rank for adapter in tuning.adapters.values())
    scaling = max((adapter.scaling for adapter in tuning.adapters.values()), key=abs) or 1.0
    dtype, arrays = float_dtype(next(iter(layers.values())).base), dict(tuning.tensors)
    for name, adapter in tuning.adapters.items():
        extra, up = (0, rank - adapter.rank), adapter.up * (adapter.scaling / scaling)
        arrays[name + _DOWN] = np.pad(adapter.down, [(0, 0), extra]).astype(dtype)
        arrays[name + _UP] = np.pad(up, [extra, (0, 0)]).astype(dtype)
    config = {
        "r": rank,
        "lora_alpha": scaling * rank,
        "target_modules": list(map(re.escape, tuning.adapters)),
        "trainable_modules": list(map(re.escape, tuning.tensors)) or None,
        "dtype": dtype,
        "base_model_name_or_path": name_or_path(model),
    }
    index = {
        "metadata": {"total_size": sum(array.nbytes for array in arrays.values())},
        "weight_map": dict.fromkeys(arrays, _WEIGHTS),
    }
    contents = Contents.of(arrays, {"format": "np", KIND: _KIND})
    Folder(folder, _WEIGHTS, _KIND, {CONFIG: config, _INDEX: index}, True).write(contents)

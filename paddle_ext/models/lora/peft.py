"""PEFT's adapter folders. They have PyTorch's layouts, and Hugging Face's layer names."""

from __future__ import annotations

import math
import re
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from paddle.nn import Layer

from paddle_ext._runtime import compat
from paddle_ext._runtime.arrays import Array, to_array, to_tensor
from paddle_ext.checkpoint import Checkpoint, read_json
from paddle_ext.models.io.folders import Folder
from paddle_ext.models.io.model_files import checked_scaling
from paddle_ext.models.io.writing import KIND, Contents
from paddle_ext.models.layers import experts
from paddle_ext.models.layers.integrations import (
    Parts,
    as_in_pytorch,
    fused_layers,
    is_transposed_in_pytorch,
)
from paddle_ext.models.layers.kinds import Kind, features_of, kind_of
from paddle_ext.models.layers.walk import join, layer_at, named_layers
from paddle_ext.models.lora import peft_stacks
from paddle_ext.models.lora.peft_config import by_layer, check_options
from paddle_ext.models.lora.state import (
    Adapter,
    Tuning,
    name_or_path,
    plain_state,
    read_pair,
)
from paddle_ext.nn.quantized import quantize_weight

CONFIG, _WEIGHTS, _PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."
_DOWN, _UP, _KIND = ".lora_A.weight", ".lora_B.weight", "PEFT adapter"
_TORCH_NAMES = {"_mean": "running_mean", "_variance": "running_var"}
_PADDLE_NAMES = {theirs: ours for ours, theirs in _TORCH_NAMES.items()}
_STEP_COUNT = "num_batches_tracked"
_CALIBRATED_ERROR = 2  # Calibration moves a weight up to this many times as far as rounding does.


def _read_adapters(
    model: Layer, file: Checkpoint, config: dict[str, Any], names: list[str]
) -> dict[str, Adapter]:
    path, adapters, targets = file.path.with_name(CONFIG), {}, {}
    for name in names:
        pair = read_pair(file, _PREFIX + name + _DOWN, _PREFIX + name + _UP, True)
        is_stack = peft_stacks.count_of(model, name)
        key, pairs = (
            peft_stacks.unstacked(model, name, *pair, file.path)
            if is_stack
            else (name, {name: pair})
        )
        targets[key] = pairs
    ranks = by_layer(config, "r", "rank_pattern", list(targets), path)
    alphas = by_layer(config, "lora_alpha", "alpha_pattern", list(targets), path)
    for key, rank in ranks.items():
        for name, (down, up) in targets[key].items():
            if rank != len(up):
                raise ValueError(
                    f"{key} in {file.path} has rank {len(up)}; "
                    f"it must be {rank!r}, as {CONFIG} says"
                )
            divisor = math.sqrt(rank) if config.get("use_rslora") else rank
            adapters[name] = Adapter(down, up, checked_scaling(alphas[key], key, path) / divisor)
    return adapters


def _saved_tensors(keys: list[str]) -> dict[str, tuple[str, bool]]:
    """By each tensor's name in the model: its key, and whether PEFT kept it frozen.

    Older releases save a trained module under `modules_to_save`, beside its `original_module`. The
    frozen weight of an adapted embedding or head is under `base_layer`.
    """
    found = {}
    for key in sorted(keys, key=lambda k: (".modules_to_save." in k) - (".original_module." in k)):
        name = re.sub(r"\.(modules_to_save(\.default)?|original_module|base_layer)\.", ".", key)
        is_frozen = ".original_module." in key or ".base_layer." in key
        found[name.removeprefix(_PREFIX)] = key, is_frozen
    return found


def _check_frozen_weight(layer: Any, array: Array, key: str, path: Path) -> None:
    """A quantized layer cannot take the weight, so it must have been made from that very one."""
    base, weight = (
        layer.base if kind_of(layer) is Kind.ADAPTED else layer,
        array.T.astype("float32"),
    )
    if kind_of(base) is Kind.QUANTIZED and weight.shape == features_of(base):
        rounded = quantize_weight(to_tensor(weight, "cpu"), base.quant_config)
        ours, least = (np.linalg.norm(to_array(m.dequantized()) - weight) for m in (base, rounded))
        if ours <= _CALIBRATED_ERROR * least:
            return
    raise ValueError(
        f"{key} in {path} is not the weight of the model's layer, "
        "which must stay in float to take it"
    )


def _check_columns(array: Array, columns: Array, name: str, path: Path) -> None:
    if array.shape[-1:] != columns.shape:
        raise ValueError(
            f"{name} in {path} has {array.shape[-1]} outputs; the model needs {len(columns)}"
        )


def _joined(adapters: dict[str, Adapter], parts: Parts, path: Path) -> Adapter:
    """One adapter that does the work of the parts'. Its rank is the sum over the distinct A."""
    scalings = {adapter.scaling for adapter in adapters.values()}
    scaling, n = scalings.pop() if len(scalings) == 1 else 1.0, sum(map(len, parts.values()))
    blocks: dict[bytes, tuple[Array, Array]] = {}
    for name, (down, up, own) in adapters.items():
        _check_columns(up, parts[name], name, path)
        down = down.astype("float32")
        block = blocks.setdefault(down.tobytes(), (down, np.zeros((len(up), n), "float32")))
        block[1][:, parts[name]] = up.astype("float32") * (1 if own == scaling else own)
    downs, ups = zip(*blocks.values(), strict=True)
    if len({len(down) for down in downs}) > 1:
        raise ValueError(f"{' and '.join(adapters)} in {path} must have one number of inputs")
    return Adapter(np.concatenate(downs, 1), np.concatenate(ups), scaling)


def _read_tensors(
    model: Layer, file: Checkpoint, config: dict[str, Any], keys: list[str], fused: dict[str, Parts]
) -> Tuning:
    tuning, state = Tuning(), plain_state(model)
    homes = {part: (name, columns) for name in fused for part, columns in fused[name].items()}
    for saved, (whole, is_frozen) in _saved_tensors(keys).items():
        owner, _, key = saved.rpartition(".")
        home, columns = homes.get(owner, (owner, None))
        name = join(home, _PADDLE_NAMES.get(key, key))
        if key == _STEP_COUNT:
            continue
        array = file.read(whole)
        if is_frozen and name not in state and (layer := layer_at(model, home)) is not None:
            _check_frozen_weight(layer, array, whole, file.path)
            continue
        if is_transposed_in_pytorch(model, name, array):
            if config.get("fan_in_fan_out") and array.shape[0] == array.shape[1]:
                raise ValueError(
                    f"{whole} in {file.path} is square, and with fan_in_fan_out it may lie either "
                    "way round; merge that adapter in PEFT"
                )
            array = array.T
        if columns is not None and name in state:
            _check_columns(array, columns, whole, file.path)
            part, array = array, tuning.tensors.get(name, to_array(state[name][1]).copy())
            array[..., columns] = part
        tuning.tensors[name] = array
        tuning.frozen |= {name} if is_frozen else set()
    if not config.get("ensure_weight_tying"):
        # PEFT trains a copy of a module, so a layer that was tied to it keeps the old values.
        copied = {id(state[n][1]) for n in tuning.tensors.keys() & state.keys() - tuning.frozen}
        for name, (_, tensor) in state.items():
            if id(tensor) in copied and name not in tuning.tensors:
                tuning.tensors[name] = to_array(tensor)
                tuning.frozen.add(name)
    return tuning


def read(model: Layer, folder: Path) -> Tuning:
    config, pickle = read_json(folder / CONFIG), folder / "adapter_model.bin"
    check_options(config, folder / CONFIG)
    is_pickle = pickle.exists() and not (folder / _WEIGHTS).exists()
    file = Checkpoint(pickle if is_pickle else folder / _WEIGHTS)  # It says why not a pickle.
    for key in file.specs:
        if not key.startswith(_PREFIX):
            raise ValueError(f"{file.path} has the tensor {key}; it must start with {_PREFIX}")
        if "lora_embedding" in key:
            raise ValueError(f"{file.path} has {key}; only linear layers may have adapters")
    names = [key[len(_PREFIX) : -len(_DOWN)] for key in file.specs if key.endswith(_DOWN)]
    if not names:
        raise ValueError(f"{file.path} has no tensor named *{_DOWN}; it must hold LoRA adapters")
    rest = file.specs.keys() - {_PREFIX + name + end for name in names for end in (_DOWN, _UP)}
    first_layers = [join(peft_stacks.owner_of(name), "0.") for name in names]
    with experts.separated(model, experts.stacks_with_layers_in([*names, *first_layers])):
        fused = fused_layers(model)
        tuning = _read_tensors(model, file, config, sorted(rest), fused)
        tuning.adapters = _read_adapters(model, file, config, names)
    for name, parts in fused.items():
        if found := {part: tuning.adapters.pop(part) for part in parts if part in tuning.adapters}:
            tuning.adapters[name] = _joined(found, parts, file.path)
    return tuning


def _modules_to_save(model: Layer, tuning: Tuning, fused: dict[str, Parts]) -> dict[str, Array]:
    """PEFT saves whole layers."""
    arrays = {}
    for owner in dict.fromkeys(name.rpartition(".")[0] for name in tuning.tensors):
        layer = layer_at(model, owner)
        assert layer is not None
        if compat.own_sublayers(layer) or kind_of(layer) is Kind.QUANTIZED:
            raise ValueError(
                f"{owner or 'the model'} has a trainable parameter, and PEFT saves only whole "
                "layers; it must be a float layer without an adapter or other sublayers"
            )
        for key, tensor in layer.state_dict().items():
            for part, array in as_in_pytorch(model, owner, key, to_array(tensor), fused).items():
                arrays[join(part, _TORCH_NAMES.get(key, key))] = array
        if compat.running_statistics(layer):
            arrays[join(owner, _STEP_COUNT)] = np.zeros((), "int64")
    return arrays


def _targets(model: Layer, names: list[str]) -> list[str] | str:
    """A name in a list also matches a longer name's end. Only a regular expression does not."""
    others = {name for name, _ in named_layers(model)} - set(names)
    is_ambiguous = any(other.endswith(tuple(f".{name}" for name in names)) for other in others)
    return "|".join(map(re.escape, names)) if is_ambiguous else names


def _with_exceptions(key: str, patterns: str, values: dict[str, Any]) -> dict[str, Any]:
    usual = Counter(values.values()).most_common(1)[0][0]
    others = {f"^{re.escape(name)}": value for name, value in values.items() if value != usual}
    return {key: usual, patterns: others}


def files(model: Layer, tuning: Tuning) -> dict[str, Any]:
    """The config and the weights, by their files' names."""
    if "" in tuning.adapters:
        raise ValueError("model is itself the adapted layer; for PEFT it must contain that layer")
    fused = fused_layers(model)
    adapters = {
        part: adapter._replace(up=adapter.up[:, columns])
        for name, adapter in tuning.adapters.items()
        for part, columns in fused.get(name, {name: slice(None)}).items()
    }
    arrays = _modules_to_save(model, tuning, fused)
    alphas = {name: round(a.scaling * a.rank, 12) for name, a in adapters.items()}
    alphas = {name: int(alpha) if alpha % 1 == 0 else alpha for name, alpha in alphas.items()}
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if type(model).__name__.endswith("ForCausalLM") else None,
        "base_model_name_or_path": name_or_path(model),
        "target_modules": _targets(model, [*adapters, *peft_stacks.targets(adapters)]),
        "modules_to_save": sorted({name.rpartition(".")[0] for name in arrays}) or None,
        **_with_exceptions("r", "rank_pattern", {name: a.rank for name, a in adapters.items()}),
        **_with_exceptions("lora_alpha", "alpha_pattern", alphas),
    }
    for name, adapter in adapters.items():
        arrays |= {name + _DOWN: adapter.down.T, name + _UP: adapter.up.T}
    contents = Contents.of(
        {_PREFIX + n: a for n, a in arrays.items()}, {"format": "pt", KIND: _KIND}
    )
    return {CONFIG: config, _WEIGHTS: contents}


def write(model: Layer, tuning: Tuning, folder: Path) -> None:
    found = files(model, tuning)
    Folder(folder, _WEIGHTS, _KIND, {CONFIG: found[CONFIG]}, True).write(found[_WEIGHTS])

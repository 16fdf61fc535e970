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
from paddle_ext._runtime.arrays import Array, to_array
from paddle_ext.checkpoint import Checkpoint, read_json
from paddle_ext.models.io.model_files import checked_scaling
from paddle_ext.models.io.writing import KIND, Contents, Folder
from paddle_ext.models.layers.integrations import INTEGRATIONS, Parts, fused_layers
from paddle_ext.models.layers.kinds import Kind, is_transposed, kind_of
from paddle_ext.models.layers.report import warn
from paddle_ext.models.layers.walk import join, layer_at, named_layers
from paddle_ext.models.lora.state import (
    Adapter,
    Tuning,
    name_or_path,
    plain_state,
    read_pair,
)

CONFIG, _WEIGHTS, _PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."
_DOWN, _UP, _KIND = ".lora_A.weight", ".lora_B.weight", "PEFT adapter"
_TORCH_NAMES = {"_mean": "running_mean", "_variance": "running_var"}
_PADDLE_NAMES = {theirs: ours for ours, theirs in _TORCH_NAMES.items()}
_STEP_COUNT = "num_batches_tracked"

# With any of these, an adapter computes something else than x @ A @ B * scaling.
_LACKED = ["use_dora", "lora_bias", "use_qalora", "use_bdlora", "target_parameters"]
_LACKED += ["layer_replication", "trainable_token_indices", "alora_invocation_tokens"]
_LACKED += ["arrow_config", "kasa_config", "monteclora_config", "megatron_config"]
# The other ways to start an adapter change the base weights, and PEFT repeats that when it loads.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_UNDERSTOOD = {"r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "lora_dropout"}
_UNDERSTOOD |= {"peft_type", "peft_version", "task_type", "auto_mapping", "inference_mode"}
_UNDERSTOOD |= {"base_model_name_or_path", "revision", "target_modules", "exclude_modules"}
_UNDERSTOOD |= {"layers_to_transform", "layers_pattern", "modules_to_save", "ensure_weight_tying"}
_UNDERSTOOD |= {"bias", "fan_in_fan_out", "init_lora_weights", "eva_config", "megatron_core"}
_UNDERSTOOD |= {"qalora_group_size", "velora_config"}


def _check_options(config: dict[str, Any], path: Path) -> None:
    allowed: dict[str, Any] = {"peft_type": ("LORA",), "bias": ("none",)}
    allowed["init_lora_weights"] = _PLAIN_STARTS
    for key, value in config.items():
        if value not in allowed[key] if key in allowed else value and key in _LACKED:
            needed = " or ".join(map(repr, allowed.get(key, []))) or "off"
            raise ValueError(f"{path} has {key} {value!r:.60}, which we lack; it must be {needed}")
    if unknown := sorted(k for k, v in config.items() if v and k not in _UNDERSTOOD):
        warn(f"{path} sets {', '.join(unknown)}, which we do not know, and ignore")


def _setting(config: dict[str, Any], key: str, patterns: str, name: str, path: Path) -> Any:
    """The first pattern that matches the name, or its last parts, overrides `key`."""
    try:
        for pattern, value in (config.get(patterns) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", name):
                return value
    except (re.error, AttributeError) as error:
        raise ValueError(f"{patterns} in {path} must map patterns to numbers ({error})") from None
    return config.get(key, 8)


def _read_adapter(file: Checkpoint, config: dict[str, Any], name: str) -> Adapter:
    down, up = read_pair(file, _PREFIX + name + _DOWN, _PREFIX + name + _UP, True)
    rank = _setting(config, "r", "rank_pattern", name, file.path)
    if rank != down.shape[1]:
        raise ValueError(
            f"{name} in {file.path} has rank {down.shape[1]}; it must be {rank!r}, as {CONFIG} says"
        )
    alpha = checked_scaling(
        _setting(config, "lora_alpha", "alpha_pattern", name, file.path), name, file.path
    )
    return Adapter(down, up, alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))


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


def _is_transposed_in_pytorch(model: Layer, name: str, array: Array) -> bool:
    """Whether PyTorch holds the model's tensor transposed."""
    owner, _, key = name.rpartition(".")
    layer = layer_at(model, owner)
    if key != "weight" or array.ndim != 2:
        return False
    if kind_of(layer) in (Kind.LINEAR, Kind.ADAPTED):
        return not is_transposed(layer)
    return any(each.is_transposed_in_pytorch(model, owner) for each in INTEGRATIONS)


def _read_tensors(
    model: Layer, file: Checkpoint, config: dict[str, Any], keys: list[str], fused: dict[str, Parts]
) -> Tuning:
    tuning, state = Tuning(), plain_state(model)
    homes = {part: (name, columns) for name in fused for part, columns in fused[name].items()}
    for whole in keys:
        owner, _, key = whole.removeprefix(_PREFIX).rpartition(".")
        # PEFT also saves the frozen weight of an adapted embedding or head.
        is_frozen, owner = owner.endswith(".base_layer"), owner.removesuffix(".base_layer")
        home, columns = homes.get(owner, (owner, None))
        name = join(home, _PADDLE_NAMES.get(key, key))
        if key == _STEP_COUNT:
            continue
        if is_frozen and name not in state and layer_at(model, home) is not None:
            warn(f"{whole} in {file.path} is not loaded, as the model holds that layer quantized")
            continue
        array = file.read(whole)
        if _is_transposed_in_pytorch(model, name, array):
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
    _check_options(config, folder / CONFIG)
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
    fused = fused_layers(model)
    tuning = _read_tensors(model, file, config, sorted(rest), fused)
    tuning.adapters = {name: _read_adapter(file, config, name) for name in names}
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
            whole = to_array(tensor)
            turn = _is_transposed_in_pytorch(model, join(owner, key), whole)
            for part, columns in fused.get(owner, {owner: None}).items():
                array = whole if columns is None else whole[..., columns]
                arrays[join(part, _TORCH_NAMES.get(key, key))] = array.T if turn else array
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


def write(model: Layer, tuning: Tuning, folder: Path) -> None:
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
        "target_modules": _targets(model, list(adapters)),
        "modules_to_save": sorted({name.rpartition(".")[0] for name in arrays}) or None,
        **_with_exceptions("r", "rank_pattern", {name: a.rank for name, a in adapters.items()}),
        **_with_exceptions("lora_alpha", "alpha_pattern", alphas),
    }
    for name, adapter in adapters.items():
        arrays |= {name + _DOWN: adapter.down.T, name + _UP: adapter.up.T}
    contents = Contents.of(
        {_PREFIX + n: a for n, a in arrays.items()}, {"format": "pt", KIND: _KIND}
    )
    Folder(folder, _WEIGHTS, _KIND, {CONFIG: config}, True).write(contents)

"""Saves a quantized PaddleFormers model as a folder that a server loads."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from paddle.nn import Layer

from paddle_ext.models.io.folders import Folder
from paddle_ext.models.layers.report import warn
from paddle_ext.models.layers.walk import adapted_layers
from paddle_ext.models.lora import peft
from paddle_ext.models.lora.state import Tuning, tuning_of
from paddle_ext.models.serving import compressed_tensors, fastdeploy
from paddle_ext.models.serving.unfusing import unfuse
from paddle_ext.paddleformers.configs import FAMILIES
from paddle_ext.paddleformers.corrections import loaded_from
from paddle_ext.paddleformers.folders import (
    ADAPTER,
    config_files,
    config_files_of,
    refuse_other_checkpoints,
    tokenizer_files,
)

OURS, _WEIGHTS = "paddle_ext", "model.safetensors"
FORMATS = (OURS, compressed_tensors.NAME, fastdeploy.NAME)
# PaddleFormers can route in other ways, and neither transformers nor a server would follow it.
_ROUTING = {"scoring_func": "softmax", "moe_group_experts": False}
_ROUTING |= {"moe_norm_gate_logits": True, "moe_use_aux_free": True}


def check_format(format: str, ranks: int) -> None:
    if format not in FORMATS:
        raise ValueError(f"format is {format!r}; it must be {' or '.join(map(repr, FORMATS))}")
    if type(ranks) is not int or ranks < 1 or (ranks > 1 and format != fastdeploy.NAME):
        raise ValueError(
            f"ranks is {ranks!r}; it must be 1, or with the format {fastdeploy.NAME!r} a larger int"
        )


def check_config(config: Any, format: str, ranks: int) -> None:
    """Refuses a PaddleFormers config whose model the format lacks."""
    if config.model_type not in FAMILIES:
        raise ValueError(
            f"model_type is {config.model_type!r}; for {format} it must be {' or '.join(FAMILIES)}"
        )
    for key, value in _ROUTING.items() if config.model_type == "ernie4_5_moe" else ():
        if config.get(key, value) != value:
            raise ValueError(f"{key} is {config.get(key)!r}; {format} needs {value!r}")
    if format == fastdeploy.NAME:
        fastdeploy.check_config(json.loads(config_files(config)["config.json"]), ranks)


def _adapter_files(model: Layer, folder: Path, format: str) -> dict[str, Any]:
    """Other parameters that were trained are in the model's own file, where a server reads them."""
    if not adapted_layers(model):
        return {}
    if format == fastdeploy.NAME:
        raise ValueError(
            f"model has adapters, which {format} cannot hold; "
            "call merge_lora(model, requantize=True, calibration=batches) first"
        )
    files = peft.files(model, Tuning(tuning_of(model).adapters))
    files[peft.CONFIG]["base_model_name_or_path"] = str(folder)
    return {f"{ADAPTER}/{name}": data for name, data in files.items()}


def _weight_files(ranks: int) -> list[str]:
    return [f"rank{rank}/{_WEIGHTS}" for rank in range(ranks)] if ranks > 1 else [_WEIGHTS]


def folder_for(
    path: Path, format: str, ranks: int, files: dict[str, Any], tokenizer: dict[str, bytes]
) -> Folder:
    """A tokenizer that the user has saved there stays."""
    for each in (path, *path.glob("rank*/")):
        refuse_other_checkpoints(each, format)
    first, ranked = _weight_files(ranks)[0], _weight_files(2)[:1]
    files = files | tokenizer
    return Folder(path, first, format, files, True, other_places=ranked, optional=tokenizer)


def save(model: Layer, path: Path, format: str, ranks: int) -> None:
    if not hasattr(model, "lm_head"):
        raise TypeError(
            f"model is a {type(model).__name__}; {format} needs a causal language model"
        )
    check_config(model.config, format, ranks)
    files = config_files_of(model) | _adapter_files(model, path, format)
    config = json.loads(files["config.json"]) | {"use_cache": True}
    config.pop("_name_or_path", None)
    if not (unfused := unfuse(model, config)).layers:
        raise ValueError(
            f"model has no quantized layer; {format} needs one, so call quantize first"
        )
    if format == fastdeploy.NAME:
        files["config.json"], (weights, *others) = fastdeploy.convert(unfused, ranks)
        files |= zip(_weight_files(ranks)[1:], others, strict=True)
    else:
        files["config.json"], weights = compressed_tensors.convert(unfused)
    path.parent.mkdir(parents=True, exist_ok=True)
    folder_for(path, format, ranks, files, tokenizer_files(loaded_from(model))).write(weights)
    if not tokenizer_files(path):
        warn(f"{path} has no tokenizer, which a server needs; save one there")

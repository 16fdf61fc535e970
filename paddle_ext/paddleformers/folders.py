"""What a model's folder holds besides its weights, and what it must not hold."""

from __future__ import annotations

import copy
import tempfile
from pathlib import Path
from typing import Any

from paddle.nn import Layer

from paddle_ext._runtime.dispatch import dtype_name
from paddle_ext.checkpoint import Checkpoint
from paddle_ext.models.io.folders import foreign_weights
from paddle_ext.models.io.writing import KIND
from paddle_ext.models.serving import compressed_tensors
from paddle_ext.paddleformers.corrections import generation_config_of

ADAPTER = "adapter"
"""The subfolder for the adapters of a model in compressed-tensors' format."""

_TOKENIZER = ["tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*"]
_TOKENIZER += ["merges.txt", "chat_template.*", "*.tiktoken"]
_OTHER_CHECKPOINTS = ["*.safetensors.index.json", "model_state*.pdparams", "pytorch_model*.bin"]


def adapter_beside(file: Checkpoint) -> Path | None:
    folder = file.path.with_name(ADAPTER)
    is_ours = file.metadata.get(KIND) == compressed_tensors.NAME
    return folder if is_ours and folder.is_dir() else None


def tokenizer_files(folder: Path | None) -> dict[str, bytes]:
    paths = (path for pattern in _TOKENIZER for path in (folder.glob(pattern) if folder else ()))
    return {path.name: path.read_bytes() for path in paths if path.is_file()}


def config_files(config: Any) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as scratch:
        config.save_pretrained(scratch)
        return {path.name: path.read_bytes() for path in Path(scratch).iterdir()}


def config_files_of(model: Layer) -> dict[str, bytes]:
    config = copy.deepcopy(model.config)
    config.architectures = config.architectures or [type(model).__name__]
    config.dtype = dtype_name(model.get_input_embeddings().weight)
    return config_files(config) | generation_config_of(model)


def refuse_other_checkpoints(folder: Path, kind: str) -> None:
    """Another reader would take other weights in the folder for this model's."""
    found = [each for pattern in _OTHER_CHECKPOINTS for each in folder.glob(pattern)]
    for each in [*found, *foreign_weights(folder, kind)]:
        raise ValueError(f"{folder} holds {each.name}; it must hold no other checkpoint")

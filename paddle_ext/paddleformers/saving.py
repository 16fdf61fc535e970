"""Saves a PaddleFormers model that the tools have changed, as a folder that we can load again."""

from __future__ import annotations

import copy
import functools
import json
import sys
import tempfile
from pathlib import Path
from types import ModuleType
from typing import Any

from paddle.nn import Layer

from paddle_ext._runtime import compat
from paddle_ext._runtime.dispatch import dtype_name
from paddle_ext.checkpoint import Checkpoint, PathLike
from paddle_ext.models.io import folders, model_files
from paddle_ext.models.layers import parallel
from paddle_ext.models.layers.kinds import Kind, kind_of
from paddle_ext.models.layers.walk import distinct_tensors, named_layers

WEIGHTS = "model.safetensors"
TRAINED = "trained"
"""The key, in the metadata of a model with adapters, for the names of its trainable parameters."""


def _their_base_class() -> Any:
    return getattr(
        sys.modules.get("paddleformers.transformers.model_utils"), "PretrainedModel", None
    )


def refuse_other_weights(folder: Path) -> None:
    """We replace only a file that we wrote, and a reader would prefer an index to our file."""
    for path in sorted([*folder.glob("*.safetensors"), *folder.glob("*.safetensors.index.json")]):
        if (
            path.name != WEIGHTS
            or Checkpoint(path).metadata.get("format") != "paddle_ext.quantized"
        ):
            raise ValueError(f"{folder} holds {path.name}; it must hold no other checkpoint")


def _configs(model: Layer) -> dict[str, bytes]:
    config, table = copy.deepcopy(model.config), model.get_input_embeddings().weight
    config.architectures = config.architectures or [type(model).__name__]
    config.dtype = dtype_name(table)
    if config.tie_word_embeddings and (head := model.get_output_embeddings()) is not None:
        stored = head.base if kind_of(head) is Kind.ADAPTED else head
        config.tie_word_embeddings = compat.own_parameters(stored).get("weight") is table
    with tempfile.TemporaryDirectory() as scratch:
        config.save_pretrained(scratch)
        if model.can_generate():
            model.generation_config.save_pretrained(scratch)
        return {path.name: path.read_bytes() for path in Path(scratch).iterdir()}


def save_weights(model: Layer, path: PathLike, tensors: dict[str, Any] | None = None) -> None:
    """As `save_quantized`, with a tied tensor only once. `tensors` stand in for the model's."""
    metadata = model_files.describe_model(model)
    if "adapters" in metadata:
        trained = [name for name, p in model.named_parameters() if not p.stop_gradient]
        metadata[TRAINED] = json.dumps(trained)
    model_files.save(path, distinct_tensors(model) | (tensors or {}), metadata)


def save_pretrained(model: Layer, folder: PathLike) -> None:
    """Write the config and the whole state, adapters included, for `from_pretrained`."""
    if not isinstance(model, _their_base_class() or ()):
        raise TypeError(
            f"model is a {type(model).__name__}; it must be a PaddleFormers PretrainedModel"
        )
    if parallel.is_split_across_ranks(model):
        raise ValueError(
            "model is split across ranks, and paddle_ext.paddleformers.save_pretrained needs it "
            "whole; give each rank a file of its own with paddle_ext.save_quantized or save_lora"
        )
    refuse_other_weights(folder := Path(folder))
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folders.writing(folder, _configs(model)):
        save_weights(model, folder / WEIGHTS)


def take_over(model_utils: ModuleType) -> None:
    """Makes a model's own `save_pretrained` call ours, if it has quantized layers or adapters.

    PaddleFormers' would write a folder that nothing can load. Other models are not affected.
    """
    theirs = model_utils.PretrainedModel.save_pretrained

    @functools.wraps(theirs)
    def wrapper(
        self: Layer, save_dir: Any, is_main_process: bool = True, *args: Any, **kwargs: Any
    ) -> Any:
        kinds = {kind_of(layer) for _, layer in named_layers(self)}
        if kinds.isdisjoint((Kind.QUANTIZED, Kind.ADAPTED)):
            return theirs(self, save_dir, is_main_process, *args, **kwargs)
        if args or kwargs.get("state_dict") is not None or kwargs.get("variant"):
            raise ValueError(
                "save_pretrained cannot write a state_dict or a variant for a model with "
                "paddle_ext's layers; call paddle_ext.paddleformers.save_pretrained(model, folder)"
            )
        return save_pretrained(self, save_dir) if is_main_process else None

    model_utils.PretrainedModel.save_pretrained = wrapper

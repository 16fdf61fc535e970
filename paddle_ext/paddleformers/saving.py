"""Saves a PaddleFormers model that the tools have changed, as a folder that we can load again."""

from __future__ import annotations

import functools
import json
import math
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import paddle
from paddle.nn import Layer

from paddle_ext._runtime import compat
from paddle_ext.checkpoint import Checkpoint, PathLike
from paddle_ext.models.io import model_files
from paddle_ext.models.io.atomic import replacing
from paddle_ext.models.io.folders import Folder
from paddle_ext.models.io.writing import Contents
from paddle_ext.models.layers import experts, parallel
from paddle_ext.models.layers.kinds import Kind, kind_of, known
from paddle_ext.models.layers.walk import distinct_tensors, named_layers
from paddle_ext.paddleformers import serving
from paddle_ext.paddleformers.compat.rules import correct_saving_rules
from paddle_ext.paddleformers.corrections import generation_config_of
from paddle_ext.paddleformers.folders import config_files_of, refuse_other_checkpoints

WEIGHTS = "paddle_ext.safetensors"
"""Under the usual name, other libraries would open the folder and fill the model at random."""


def _their_base_class() -> Any:
    return getattr(
        sys.modules.get("paddleformers.transformers.model_utils"), "PretrainedModel", None
    )


def model_folder(path: Path, companions: dict[str, Any], is_whole: bool) -> Folder:
    refuse_other_checkpoints(path, model_files.QUANTIZED)
    return Folder(path, WEIGHTS, model_files.QUANTIZED, companions, is_whole)


def _follow_the_head(model: Layer) -> None:
    """Merging or loading may have untied the head, and a config that hid it would lose it."""
    if (
        model.config.get("tie_word_embeddings")
        and (head := getattr(model, "lm_head", None)) is not None
    ):
        stored = head.base if kind_of(head) is Kind.ADAPTED else head
        if compat.own_parameters(stored).get("weight") is not model.get_input_embeddings().weight:
            model.config.tie_word_embeddings = False


def weights_of(model: Layer, tensors: dict[str, Any] | None = None) -> Contents:
    """As `save_quantized`, with a tied tensor only once. `tensors` stand in for the model's."""
    metadata = model_files.describe_model(model)
    if "adapters" in metadata:
        trained = [name for name, p in model.named_parameters() if not p.stop_gradient]
        metadata[model_files.TRAINED] = json.dumps(trained)
    return model_files.contents_of(distinct_tensors(model) | (tensors or {}), metadata)


def save_pretrained(
    model: Layer, folder: PathLike, *, format: str = serving.OURS, ranks: int = 1
) -> None:
    """Write the config and the whole state, adapters included, for `from_pretrained`.

    With the `format` "compressed-tensors" or "fastdeploy", the folder is for a server, and has the
    tokenizer too (docs/serving.md). FastDeploy needs to know its number of tensor-parallel `ranks`.
    """
    serving.check_format(format, ranks)
    if not isinstance(model, _their_base_class() or ()):
        raise TypeError(
            f"model is a {type(model).__name__}; it must be a PaddleFormers PretrainedModel"
        )
    if parallel.is_split_across_ranks(model):
        raise ValueError(
            "model is split across ranks, and paddle_ext.paddleformers.save_pretrained needs it "
            "whole; give each rank a file of its own with paddle_ext.save_quantized or save_lora"
        )
    _follow_the_head(model)
    with experts.separated(model, experts.stacks_for_files):
        if format != serving.OURS:
            serving.save(model, Path(folder), format, ranks)
            return
        Path(folder).parent.mkdir(parents=True, exist_ok=True)
        model_folder(Path(folder), config_files_of(model), False).write(weights_of(model))


def _check_whole(model: Layer, folder: Path) -> None:
    """Their rules for a model's class can pass over a tensor without a word."""
    if paddle.distributed.get_world_size() > 1:
        return
    saved = sum(math.prod(spec.shape) for spec in Checkpoint(folder).specs.values())
    if saved < (needed := sum(math.prod(each.shape) for each in model.parameters())):
        raise ValueError(
            f"PaddleFormers saved {saved} of the model's {needed} values in {folder}; "
            "call paddle_ext.paddleformers.save_pretrained(model, another_folder)"
        )


def _save_in_float(
    theirs: Any, model: Layer, folder: Path, is_main_process: bool, *args: Any, **kwargs: Any
) -> Any:
    """Their save, of a model that the tools may have changed, and without losing any of it."""
    _follow_the_head(model)
    with correct_saving_rules(model):
        result = theirs(model, str(folder), is_main_process, *args, **kwargs)
    if is_main_process:
        if not args and not kwargs:
            _check_whole(model, folder)
        for name, data in generation_config_of(model).items():
            with replacing(folder / name) as file:
                file.write(data)
    return result


def take_over(model_utils: ModuleType) -> None:
    """Makes a model's own `save_pretrained` call ours, if it has quantized layers or adapters.

    PaddleFormers' would write a folder that nothing can load. A model with no layer of ours is not
    affected.
    """
    theirs = model_utils.PretrainedModel.save_pretrained

    @functools.wraps(theirs)
    def wrapper(
        self: Layer, save_dir: Any, is_main_process: bool = True, *args: Any, **kwargs: Any
    ) -> Any:
        layers = [layer for _, layer in named_layers(self)]
        has_experts = any(map(experts.is_stacked, layers))
        if not has_experts and not any(
            each and each.patched is None for each in map(known, layers)
        ):
            return theirs(self, save_dir, is_main_process, *args, **kwargs)
        if not has_experts and {kind_of(m) for m in layers}.isdisjoint(
            (Kind.QUANTIZED, Kind.ADAPTED)
        ):
            return _save_in_float(theirs, self, Path(save_dir), is_main_process, *args, **kwargs)
        if args or kwargs.get("state_dict") is not None or kwargs.get("variant"):
            raise ValueError(
                "save_pretrained cannot write a state_dict or a variant for a model with "
                "paddle_ext's layers; call paddle_ext.paddleformers.save_pretrained(model, folder)"
            )
        return save_pretrained(self, save_dir) if is_main_process else None

    model_utils.PretrainedModel.save_pretrained = wrapper

"""PaddleFormers' `Trainer`: checkpoints that hold only our adapters, and defaults for a CPU."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from types import ModuleType
from typing import Any

import paddle
from paddle.nn import Layer

from paddle_ext.models.layers import parallel
from paddle_ext.models.layers.experts import is_stacked, separate_for_good
from paddle_ext.models.layers.kinds import Kind
from paddle_ext.models.layers.walk import layers_of_kind, named_layers
from paddle_ext.models.lora.files import IN_A_FOLDER, load_lora, save_lora
from paddle_ext.paddleformers.compat import trainer as compat


def _stacked_adapters(model: Layer) -> bool:
    return any(is_stacked(layer) and layer.adapter_settings for _, layer in named_layers(model))


class _Adapters:
    def serves(self, trainer: Any) -> bool:
        """A model that is split across ranks needs their checkpoints, which can be split anew."""
        args, model = trainer.args, trainer.model
        is_split = args.use_hybrid_parallel or args.use_expert_parallel or args.enable_auto_parallel
        if is_split or args.sharding or parallel.is_split_across_ranks(model):
            return False
        is_adapted = layers_of_kind(model, Kind.ADAPTED) or _stacked_adapters(model)
        return hasattr(model, "save_pretrained") and bool(is_adapted)

    def prepare(self, trainer: Any, checkpoint: Any) -> None:
        """Their checkpoints, and those of our earlier releases, have a layer for each expert."""
        if self.serves(trainer) and (not checkpoint or self.is_in(checkpoint)):
            return
        if trainer.optimizer is not None and _stacked_adapters(trainer.model):
            raise ValueError(
                "the Trainer has an optimizer on stacked adapters, and its checkpoints need a "
                "layer for each expert; make it and train inside paddle_ext.separate_experts(model)"
            )
        separate_for_good(trainer.model)

    def is_in(self, folder: Any) -> bool:
        return isinstance(folder, str | os.PathLike) and Path(folder, IN_A_FOLDER).exists()

    def save(self, model: Layer, folder: Path) -> None:
        save_lora(model, folder / IN_A_FOLDER)

    def load(self, model: Layer, folder: Path) -> None:
        load_lora(model, folder)


def take_over(module: ModuleType) -> None:
    compat.take_over(module, _Adapters())
    # Their evaluation names this class, which they import only with PaddleFleet.
    vars(module).setdefault("GPTModel", type("GPTModel", (), {}))


def default_to_this_machine(training_args: ModuleType) -> None:
    """Changes two defaults, each only where PaddleFormers would raise."""
    theirs = training_args.TrainingArguments.__post_init__

    @functools.wraps(theirs)
    def post_init(self: Any) -> None:
        if self.device == "gpu" and not paddle.device.cuda.device_count():
            self.device = paddle.get_device().partition(":")[0]
        self.amp_master_grad = self.amp_master_grad and (self.bf16 or self.fp16)
        theirs(self)

    training_args.TrainingArguments.__post_init__ = post_init

"""The private methods by which PaddleFormers' `Trainer` saves and loads a model's tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, Protocol

import paddle
from paddle.distributed import fleet
from paddle.nn import Layer

from paddle_ext._runtime.replacing import replacing_item

_FLEX = "flex_checkpoint"


class ModelFiles(Protocol):
    """Stands in for the model's part of a checkpoint. The optimizer's stays the Trainer's."""

    def serves(self, trainer: Any) -> bool: ...
    def prepare(self, trainer: Any, checkpoint: Any) -> None: ...
    def is_in(self, folder: Any) -> bool: ...
    def save(self, model: Layer, folder: Path) -> None: ...
    def load(self, model: Layer, folder: Path) -> None: ...


def _wrap(cls: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """The new method gets the old one first."""
    return lambda ours: setattr(cls, name, functools.partialmethod(ours, getattr(cls, name)))


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _take_over_saving(module: ModuleType, files: ModelFiles) -> None:
    @_wrap(module.Trainer, "_save")
    def _(self: Any, theirs: Any, output_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
        is_whole = kwargs.get("last_fc_to_hf") and self.args.save_checkpoint_format == _FLEX
        if is_whole or not files.serves(self):
            return theirs(self, output_dir, *args, **kwargs)
        handler = SimpleNamespace(save_unified_checkpoint=_nothing)
        with (
            replacing_item(vars(self.model), "save_pretrained", _nothing),
            replacing_item(vars(self), "unified_checkpoint_handler", handler),
        ):
            theirs(self, output_dir, *args, **kwargs)  # The tokenizer and the arguments.
        if self.args.should_save:
            files.save(self.model, Path(output_dir or self.args.output_dir))

    @_wrap(module.Trainer, "_save_flex_optimizer_state")
    def _(self: Any, theirs: Any, output_dir: str) -> None:
        if files.serves(self):  # Their loader reads this folder's metadata.
            paddle.distributed.save_state_dict({}, str(Path(output_dir, module.MODEL_STATE_DIC)))
        theirs(self, output_dir)

    @_wrap(module.Trainer, "_save_flex_model_state")
    def _(self: Any, theirs: Any, output_dir: str) -> None:
        if not files.serves(self):
            theirs(self, output_dir)


def _take_over_loading(module: ModuleType, files: ModelFiles) -> None:
    @_wrap(module.Trainer, "_load_from_checkpoint")
    def _(self: Any, theirs: Any, resume_from_checkpoint: Any = None) -> None:
        if not files.is_in(resume_from_checkpoint):
            return theirs(self, resume_from_checkpoint)
        files.load(self.model, Path(resume_from_checkpoint))

    @_wrap(module.UnifiedCheckpointHandler, "load_unified_checkpoint")
    def _(self: Any, theirs: Any, model: Layer, folder: str, *args: Any, **kwargs: Any) -> None:
        if not files.is_in(folder):
            return theirs(self, model, folder, *args, **kwargs)
        files.load(model, Path(folder))

    @_wrap(module.Trainer, "is_unified_checkpoint")
    def _(self: Any, theirs: Any, folder: str, *args: Any, **kwargs: Any) -> bool:
        has_optimizer = Path(folder, "optimizer.safetensors.index.json").exists()
        return (files.is_in(folder) and has_optimizer) or theirs(self, folder, *args, **kwargs)

    @_wrap(module.Trainer, "_load_flex_checkpoint")
    def _(self: Any, theirs: Any, folder: str) -> None:
        load = paddle.distributed.load_state_dict

        def load_part(state: Any, path: str, **options: Any) -> None:
            if Path(path) != Path(folder, module.MODEL_STATE_DIC) or not files.is_in(folder):
                return load(state, path, **options)
            files.load(self.model, Path(folder))

        # A single process has no groups and no wrapped optimizer, and their loader asks for both.
        groups = getattr(fleet.fleet, "_hcg", None)
        inner = getattr(self.optimizer, "_inner_opt", None)
        with (
            replacing_item(vars(paddle.distributed), "load_state_dict", load_part),
            replacing_item(vars(fleet), "get_hybrid_communicate_group", lambda: groups),
            replacing_item(vars(self.optimizer), "_inner_opt", inner),
        ):
            theirs(self, folder)

    @_wrap(module.Trainer, "train")
    def _(
        self: Any, theirs: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if resume_from_checkpoint is True:  # Only some of their steps look for the last one.
            resume_from_checkpoint = module.get_last_checkpoint(self.args.output_dir) or True
        files.prepare(self, resume_from_checkpoint or self.args.resume_from_checkpoint)
        return theirs(self, resume_from_checkpoint, *args, **kwargs)


def take_over(module: ModuleType, files: ModelFiles) -> None:
    _take_over_saving(module, files)
    _take_over_loading(module, files)

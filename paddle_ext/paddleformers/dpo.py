"""Makes the reference of PaddleFormers' `DPOTrainer` the model without our adapters."""

from __future__ import annotations

import contextlib
from types import ModuleType
from typing import Any

from paddle.nn import Layer

from paddle_ext.models.lora import adapters_off

_OFF = "_paddle_ext_adapters_off"


def switch_adapters(dpo_trainer: ModuleType) -> None:
    """The trainer calls these two methods around the reference, and they know only its layers."""
    trainer = dpo_trainer.DPOTrainer
    disable, enable = trainer.disable_lora, trainer.enable_lora

    def disable_lora(self: Any, model: Layer) -> None:
        vars(self).setdefault(_OFF, contextlib.ExitStack()).enter_context(adapters_off(model))
        disable(self, model)

    def enable_lora(self: Any, model: Layer) -> None:
        vars(self).pop(_OFF, contextlib.ExitStack()).close()
        enable(self, model)

    trainer.disable_lora, trainer.enable_lora = disable_lora, enable_lora

"""Tells the model tools of PaddleFormers, which this does not import."""

from __future__ import annotations

from types import ModuleType

import paddle
from paddle.nn import Layer

from paddle_ext._runtime.importing import when_imported
from paddle_ext.models.layers import experts, kinds
from paddle_ext.models.layers.integrations import INTEGRATIONS, Integration, Parts
from paddle_ext.models.lora.files import FOLDER_FORMATS
from paddle_ext.models.patching.blocks import BLOCKS
from paddle_ext.paddleformers import (
    adapter_files,
    attention,
    blocks,
    corrections,
    dpo,
    fused_layers,
    layers,
    qlora,
    saving,
    their_lora,
    trainer,
)


class _PaddleFormers(Integration):
    def quantized_by(self, layer: Layer) -> str | None:
        return "PaddleFormers" if qlora.is_quantization_linear(layer) else None

    def routes(self, layer: Layer) -> str | None:
        if their_lora.is_served(layer):
            return "fused LoRA step"
        return "weight-only product" if qlora.is_quantization_linear(layer) else None

    def patch(self, layer: Layer) -> str | None:
        return (their_lora.mark if their_lora.is_served(layer) else qlora.route)(layer)

    def unpatch(self, layer: Layer) -> bool:
        return (their_lora.unmark if their_lora.is_served(layer) else qlora.unroute)(layer)

    def fused_layers(self, model: Layer) -> dict[str, Parts]:
        return fused_layers.fused_layers(model)

    def is_transposed_in_pytorch(self, model: Layer, name: str) -> bool:
        return name.rpartition(".")[2] in (getattr(model, "transpose_weight_keys", None) or ())


def _keep_from_to_static(module: ModuleType) -> None:
    """`to_static` would translate a config's `__getattribute__`, which would then recurse."""
    paddle.jit.ignore_module([module])


def register() -> None:
    kinds.register(*layers.LAYERS)
    BLOCKS.extend(blocks.BLOCKS)
    experts.EXPERT_LISTS.append(blocks.EXPERT_LIST)
    experts.FLOAT_STACKS.append(blocks.FLOAT_STACKS)
    INTEGRATIONS.append(_PaddleFormers())
    FOLDER_FORMATS["paddleformers"] = adapter_files
    when_imported("paddleformers.transformers.model_utils", saving.take_over)
    their_lora.register()
    when_imported("paddleformers.transformers.configuration_utils", _keep_from_to_static)
    when_imported("paddleformers.generation.utils", corrections.correct_generate)
    when_imported("paddleformers.cli.train.dpo.dpo_trainer", dpo.switch_adapters)
    when_imported("paddleformers.transformers.masking_utils", attention.limit_windows_at_once)
    when_imported("paddleformers.trainer.training_args", trainer.default_to_this_machine)
    when_imported("paddleformers.trainer.trainer", trainer.take_over)

"""Tells the model tools of PaddleFormers, which this does not import."""

from __future__ import annotations

from paddle.nn import Layer

from paddle_ext._runtime.importing import when_imported
from paddle_ext.models.layers import kinds
from paddle_ext.models.layers.integrations import INTEGRATIONS, Integration, Parts
from paddle_ext.models.lora.files import FOLDER_FORMATS
from paddle_ext.models.patching.blocks import BLOCKS
from paddle_ext.paddleformers import (
    adapter_files,
    blocks,
    corrections,
    dpo,
    fused_layers,
    layers,
    qlora,
    saving,
)


class _PaddleFormers(Integration):
    def quantized_by(self, layer: Layer) -> str | None:
        return "PaddleFormers" if qlora.is_quantization_linear(layer) else None

    def patch(self, layer: Layer) -> str | None:
        return qlora.route(layer)

    def unpatch(self, layer: Layer) -> bool:
        return qlora.unroute(layer)

    def fused_layers(self, model: Layer) -> dict[str, Parts]:
        return fused_layers.fused_layers(model)

    def is_transposed_in_pytorch(self, model: Layer, name: str) -> bool:
        return name.rpartition(".")[2] in (getattr(model, "transpose_weight_keys", None) or ())


def register() -> None:
    kinds.register(*layers.LAYERS)
    BLOCKS.extend(blocks.BLOCKS)
    INTEGRATIONS.append(_PaddleFormers())
    FOLDER_FORMATS["paddleformers"] = adapter_files
    when_imported("paddleformers.transformers.model_utils", saving.take_over)
    when_imported("paddleformers.generation.utils", corrections.correct_generate)
    when_imported("paddleformers.cli.train.dpo.dpo_trainer", dpo.switch_adapters)

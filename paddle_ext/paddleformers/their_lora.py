"""Gives the layers of PaddleFormers' `LoRAModel` the fused step.

They keep their class. We wrap that class's `forward`, which serves the layers that `patch` has
marked, or that `LoRAModel` has made of patched ones.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import paddle
from paddle.nn import Layer

from paddle_ext import nn
from paddle_ext._runtime.compat import Tensor, traceable
from paddle_ext._runtime.dispatch import dtype_name
from paddle_ext.formats.config import format_for
from paddle_ext.formats.weight_only import Quantized
from paddle_ext.models.layers.kinds import class_named
from paddle_ext.nn.lora import new_seed
from paddle_ext.nn.plain import is_called_plainly
from paddle_ext.ops import layers as ops
from paddle_ext.ops.lora import Adapter
from paddle_ext.paddleformers import qlora

_FLOAT = "paddleformers.peft.lora.lora_layers.LoRALinear"
_PACKED = "paddleformers.peft.lora.lora_quantization_layers.QuantizationLoRALinear"
_MARK = "_fused_by_paddle_ext"


def is_float_lora(layer: Layer) -> bool:
    return type(layer) is class_named(_FLOAT)


def mark(layer: Layer) -> None:
    vars(layer)[_MARK] = True


def unmark(layer: Layer) -> bool:
    """False if the layer was not ours."""
    return vars(layer).pop(_MARK, False)


def _dropout_rate(layer: Any) -> float | None:
    """None for a dropout that is not the usual one. Their layers have a lambda for none at all."""
    dropout = layer.lora_dropout
    if not isinstance(dropout, Layer):
        return 0.0 if getattr(dropout, "__module__", None) == type(layer).__module__ else None
    is_usual = type(dropout) is paddle.nn.Dropout and is_called_plainly(dropout)
    if not is_usual or (dropout.axis, dropout.mode) != (None, "upscale_in_train") or dropout.p >= 1:
        return None
    return float(dropout.p) if dropout.training else 0.0


def _kind(layer: Any) -> str | None:
    """What layers must share to run as one op; or None for a layer that we do not serve."""
    if is_float_lora(layer) and _MARK in vars(layer):
        kind = "float"
    elif type(layer) is class_named(_PACKED) and qlora.routed_algo(layer):
        kind = dtype_name(layer.weight_scale)
    else:
        return None
    return kind if paddle.in_dynamic_mode() and _dropout_rate(layer) is not None else None


def _adapter(layer: Any) -> Adapter | None:
    if layer.disable_lora or vars(layer).get("merged"):
        return None
    down, rate = layer.lora_A, _dropout_rate(layer) or 0.0
    return down, layer.lora_B, new_seed(down) if rate else None, float(layer.scaling), rate


def _operands(layer: Any) -> ops.Operands:
    if is_float_lora(layer):
        return ops.float_operands(layer.weight, layer.bias, False, _adapter(layer))
    kind = format_for(qlora.routed_algo(layer) or "", layer.quantization_config.group_size)
    weight = Quantized(layer.quant_weight, layer.weight_scale)
    settings = (kind.algo, kind.group_size, *kind.sizes(weight), False)
    return ops.packed_operands(weight[:2], None, layer.bias, settings, _adapter(layer))


def _can_fuse(layers: Sequence[Layer]) -> bool:
    kinds = set(map(_kind, layers))
    return len(kinds) == 1 and None not in kinds and all(map(is_called_plainly, layers))


@traceable
def try_project(x: Tensor, layers: Sequence[Layer]) -> list[Tensor] | None:
    return ops.project(x, list(map(_operands, layers))) if _can_fuse(layers) else None


@traceable
def try_gated_mlp(
    x: Tensor, gate: Layer, up: Layer | None, down: Layer, activation: str
) -> Tensor | None:
    if not _can_fuse([layer for layer in (gate, up, down) if layer is not None]):
        return None
    first, second = _operands(gate), None if up is None else _operands(up)
    return ops.gated_mlp(x, first, second, _operands(down), activation)


def serve_layers(lora_model: ModuleType) -> None:
    for cls in filter(None, map(class_named, (_FLOAT, _PACKED))):
        cls.forward = _serving_marked_layers(cls.forward)
    theirs = lora_model.LoRAModel.get_lora_model

    @functools.wraps(theirs)
    def get_lora_model(self: Any, model: Layer, *args: Any, **kwargs: Any) -> Layer:
        patched = {name for name, layer in model.named_sublayers() if isinstance(layer, nn.Linear)}
        model = theirs(self, model, *args, **kwargs)
        for name, layer in model.named_sublayers():
            if name in patched and is_float_lora(layer):
                mark(layer)
        return model

    lora_model.LoRAModel.get_lora_model = get_lora_model


def _serving_marked_layers(theirs: Any) -> Any:
    @functools.wraps(theirs)
    def forward(self: Layer, *args: Any, **kwargs: Any) -> Tensor:
        if len(args) != 1 or kwargs or _kind(self) is None:
            return theirs(self, *args, **kwargs)
        return ops.project(args[0], [_operands(self)])[0]

    return forward

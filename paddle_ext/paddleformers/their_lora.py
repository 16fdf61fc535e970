"""Gives the layers of PaddleFormers' `LoRAModel` the fused step, also on our quantized layers.

They keep their class. We wrap that class's `forward`, which serves the layers that `patch` has
marked, or that `LoRAModel` has made of ours.
"""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

import paddle
from paddle.nn import Layer

from paddle_ext import nn
from paddle_ext._runtime.compat import Tensor
from paddle_ext._runtime.importing import when_imported
from paddle_ext.models.layers import in_place
from paddle_ext.models.layers.experts import separate_for_good
from paddle_ext.models.layers.kinds import PLAIN, Kind, class_named, kind_of, role_of
from paddle_ext.models.layers.walk import layer_at
from paddle_ext.nn.fused import FOREIGN_LORA, ForeignLoRA, foreign_product
from paddle_ext.nn.lora import new_seed
from paddle_ext.nn.plain import is_called_plainly
from paddle_ext.ops.lora import Adapter
from paddle_ext.paddleformers import qlora
from paddle_ext.paddleformers.compat.modeling import as_their_quantized, before_their_replacement

_FLOAT = "paddleformers.peft.lora.lora_layers.LoRALinear"
_PACKED = "paddleformers.peft.lora.lora_quantization_layers.QuantizationLoRALinear"
# A layer's attributes: that `patch` has marked it, the layer of ours that it has replaced, and one
# that we have made on its own tensors. None of them is a sublayer.
_MARK, _REPLACED, _VIEW = "_fused_by_paddle_ext", "_paddle_ext_base", "_paddle_ext_view"


def is_served(layer: Layer) -> bool:
    """Whether its class is one of the two. The tensor-parallel ones are not."""
    return type(layer) in FOREIGN_LORA


def mark(layer: Layer) -> str | None:
    """Returns the reason if the layer cannot be ours."""
    if type(layer) is class_named(_PACKED):
        return None if _REPLACED in vars(layer) else qlora.route(layer)
    vars(layer)[_MARK] = True
    return None


def unmark(layer: Layer) -> bool:
    """False if the layer was not ours, or must stay so."""
    return (
        qlora.unroute(layer)
        if type(layer) is class_named(_PACKED)
        else vars(layer).pop(_MARK, False)
    )


def _dropout_rate(layer: Any) -> float | None:
    """None for a dropout that is not the usual one. Their layers have a lambda for none at all."""
    dropout = layer.lora_dropout
    if not isinstance(dropout, Layer):
        return 0.0 if getattr(dropout, "__module__", None) == type(layer).__module__ else None
    is_usual = type(dropout) is paddle.nn.Dropout and is_called_plainly(dropout)
    if not is_usual or (dropout.axis, dropout.mode) != (None, "upscale_in_train") or dropout.p >= 1:
        return None
    return float(dropout.p) if dropout.training else 0.0


def _base(layer: Any) -> Layer | None:
    own = vars(layer)
    if _REPLACED in own:
        return own[_REPLACED]
    if not paddle.in_dynamic_mode() or _dropout_rate(layer) is None:
        return None
    if isinstance(layer, paddle.nn.Linear):
        return layer if _MARK in own else None
    if (algo := qlora.routed_algo(layer)) is None:
        return None
    tensors, view = (layer.quant_weight, layer.weight_scale, layer.bias), own.get(_VIEW)
    if not view or list(map(id, tensors)) != list(map(id, (*view.packed().values(), view.bias))):
        view = own[_VIEW] = nn.WeightOnlyLinear(
            *tensors, algo, layer.quantization_config.group_size
        )
    return view


def packed_base(layer: Layer) -> nn.QuantizedLinear | None:
    """The layer if it is a quantized one of ours, or else the one that it has replaced."""
    return layer if isinstance(layer, nn.QuantizedLinear) else vars(layer).get(_REPLACED)


def _adapter(layer: Any) -> Adapter | None:
    if layer.disable_lora or vars(layer).get("merged"):
        return None
    if (rate := _dropout_rate(layer)) is None:
        raise ValueError(
            f"lora_dropout is {layer.lora_dropout!r}; on a base that paddle_ext has quantized, "
            "it must be a paddle.nn.Dropout with the default mode and a rate below 1"
        )
    down = layer.lora_A
    return down, layer.lora_B, new_seed(down) if rate else None, float(layer.scaling), rate


def _adapt_ours(model: Layer, name: str, config: Any) -> bool:
    """Puts their quantized LoRA layer in the place of a quantized one of ours, on its tensors."""
    ours: Any = layer_at(model, name)
    if kind_of(ours) not in (Kind.QUANTIZED, Kind.ADAPTED):
        return False
    is_plain = role_of(type(ours)) is PLAIN and not in_place.has_own_forward(ours)
    if kind_of(ours) is Kind.ADAPTED or not is_plain:
        raise ValueError(
            f"{name} has an adapter of ours, or is a quantized head or tensor-parallel layer; "
            "LoRAModel cannot adapt it, so use paddle_ext.add_lora"
        )
    theirs = class_named(_PACKED)(as_their_quantized(ours), config)
    for key, tensor in ours.packed().items():
        vars(theirs).pop(key, None)
        theirs.register_buffer(key, tensor)
    vars(theirs)[_REPLACED] = ours
    parent, _, key = name.rpartition(".")
    setattr(layer_at(model, parent), key, theirs)
    return True


def _serving_marked_layers(theirs: Any) -> Any:
    @functools.wraps(theirs)
    def forward(self: Layer, *args: Any, **kwargs: Any) -> Tensor:
        values = [*args, *kwargs.values()]
        if len(values) != 1 or not is_served(self) or _base(self) is None:
            return theirs(self, *args, **kwargs)
        return foreign_product(values[0], self)

    return forward


def _serve_class(name: str, module: ModuleType) -> None:
    cls = getattr(module, name)
    cls.forward = _serving_marked_layers(cls.forward)
    FOREIGN_LORA[cls] = ForeignLoRA(_base, _adapter)


def _serve_model(lora_model: ModuleType) -> None:
    before_their_replacement(lora_model.LoRAModel, _adapt_ours)
    theirs = lora_model.LoRAModel.get_lora_model

    @functools.wraps(theirs)
    def get_lora_model(self: Any, model: Layer, *args: Any, **kwargs: Any) -> Layer:
        separate_for_good(model)
        patched = {name for name, layer in model.named_sublayers() if isinstance(layer, nn.Linear)}
        model = theirs(self, model, *args, **kwargs)
        for name, layer in model.named_sublayers():
            if name in patched and is_served(layer):
                mark(layer)
        return model

    lora_model.LoRAModel.get_lora_model = get_lora_model


def register() -> None:
    for module, _, name in (each.rpartition(".") for each in (_FLOAT, _PACKED)):
        when_imported(module, functools.partial(_serve_class, name))
    when_imported("paddleformers.peft.lora.lora_model", _serve_model)

"""The private names of PaddleFormers' models, their attention and their LoRA layers."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any

import paddle
from paddle.nn import GELU, Layer

from paddle_ext import nn
from paddle_ext._runtime.compat import Tensor, traceable
from paddle_ext.nn.quantized import float_dtype

ATTENTION = "_attn_implementation"
"""The key of a config, and of a training file."""


@functools.cache
def _their_tanh_gelu() -> type:
    return importlib.import_module("paddleformers.transformers.activations").PaddleGELUTanh


def is_tanh_gelu(activation: Any) -> bool:
    if type(activation) is _their_tanh_gelu():
        return True
    return type(activation) is GELU and activation._approximate in (True, "tanh")


@traceable
def _window_mask(
    input_shape: Sequence[Any], past_key_values_length: int = 0, window_size: int = 5
) -> Tensor:
    keys = paddle.arange(past_key_values_length + input_shape[1])
    distances = keys[past_key_values_length:].unsqueeze(1) - keys
    mask = (distances >= 0) & (distances < window_size)
    return mask.unsqueeze([0, 1]).tile([input_shape[0], 1, 1, 1])


def make_window_masks_at_once(generation_utils: ModuleType) -> None:
    """They fill the same mask in a loop over its rows, which cannot be exported."""
    generation_utils._make_sliding_window_mask = _window_mask  # type: ignore[attr-defined]


def attention_functions() -> dict[str, Callable[..., Any]]:
    """The table in which every model looks its attention up."""
    from paddleformers.nn.attention import AttentionInterface

    return AttentionInterface._global_mapping


def dense_mask(row_indices: Tensor, dtype: Any) -> Tensor:
    """The additive mask that FlashMask's row indices stand for."""
    from paddleformers.utils.masking_utils import _gen_from_sparse_attn_mask_indices

    return _gen_from_sparse_attn_mask_indices(row_indices, dtype, True)


def router_loss(block: Any, logits: Tensor, scores: Tensor, ids: Tensor) -> Tensor:
    """The auxiliary losses of an ERNIE block. This also counts its experts' use."""
    experts = paddle.arange(scores.shape[1], dtype=ids.dtype)
    counts = (ids.reshape([-1, 1]) == experts).astype("int64").sum(0)
    if block.use_correction_bias:
        block.moe_statics.expert_usage[0] += counts
    start = paddle.zeros([1], "float32")
    return block.calc_router_loss_and_logging(
        start, logits, scores, None, None, None, counts, None, None
    )


def as_their_quantized(layer: nn.QuantizedLinear) -> Any:
    """What their `QuantizationLoRALinear` reads of the layer that it replaces, but the weight."""
    return SimpleNamespace(
        **dict.fromkeys(["quantization_config", "quant_weight", "weight_scale"]),
        weight_quantize_algo=layer.algo,
        quant_dtype="int8",
        _dtype=float_dtype(layer),
        bias=layer.bias,
        in_features=layer.in_features,
        out_features=layer.out_features,
    )


def before_their_replacement(cls: Any, replace: Callable[[Layer, str, Any], bool]) -> None:
    """`LoRAModel` passes over a layer for which `replace(model, name, config)` returns True."""
    theirs = cls._find_and_replace_module

    def find_and_replace(self: Any, model: Layer, module_name: str, lora_config: Any) -> None:
        if not replace(model, module_name, lora_config):
            theirs(self, model, module_name, lora_config)

    cls._find_and_replace_module = find_and_replace

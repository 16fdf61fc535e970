"""Routes PaddleFormers' quantized linear layers to our GEMM, forward and backward.

They hold Paddle's packed weight, and all of them, with or without an adapter or collectives,
multiply through one function. We wrap that function, and it serves the weights that `patch` has
marked. The mark is on the weight, so it survives `LoRAModel`, which makes new layers.
"""

from __future__ import annotations

import functools
import inspect
import sys
from typing import Any

from paddle.nn import Layer

from paddle_ext._runtime import amp
from paddle_ext._runtime.dispatch import dtype_name
from paddle_ext.formats import INT4, INT8
from paddle_ext.formats.config import format_for
from paddle_ext.formats.weight_only import Quantized

_HOME = "paddleformers.quantization.quantization_linear"
_CALLERS = (_HOME, "paddleformers.peft.lora.lora_quantization_layers")
_FUNCTION = "quant_weight_linear"
_ARGUMENTS = {"x", "quant_weight", "weight_scale", "bias", "quantization_config"}
_ALGOS = (INT8.algo, INT4.algo)
_MARK = "_paddle_ext_algo"


def is_quantization_linear(layer: Layer) -> bool:
    is_theirs = any(cls.__module__ in _CALLERS for cls in type(layer).__mro__)
    return is_theirs and hasattr(layer, "quant_weight")


def _unsupported_reason(layer: Layer) -> str | None:
    function = getattr(sys.modules[_HOME], _FUNCTION, None)
    if function is None or not inspect.signature(function).parameters.keys() >= _ARGUMENTS:
        return f"this PaddleFormers has no {_FUNCTION} that we know"
    if (algo := layer.weight_quantize_algo) not in _ALGOS:
        return f"it is {algo}, and we have only {' and '.join(_ALGOS)}"
    if (dtype := dtype_name(layer.weight_scale)) not in ("float16", "bfloat16"):
        return f"its scales are {dtype}, and the op takes float16 or bfloat16"
    return None


def routed_algo(layer: Layer) -> str | None:
    return getattr(layer.quant_weight, _MARK, None)


def _serving_marked_weights(theirs: Any) -> Any:
    signature = inspect.signature(theirs)

    @functools.wraps(theirs)
    def quant_weight_linear(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments if args else kwargs
        if (algo := getattr(given["quant_weight"], _MARK, None)) is None:
            return theirs(*args, **kwargs)
        weight = Quantized(given["quant_weight"], given["weight_scale"])
        (x,), group_size = amp.cast_for_matmul(given["x"]), given["quantization_config"].group_size
        kind = format_for(algo, group_size)
        return kind.linear(x, weight, given.get("bias"), kind.sizes(weight))

    setattr(quant_weight_linear, _MARK, True)
    return quant_weight_linear


def route(layer: Layer) -> str | None:
    """Returns the reason if the layer cannot be routed."""
    if reason := _unsupported_reason(layer):
        return reason
    for module in filter(None, map(sys.modules.get, _CALLERS)):
        function = getattr(module, _FUNCTION, None)
        if function and not hasattr(function, _MARK):
            setattr(module, _FUNCTION, _serving_marked_weights(function))
    setattr(layer.quant_weight, _MARK, layer.weight_quantize_algo)
    return None


def unroute(layer: Layer) -> bool:
    """False if the layer was not ours."""
    return vars(layer.quant_weight).pop(_MARK, None) is not None

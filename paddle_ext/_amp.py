"""Automatic mixed precision. Paddle casts the inputs of its own ops only, so ours are cast here."""

from __future__ import annotations

from typing import Any

import paddle
from paddle.amp.auto_cast import amp_state
from paddle.base import core

from paddle_ext._dispatch import Tensor, dtype_name

_AMP_OFF = core.AmpLevel.O0
_CASTABLE = ("float16", "bfloat16", "float32")

in_auto_cast = amp_state
"""Falsy outside every `auto_cast` block. Asking for the settings costs twenty times as much."""

cublas_allows_tf32 = core.get_cublas_switch if paddle.is_compiled_with_cuda() else lambda: False


def _state() -> Any:
    """Paddle's AMP settings, or None when AMP is off."""
    if not in_auto_cast():
        return None
    if hasattr(core, "_get_amp_op_list"):
        state = core._get_amp_attrs()
    else:
        state = paddle.base.framework._dygraph_tracer()
    return None if state is None or state._amp_level == _AMP_OFF else state


def cast(dtype: str, *tensors: Tensor) -> tuple[Tensor, ...]:
    """Leaves alone what is not a float tensor of 32 bits or fewer: the op will judge that."""

    def one(tensor: Tensor) -> Tensor:
        name = dtype_name(tensor) if hasattr(tensor, "stop_gradient") else None
        return tensor.astype(dtype) if name in _CASTABLE and name != dtype else tensor

    return tuple(map(one, tensors))


def _destination(state: Any, builtin: str, *deciding: Tensor) -> str:
    """The dtype that Paddle would run `builtin` in."""
    white, black = (core if hasattr(core, "_get_amp_op_list") else state)._get_amp_op_list()
    if builtin in white:
        return state._amp_dtype
    if builtin in black or state._amp_level == core.AmpLevel.OD:
        return "float32"
    promotes = state._amp_level == core.AmpLevel.O1 or state._use_promote
    names = [dtype_name(tensor) for tensor in deciding if hasattr(tensor, "stop_gradient")]
    return "float32" if promotes and "float32" in names else state._amp_dtype


def cast_for_matmul(*tensors: Tensor) -> tuple[Tensor, ...]:
    state = _state()
    return cast(_destination(state, "matmul_v2", *tensors), *tensors) if state else tensors


def cast_for_norm(x: Tensor, residual: Tensor, *parameters: Tensor) -> tuple[Tensor, ...]:
    """float32 parameters stay as they are, since the kernels take them with any x."""
    state = _state()
    if not state:
        return x, residual, *parameters
    dtype = _destination(state, "layer_norm", x, residual)
    if dtype == "float32":
        parameters = cast(dtype, *parameters)
    return *cast(dtype, x, residual), *parameters


def exempt_from_decorate(layer: paddle.nn.Layer) -> None:
    """`amp.decorate` will not cast the layer's tensors. Paddle 2.6 has the second spelling."""
    layer._cast_to_low_precision = layer._cast_to_low_precison = False


def cast_like(model: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
    return cast(dtype_name(model), *tensors) if _state() and model is not None else tensors


def cast_to_float32(*tensors: Tensor) -> tuple[Tensor, ...]:
    return cast("float32", *tensors) if _state() else tensors

"""Automatic mixed precision. Paddle casts the inputs of its own ops only, so ours are cast here."""

from __future__ import annotations

from paddle_ext._runtime.compat import Amp, Tensor, amp_settings
from paddle_ext._runtime.dispatch import dtype_name

_CASTABLE = ("float16", "bfloat16", "float32")


def _dtype_of(value: object) -> str | None:
    return dtype_name(value) if hasattr(value, "stop_gradient") else None


def cast(dtype: str, *tensors: Tensor) -> tuple[Tensor, ...]:
    """Casts the float tensors of 32 bits or fewer. The op will judge any other argument."""

    def one(tensor: Tensor) -> Tensor:
        name = _dtype_of(tensor)
        return tensor.astype(dtype) if name in _CASTABLE and name != dtype else tensor

    return tuple(map(one, tensors))


def _destination(amp: Amp, builtin: str, *deciding: Tensor) -> str:
    """The dtype that Paddle would run `builtin` in."""
    if builtin in amp.white_list:
        return amp.dtype
    if builtin in amp.black_list or amp.level == "OD":
        return "float32"
    promotes = amp.level == "O1" or amp.promotes
    return "float32" if promotes and "float32" in map(_dtype_of, deciding) else amp.dtype


def cast_for_matmul(*tensors: Tensor) -> tuple[Tensor, ...]:
    amp = amp_settings()
    return cast(_destination(amp, "matmul_v2", *tensors), *tensors) if amp else tensors


def matmul_dtype(x: Tensor) -> str:
    """The dtype that `cast_for_matmul(x)` gives x."""
    amp, dtype = amp_settings(), dtype_name(x)
    return _destination(amp, "matmul_v2", x) if amp and dtype in _CASTABLE else dtype


def cast_for_norm(x: Tensor, residual: Tensor, *parameters: Tensor) -> tuple[Tensor, ...]:
    """Casts x and the residual as AMP asks, and the parameters to a dtype that the kernels take.

    That is x's dtype, or else the one that x's sums run in, so a parameter loses nothing.
    """
    if amp := amp_settings():
        x, residual = cast(_destination(amp, "layer_norm", x, residual), x, residual)
    dtype = _dtype_of(x)
    if any(_dtype_of(parameter) not in (None, dtype) for parameter in parameters):
        parameters = cast("float64" if dtype == "float64" else "float32", *parameters)
    return x, residual, *parameters


def gemm_dtype(x_dtype: str, scale: Tensor) -> str:
    """A GEMM on a packed weight runs in fp16 only if both x and the scales are fp16."""
    return "float16" if x_dtype == _dtype_of(scale) == "float16" else "bfloat16"


def cast_for_packed(x: Tensor, bias: Tensor, scale: Tensor) -> tuple[Tensor, ...]:
    amp = amp_settings()
    if not amp or _dtype_of(scale) not in ("float16", "bfloat16"):
        return x, bias, scale
    return cast(gemm_dtype(_destination(amp, "matmul_v2", x), scale), x, bias, scale)


def cast_to_float32(*tensors: Tensor) -> tuple[Tensor, ...]:
    return cast("float32", *tensors) if amp_settings() else tensors

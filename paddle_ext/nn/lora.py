"""A trainable low-rank update on top of a linear layer."""

from __future__ import annotations

import functools
import math

import paddle
from paddle.base.framework import EagerParamBase

from paddle_ext import _amp, functional
from paddle_ext._dispatch import Tensor, dtype_name, traceable
from paddle_ext._native import builtins_work_on_gpu
from paddle_ext.nn.dense import Linear
from paddle_ext.nn.quantized import QuantizedLinear, features

_gpu_adds_halves = functools.cache(builtins_work_on_gpu)


@traceable
def _add_update(out: Tensor, x: Tensor, down: Tensor, up: Tensor, scaling: float) -> Tensor:
    down, up = _amp.cast(dtype_name(x), down, up * scaling)
    update, dtype = functional.linear(functional.linear(x, down), up), dtype_name(out)
    # Paddle's CPU kernels cannot add 16-bit floats.
    on_gpu = paddle.get_device() != "cpu" and _gpu_adds_halves()
    out, update = _amp.cast(dtype if on_gpu else "float32", out, update)
    return _amp.cast(dtype, out + update)[0]


class LoRALinear(paddle.nn.Layer):
    """base(x) + x @ lora_a @ lora_b * alpha / rank, where `base` is a Linear, or a quantized one.

    The adapters are float32, and start as no change. `alpha` is by default the rank.
    """

    def __init__(self, base: paddle.nn.Layer, rank: int = 8, alpha: float | None = None) -> None:
        super().__init__()
        if not isinstance(base, paddle.nn.Linear | QuantizedLinear):
            raise TypeError(
                f"LoRALinear: base is a {type(base).__name__}; "
                "it must be a Linear, float or quantized"
            )
        if not isinstance(rank, int) or rank < 1:
            raise ValueError(f"LoRALinear: rank is {rank!r}; it must be an int from 1 up")
        if alpha is not None and not (isinstance(alpha, int | float) and math.isfinite(alpha)):
            raise ValueError(f"LoRALinear: alpha is {alpha!r}; it must be a finite number")
        k, n = features(base)
        self.base, self.scaling = base, (rank if alpha is None else alpha) / rank
        initializer = paddle.nn.initializer
        self.lora_a = self.create_parameter(
            [k, rank], None, "float32", False, initializer.Uniform(-(k**-0.5), k**-0.5)
        )
        self.lora_b = self.create_parameter(
            [rank, n], None, "float32", False, initializer.Constant(0.0)
        )

    def forward(self, x: Tensor) -> Tensor:
        return _add_update(self.base(x), x, self.lora_a, self.lora_b, self.scaling)

    def merged(self) -> Linear:
        """A layer with the update folded in: a float one, as quantizing would lose the update.

        It has the dtype that the base has, or had before it was quantized.
        """
        base, bias = self.base, self.base.bias
        if isinstance(base, QuantizedLinear):
            weight = base.dequantized()
            dtype = base.float_dtype if bias is None else dtype_name(bias)
        else:
            weight, dtype = base.weight, dtype_name(base.weight)
        wide = "float64" if dtype == "float64" else "float32"
        with paddle.no_grad(), paddle.amp.auto_cast(False):
            update = paddle.matmul(self.lora_a.astype(wide), self.lora_b.astype(wide))
            weight = (weight.astype(wide) + update * self.scaling).astype(dtype)
        merged = Linear(1, 1, bias_attr=False)
        merged.weight, merged._dtype = EagerParamBase.from_tensor(weight), dtype
        if bias is not None:
            is_parameter = isinstance(bias, EagerParamBase)
            merged.bias = bias if is_parameter else EagerParamBase.from_tensor(bias)
        return merged

"""A trainable low-rank update on top of a linear layer."""

from __future__ import annotations

import contextlib
import inspect
import math
from typing import Any

import paddle

from paddle_ext import functional
from paddle_ext._runtime import amp, compat
from paddle_ext._runtime.compat import Tensor, traceable
from paddle_ext._runtime.dispatch import dtype_name
from paddle_ext.nn.dense import Linear
from paddle_ext.nn.quantized import QuantizedLinear, features, float_dtype, stored_weight
from paddle_ext.nn.read_only import computed_weight


@traceable
def _add_update(out: Tensor, x: Tensor, down: Tensor, up: Tensor, scaling: float) -> Tensor:
    down, up = amp.cast(dtype_name(x), down, up * scaling)
    update, dtype = functional.linear(functional.linear(x, down), up), dtype_name(out)
    # Paddle's CPU kernels cannot add 16-bit floats.
    on_gpu = paddle.get_device() != "cpu" and compat.builtins_work_on_gpu()
    out, update = amp.cast(dtype if on_gpu else "float32", out, update)
    return amp.cast(dtype, out + update)[0]


@traceable
def _fold(weight: Tensor, down: Tensor, up: Tensor, scaling: float, dtype: str) -> Tensor:
    weight, down, up = amp.cast("float64" if dtype == "float64" else "float32", weight, down, up)
    with paddle.amp.auto_cast(False) if compat.in_auto_cast() else contextlib.nullcontext():
        return amp.cast(dtype, weight + paddle.matmul(down, up) * scaling)[0]


def scaling_for(rank: int, alpha: float | None) -> float:
    """alpha / rank, after a check of both."""
    if not isinstance(rank, int) or rank < 1:
        raise ValueError(f"LoRALinear: rank is {rank!r}; it must be an int from 1 up")
    if alpha is not None and not (isinstance(alpha, int | float) and math.isfinite(alpha)):
        raise ValueError(f"LoRALinear: alpha is {alpha!r}; it must be a finite number")
    return (rank if alpha is None else alpha) / rank


class LoRALinear(paddle.nn.Layer):
    """base(x) + x @ lora_a @ lora_b * alpha / rank, where `base` is a Linear, or a quantized one.

    The adapters are float32, and start as no change. `alpha` is by default the rank. The base's
    tensors and settings, such as `bias`, can also be reached through this layer.
    """

    def __init__(self, base: paddle.nn.Layer, rank: int = 8, alpha: float | None = None) -> None:
        super().__init__()
        if not isinstance(base, paddle.nn.Linear | QuantizedLinear):
            raise TypeError(
                f"LoRALinear: base is a {type(base).__name__}; "
                "it must be a Linear, float or quantized"
            )
        k, n = features(base)
        self.base, self.scaling = base, scaling_for(rank, alpha)
        initializer = paddle.nn.initializer
        with compat.creating_on(compat.place_of(stored_weight(base))):
            self.lora_a = self.create_parameter(
                [k, rank], None, "float32", False, initializer.Uniform(-(k**-0.5), k**-0.5)
            )
            self.lora_b = self.create_parameter(
                [rank, n], None, "float32", False, initializer.Constant(0.0)
            )

    def __getattr__(self, name: str) -> Any:
        """The base's methods are not passed on, as they would leave the adapter out."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            base = compat.own_sublayers(self).get("base")
            if base is None or name == "weight" or name.startswith("__"):
                raise
            if not hasattr(base, name) or inspect.ismethod(getattr(base, name)):
                raise
        return getattr(base, name)

    def __setattr__(self, name: str, value: Any) -> None:
        base = compat.own_sublayers(self).get("base")
        if name == "bias" and base is not None:
            base.bias = value
        else:
            super().__setattr__(name, value)

    def forward(self, x: Tensor = None, input: Tensor = None) -> Tensor:
        """`input` is the name that the argument has in Paddle's Linear."""
        x = input if x is None else x
        return _add_update(self.base(x), x, self.lora_a, self.lora_b, self.scaling)

    def _folded(self) -> Tensor:
        base = self.base
        weight = base.dequantized() if isinstance(base, QuantizedLinear) else base.weight
        return _fold(weight, self.lora_a, self.lora_b, self.scaling, float_dtype(base))

    @computed_weight
    def weight(self) -> Tensor:
        """The [K, N] that the layer multiplies by. Its gradient reaches the adapters."""
        return self._folded()

    def merged(self) -> Linear:
        """A new layer with the update folded in: a float one, as quantizing would lose the update.

        It has the dtype that the base has, or had before it was quantized.
        """
        with paddle.no_grad():
            weight, bias = self._folded(), self.base.bias
        merged = Linear(1, 1, paddle.nn.initializer.Constant(), bias_attr=False)
        merged.weight = compat.as_parameter(weight)
        compat.set_layer_dtype(merged, dtype_name(weight))
        if bias is not None:
            merged.bias = bias if isinstance(bias, compat.Parameter) else compat.as_parameter(bias)
        return merged

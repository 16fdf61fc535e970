"""A trainable low-rank update on top of a linear layer."""

from __future__ import annotations

import contextlib
import inspect
import math
import numbers
from typing import Any

import paddle

from paddle_ext import functional
from paddle_ext._runtime import amp, compat
from paddle_ext._runtime.compat import Tensor, traceable
from paddle_ext._runtime.dispatch import dtype_name
from paddle_ext.nn.dense import BareLinear, Linear
from paddle_ext.nn.plain import PLAIN_FORWARDS, is_plain, is_transposed
from paddle_ext.nn.quantized import QuantizedLinear, features, float_dtype, stored_weight
from paddle_ext.nn.read_only import computed_weight
from paddle_ext.ops import lora

ADAPTER_KEYS = ("lora_a", "lora_b")


@traceable
def new_seed(beside: Tensor) -> Tensor:
    """From Paddle's generator, so that `paddle.seed` and `recompute` repeat the mask."""
    with compat.creating_on(compat.place_of(beside)):
        return paddle.randint(0, 2**31 - 1, [1], "int64")


@traceable
def _on_float(x: Tensor, weight: Tensor, bias: Tensor | None, adapter: lora.Adapter) -> Tensor:
    inputs = amp.cast_for_matmul(x, weight, bias)
    return lora.ON_FLOAT.run(inputs, (compat.cublas_allows_tf32(),), adapter)


@traceable
def _add_update(
    out: Tensor, x: Tensor, down: Tensor, up: Tensor, scaling: float, dropout: float
) -> Tensor:
    """The update in separate steps, for a base that must be called."""
    if dropout:  # Paddle's CPU kernel takes no 16-bit floats.
        wide = "float64" if dtype_name(x) == "float64" else "float32"
        (x,) = amp.cast(dtype_name(x), paddle.nn.functional.dropout(amp.cast(wide, x)[0], dropout))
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


def checked_dropout(dropout: float) -> float:
    if isinstance(dropout, bool) or not isinstance(dropout, numbers.Real) or not 0 <= dropout < 1:
        raise ValueError(
            f"LoRALinear: dropout is {dropout!r}; it must be at least 0 and less than 1"
        )
    return float(dropout)


class LoRALinear(paddle.nn.Layer):
    """base(x) + x @ lora_a @ lora_b * alpha / rank, where `base` is a Linear, or a quantized one.

    The adapters are float32, and start as no change. `alpha` is by default the rank. In
    training, `dropout` applies to the adapter's x alone. The base's tensors and settings, such as
    `bias`, can also be reached through this layer.
    """

    SETTINGS = ("scaling", "lora_dropout")
    """The attributes that a layer has besides its base and its adapters."""
    lora_dropout = 0.0
    adapter_is_on = True
    """False inside `adapters_off`, which also makes `lora_b` read as zeros."""

    def __init__(
        self,
        base: paddle.nn.Layer,
        rank: int = 8,
        alpha: float | None = None,
        *,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        if not isinstance(base, paddle.nn.Linear | BareLinear | QuantizedLinear):
            raise TypeError(
                f"LoRALinear: base is a {type(base).__name__}; "
                "it must be a Linear, float or quantized"
            )
        k, n = features(base)[:: -1 if is_transposed(base) else 1]
        self.base, self.scaling = base, scaling_for(rank, alpha)
        self.lora_dropout = checked_dropout(dropout)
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
        if name in ("bias", "grad_precision") and base is not None:
            setattr(base, name, value)
        else:
            super().__setattr__(name, value)

    def forward(self, x: Tensor = None, input: Tensor = None) -> Tensor:
        """`input` is the name that the argument has in Paddle's Linear."""
        return self.adapted_product(input if x is None else x, self.lora_a, self.lora_b)

    def adapted_product(
        self, x: Tensor, down: Tensor, up: Tensor, *, add_bias: bool = True
    ) -> Tensor:
        """The forward, for a caller that has put the adapters through a collective."""
        base, dropout = self.base, self.lora_dropout if self.training else 0.0
        if not self.adapter_is_on and add_bias and paddle.in_dynamic_mode():
            return base(x)
        if not is_plain(base) or is_transposed(base):
            out = base(x) if add_bias or base.bias is None else base(x) - base.bias
            return _add_update(out, x, down, up, self.scaling, dropout)
        adapter = self.adapter_for_a_call(down, up)
        if isinstance(base, QuantizedLinear):
            return base._multiply(x, adapter, add_bias)
        return _on_float(x, base.weight, base.bias if add_bias else None, adapter)

    def adapter_for_a_call(self, down: Tensor, up: Tensor) -> lora.Adapter:
        """With dropout, this draws a new seed."""
        dropout = self.lora_dropout if self.training else 0.0
        return down, up, new_seed(down) if dropout else None, self.scaling, dropout

    def folded(self, dtype: str | None = None, share: float = 1.0) -> Tensor:
        """The base's [K, N] plus this share of the update, by default in the model's dtype."""
        base = self.base
        weight = base.dequantized() if isinstance(base, QuantizedLinear) else base.weight
        weight, scaling = weight.T if is_transposed(base) else weight, self.scaling * share
        return _fold(weight, self.lora_a, self.lora_b, scaling, dtype or float_dtype(base))

    @computed_weight
    def weight(self) -> Tensor:
        """The [K, N] that the layer multiplies by. Its gradient reaches the adapters."""
        return self.folded()

    def merged(self) -> Linear:
        """A new layer with the update folded in: a float one, as quantizing would lose the update.

        It has the dtype that the base has, or had before it was quantized.
        """
        with paddle.no_grad():
            weight, bias = self.folded(), self.base.bias
        merged = Linear(1, 1, paddle.nn.initializer.Constant(), bias_attr=False)
        merged.weight = compat.as_parameter(weight)
        compat.set_layer_dtype(merged, dtype_name(weight))
        if bias is not None:
            merged.bias = bias if isinstance(bias, compat.Parameter) else compat.as_parameter(bias)
        return merged


PLAIN_FORWARDS.append(LoRALinear.forward)

"""A trainable low-rank update on top of a linear layer."""

from __future__ import annotations

import paddle

from paddle_ext import _amp, functional
from paddle_ext._dispatch import Tensor, dtype_name, traceable
from paddle_ext.nn.dense import Linear
from paddle_ext.nn.weight_only import WeightOnlyLinear


@traceable
def _add_update(out: Tensor, x: Tensor, down: Tensor, up: Tensor, scaling: float) -> Tensor:
    down, up = _amp.cast(dtype_name(x), down, up * scaling)
    update = functional.linear(functional.linear(x, down), up)
    return out + _amp.cast(dtype_name(out), update)[0]


class LoRALinear(paddle.nn.Layer):
    """base(x) + x @ lora_a @ lora_b * alpha / rank, where `base` is a Linear or WeightOnlyLinear.

    The adapters are float32, and start as no change. `alpha` is by default the rank.
    """

    def __init__(self, base: paddle.nn.Layer, rank: int = 8, alpha: float | None = None) -> None:
        super().__init__()
        if not isinstance(base, paddle.nn.Linear | WeightOnlyLinear):
            raise TypeError(
                f"LoRALinear: base is a {type(base).__name__}; "
                "it must be a Linear or WeightOnlyLinear"
            )
        if not isinstance(rank, int) or rank < 1:
            raise ValueError(f"LoRALinear: rank is {rank!r}; it must be an int from 1 up")
        is_quantized = isinstance(base, WeightOnlyLinear)
        k, n = (base.in_features, base.out_features) if is_quantized else base.weight.shape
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
        """A layer with the update folded in: a float one, as quantizing would lose the update."""
        base, bias = self.base, self.base.bias
        if isinstance(base, WeightOnlyLinear):
            weight, dtype = base.dequantized(), "float32" if bias is None else dtype_name(bias)
        else:
            weight, dtype = base.weight.astype("float32"), dtype_name(base.weight)
        update = paddle.matmul(self.lora_a.astype("float32"), self.lora_b.astype("float32"))
        merged = Linear(*weight.shape, bias_attr=False if bias is None else None)
        merged.to(dtype=dtype)
        merged.weight.set_value((weight + update * self.scaling).astype(dtype).detach())
        if bias is not None:
            merged.bias.set_value(bias.detach())
        return merged

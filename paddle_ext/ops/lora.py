"""The ops of a linear layer with a LoRA adapter. `nn.LoRALinear` is the way to call them."""

from __future__ import annotations

from collections.abc import Sequence

from paddle_ext._runtime.compat import Tensor, traceable
from paddle_ext._runtime.dispatch import Op

Adapter = tuple[Tensor, Tensor, Tensor, float, float]
"""lora_a, lora_b, an int64 [1] seed for the dropout or None, alpha / rank, and the dropout's rate.

It is a plain tuple, so that `to_static` finds the tensors in it.
"""


class LoraOp(Op):
    """The op `name`, which is a layer's op with an adapter's inputs and attributes added."""

    def __init__(self, name: str, base_gradients: Sequence[str]) -> None:
        super().__init__(name, (*base_gradients, "lora_a", "lora_b"))

    @traceable
    def run(
        self, inputs: tuple[Tensor, ...], attrs: tuple[object, ...], adapter: Adapter
    ) -> Tensor:
        return self((*inputs, *adapter[:3]), (*attrs, *adapter[3:]))[0]


ON_FLOAT = LoraOp("lora_layer", ("x", "weight", "bias"))
ON_WEIGHT_ONLY = LoraOp("weight_only_lora_layer", ("x", "bias"))
ON_ZERO_POINT = LoraOp("weight_only_lora_layer_zero_point", ("x", "bias"))
ON_WINTX = LoraOp("wintx_lora_layer", ("x", "bias"))

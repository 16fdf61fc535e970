"""A linear layer on a frozen int8 or int4 weight."""

from __future__ import annotations

import paddle

from paddle_ext import _amp, ops, quant
from paddle_ext._dispatch import Tensor, check_tensor, dtype_name, traceable

_BITS = {"weight_only_int8": 8, "weight_only_int4": 4}


def padded_sizes(in_features: int, out_features: int) -> tuple[int, int]:
    """The smallest sizes that the packed layout can hold."""
    return -(-in_features // 64) * 64, -(-out_features // 16) * 16


def packed_shapes(
    in_features: int, out_features: int, algo: str, group_size: int
) -> tuple[list[int], list[int]]:
    """Of the packed weight and of its scale."""
    if algo not in _BITS:
        raise ValueError(f"algo is {algo!r}; it must be {' or '.join(map(repr, _BITS))}")
    if group_size not in (-1, 64, 128):
        raise ValueError(f"group_size is {group_size!r}; it must be -1, 64 or 128")
    k, n = padded_sizes(in_features, out_features)
    return [n * _BITS[algo] // 8, k], [n] if group_size < 0 else [-(-k // group_size), n]


def _pad(tensor: Tensor, axis: int, size: int) -> Tensor:
    if size == tensor.shape[axis]:
        return tensor
    widths = [0, 0] * len(tensor.shape)
    widths[2 * axis + 1] = size - tensor.shape[axis]
    # Not every device can pad 16-bit floats.
    return paddle.nn.functional.pad(tensor.astype("float32"), widths).astype(tensor.dtype)


@traceable
def _forward(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    in_features: int,
    out_features: int,
    algo: str,
    group_size: int,
) -> Tensor:
    check_tensor("WeightOnlyLinear", "x", x)
    if not x.shape or x.shape[-1] != in_features:
        raise ValueError(
            f"WeightOnlyLinear: x has shape {list(x.shape)}; its last size must be {in_features}"
        )
    k, n = padded_sizes(in_features, out_features)
    (x,) = _amp.cast_for_matmul(x)
    narrow, bias = _amp.cast(
        dtype_name(scale), _pad(x, len(x.shape) - 1, k), None if bias is None else _pad(bias, 0, n)
    )
    out = ops.weight_only_linear(narrow, weight, bias, scale, f"int{_BITS[algo]}", None, group_size)
    if n != out_features:
        out = paddle.slice(out.astype("float32"), [len(x.shape) - 1], [0], [out_features])
    return _amp.cast(dtype_name(x), out)[0]


class WeightOnlyLinear(paddle.nn.Layer):
    """x @ W + bias, from the two results of `weight_quantize(W)`, ours or Paddle's.

    The product runs in the scale's dtype, and the result has x's, which may be float32.
    `in_features` and `out_features` are W's sizes before any padding.
    """

    def __init__(
        self,
        quant_weight: Tensor,
        weight_scale: Tensor,
        bias: Tensor | None = None,
        algo: str = "weight_only_int8",
        group_size: int = -1,
        *,
        in_features: int | None = None,
        out_features: int | None = None,
    ) -> None:
        super().__init__()
        tensors = {"quant_weight": quant_weight, "weight_scale": weight_scale}
        for name, tensor in tensors.items():
            check_tensor("WeightOnlyLinear", name, tensor)
        self.in_features = quant_weight.shape[-1] if in_features is None else in_features
        self.out_features = weight_scale.shape[-1] if out_features is None else out_features
        self.algo, self.group_size = algo, group_size
        shapes = packed_shapes(self.in_features, self.out_features, algo, group_size)
        for (name, tensor), shape in zip(tensors.items(), shapes, strict=True):
            if list(tensor.shape) != shape:
                raise ValueError(
                    f"WeightOnlyLinear: {name} has shape {list(tensor.shape)}; it must be {shape}"
                )
            self.register_buffer(name, tensor)
        if bias is None or isinstance(bias, paddle.base.framework.EagerParamBase):
            self.bias = bias
        else:
            self.register_buffer("bias", bias)
        self._cast_to_low_precision = False  # Or amp.decorate would round the scales again.

    @classmethod
    def from_linear(
        cls, linear: paddle.nn.Layer, algo: str = "weight_only_int8", group_size: int = -1
    ) -> WeightOnlyLinear:
        """Shares the layer's bias. A float32 weight gets bfloat16 scales, for their range."""
        weight = linear.weight.detach()
        in_features, out_features = weight.shape
        k, n = padded_sizes(in_features, out_features)
        weight = _pad(_pad(weight, 0, k), 1, n)
        if dtype_name(weight) not in ("float16", "bfloat16"):
            weight = weight.astype("bfloat16")
        packed, scale = quant.weight_quantize(weight, algo, None, group_size)
        return cls(
            packed,
            scale,
            linear.bias,
            algo,
            group_size,
            in_features=in_features,
            out_features=out_features,
        )

    def dequantized(self) -> Tensor:
        """W as float32 [in_features, out_features]."""
        weight = quant.weight_dequantize(
            self.quant_weight, self.weight_scale, self.algo, self.group_size
        )
        return weight.astype("float32")[: self.in_features, : self.out_features].contiguous()

    def forward(self, x: Tensor) -> Tensor:
        return _forward(
            x,
            self.quant_weight,
            self.weight_scale,
            self.bias,
            self.in_features,
            self.out_features,
            self.algo,
            self.group_size,
        )

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, {self.algo}, group_size={self.group_size}"

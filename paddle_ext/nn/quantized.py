"""What linear layers on a frozen, packed weight share. A subclass adds a family of formats."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar

import numpy as np
import paddle
from paddle.base.data_feeder import convert_dtype

from paddle_ext import _amp
from paddle_ext._dispatch import Tensor, check_tensor, dtype_name, traceable

Layout = dict[str, tuple[list[int], str]]
"""The shape and dtype of each packed tensor, by its name in the layer."""

_Self = TypeVar("_Self", bound="QuantizedLinear")


def _pad(tensor: Tensor, axis: int, size: int) -> Tensor:
    if size == tensor.shape[axis]:
        return tensor
    widths = [0, 0] * len(tensor.shape)
    widths[2 * axis + 1] = size - tensor.shape[axis]
    # Not every device can pad 16-bit floats.
    return paddle.nn.functional.pad(tensor.astype("float32"), widths).astype(tensor.dtype)


def half_for(dtype: str) -> str:
    """The dtype of a weight's scales. A wider weight gets bfloat16, for its range."""
    return "float16" if dtype == "float16" else "bfloat16"


class QuantizedLinear(paddle.nn.Layer):
    """x @ W + bias. The product runs in the scales' dtype; the result has x's, even float32.

    `in_features` and `out_features` are W's sizes before any padding. A subclass's constructor
    takes its packed tensors and the other arguments of this one by name.
    """

    ALGOS: ClassVar[tuple[str, ...]]
    MULTIPLES: ClassVar[tuple[int, int]]
    """K and N are padded with zeros to multiples of these."""
    SCALE: ClassVar[str]
    """The name of the tensor whose dtype the product runs in."""

    @classmethod
    def _layout(cls, k: int, n: int, algo: str, group_size: int, half: str) -> Layout:
        """For padded sizes. Refuses a `group_size` that the algo lacks."""
        raise NotImplementedError

    @classmethod
    def _pack(cls, weight: Tensor, algo: str, group_size: int) -> dict[str, Tensor]:
        """From a padded, 16-bit [K, N] weight."""
        raise NotImplementedError

    def _unpack(self) -> Tensor:
        raise NotImplementedError

    def _multiply(self, x: Tensor, bias: Tensor | None, packed: Mapping[str, Tensor]) -> Tensor:
        """x and bias are padded, and of the scales' dtype. Read no tensor from the layer itself."""
        raise NotImplementedError

    def __init__(
        self,
        packed: Mapping[str, Tensor],
        bias: Tensor | None,
        algo: str,
        group_size: int,
        in_features: int,
        out_features: int,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.algo, self.group_size = algo, group_size
        half = half_for(dtype_name(packed[self.SCALE]))
        self.float_dtype = half  # The dtype of the model around it, for a merged LoRA layer.
        layout = self.layout(in_features, out_features, algo, group_size, half)
        self._packed_names = tuple(layout)
        for name, (shape, dtype) in layout.items():
            self._hold(name, packed[name], shape, dtype)
        if bias is None:
            self.bias = None
        else:
            self._hold("bias", bias, [out_features])
        _amp.exempt_from_decorate(self)

    def _hold(self, name: str, tensor: Tensor, shape: list[int], dtype: str | None = None) -> None:
        layer = type(self).__name__
        check_tensor(layer, name, tensor)
        if list(tensor.shape) != shape:
            raise ValueError(f"{layer}: {name} has shape {list(tensor.shape)}; it must be {shape}")
        if dtype and dtype_name(tensor) != dtype:
            raise ValueError(f"{layer}: {name} has dtype {dtype_name(tensor)}; it must be {dtype}")
        if type(tensor) is paddle.Tensor:
            self.register_buffer(name, tensor)
        else:  # A parameter, or a static graph's variable.
            setattr(self, name, tensor)

    @classmethod
    def padded_sizes(cls, in_features: int, out_features: int) -> tuple[int, int]:
        return in_features + -in_features % cls.MULTIPLES[
            0
        ], out_features + -out_features % cls.MULTIPLES[1]

    @classmethod
    def layout(
        cls, in_features: int, out_features: int, algo: str, group_size: int, half: str = "bfloat16"
    ) -> Layout:
        if algo not in cls.ALGOS:
            raise ValueError(f"algo is {algo!r}; it must be {' or '.join(map(repr, cls.ALGOS))}")
        return cls._layout(*cls.padded_sizes(in_features, out_features), algo, group_size, half)

    @classmethod
    def from_weight(
        cls: type[_Self], weight: Tensor, bias: Tensor | None, algo: str, group_size: int = -1
    ) -> _Self:
        """Quantizes a float [K, N] weight of any size."""
        (in_features, out_features), dtype = weight.shape, dtype_name(weight)
        k, n = cls.padded_sizes(in_features, out_features)
        weight = _pad(_pad(weight.detach(), 0, k), 1, n)
        if dtype != half_for(dtype):
            weight = weight.astype(half_for(dtype))
        arguments: dict[str, Any] = {"bias": bias, "algo": algo, "group_size": group_size}
        arguments |= {"in_features": in_features, "out_features": out_features}
        layer = cls(**cls._pack(weight, algo, group_size), **arguments)
        if not np.isfinite(getattr(layer, cls.SCALE).astype("float32").numpy()).all():
            raise ValueError("the weight holds NaN or Inf; it must be finite")
        layer.float_dtype = dtype
        return layer

    @classmethod
    def from_linear(
        cls: type[_Self], linear: paddle.nn.Layer, algo: str | None = None, group_size: int = -1
    ) -> _Self:
        """Shares the layer's bias. `algo` is by default the class's first."""
        return cls.from_weight(linear.weight, linear.bias, algo or cls.ALGOS[0], group_size)

    def packed(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in self._packed_names}

    def dequantized(self) -> Tensor:
        """W as float32 [in_features, out_features]."""
        return (
            self._unpack().astype("float32")[: self.in_features, : self.out_features].contiguous()
        )

    def forward(self, x: Tensor) -> Tensor:
        # `to_static` finds only the tensors that are arguments.
        return _forward(self, x, self.bias, self.packed())

    def _apply(self, convert: Callable[..., Tensor], device: Any, dtype: Any, *rest: Any) -> None:
        """`Layer.to` would cast the packed tensors as well as move them."""

        def bias_alone(tensor: Tensor, device: Any, dtype: Any, blocking: Any) -> Tensor:
            is_packed = any(tensor is packed for packed in self.packed().values())
            return convert(tensor, device, None if is_packed else dtype, blocking)

        super()._apply(bias_alone, device, dtype, *rest)
        if dtype is not None:
            self.float_dtype = convert_dtype(dtype).replace("uint16", "bfloat16")

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, {self.algo}, group_size={self.group_size}"


def features(layer: paddle.nn.Layer) -> tuple[int, int]:
    """K and N of a linear layer, quantized or not."""
    if isinstance(layer, QuantizedLinear):
        return layer.in_features, layer.out_features
    k, n = layer.weight.shape
    return k, n


@traceable
def _forward(
    layer: QuantizedLinear, x: Tensor, bias: Tensor | None, packed: dict[str, Tensor]
) -> Tensor:
    name = type(layer).__name__
    check_tensor(name, "x", x)
    if not x.shape or x.shape[-1] != layer.in_features:
        raise ValueError(
            f"{name}: x has shape {list(x.shape)}; its last size must be {layer.in_features}"
        )
    axis, (k, n) = len(x.shape) - 1, layer.padded_sizes(layer.in_features, layer.out_features)
    (x,) = _amp.cast_for_matmul(x)
    padded = _pad(x, axis, k), None if bias is None else _pad(bias, 0, n)
    narrow, bias = _amp.cast(dtype_name(packed[layer.SCALE]), *padded)
    out = layer._multiply(narrow, bias, packed)
    if n != layer.out_features:
        out = paddle.slice(out.astype("float32"), [axis], [0], [layer.out_features])
    return _amp.cast(dtype_name(x), out)[0]

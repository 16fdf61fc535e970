"""What the linear layers on a frozen, packed weight share. A subclass names a family of formats."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

import numpy as np
import paddle

from paddle_ext._runtime import amp, compat
from paddle_ext._runtime.arrays import to_array
from paddle_ext._runtime.compat import Tensor, traceable
from paddle_ext._runtime.dispatch import check_tensor, dtype_name
from paddle_ext.formats import FORMATS, Format, Layout, format_named, format_of, half_for
from paddle_ext.nn.read_only import computed_weight
from paddle_ext.ops.lora import Adapter
from paddle_ext.ops.weight_only import permute_features

_Self = TypeVar("_Self", bound="QuantizedLinear")

EXTRAS = ("zero_point", "permutation")
"""The tensors that an int8 or int4 layer may have beyond Paddle's format."""


def padded_halves(weight: Tensor, k: int, n: int) -> Tensor:
    """A float matrix as the encoders take it: 16-bit, and padded with zeros to [k, n]."""
    (rows, columns), half = weight.shape, half_for(dtype_name(weight))
    if (rows, columns) != (k, n):  # Not every device can pad 16-bit floats.
        widths = [0, k - rows, 0, n - columns]
        weight = paddle.nn.functional.pad(weight.astype("float32"), widths)
    return weight if dtype_name(weight) == half else weight.astype(half)


class QuantizedLinear(compat.PackedLayer):
    """x @ W + bias. The product runs in the scales' dtype; the result has x's, even float32.

    `in_features` and `out_features` are W's sizes before any padding. A subclass's constructor
    takes its packed tensors and the other arguments of this one by name.
    """

    ALGOS: ClassVar[tuple[str, ...]]
    MULTIPLES: ClassVar[tuple[int, int]] = Format.multiples
    """K and N are padded with zeros to multiples of these."""
    SCALE: ClassVar[str]
    """The name of the tensor whose dtype the product runs in."""
    SETTINGS = ("in_features", "out_features", "algo", "group_size", "float_dtype", "_packed_names")
    """The attributes that a layer has besides its tensors."""
    grad_precision: str | None = None
    """Set this to "fp8" for an 8-bit gradient of x (see `ops.weight_only_linear_grad`)."""

    def __init__(
        self,
        packed: Mapping[str, Tensor],
        bias: Tensor | None,
        algo: str,
        group_size: int,
        in_features: int | None,
        out_features: int | None,
    ) -> None:
        super().__init__()
        extras: dict[str, Any] = {key: packed.get(key) is not None for key in EXTRAS}
        kind, name = format_named(algo, self.ALGOS), type(self).__name__
        self._packed_names = tuple(self.layout(0, 0, algo, group_size, **extras))
        for key in self._packed_names:
            check_tensor(name, key, packed[key])
        if len(shape := list(packed[key := self._packed_names[0]].shape)) != 2:
            raise ValueError(f"{name}: {key} has shape {shape}; it must be 2-D")
        k, n = kind.sizes(kind.weight(packed))
        self.in_features = k if in_features is None else in_features
        self.out_features = n if out_features is None else out_features
        self.algo, self.group_size = algo, group_size
        half = half_for(dtype_name(packed[self.SCALE]))
        self.float_dtype = half  # The dtype of the model around the layer, unless a bias says it.
        layout = self.layout(self.in_features, self.out_features, algo, group_size, half, **extras)
        for key, (shape, dtype) in layout.items():
            self._hold(key, packed[key], shape, dtype)
        if bias is None:
            self.bias = None
        else:
            self._hold("bias", bias, [self.out_features])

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
        return FORMATS[cls.ALGOS[0]].padded_sizes(in_features, out_features)

    @classmethod
    def layout(
        cls,
        in_features: int,
        out_features: int,
        algo: str,
        group_size: int,
        half: str = "bfloat16",
        *,
        zero_point: bool = False,
        permutation: bool = False,
    ) -> Layout:
        kind = format_named(algo, cls.ALGOS, zero_point=zero_point)
        layout = kind.layout(*kind.padded_sizes(in_features, out_features), group_size, half)
        return layout | ({"permutation": ([in_features], "int32")} if permutation else {})

    @classmethod
    def from_weight(
        cls: type[_Self],
        weight: Tensor,
        bias: Tensor | None,
        algo: str,
        group_size: int = -1,
        *,
        grad_precision: str | None = None,
        zero_point: bool = False,
    ) -> _Self:
        """Quantizes a float [K, N] weight of any size."""
        kind = format_named(algo, cls.ALGOS, zero_point=zero_point)
        in_features, out_features = weight.shape
        kind.check_grad_precision(grad_precision)
        halves = padded_halves(weight.detach(), *kind.padded_sizes(in_features, out_features))
        packed = kind.pack(halves, group_size)._asdict()
        if not np.isfinite(to_array(packed[kind.scale])).all():
            raise ValueError("the weight holds NaN or Inf; it must be finite")
        arguments: dict[str, Any] = {"bias": bias, "algo": algo, "group_size": group_size}
        layer = cls(**packed, **arguments, in_features=in_features, out_features=out_features)
        layer.float_dtype, layer.grad_precision = dtype_name(weight), grad_precision
        return layer

    @classmethod
    def from_linear(
        cls: type[_Self],
        linear: paddle.nn.Layer,
        algo: str | None = None,
        group_size: int = -1,
        *,
        grad_precision: str | None = None,
        zero_point: bool = False,
    ) -> _Self:
        """A new layer that shares the bias of `linear`. The default `algo` is the first."""
        algo = algo or cls.ALGOS[0]
        return cls.from_weight(
            linear.weight,
            linear.bias,
            algo,
            group_size,
            grad_precision=grad_precision,
            zero_point=zero_point,
        )

    def packed(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in self._packed_names}

    def dequantized(self) -> Tensor:
        """W as float32 [in_features, out_features]."""
        return _dequantize(self.packed(), "float32", *self._settings())

    @computed_weight
    def weight(self) -> Tensor:
        """W as [in_features, out_features], in the dtype of the model around the layer."""
        return _dequantize(self.packed(), float_dtype(self), *self._settings())

    def forward(self, x: Tensor = None, input: Tensor = None) -> Tensor:
        """`input` is the name that the argument has in Paddle's Linear."""
        return self._multiply(input if x is None else x, None)

    def _multiply(self, x: Tensor, adapter: Adapter | None, add_bias: bool = True) -> Tensor:
        # `to_static` finds only the tensors that are arguments.
        tensors = x, self.bias if add_bias else None, self.packed(), adapter
        return _forward(type(self).__name__, *tensors, self.grad_precision, *self._settings())

    def _settings(self) -> tuple[str, int, int, int]:
        return self.algo, self.group_size, self.in_features, self.out_features

    def _is_packed(self, tensor: Tensor) -> bool:
        return any(tensor is packed for packed in self.packed().values())

    def _was_cast_to(self, dtype: Any) -> None:
        self.float_dtype = compat.name_of_dtype(dtype)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, {self.algo}, group_size={self.group_size}"


def features(layer: paddle.nn.Layer) -> tuple[int, int]:
    """K and N of a linear layer, quantized or not."""
    if isinstance(layer, QuantizedLinear):
        return layer.in_features, layer.out_features
    k, n = layer.weight.shape
    return k, n


def stored_weight(layer: paddle.nn.Layer) -> Tensor:
    """A tensor that says where a linear layer's weight is: that weight, or its scales."""
    return getattr(layer, layer.SCALE if isinstance(layer, QuantizedLinear) else "weight")


def float_dtype(layer: paddle.nn.Layer) -> str:
    """The dtype of a linear layer's `weight`, without dequantizing it."""
    if not isinstance(layer, QuantizedLinear):
        return dtype_name(layer.weight)
    return layer.float_dtype if layer.bias is None else dtype_name(layer.bias)


@traceable
def _dequantize(
    packed: dict[str, Tensor], dtype: str, algo: str, group_size: int, k: int, n: int
) -> Tensor:
    kind = format_of(algo, packed)
    weight = kind.unpack(kind.weight(packed), group_size)
    if kind.padded_sizes(k, n) != (k, n):
        weight = paddle.slice(weight.astype("float32"), [0, 1], [0, 0], [k, n])
        weight = weight.contiguous() if paddle.in_dynamic_mode() else weight
    if "permutation" in packed:
        weight = permute_features(weight, packed["permutation"], 0, inverse=True)
    return amp.cast(dtype, weight)[0]


@traceable
def _forward(
    name: str,
    x: Tensor,
    bias: Tensor | None,
    packed: dict[str, Tensor],
    adapter: Adapter | None,
    grad_precision: str | None,
    algo: str,
    group_size: int,
    k: int,
    n: int,
) -> Tensor:
    check_tensor(name, "x", x)
    if not x.shape or x.shape[-1] not in (k, -1):
        raise ValueError(f"{name}: x has shape {list(x.shape)}; its last size must be {k}")
    (x,) = amp.cast_for_matmul(x)
    if (permutation := packed.get("permutation")) is not None:
        x = permute_features(x, permutation)
        adapter = adapter and (permute_features(adapter[0], permutation, 0), *adapter[1:])
    kind = format_of(algo, packed)
    return kind.linear(x, kind.weight(packed), bias, group_size, (k, n), grad_precision, adapter)

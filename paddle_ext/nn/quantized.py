"""A linear layer on a frozen, packed weight of any format."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import paddle

from paddle_ext._runtime import amp, compat
from paddle_ext._runtime.arrays import to_array
from paddle_ext._runtime.compat import Tensor, traceable
from paddle_ext._runtime.dispatch import check_tensor, dtype_name
from paddle_ext.formats import FORMATS, Format, LayerSpec, QuantConfig, half_for
from paddle_ext.formats.config import PERMUTATION, check_algo, format_for
from paddle_ext.nn.read_only import computed_weight
from paddle_ext.ops.lora import Adapter
from paddle_ext.ops.weight_only import permute_features

_Fields = tuple[str, int, bool]
"""A `QuantConfig` as an argument of a traced function, as SOT cannot pass a frozen dataclass."""


def padded_halves(weight: Tensor, k: int, n: int) -> Tensor:
    """A float matrix as the encoders take it: 16-bit, and padded with zeros to [k, n]."""
    (rows, columns), half = weight.shape, half_for(dtype_name(weight))
    if (rows, columns) != (k, n):  # Not every device can pad 16-bit floats.
        widths = [0, k - rows, 0, n - columns]
        weight = paddle.nn.functional.pad(weight.astype("float32"), widths)
    return weight if dtype_name(weight) == half else weight.astype(half)


class QuantizedLinear(compat.PackedLayer):
    """x @ W + bias, in 16 bits. The result has x's dtype, even float32.

    `in_features` and `out_features` are W's sizes before any padding. A subclass gives a family of
    formats a constructor with their tensors as arguments.
    """

    FAMILY: ClassVar[type] = Format
    SETTINGS = ("in_features", "out_features", "quant_config", "float_dtype", "_packed_names")
    """The attributes that a layer has besides its tensors."""
    grad_precision: str | None = None
    """Set this to "fp8" for an 8-bit gradient of x (see `ops.weight_only_linear_grad`)."""

    def __init__(
        self,
        packed: Mapping[str, Tensor],
        bias: Tensor | None,
        config: QuantConfig,
        in_features: int | None,
        out_features: int | None,
    ) -> None:
        super().__init__()
        check_algo(config.algo, self._algos())
        kind, name, order = config.format, type(self).__name__, packed.get(PERMUTATION)
        self._packed_names = tuple(LayerSpec(config, 0, 0, order is not None).layout("bfloat16"))
        for key in self._packed_names:
            check_tensor(name, key, packed[key])
        if len(shape := list(packed[key := self._packed_names[0]].shape)) != 2:
            raise ValueError(f"{name}: {key} has shape {shape}; it must be 2-D")
        k, n = kind.sizes(kind.weight(packed))
        self.in_features = k if in_features is None else in_features
        self.out_features = n if out_features is None else out_features
        self.quant_config, half = config, half_for(dtype_name(packed[kind.scale]))
        self.float_dtype = half  # The dtype of the model around the layer, unless a bias says it.
        for key, (shape, dtype) in self.packed_spec().layout(half).items():
            self._hold(key, packed[key], shape, dtype)
        if bias is None:
            self.bias = None
        else:
            self._hold("bias", bias, [self.out_features])
        is_known = isinstance(order, paddle.Tensor) and compat.has_values(order)
        for index in np.setdiff1d(np.arange(self.in_features), to_array(order)) if is_known else ():
            raise ValueError(
                f"{name}: permutation is without {index}; "
                f"it must hold each index below {self.in_features} once"
            )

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
    def _algos(cls) -> list[str]:
        return [algo for algo, kind in FORMATS.items() if isinstance(kind, cls.FAMILY)]

    @classmethod
    def from_weight(
        cls,
        weight: Tensor,
        bias: Tensor | None,
        algo: str,
        group_size: int = -1,
        *,
        grad_precision: str | None = None,
        zero_point: bool = False,
    ) -> Any:
        """Quantizes a float [K, N] weight of any size."""
        config = QuantConfig(check_algo(algo, cls._algos()), group_size, zero_point)
        config.format.check_grad_precision(grad_precision)
        layer = quantize_weight(weight, config, bias, cls)
        layer.grad_precision = grad_precision
        return layer

    @classmethod
    def from_linear(
        cls, linear: paddle.nn.Layer, algo: str | None = None, group_size: int = -1, **options: Any
    ) -> Any:
        """`from_weight` for a layer, whose bias it shares. The default `algo` is int8 or int2."""
        algo = algo or cls._algos()[0]
        return cls.from_weight(linear.weight, linear.bias, algo, group_size, **options)

    @property
    def algo(self) -> str:
        return self.quant_config.algo

    @property
    def group_size(self) -> int:
        return self.quant_config.group_size

    def packed_spec(self) -> LayerSpec:
        return LayerSpec(self.quant_config, *features(self), PERMUTATION in self._packed_names)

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

    def _settings(self) -> tuple[_Fields, int, int]:
        config = self.quant_config
        return (
            (config.algo, config.group_size, config.zero_point),
            self.in_features,
            self.out_features,
        )

    def _is_packed(self, tensor: Tensor) -> bool:
        return any(tensor is packed for packed in self.packed().values())

    def _was_cast_to(self, dtype: Any) -> None:
        self.float_dtype = compat.name_of_dtype(dtype)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, {self.packed_spec()}"


def from_packed(
    spec: LayerSpec,
    packed: Mapping[str, Tensor],
    bias: Tensor | None = None,
    cls: type[QuantizedLinear] = QuantizedLinear,
) -> Any:
    """A layer on these tensors. Its class is by default that of its format's family."""
    families = (
        each for each in cls.__subclasses__() if isinstance(spec.config.format, each.FAMILY)
    )
    layer = object.__new__(next(families, cls) if cls is QuantizedLinear else cls)
    QuantizedLinear.__init__(layer, packed, bias, spec.config, *spec.features)
    return layer


def quantize_weight(
    weight: Tensor,
    config: QuantConfig,
    bias: Tensor | None = None,
    cls: type[QuantizedLinear] = QuantizedLinear,
) -> QuantizedLinear:
    """The layer that rounds a float [K, N] of any size."""
    kind, (k, n) = config.format, weight.shape
    packed = kind.pack(padded_halves(weight.detach(), *kind.padded_sizes(k, n)))._asdict()
    if not np.isfinite(to_array(packed[kind.scale])).all():
        raise ValueError("the weight holds NaN or Inf; it must be finite")
    layer = from_packed(LayerSpec(config, k, n), packed, bias, cls)
    layer.float_dtype = dtype_name(weight)
    return layer


def features(layer: paddle.nn.Layer) -> tuple[int, int]:
    """K and N of a linear layer, quantized or not."""
    if isinstance(layer, QuantizedLinear):
        return layer.in_features, layer.out_features
    k, n = layer.weight.shape
    return k, n


def stored_weight(layer: paddle.nn.Layer) -> Tensor:
    """A tensor that says where a linear layer's weight is: that weight, or its scales."""
    if isinstance(layer, QuantizedLinear):
        return getattr(layer, layer.quant_config.format.scale)
    return layer.weight


def float_dtype(layer: paddle.nn.Layer) -> str:
    """The dtype of a linear layer's `weight`, without dequantizing it."""
    if not isinstance(layer, QuantizedLinear):
        return dtype_name(layer.weight)
    return layer.float_dtype if layer.bias is None else dtype_name(layer.bias)


@traceable
def _dequantize(packed: dict[str, Tensor], dtype: str, config: _Fields, k: int, n: int) -> Tensor:
    kind = format_for(*config)
    weight = kind.unpack(kind.weight(packed))
    if kind.padded_sizes(k, n) != (k, n):
        weight = paddle.slice(weight.astype("float32"), [0, 1], [0, 0], [k, n])
        weight = weight.contiguous() if paddle.in_dynamic_mode() else weight
    if PERMUTATION in packed:
        weight = permute_features(weight, packed[PERMUTATION], 0, inverse=True)
    return amp.cast(dtype, weight)[0]


@traceable
def _forward(
    name: str,
    x: Tensor,
    bias: Tensor | None,
    packed: dict[str, Tensor],
    adapter: Adapter | None,
    grad_precision: str | None,
    config: _Fields,
    k: int,
    n: int,
) -> Tensor:
    check_tensor(name, "x", x)
    if not x.shape or x.shape[-1] not in (k, -1):
        raise ValueError(f"{name}: x has shape {list(x.shape)}; its last size must be {k}")
    (x,) = amp.cast_for_matmul(x)
    if (permutation := packed.get(PERMUTATION)) is not None:
        x = permute_features(x, permutation)
        adapter = adapter and (permute_features(adapter[0], permutation, 0), *adapter[1:])
    kind = format_for(*config)
    return kind.linear(x, kind.weight(packed), bias, (k, n), grad_precision, adapter)

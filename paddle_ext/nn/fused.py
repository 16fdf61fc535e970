"""Several linear layers, or a head and its loss, as one op in each direction.

The layers may be float, quantized, adapted or both. Where one has hooks or a `forward` of its own,
as a tensor-parallel layer does, they are called one by one instead.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import paddle
from paddle.nn import Layer

from paddle_ext._runtime import amp, compat, replay
from paddle_ext._runtime.compat import Tensor, traceable
from paddle_ext._runtime.dispatch import check_tensor, dtype_name
from paddle_ext.formats.base import CHUNK
from paddle_ext.formats.config import PERMUTATION, format_for
from paddle_ext.nn.lora import LoRALinear
from paddle_ext.nn.plain import is_called_plainly, is_plain, is_transposed
from paddle_ext.nn.quantized import QuantizedLinear, stored_weight
from paddle_ext.ops import layers as ops
from paddle_ext.ops.lora import Adapter
from paddle_ext.ops.weight_only import is_fp8

_Contents = tuple[Any, Tensor, Adapter | None, Any]
"""A layer's weight, bias, adapter and settings, as plain data that `to_static` can pass on."""


class ForeignLoRA(NamedTuple):
    """How to read another library's class of adapted layers."""

    base: Callable[[Any], Layer | None]
    """A quantized layer of ours on its tensors, or itself if it is a Linear; or None to call it."""
    adapter: Callable[[Any], Adapter | None]


FOREIGN_LORA: dict[type, ForeignLoRA] = {}
"""An integration adds its classes."""


def _base_of(layer: Layer) -> Any:
    """Not `traceable`, as SOT crashes on such a function that returns a layer."""
    if isinstance(layer, LoRALinear):
        return layer.base
    foreign = FOREIGN_LORA.get(type(layer))
    return layer if foreign is None else foreign.base(layer)


def _padded_k(base: Layer) -> int:
    if isinstance(base, QuantizedLinear):
        return base.in_features + -base.in_features % CHUNK
    return base.weight.shape[1 if is_transposed(base) else 0]


@traceable
def is_fusable(layer: Layer) -> bool:
    base = _base_of(layer)
    if type(layer) in FOREIGN_LORA:
        if base is None or not is_called_plainly(layer):
            return False
    elif not is_plain(layer) or (base is not layer and not is_plain(base)):
        return False
    is_permuted = isinstance(base, QuantizedLinear) and PERMUTATION in base._packed_names
    return not is_permuted or base.in_features % CHUNK == 0


@traceable
def _can_fuse(x: Tensor, layers: Sequence[Layer], siblings: int) -> bool:
    """Their GEMMs must have one dtype, and the first `siblings` of them one padded K."""
    sizes, scales = [], []
    for layer in layers:
        if not is_fusable(layer):
            return False
        base = _base_of(layer)
        sizes.append(_padded_k(base))
        scales.append(stored_weight(base).dtype if isinstance(base, QuantizedLinear) else None)
    if sizes[:siblings] != sizes[:1] * siblings:
        return False
    return scales == scales[:1] * len(layers) or _multiply_alike(x, layers)


def _multiply_alike(x: Tensor, layers: Sequence[Layer]) -> bool:
    dtype, dtypes = amp.matmul_dtype(x), set()
    for base in map(_base_of, layers):
        is_packed = isinstance(base, QuantizedLinear)
        dtypes.add(amp.gemm_dtype(dtype, stored_weight(base)) if is_packed else dtype)
    return len(dtypes) == 1


def _contents_of(layer: Layer) -> _Contents:
    base, adapter = _base_of(layer), None
    if type(layer) in FOREIGN_LORA:
        adapter = FOREIGN_LORA[type(layer)].adapter(layer)
    # A traced program must also serve when the adapters are on again.
    elif base is not layer and (layer.adapter_is_on or not paddle.in_dynamic_mode()):
        adapter = layer.adapter_for_a_call(layer.lora_a, layer.lora_b)
    if isinstance(base, QuantizedLinear):
        return base.packed(), base.bias, adapter, (base.grad_precision, *base._settings())
    return base.weight, base.bias, adapter, is_transposed(base)


def _operands(contents: _Contents) -> ops.Operands:
    weight, bias, adapter, settings = contents
    if not isinstance(weight, dict):
        return ops.float_operands(weight, bias, settings, adapter)
    precision, config, k, n = settings
    kind = format_for(*config)
    kind.check_grad_precision(precision)
    attrs = (kind.algo, kind.group_size, k, n, is_fp8(precision))
    return ops.packed_operands(kind.weight(weight), weight.get(PERMUTATION), bias, attrs, adapter)


@traceable
def _project(x: Tensor, layers: list[_Contents]) -> list[Tensor]:
    return ops.project(x, list(map(_operands, layers)))


@traceable
def _gated_mlp(x: Tensor, layers: list[_Contents], activation: str) -> Tensor:
    gate, *up, down = map(_operands, layers)
    return ops.gated_mlp(x, gate, up[0] if up else None, down, activation)


@traceable
def _loss(x: Tensor, head: _Contents, labels: Tensor, ignore_index: int, reduction: str) -> Tensor:
    return ops.linear_cross_entropy(x, _operands(head), labels, ignore_index, reduction)


def foreign_product(x: Tensor, layer: Layer) -> Tensor:
    """The forward of a layer in `FOREIGN_LORA` that has a base."""
    base = _base_of(layer)
    if isinstance(base, QuantizedLinear) and PERMUTATION in base._packed_names:
        return base._multiply(x, FOREIGN_LORA[type(layer)].adapter(layer))
    return _project(x, [_contents_of(layer)])[0]


def _check_layer(caller: str, name: str, value: object) -> None:
    if not isinstance(value, Layer):
        came = "None" if value is None else f"a {type(value).__name__}"
        raise TypeError(f"{caller}: {name} is {came}; it must be a linear layer")


def project(x: Tensor, layers: Iterable[Layer]) -> list[Tensor]:
    """`[layer(x) for layer in layers]`, with one pass over x and one gradient for it."""
    check_tensor("project", "x", x)
    if not isinstance(layers, Iterable) and not hasattr(layers, "__getitem__"):
        raise TypeError(
            f"project: layers is a {type(layers).__name__}; it must be a list of layers"
        )
    listed, outputs = [], []
    for layer in layers:
        _check_layer("project", "an item of layers", layer)
        listed.append(layer)
    for first in range(0, len(listed), ops.MOST_SIBLINGS):
        group = listed[first : first + ops.MOST_SIBLINGS]
        if _can_fuse(x, group, len(group)):
            outputs += _project(x, list(map(_contents_of, group)))
        else:
            for layer in group:  # SOT gives up on a function whose x is in a closure.
                outputs.append(layer(x))
    return outputs


@traceable
def _cross_entropy(logits: Tensor, labels: Tensor, ignore_index: int, reduction: str) -> Tensor:
    loss = paddle.nn.functional.cross_entropy(
        amp.cast("float32", logits)[0], labels, ignore_index=ignore_index, reduction=reduction
    )
    return loss.reshape(paddle.shape(labels)) if loss.ndim not in (0, labels.ndim) else loss


def linear_cross_entropy(
    x: Tensor, layer: Layer, labels: Tensor, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """`cross_entropy(layer(x), labels)`, as in `functional.linear_cross_entropy`."""
    _check_layer("linear_cross_entropy", "layer", layer)
    if is_fusable(layer):
        return _loss(x, _contents_of(layer), labels, ignore_index, reduction)
    return _cross_entropy(layer(x), labels, ignore_index, reduction)


def try_gated_mlp(
    x: Tensor, gate: Layer, up: Layer | None, down: Layer, activation: str
) -> Tensor | None:
    """None if the layers must be called one by one."""
    layers = [gate, down] if up is None else [gate, up, down]
    if not _can_fuse(x, layers, len(layers) - 1):
        return None
    return _gated_mlp(x, list(map(_contents_of, layers)), activation)


@traceable
def gating(gate: Tensor, up: Tensor | None, activation: str) -> Tensor:
    """f(gate) * up in Paddle's ops. Without `up`, it is the second half of `gate`."""
    dtype = dtype_name(gate)
    if paddle.get_device() == "cpu" or not compat.builtins_work_on_gpu():
        gate, up = amp.cast("float32", gate, up)  # Paddle's CPU kernels take no 16-bit floats.
    if up is None:
        gate, up = paddle.chunk(gate, 2, -1)
    functional = paddle.nn.functional
    gate = functional.silu(gate) if activation == "silu" else functional.gelu(gate, True)
    return amp.cast(dtype, gate * up)[0]


class GatedMLP(Layer):
    """down_proj(silu(gate_proj(x)) * up_proj(x)). It keeps only gate and up for the backward.

    With `up_proj=None`, the first layer makes both, with the gates first. `activation` may also be
    "gelu_tanh", as in Gemma.
    """

    def __init__(
        self, gate_proj: Layer, up_proj: Layer | None, down_proj: Layer, *, activation: str = "silu"
    ) -> None:
        super().__init__()
        _check_layer("GatedMLP", "gate_proj", gate_proj)
        _check_layer("GatedMLP", "up_proj", gate_proj if up_proj is None else up_proj)
        _check_layer("GatedMLP", "down_proj", down_proj)
        if activation not in ops.ACTIVATIONS:
            raise ValueError(
                f"GatedMLP: activation is {activation!r}; it must be 'silu' or 'gelu_tanh'"
            )
        self.gate_proj, self.up_proj, self.down_proj = gate_proj, up_proj, down_proj
        self.activation = activation
        replay.watch_recompute()

    def forward(self, x: Tensor) -> Tensor:
        check_tensor("GatedMLP", "x", x)
        gate, up, down = self.gate_proj, self.up_proj, self.down_proj
        out = try_gated_mlp(x, gate, up, down, self.activation)
        if out is None:
            out = down(gating(gate(x), None if up is None else up(x), self.activation))
        return out

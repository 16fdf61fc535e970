"""A layer's experts as stacks of packed weights, which train through their adapters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle.nn import Layer

from paddle_ext._runtime import amp, compat
from paddle_ext._runtime.arrays import to_array, to_tensor
from paddle_ext._runtime.compat import Tensor, traceable
from paddle_ext._runtime.dispatch import check_tensor, dtype_name
from paddle_ext.formats import INT2, QuantConfig, half_for
from paddle_ext.formats.base import CHUNK, Weight
from paddle_ext.formats.expert_layout import interleave
from paddle_ext.formats.experts import (
    LAYERS,
    Experts,
    argument_names,
    check_floats,
    expert_format,
    stack,
    stack_config,
)
from paddle_ext.nn.fused import gating, try_gated_mlp
from paddle_ext.nn.lora import ADAPTER_KEYS, new_seed
from paddle_ext.nn.quantized import quantize_weight
from paddle_ext.ops import layers as ops
from paddle_ext.ops.lora import Adapter

_Settings = tuple[str, int, int, int]
"""The algo, the group size, K and N, as SOT cannot read a frozen dataclass."""
_Stack = tuple[list[Tensor], Adapter | None, _Settings]


class Expert(Layer):
    """One expert with layers of its own."""

    up_gate_proj: Layer
    down_proj: Layer

    def __init__(self, activation: str) -> None:
        super().__init__()
        self.activation = activation
        for name in LAYERS:
            compat.own_sublayers(self)[name] = None

    def forward(self, x: Tensor) -> Tensor:
        out = try_gated_mlp(x, self.up_gate_proj, None, self.down_proj, self.activation)
        if out is None:
            out = self.down_proj(gating(self.up_gate_proj(x), None, self.activation))
        return out


def one_by_one(experts: Sequence[Layer], x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
    """Calls each expert that has tokens. This reads the ids on the host, so it cannot be traced."""
    if not paddle.in_dynamic_mode():
        raise TypeError("experts that are separate layers cannot be traced; they must run eagerly")
    tokens, ids = x.reshape([-1, x.shape[-1]]), to_array(expert_ids)
    if ids.ndim != 2 or len(ids) != len(tokens) or list(weights.shape) != list(ids.shape):
        raise ValueError(
            f"expert_ids has shape {list(ids.shape)} and weights {list(weights.shape)}; "
            f"both must be [{len(tokens)}, top_k]"
        )
    # Paddle's CPU kernels take no 16-bit floats.
    wide, by_slot = amp.cast("float32", tokens, weights.reshape([-1, 1]))
    out = paddle.zeros_like(wide)
    for index in np.unique(ids).tolist():
        if not 0 <= index < len(experts):
            raise ValueError(f"expert_ids holds {index}; it must be from 0 to {len(experts) - 1}")
        slots = np.flatnonzero(ids == index)
        rows = to_tensor(slots // ids.shape[1], x.place)
        results = experts[index](wide.index_select(rows).astype(x.dtype)).astype(wide.dtype)
        own = by_slot.index_select(to_tensor(slots, x.place)).astype(wide.dtype)
        out = out.index_add(rows, 0, results * own)
    return out.astype(x.dtype).reshape(x.shape)


@traceable
def _grouped(
    x: Tensor, ids: Tensor, weights: Tensor, stacks: list[_Stack], activation: str
) -> Tensor:
    check_tensor("GroupedExperts", "x", x)
    layers = []
    for packed, adapter, settings in stacks:
        if adapter and dtype_name(adapter[0]) != "float32":
            adapter = adapter[0].astype("float32"), adapter[1].astype("float32"), *adapter[2:]
        layers.append(ops.packed_operands(packed, None, None, (*settings, False), adapter))
    return ops.grouped_experts(x, ids, weights, layers[0], layers[1], activation)


class GroupedExperts(compat.PackedLayer):
    """The sum over j of weights[token, j] * expert_ids[token, j]'s gated MLP of x[token].

    `experts` is a `fastdeploy.Experts` in int8, int4 or int2. The first two may have groups and
    zero points. H and I are multiples of 64. `add_lora` gives the layer `up_gate_proj_lora_a` and
    three more such stacks. If a tool leaves its experts unlike, they become its sublayers.
    """

    adapter_is_on = True
    """False inside `adapters_off`."""

    def __init__(self, experts: Experts, *, activation: str = "silu") -> None:
        super().__init__()
        name = type(self).__name__
        if not isinstance(experts, Experts):
            raise TypeError(
                f"{name}: experts is a {type(experts).__name__}; it must be a fastdeploy.Experts"
            )
        if activation not in ops.ACTIVATIONS:
            raise ValueError(
                f"{name}: activation is {activation!r}; it must be 'silu' or 'gelu_tanh'"
            )
        self.activation, self.interleaved = activation, experts.shuffled
        self.quant_configs: dict[str, QuantConfig] = {}
        self._described: dict[str, tuple[list[str], _Settings]] = {}
        self.adapter_settings: dict[str, tuple[float, float]] = {}
        """The scaling and the dropout of each of the two layers that has adapters."""
        for layer, weight in zip(LAYERS, experts[:2], strict=True):
            self.quant_configs[layer] = stack_config(name, layer.removesuffix("_proj"), weight)
        self._check_shapes(experts)
        for layer, (codes, *others) in zip(LAYERS, experts[:2], strict=True):
            self._hold(layer, [interleave(codes) if experts.shuffled else codes, *others])

    def _check_shapes(self, experts: Experts) -> None:
        name, kinds = type(self).__name__, [each.format for each in self.quant_configs.values()]
        if experts.shuffled and {kind.algo for kind in kinds} != {INT2.algo}:
            raise ValueError(
                f"{name}: shuffled is True; it must be False, as only int2 is shuffled"
            )
        down = kinds[1].tensors(*experts.down)
        count, (inner, hidden) = len(down[0]), kinds[1].sizes(down)
        if inner % CHUNK or hidden % CHUNK:
            raise ValueError(f"{name}: H is {hidden} and I {inner}; both must be multiples of 64")
        half = half_for(dtype_name(getattr(down, kinds[1].scale)))
        sizes = [(hidden, 2 * inner), (inner, hidden)]
        for layer, kind, weight, (k, n) in zip(LAYERS, kinds, experts[:2], sizes, strict=True):
            named = zip(
                argument_names(kind, layer), weight, kind.layout(k, n, half).values(), strict=True
            )
            for key, tensor, (shape, dtype) in named:
                if (list(tensor.shape), dtype_name(tensor)) != ([count, *shape], dtype):
                    raise ValueError(
                        f"{name}: {key} is {dtype_name(tensor)} {list(tensor.shape)}; "
                        f"it must be {dtype} {[count, *shape]}"
                    )

    def _hold(self, layer: str, weight: Weight) -> None:
        for key, tensor in zip(self.packed_names(layer), weight, strict=True):
            self.register_buffer(key, tensor)
        self.describe_stack(layer)

    def describe_stack(self, layer: str) -> None:
        """Call this once a layer's format and buffers are set."""
        kind, names = self.quant_configs[layer].format, self.packed_names(layer)
        sizes = kind.sizes(kind.tensors(*(getattr(self, name) for name in names)))
        algo = ops.INTERLEAVED_INT2 if self.interleaved else kind.algo
        self._described[layer] = names, (algo, kind.group_size, *sizes)

    @staticmethod
    def from_float(
        up_gate: Tensor,
        down: Tensor,
        algo: str = "weight_only_int8",
        group_size: int = -1,
        *,
        zero_point: bool = False,
        activation: str = "silu",
    ) -> GroupedExperts:
        """Quantizes [E, H, 2 * I], whose first I columns are the gates, and [E, I, H]."""
        config = QuantConfig(expert_format(algo).algo, group_size, zero_point)
        check_floats("GroupedExperts", up_gate, down)
        count, inner, hidden = down.shape
        if not count or inner % CHUNK or hidden % CHUNK:
            raise ValueError(
                f"GroupedExperts: down has shape {list(down.shape)}; "
                "it must be [E, I, H], with E from 1 up, and I and H multiples of 64"
            )

        def packed(weights: Tensor) -> Weight:
            layers = (quantize_weight(each, config) for each in compat.unstacked(weights))
            return stack((config.format.weight(m.packed()) for m in layers), weights.place)

        return GroupedExperts(Experts(packed(up_gate), packed(down)), activation=activation)

    def packed_names(self, layer: str) -> list[str]:
        """The buffers of "up_gate_proj" or "down_proj", in the order of its format's tensors."""
        return argument_names(self.quant_configs[layer].format, layer)

    def adapters(self) -> dict[str, Tensor]:
        """The stacks of adapters, by name."""
        names = (f"{layer}_{key}" for layer in self.adapter_settings for key in ADAPTER_KEYS)
        return {name: getattr(self, name) for name in names}

    def _stack(self, layer: str) -> _Stack:
        (names, settings), packed, adapter = self._described[layer], [], None
        for name in names:
            packed.append(getattr(self, name))
        # A traced program must also serve when the adapters are on again.
        if layer in self.adapter_settings and (self.adapter_is_on or not paddle.in_dynamic_mode()):
            down, up = getattr(self, f"{layer}_lora_a"), getattr(self, f"{layer}_lora_b")
            scaling, rate = self.adapter_settings[layer]
            rate = rate if self.training else 0.0
            adapter = down, up, new_seed(down) if rate else None, scaling, rate
        return packed, adapter, settings

    def forward(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        """x is [..., H], and the others are [tokens, top_k]. The result has x's shape and dtype."""
        return self._mix(x, expert_ids, weights)

    def _mix(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        if not self.quant_configs:
            return one_by_one(list(self.children()), x, expert_ids, weights)
        stacks = [self._stack(LAYERS[0]), self._stack(LAYERS[1])]
        return _grouped(x, expert_ids, weights, stacks, self.activation)

    def _is_packed(self, tensor: Tensor) -> bool:
        return not isinstance(tensor, compat.Parameter)

    def _was_cast_to(self, dtype: Any) -> None:
        self.float_dtype = compat.name_of_dtype(dtype)

    def extra_repr(self) -> str:
        if not self.quant_configs:
            return ""
        (first, *_), (*_, inner, hidden) = self._described[LAYERS[1]]
        formats = " and ".join(dict.fromkeys(map(str, self.quant_configs.values())))
        return f"{len(getattr(self, first))} of {hidden} x {inner}, {formats}"

"""Keeps what a known class does around its product or norm, once a tool has made that ours.

Each class here is a mixin, which `in_place` puts before our class (`_ours`) and the layer's
original one (`_theirs`).
"""

from __future__ import annotations

from typing import Any, ClassVar

import paddle
from paddle import distributed
from paddle.nn import Layer

from paddle_ext import nn
from paddle_ext._runtime import amp, compat
from paddle_ext._runtime.compat import Tensor, traceable
from paddle_ext._runtime.dispatch import dtype_name
from paddle_ext.models.kinds import Role, is_transposed, role_of
from paddle_ext.nn.dense import BareLinear
from paddle_ext.nn.quantized import stored_weight
from paddle_ext.nn.read_only import computed_weight

_SPLIT_AXES = {Role.ROWS: 0, Role.COLUMNS: 1}
# By these, Fleet decides which tensors it broadcasts and which gradients it adds up.
_MARKS = ("is_distributed", "no_sync", "expert", "mp_moe", "sequence_parallel")


def split_axis(layer: Layer) -> int | None:
    """The axis of [K, N] of which a tensor-parallel layer holds one rank's part; else None."""
    axis = _SPLIT_AXES.get(role_of(type(layer)))
    return axis if axis is not None and layer.is_mp else None


def is_shard(tensor: Tensor) -> bool:
    return bool(getattr(tensor, "is_distributed", False))


def is_split_across_ranks(model: Layer) -> bool:
    """By tensor or expert parallelism. Some models mark a tensor even in a single process."""
    marked = (is_shard(t) or getattr(t, "no_sync", False) for t in model.state_dict().values())
    return distributed.get_world_size() > 1 and any(marked)


def mark_as_shard(tensor: Tensor, axis: int) -> None:
    """Fleet overwrites every tensor without this mark with the first rank's."""
    tensor.is_distributed, tensor.split_axis = True, axis


def marked_like(source: Tensor, tensor: Tensor) -> Tensor:
    """For a tensor that replaces or adapts `source`, which may belong to one rank alone."""
    marks = {name: getattr(source, name) for name in _MARKS if getattr(source, name, False)}
    if marks and not isinstance(tensor, compat.Parameter):  # Only those keep attributes.
        tensor = compat.as_parameter(tensor, {"trainable": False})
    for name, value in marks.items():
        setattr(tensor, name, value)
    return tensor


def why_out_of_reach(layer: Layer) -> str | None:
    """Why our product cannot take the place of the layer's; or None."""
    if role_of(type(layer)) is Role.HEAD and layer.vocab_parallel:
        return "it is a head that is split across ranks"
    return None


def why_not_faster(layer: Layer) -> str | None:
    """As `why_out_of_reach`, for a layer that stays in float."""
    overlaps = getattr(layer, "mp_async_allreduce", False) or getattr(
        layer, "sp_async_reduce_scatter", False
    )
    if split_axis(layer) == 1 and overlaps:
        return "Fleet overlaps its product with a collective"
    return why_out_of_reach(layer)


def share_adapters(layer: Layer) -> None:
    """Of a tensor-parallel layer's adapters, one is split as its weight is, and one is whole."""
    if (axis := split_axis(layer)) is None:
        for adapter in (layer.lora_a, layer.lora_b):
            marked_like(stored_weight(layer.base), adapter)
        return
    split, whole = (layer.lora_b, layer.lora_a) if axis else (layer.lora_a, layer.lora_b)
    mark_as_shard(split, axis)
    group = layer.model_parallel_group
    with paddle.no_grad():
        distributed.broadcast(whole, group.ranks[0], group)


class _SummedGradient(paddle.autograd.PyLayer):
    """The identity, for a tensor of whose gradient each rank computes one term."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, group: Any) -> Tensor:
        context.group = group
        return tensor.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        gradient = gradient.clone()
        distributed.all_reduce(gradient, group=context.group)
        return gradient


class _WithOurProduct:
    """A Fleet layer as its own `forward` sees it. That runs the collectives, and calls `linear`."""

    weight = None
    # With these, Fleet would multiply by `weight` itself, or scale the bias.
    mp_async_allreduce = sp_async_reduce_scatter = fuse_matmul_bias = False
    mp_scale = None

    def __init__(self, layer: Layer) -> None:
        self._layer = layer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    def linear(self, x: Tensor, weight: None, bias: Tensor = None, name: Any = None) -> Tensor:
        layer, add_bias = self._layer, bias is not None
        if isinstance(layer, nn.QuantizedLinear):
            return layer._multiply(x, None, add_bias)
        if not isinstance(layer, nn.LoRALinear):
            return layer._multiply(x, add_bias)
        adapters = [layer.lora_a, layer.lora_b]
        if layer.is_mp and paddle.is_grad_enabled():
            group = layer.model_parallel_group
            adapters = [
                t if is_shard(t) or t.stop_gradient else _SummedGradient.apply(t, group)
                for t in adapters
            ]
        return layer._adapted(x, adapters[0], adapters[1], add_bias)


class _Mixin:
    _ours: ClassVar[Any]
    _theirs: ClassVar[Any]


class _Parallel(_Mixin):
    def forward(self: Any, x: Tensor) -> Tensor:
        return self._theirs.forward(_WithOurProduct(self), x)


class _OtherShards(_Mixin):
    """Fleet's own method knows only `weight` and `bias`, and takes other tensors to be whole."""

    def sharded_state_dict(self: Any, structured_name_prefix: str = "") -> dict[str, Any]:
        group, state, axes = self.model_parallel_group, {}, {}
        for name, tensor in self.state_dict().items():
            if is_shard(tensor) and getattr(tensor, "split_axis", None) is None:
                # A packed shard is no slice of a whole tensor, so only this rank may load it.
                name = f"{name}_{group.rank}_of_{group.nranks}"
            elif is_shard(tensor):
                axes[name] = tensor.split_axis
            state[name] = tensor
        return distributed.build_sharded_state_dict(state, axes, structured_name_prefix)


class _SameWayRound(_Mixin):
    @computed_weight
    def weight(self) -> Tensor:
        """The weight that the layer computes with, the way round that its class has it."""
        weight = self._ours.weight.fget(self)
        return weight.T.contiguous() if is_transposed(self) else weight


class _Head(_Mixin):
    transpose_weight = True

    def forward(self: Any, hidden_states: Tensor, tensor_parallel_output: Any = None) -> Any:
        config = self.config
        if config.get("use_fused_head_and_loss_fn", False) or config.sequence_parallel:
            return self._theirs.forward(self, hidden_states, tensor_parallel_output)
        return self._ours.forward(self, hidden_states)


@traceable
def _cast_like(out: Any, other: Tensor) -> Any:
    return out if isinstance(out, tuple) else amp.cast(dtype_name(other), out)[0]


class _CastsToWeight(_Mixin):
    def forward(self: Any, hidden_states: Tensor, residual: Tensor = None) -> Any:
        return _cast_like(self._ours.forward(self, hidden_states, residual), self.weight)


class _CastsToInput(_Mixin):
    def forward(self: Any, x: Tensor, residual: Tensor = None) -> Any:
        x = x[0] if isinstance(x, tuple) else x  # As the stage of a pipeline passes it.
        return _cast_like(self._ours.forward(self, x, residual), x)


FORWARDS = tuple(cls.forward for cls in (_Parallel, _Head, _CastsToWeight, _CastsToInput))


def mixins(role: Role, ours: type) -> tuple[type, ...]:
    """The classes that keep `role` for a layer of the class `ours`."""
    stores_weight = ours is BareLinear
    if role in _SPLIT_AXES:
        return (_Parallel,) if stores_weight else (_Parallel, _OtherShards)
    computed = () if stores_weight else (_SameWayRound,)
    by_role: dict[Role, tuple[type, ...]] = {
        Role.FUSED: computed,
        Role.HEAD: (_Head, *computed),
        Role.CASTS_TO_WEIGHT: (_CastsToWeight,),
        Role.CASTS_TO_INPUT: (_CastsToInput,),
    }
    return by_role.get(role, ())

"""Fleet's tensor-parallel layers: their collectives stay around our product."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import distributed
from paddle.nn import Layer

from paddle_ext import nn
from paddle_ext._runtime import compat
from paddle_ext._runtime.compat import Tensor
from paddle_ext.models.layers.kinds import Kind, Known, Role, register, role_of
from paddle_ext.models.layers.roles import Mixin
from paddle_ext.nn.dense import BareLinear
from paddle_ext.nn.quantized import stored_weight

# By these, Fleet decides which tensors it broadcasts and which gradients it adds up.
_MARKS = ("is_distributed", "no_sync", "expert", "mp_moe", "sequence_parallel")


def split_axis(layer: Layer) -> int | None:
    """The axis of [K, N] of which a tensor-parallel layer holds one rank's part; else None."""
    axis = role_of(type(layer)).split_axis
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
        return layer.adapted_product(x, adapters[0], adapters[1], add_bias=add_bias)


class _Parallel(Mixin):
    def forward(self: Any, x: Tensor) -> Tensor:
        return self._theirs.forward(_WithOurProduct(self), x)


class _PackedShards(Mixin):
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


def _overlaps_a_collective(layer: Layer) -> str | None:
    options = ("mp_async_allreduce", "sp_async_reduce_scatter")
    if split_axis(layer) == 1 and any(getattr(layer, option, False) for option in options):
        return "Fleet overlaps its product with a collective"
    return None


_ROWS, _COLUMNS = (
    Role((_Parallel,), (_PackedShards,), split_axis=axis, slower_reason=_overlaps_a_collective)
    for axis in (0, 1)
)
register(
    *(
        Known(f"paddle.distributed.fleet.{name}", Kind.LINEAR, BareLinear, role)
        for name, role in [
            ("layers.mpu.mp_layers.ColumnParallelLinear", _COLUMNS),
            ("layers.mpu.mp_layers.RowParallelLinear", _ROWS),
            ("utils.sequence_parallel_utils.ColumnSequenceParallelLinear", _COLUMNS),
            ("utils.sequence_parallel_utils.RowSequenceParallelLinear", _ROWS),
        ]
    )
)

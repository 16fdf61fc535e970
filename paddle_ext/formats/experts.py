"""The experts of one layer, in int2, int4 or int8, and their parts for tensor parallelism."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from paddle_ext import ops
from paddle_ext._runtime.arrays import Array, to_array, to_tensor
from paddle_ext._runtime.compat import Tensor
from paddle_ext._runtime.dispatch import check_tensor, dtype_name
from paddle_ext.formats import FORMATS, INT2, INT4, INT8, INT25, Format
from paddle_ext.formats.base import CHUNK, Weight
from paddle_ext.formats.config import QuantConfig, check_algo
from paddle_ext.formats.expert_layout import row_of_feature, shuffle_rows
from paddle_ext.formats.two_bit import Packed
from paddle_ext.formats.weight_only import GROUP_SIZES, Quantized

LAYERS = ("up_gate_proj", "down_proj")


def expert_format(algo: str) -> Format:
    return FORMATS[check_algo(algo, (INT2.algo, INT4.algo, INT8.algo))]


def _recognize(op: str, tensors: Weight) -> tuple[Format, Weight]:
    """The format of a tuple of tensors, and the same tensors as that format's named tuple."""
    if len(tensors) == len(Quantized._fields):
        codes, scale = weight = Quantized(*tensors)
        for name, tensor in weight._asdict().items():
            check_tensor(op, name, tensor)
        if len(scale.shape) != len(codes.shape) - 1:
            raise ValueError(
                f"{op}: quant_weight has shape {list(codes.shape)} and weight_scale "
                f"{list(scale.shape)}; there must be one scale for each column"
            )
        return INT8 if codes.shape[-2] == scale.shape[-1] else INT4, weight
    packed = Packed(*tensors)
    check_tensor(op, "zipped_weight", packed.zipped_weight)
    return INT2 if dtype_name(packed.zipped_weight) == INT2.dtype else INT25, packed


def _share(op: str, size: int, rank: int, world_size: int) -> range:
    """One rank's part of `size`, in whole chunks. The first ranks get those that are left over."""
    chunks = size // CHUNK
    if size % CHUNK or not 0 <= rank < world_size <= chunks:
        raise ValueError(
            f"{op}: rank is {rank} and world_size {world_size}, for a size of {size}; "
            "it must be whole groups of 64, with world_size at most their number and rank below it"
        )
    each, extra = divmod(chunks, world_size)
    first, end = (CHUNK * (r * each + min(r, extra)) for r in (rank, rank + 1))
    return range(first, end)


def split_rows(weight: Weight, rank: int, world_size: int) -> Weight:
    """One rank's rows, in whole groups. The ranks' products add up to the whole one."""
    kind, weight = _recognize("split_rows", weight)
    k, n = kind.sizes(weight)
    rows = _share("split_rows", k, rank, world_size)
    if kind is INT2:  # winx_unzip also takes a flat local_scale, whose entries share bytes.
        needed = [*weight.zipped_weight.shape[:-2], *kind.layout(k, n)["local_scale"][0]]
        if (shape := list(getattr(weight.local_scale, "shape", []))) != needed:
            raise ValueError(f"split_rows: local_scale has shape {shape}; it must be {needed}")
    return kind.take_rows(weight, rows)


def split_columns(weight: Weight, rank: int, world_size: int, *, gated: bool = False) -> Weight:
    """One rank's columns, cut where `split_rows` cuts the rows of the next layer.

    With `gated`, the columns are the gates and then their partners, and so are the result's.
    """
    kind, weight = _recognize("split_columns", weight)
    _, n = kind.sizes(weight)
    if gated and n % 2:
        raise ValueError(f"split_columns: weight has {n} columns; gated needs an even number")
    halves: Array = np.arange(n).reshape(1 + gated, -1)
    share = _share("split_columns", halves.shape[1], rank, world_size)
    return kind.take_columns(weight, halves[:, share].reshape(-1))


class Experts(NamedTuple):
    """Stacks of [H, 2 * I] and [I, H] matrices: two `Packed` for int2, or else two `Quantized`."""

    up_gate: Weight
    down: Weight
    shuffled: bool = False
    """Whether the rows went through `shuffle_rows` before they were encoded. Only int2's can."""

    @property
    def algo(self) -> str:
        return _recognize("Experts", self.up_gate)[0].algo

    def split(self, rank: int, world_size: int) -> Experts:
        """One rank's part of I, in whole groups. The ranks' results add up to the whole one."""
        up_gate = split_columns(self.up_gate, rank, world_size, gated=True)
        return Experts(up_gate, split_rows(self.down, rank, world_size), self.shuffled)


def stack(matrices: Iterable[Weight], place: Any = None) -> Weight:
    """Packed matrices of one format and size as one stack, by default on the current device."""
    first, *_ = matrices = list(matrices)
    arrays = (np.stack(list(map(to_array, tensors))) for tensors in zip(*matrices, strict=True))
    return type(first)(*(to_tensor(array, place) for array in arrays))


def stack_config(op: str, name: str, weight: Weight) -> QuantConfig:
    """The format of a stack's tensors. That of int8 and int4 may have groups and zero points."""
    for tensor in weight:
        check_tensor(op, f"a tensor of {name}", tensor)
    codes, *others = (list(tensor.shape) for tensor in weight)
    if len(weight) == len(Packed._fields):
        return QuantConfig(INT2.algo)
    if len(weight) in (2, 3) and len(codes) == 3 and len(scale := others[0]) in (2, 3):
        algo = (INT8 if codes[1] == scale[-1] else INT4).algo
        sizes = (size for size in GROUP_SIZES if -(-codes[2] // size) == scale[1])
        if size := -1 if len(scale) == 2 else next(sizes, None):
            return QuantConfig(algo, size, len(weight) == 3)
    raise ValueError(
        f"{op}: {name} has the shapes {[codes, *others]}; they must be those of "
        "weight_quantize's or winx_zip's results, with a first axis for the experts"
    )


def check_floats(op: str, up_gate: Tensor, down: Tensor) -> None:
    check_tensor(op, "up_gate", up_gate)
    check_tensor(op, "down", down)
    first, second = list(up_gate.shape), list(down.shape)
    if len(second) != 3 or first != [second[0], second[2], 2 * second[1]]:
        raise ValueError(
            f"{op}: up_gate has shape {first} and down {second}; "
            "they must be [E, H, 2 * I] and [E, I, H]"
        )


def encode_experts(up_gate: Tensor, down: Tensor, *, algo: str = INT2.algo) -> Experts:
    """From 16-bit floats [E, H, 2 * I], whose first I columns are the gates, and [E, I, H]."""
    kind = expert_format(algo)
    check_floats("encode_experts", up_gate, down)

    def encode(weight: Tensor) -> Weight:
        if kind is INT2:
            return kind.pack(shuffle_rows(weight))
        arrays = to_array(weight)
        if not np.isfinite(arrays).all():
            raise ValueError("encode_experts: a weight holds NaN or Inf; it must be finite")
        return stack((kind.pack(to_tensor(a, weight.place)) for a in arrays), weight.place)

    return Experts(encode(up_gate), encode(down), shuffled=kind is INT2)


def argument_names(kind: Format, layer: str) -> list[str]:
    """What the experts' ops call the tensors of one layer, in the order of the format's own."""
    short = {kind.tensors._fields[0]: "weight", kind.scale: "scale"}
    return [f"{layer}_{short.get(name, name)}" for name in kind.tensors._fields]


def as_shuffled(experts: Experts) -> Experts:
    """int2 experts for the interleaved layout.

    Packed rows cannot be shuffled afterwards. Without the shuffle, each layer's input features must
    move instead: this moves the second layer's, and the caller must move those of x.
    """
    if experts.shuffled:
        return experts
    up_gate = Packed(*experts.up_gate)
    return Experts(
        INT2.take_columns(up_gate, row_of_feature(INT2.sizes(up_gate)[1])), experts.down, True
    )


def ffn(algo: str, x: Tensor, counts: Tensor, **arguments: Any) -> Tensor:
    """The experts' op for `algo`. `arguments` include the buffers of a `GroupedExperts`."""
    arguments = {"up_gate_proj_bias": None} | arguments
    if algo == INT2.algo:
        return ops.moe_expert_ffn_wint2(x, counts, **arguments)
    return ops.moe_expert_ffn(x, counts, quant_method=algo, **arguments)

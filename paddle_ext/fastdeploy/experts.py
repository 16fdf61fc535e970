"""The int2 experts of one layer: from float weights, or from a FastDeploy checkpoint."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import paddle

from paddle_ext import quant
from paddle_ext._dispatch import Tensor, check_tensor
from paddle_ext.check.arrays import for_paddle, to_array, to_tensor
from paddle_ext.checkpoint import Checkpoint, PathLike, Spec
from paddle_ext.fastdeploy.layout import (
    INT2,
    Packed,
    packed_specs,
    shuffle_rows,
    split_columns,
    split_rows,
)

# A checkpoint's names for the tensors of a Packed.
_SUFFIXES = ("quant_weight", "weight_scale", "code_scale", "code_zp", "super_scales")
_LAYERS = ("up_gate_proj", "down_proj")


class Experts(NamedTuple):
    """Stacks of [H, 2 * I] and [I, H] matrices, in the plain layout."""

    up_gate: Packed
    down: Packed
    shuffled: bool
    """Whether the rows of each group went through `shuffle_rows` before they were encoded."""

    def split(self, rank: int, world_size: int) -> Experts:
        """One rank's part of I, in whole groups. The ranks' results add up to the whole one."""
        up_gate = split_columns(self.up_gate, rank, world_size, gated=True)
        return Experts(up_gate, split_rows(self.down, rank, world_size), self.shuffled)


def encode_experts(up_gate: Tensor, down: Tensor) -> Experts:
    """From 16-bit floats [E, H, 2 * I], whose first I columns are the gates, and [E, I, H]."""
    check_tensor("encode_experts", "up_gate", up_gate)
    check_tensor("encode_experts", "down", down)
    first, second = list(up_gate.shape), list(down.shape)
    if len(second) != 3 or first != [second[0], second[2], 2 * second[1]]:
        raise ValueError(
            f"encode_experts: up_gate has shape {first} and down {second}; "
            "they must be [E, H, 2 * I] and [E, I, H]"
        )
    stacks = [quant.winx_zip(shuffle_rows(w), INT2) for w in (up_gate, down)]
    return Experts(Packed(*stacks[0]), Packed(*stacks[1]), shuffled=True)


def _needed(file: Checkpoint, first_expert: str) -> dict[str, Spec]:
    """What each expert must have, by the first one's sizes and dtype."""
    name = f"{first_expert}.up_gate_proj.quant_weight"
    shape = file.spec(name).shape
    if len(shape) != 2 or shape[0] % 16 or shape[1] % 128:
        raise ValueError(
            f"{name} in {file.path} has shape {shape}; "
            "it must be [H / 4, 2 * I], with H and I multiples of 64"
        )
    is_float16 = file.spec(f"{first_expert}.up_gate_proj.super_scales").dtype == "float16"
    half = "float16" if is_float16 else "bfloat16"
    hidden, inner, needed = 4 * shape[0], shape[1] // 2, {}
    for layer, (k, n) in zip(_LAYERS, [(hidden, 2 * inner), (inner, hidden)], strict=True):
        for suffix, spec in zip(_SUFFIXES, packed_specs(k, n, INT2, half).values(), strict=True):
            needed[f"{layer}.{suffix}"] = Spec(*spec)
    return needed


def _read(file: Checkpoint, expert: str, needed: dict[str, Spec], shuffled: bool) -> Experts:
    tensors = []
    for suffix, spec in needed.items():
        name = f"{expert}.{suffix}"
        if (found := file.spec(name)) != spec:
            raise ValueError(
                f"{name} in {file.path} is {found.dtype} {found.shape}; "
                f"it must be {spec.dtype} {spec.shape}"
            )
        tensors.append(to_tensor(file.read(name), "cpu"))
    return Experts(Packed(*tensors[:5]), Packed(*tensors[5:]), shuffled)


def _stack(matrices: Sequence[Packed]) -> Packed:
    stacks = (np.stack([to_array(t) for t in tensors]) for tensors in zip(*matrices, strict=True))
    return Packed(*(paddle.to_tensor(for_paddle(stack)) for stack in stacks))


def load_experts(
    path: PathLike, prefix: str, *, shuffled: bool, rank: int = 0, world_size: int = 1
) -> Experts:
    """Read `<prefix>.experts.<e>.<up_gate_proj | down_proj>.*` onto the current device.

    A checkpoint does not say whether its rows are `shuffled`. Those that FastDeploy's fused kernel
    reads are. With a `world_size`, only that `rank`'s part of each expert is kept.
    """
    if not isinstance(shuffled, bool):
        raise TypeError(f"load_experts: shuffled is {shuffled!r}; it must be True or False")
    file, pattern = Checkpoint(path), re.compile(re.escape(prefix) + r"\.experts\.(\d+)\.")
    count = len({match[1] for name in file.specs if (match := pattern.match(name))})
    needed = _needed(file, f"{prefix}.experts.0")
    experts = [
        _read(file, f"{prefix}.experts.{e}", needed, shuffled).split(rank, world_size)
        for e in range(count)
    ]
    return Experts(
        _stack([e.up_gate for e in experts]), _stack([e.down for e in experts]), shuffled
    )

"""Which pieces of a checkpoint's tensors make up each tensor of a PaddleFormers model.

The model's class has rules for that, which transpose, rename and fuse. Paddle works them out.
"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from paddle.distributed import fleet
from paddle.nn import Layer

from paddle_ext._runtime.compat import Tensor
from paddle_ext.models.layers import parallel
from paddle_ext.models.layers.walk import distinct_tensors
from paddle_ext.paddleformers.compat.rules import Conversion, loading_rules


class Piece(NamedTuple):
    """`tensor[to] = source[taken].transpose(axes)`."""

    source: str
    taken: tuple[slice, ...]
    axes: list[int]
    to: tuple[slice, ...]


def _shards(tensor: Tensor) -> tuple[list[int], list[list[int]], list[int]]:
    """The whole shape, and the offsets of every rank's part and of this rank's."""
    shape, origin = list(tensor.shape), [0] * len(tensor.shape)
    if not parallel.is_shard(tensor) or (axis := getattr(tensor, "split_axis", None)) is None:
        return shape, [origin], origin
    group = fleet.get_hybrid_communicate_group().get_model_parallel_group()
    offsets = [[*origin[:axis], r * shape[axis], *origin[axis + 1 :]] for r in range(group.nranks)]
    shape[axis] *= group.nranks
    return shape, offsets, offsets[group.rank]


def find_pieces(
    model: Layer, shapes: Mapping[str, list[int]], path: Path, is_converted: bool
) -> dict[str, list[Piece]]:
    """`shapes` are the file's. One that `is_converted` has the model's names and layouts."""
    if (rules := [] if is_converted else loading_rules(model)) is None:
        raise ValueError(f"{type(model).__name__} has no rules for loading a checkpoint")
    tensors = distinct_tensors(model)
    shards = {name: _shards(tensor) for name, tensor in tensors.items()}
    wanted = {name: (whole, offsets) for name, (whole, offsets, _) in shards.items()}
    try:
        conversion = Conversion(rules, shapes, wanted)
    except KeyError as error:
        raise ValueError(f"{path} lacks the tensor {error.args[0]}, which the model has") from None
    except (ValueError, AssertionError) as error:
        raise ValueError(f"{path} does not fit {type(model).__name__}: {error}") from None
    found = {}
    for name, (whole, _, start) in shards.items():
        if (shape := conversion.shape(name)) != whole:
            raise ValueError(f"{path} gives {name} the shape {shape}; the model needs {whole}")
        part = [slice(at, at + size) for at, size in zip(start, tensors[name].shape, strict=True)]
        found[name] = [
            Piece(source, taken, axes, _moved(to, start))
            for source, taken, axes, to in conversion.pieces(name, part)
        ]
    return found


def _moved(slices: tuple[slice, ...], origin: list[int]) -> tuple[slice, ...]:
    return tuple(slice(s.start - at, s.stop - at) for s, at in zip(slices, origin, strict=True))

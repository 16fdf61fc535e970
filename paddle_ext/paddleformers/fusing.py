"""Makes one quantized layer from pieces of others. Their codes and scales are only moved."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from paddle_ext import nn
from paddle_ext._runtime.arrays import Array, to_array, to_tensor
from paddle_ext.formats import format_of
from paddle_ext.formats.base import CHUNK

_RUN = 16  # Packed columns can be moved only in runs of this many.


class Block(NamedTuple):
    """Rows and columns of the [K, N] weight of the layer `source`."""

    source: str
    rows: slice
    columns: slice


def _why_not(layers: Mapping[str, nn.QuantizedLinear], blocks: Sequence[Block]) -> str | None:
    first, rows = next(iter(layers.values())), blocks[0].rows
    settings = {
        (m.algo, m.group_size, m.in_features, m.packed()[m.SCALE].dtype) for m in layers.values()
    }
    if len(settings) > 1:
        return "they differ in their bits, group size or dtype"
    orders = [layer.packed().get("permutation") for layer in layers.values()]
    if len({None if order is None else to_array(order).tobytes() for order in orders}) > 1:
        return "their rows are in different orders (act-order)"
    if any(b.rows != rows or b.columns.start % _RUN or b.columns.stop % _RUN for b in blocks):
        return f"the model does not take their columns in runs of {_RUN}"
    if rows.stop - rows.start != first.in_features and orders[0] is not None:
        return "rows in act-order cannot be split across ranks"
    if rows.start % (step := max(CHUNK, first.group_size)):
        return f"this rank's rows start at {rows.start}, which is no multiple of {step}"
    return None


def _side_by_side(layers: Sequence[nn.QuantizedLinear]) -> dict[str, Array]:
    """The packed tensors of all the layers' columns. A missing zero point is zero."""
    parts = [{key: to_array(t) for key, t in layer.packed().items()} for layer in layers]
    if any("zero_point" in part for part in parts):
        for part in parts:
            part.setdefault("zero_point", np.zeros(part["weight_scale"].shape, "int8"))
    return {
        key: np.concatenate([part[key] for part in parts], 0 if key == "quant_weight" else -1)
        for key in parts[0].keys() - {"permutation"}
    }


def fuse(layers: Mapping[str, nn.QuantizedLinear], blocks: Sequence[Block]) -> nn.QuantizedLinear:
    """The layer whose columns are those of the blocks, in order. It has no bias."""
    first, (_, rows, columns) = layers[blocks[0].source], blocks[0]
    k, n = rows.stop - rows.start, sum(b.columns.stop - b.columns.start for b in blocks)
    if len(blocks) == 1 and (k, columns.start, n) == (first.in_features, 0, first.out_features):
        return first
    if reason := _why_not(layers, blocks):
        raise ValueError(f"it cannot be made from {', '.join(layers)}: {reason}")
    place, arrays = first.packed()[first.SCALE].place, _side_by_side(list(layers.values()))
    kind = format_of(first.algo, arrays)
    widths = [kind.padded_sizes(0, layer.out_features)[1] for layer in layers.values()]
    starts = dict(zip(layers, np.cumsum([0, *widths]), strict=False))
    order = [starts[b.source] + np.arange(b.columns.start, b.columns.stop) for b in blocks]
    weight = kind.weight({key: to_tensor(array, place) for key, array in arrays.items()})
    taken = range(rows.start, rows.start + kind.padded_sizes(k, 0)[0])
    weight = kind.take_columns(
        kind.take_rows(weight, taken, first.group_size), np.concatenate(order)
    )
    tensors = {
        key: t for key, t in first.packed().items() if key == "permutation"
    } | weight._asdict()
    tensors |= {"bias": None, "algo": first.algo, "group_size": first.group_size}
    return type(first)(**tensors, in_features=k, out_features=n)

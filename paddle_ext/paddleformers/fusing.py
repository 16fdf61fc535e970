"""Makes one quantized layer from pieces of others. Their codes and scales are only moved."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from paddle_ext import nn
from paddle_ext._runtime.arrays import to_array
from paddle_ext.formats import LayerSpec
from paddle_ext.formats.base import CHUNK
from paddle_ext.formats.config import PERMUTATION
from paddle_ext.formats.joining import join_columns
from paddle_ext.nn.quantized import from_packed

_RUN = 16  # Packed columns can be moved only in runs of this many.


class Block(NamedTuple):
    """Rows and columns of the [K, N] weight of the layer `source`."""

    source: str
    rows: slice
    columns: slice


def _fuse(layers: Mapping[str, nn.QuantizedLinear], blocks: Sequence[Block]) -> nn.QuantizedLinear:
    rows, orders = blocks[0].rows, [layer.packed().get(PERMUTATION) for layer in layers.values()]
    if len(sizes := {layer.in_features for layer in layers.values()}) > 1:
        raise ValueError("they differ in their number of inputs")
    if len({None if order is None else to_array(order).tobytes() for order in orders}) > 1:
        raise ValueError("their rows are in different orders (act-order)")
    if any(b.rows != rows or b.columns.start % _RUN or b.columns.stop % _RUN for b in blocks):
        raise ValueError(f"the model does not take their columns in runs of {_RUN}")
    if (k := rows.stop - rows.start) not in sizes and orders[0] is not None:
        raise ValueError("rows in act-order cannot be split across ranks")
    config, weight = join_columns(
        [(m.quant_config, m.quant_config.format.weight(m.packed())) for m in layers.values()]
    )
    if rows.start % (step := max(CHUNK, config.group_size)):
        raise ValueError(f"this rank's rows start at {rows.start}, which is no multiple of {step}")
    kind = config.format
    widths = [kind.padded_sizes(0, layer.out_features)[1] for layer in layers.values()]
    starts = dict(zip(layers, np.cumsum([0, *widths]), strict=False))
    columns = np.concatenate([starts[b.source] + np.r_[b.columns] for b in blocks])
    weight = kind.take_rows(weight, range(rows.start, rows.start + kind.padded_sizes(k, 0)[0]))
    tensors = kind.take_columns(weight, columns)._asdict() | {PERMUTATION: orders[0]}
    return from_packed(LayerSpec(config, k, len(columns), orders[0] is not None), tensors)


def fuse(layers: Mapping[str, nn.QuantizedLinear], blocks: Sequence[Block]) -> nn.QuantizedLinear:
    """The layer whose columns are those of the blocks, in order. It has no bias."""
    first, whole = (
        layers[blocks[0].source],
        [(s.start, s.stop) for s in (blocks[0].rows, blocks[0].columns)],
    )
    if len(blocks) == 1 and whole == [(0, first.in_features), (0, first.out_features)]:
        return first
    try:
        return _fuse(layers, blocks)
    except ValueError as error:
        raise ValueError(f"it cannot be made from {', '.join(layers)}: {error}") from None

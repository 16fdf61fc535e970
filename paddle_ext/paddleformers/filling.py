"""Fills an empty model from a checkpoint, one tensor at a time."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from paddle.nn import Layer
from tqdm import tqdm

from paddle_ext import nn
from paddle_ext._runtime import compat
from paddle_ext._runtime.arrays import Array, to_tensor
from paddle_ext._runtime.compat import Tensor
from paddle_ext._runtime.dispatch import dtype_name
from paddle_ext.formats import QuantConfig
from paddle_ext.models.layers import in_place
from paddle_ext.models.layers.kinds import Kind, features_of, is_transposed, kind_of
from paddle_ext.models.layers.patterns import Patterns, matches
from paddle_ext.models.layers.report import Report, warn
from paddle_ext.models.layers.walk import distinct_tensors, layer_at
from paddle_ext.models.quantization.streaming import calibrate_unloaded
from paddle_ext.nn.quantized import quantize_weight
from paddle_ext.paddleformers.building import without_cache
from paddle_ext.paddleformers.fusing import Block, fuse
from paddle_ext.paddleformers.pieces import Piece, find_pieces
from paddle_ext.paddleformers.sources import Source

# Tables that the model computes, layers that only train on further tokens, and the image encoder.
_NOT_NEEDED = ["inv_freq", "mtp_*", "vision_tower.*", "multi_modal_projector.*"]


def _assembled(source: Source, pieces: list[Piece], tensor: Tensor) -> Array:
    values = np.empty(tensor.shape, dtype_name(tensor))
    for key in dict.fromkeys(piece.source for piece in pieces):
        array = source.read(key)
        if (array.dtype.kind in "iub") != (values.dtype.kind in "iub"):
            raise ValueError(
                f"{key} in {source.file.path} has dtype {array.dtype}; "
                f"the model needs {values.dtype}"
            )
        for _, taken, axes, to in (piece for piece in pieces if piece.source == key):
            values[to] = array[taken].transpose(axes)
    return values


def _fused(source: Source, pieces: list[Piece], layer: Layer) -> nn.QuantizedLinear:
    step, out_axis = 1 if source.is_converted else -1, 0 if is_transposed(layer) else 1
    blocks = [
        Block(piece.source, *piece.taken[::step])
        for piece in sorted(pieces, key=lambda piece: piece.to[out_axis].start)
    ]
    place, keys = compat.place_of(layer.weight), dict.fromkeys(block.source for block in blocks)
    fused = fuse({key: source.read_layer(key, place) for key in keys}, blocks)
    if (sizes := features_of(fused)) != features_of(layer):
        raise ValueError(f"the file gives it the sizes {sizes}; it needs {features_of(layer)}")
    fused.float_dtype = dtype_name(layer.weight)
    return fused


def _refuse_unused(source: Source, model: Layer, used: set[str], ignore: Patterns) -> None:
    """GPTQ's files have a bias of zeros for a layer that has none."""
    for key in sorted(source.shapes.keys() - used):
        is_needed = not matches(key, ignore) and not matches(key, _NOT_NEEDED)
        if is_needed and (not key.endswith(".bias") or source.read(key).any()):
            raise ValueError(
                f"{source.file.path} has the tensor {key}, which {type(model).__name__} lacks with "
                "this config; correct the config, or name the tensor in ignore="
            )


def fill(
    model: Layer,
    source: Source,
    configs: Mapping[str, QuantConfig],
    ignore: Patterns,
    progress: bool,
    batches: list[Any] | None = None,
) -> Report:
    """`configs` has, by name, the layers that are quantized as they are read.

    With `batches`, they come last and are calibrated, and the report has their errors.
    """
    if model.config.tie_word_embeddings:
        source.tie_head()
    pieces = find_pieces(model, source.shapes, source.file.path, source.is_converted)
    _refuse_unused(source, model, {p.source for each in pieces.values() for p in each}, ignore)
    tensors, dequantized = distinct_tensors(model), []
    # The largest come first, while the model takes the least memory.
    order = sorted(tensors, key=lambda name: -int(np.prod(tensors[name].shape)))
    later = {f"{name}.weight" for name in configs} if batches else set()
    for name in tqdm(
        [name for name in order if name not in later],
        "loading",
        unit=" tensors",
        leave=False,
        disable=not progress,
    ):
        (owner, _, key), tensor = name.rpartition("."), tensors[name]
        layer: Any = layer_at(model, owner)
        is_packed = [piece.source in source.layers for piece in pieces[name]]
        is_linear = key == "weight" and kind_of(layer) is Kind.LINEAR
        try:
            if all(is_packed) and is_linear and not in_place.unchangeable_reason(layer):
                in_place.become_quantized(layer, _fused(source, pieces[name], layer))
                continue
            dequantized += [name] if any(is_packed) else []
            values = _assembled(source, pieces[name], tensor)
            if is_linear and owner in configs:
                values = to_tensor(
                    values.T if is_transposed(layer) else values, compat.place_of(tensor)
                )
                in_place.become_quantized(layer, quantize_weight(values, configs[owner]))
            else:
                in_place.set_values(tensor, values)
            del values
        except ValueError as error:
            raise ValueError(f"{name} from {source.file.path}: {error}") from None
    if dequantized:
        warn(
            f"from_pretrained: the model cannot hold {len(dequantized)} of the file's quantized "
            f"weights packed, so they are in float; one is {dequantized[0]}"
        )

    def read(name: str) -> Tensor:
        tensor = tensors[key := f"{name}.weight"]
        return to_tensor(_assembled(source, pieces[key], tensor), compat.place_of(tensor))

    if not (batches and configs):
        return Report({name: str(config) for name, config in configs.items()})
    with without_cache(model):
        return calibrate_unloaded(model, configs, read, batches, progress)

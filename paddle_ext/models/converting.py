"""Quantizes a checkpoint without its model, one tensor at a time."""

from __future__ import annotations

import os
from collections.abc import Iterator

import numpy as np
from tqdm import tqdm

from paddle_ext import nn
from paddle_ext.check.arrays import Array, to_array, to_tensor
from paddle_ext.checkpoint import Checkpoint, PathLike, Spec
from paddle_ext.models import files
from paddle_ext.models.algos import layer_for
from paddle_ext.models.walk import Patterns, matches
from paddle_ext.nn.quantized import half_for

# A checkpoint does not say which matrices are tables. These are the usual names.
EMBEDDINGS = ["embed", "embed_in", "embed_tokens", "embed_positions", "*embedding", "*embeddings"]
EMBEDDINGS += ["*_emb", "wte", "wpe", "shared", "relative_attention_bias"]


def _matrices(source: Checkpoint) -> dict[str, Spec]:
    """By layer name."""
    return {
        name.removesuffix(".weight"): spec
        for name, spec in source.specs.items()
        if name.endswith(".weight") and spec.is_float and len(spec.shape) == 2 and spec.nbytes
    }


def _choose_layout(source: Checkpoint, layers: dict[str, Spec], asked: str | None) -> str:
    """A bias tells [K, N] from [N, K]. Without one, PyTorch's files are taken to be [N, K]."""
    witnesses = {}
    for name, (shape, _) in layers.items():
        bias = source.specs.get(f"{name}.bias")
        if bias and shape[0] != shape[1] and bias.shape in (shape[:1], shape[1:]):
            witnesses["NK" if bias.shape == shape[:1] else "KN"] = name
    layout = asked or next(iter(witnesses), "NK" if source.metadata.get("format") == "pt" else "KN")
    if against := next((name for other, name in witnesses.items() if other != layout), None):
        raise ValueError(
            f"{against}.weight has shape {layers[against].shape}, which with its bias cannot be "
            f"{layout}; give the other layout, or exclude the layer"
        )
    return layout


def _relative_error(layer: nn.QuantizedLinear, weight: Array) -> float:
    """|W' - W| / |W|. It goes by rows, so that no whole float64 copy is made."""
    error, total = 0.0, 0.0
    for row, restored in zip(weight, to_array(layer._unpack()), strict=False):
        exact = row.astype(np.float64)
        error += np.square(restored[: len(row)].astype(np.float64) - exact).sum()
        total += np.square(exact).sum()
    return (error / total) ** 0.5 if total else 0.0


def quantize_checkpoint(
    source: PathLike,
    target: PathLike,
    algo: str = "weight_only_int8",
    group_size: int = -1,
    *,
    include: Patterns = "*",
    exclude: Patterns = (),
    layout: str | None = None,
) -> None:
    """Write a file for `load_quantized`, and print each layer's size and error.

    `layout` is that of the linear weights: "KN" as in Paddle, or "NK" as in PyTorch.
    """
    kind, file = layer_for(algo, group_size), Checkpoint(source)
    if layout not in (None, "KN", "NK"):
        raise ValueError(f"layout is {layout!r}; it must be 'KN' or 'NK'")
    if file.metadata.get("format", "").startswith("paddle_ext."):
        raise ValueError(
            f"{source} has format {file.metadata['format']!r}; it must be a float checkpoint"
        )
    if os.path.exists(target) and any(path.samefile(target) for path in [file.path, *file.shards]):
        raise ValueError(f"{target} is part of the input; the output must be another file")
    matrices = _matrices(file)
    chosen = {
        name: spec
        for name, spec in matrices.items()
        if matches(name, include) and not matches(name, exclude) and not matches(name, EMBEDDINGS)
    }
    if not chosen:
        raise ValueError(
            f"include is {include!r}; it must match a linear layer in {source}, "
            "and exclude must not"
        )
    layout = _choose_layout(file, chosen, layout)

    weights = {f"{name}.weight" for name in chosen}
    kept = {name: spec for name, spec in file.specs.items() if name not in weights}
    specs, layers = dict(kept), {}
    for name, (shape, dtype) in chosen.items():
        k, n = shape[::-1] if layout == "NK" else shape
        layers[name] = {"algo": algo, "group_size": group_size, "in_features": k, "out_features": n}
        for key, spec in kind.layout(k, n, algo, group_size, half_for(dtype)).items():
            if f"{name}.{key}" in specs:
                raise ValueError(
                    f"{source} has the tensor {name}.{key}; it must be a float checkpoint"
                )
            specs[f"{name}.{key}"] = Spec(*spec)

    def convert(name: str) -> list[tuple[str, Array]]:
        weight = file.read(f"{name}.weight")
        weight = weight.T if layout == "NK" else weight
        try:
            layer = kind.from_weight(to_tensor(weight, "cpu"), None, algo, group_size)
        except ValueError as error:
            raise ValueError(f"{name}.weight in {source}: {error}") from None
        packed = [(f"{name}.{key}", to_array(tensor)) for key, tensor in layer.packed().items()]
        sizes = _sizes(weight.nbytes, sum(array.nbytes for _, array in packed))
        tqdm.write(f"{name:{width}}  {sizes}  error {_relative_error(layer, weight):.2%}")
        return packed

    def arrays() -> Iterator[tuple[str, Array]]:
        for name in tqdm(chosen, "quantizing", unit=" layers", leave=False, disable=None):
            yield from convert(name)
        yield from ((name, file.read(name)) for name in kept)

    width = max(map(len, matrices))
    tqdm.write(
        f"Linear weights are taken as [{layout[0]}, {layout[1]}], for K inputs and N outputs."
    )
    files.write(
        target, specs, arrays(), files.describe("quantized", layers) | {"linear_layout": layout}
    )
    for name in sorted(matrices.keys() - chosen.keys()):
        reason = "an embedding" if matches(name, EMBEDDINGS) else "the patterns leave it out"
        tqdm.write(f"{name:{width}}  kept: {reason}")
    before, after = (sum(spec.nbytes for spec in each.values()) for each in (file.specs, specs))
    tqdm.write(f"{'all tensors':{width}}  {_sizes(before, after)}  in {target}")


def _sizes(before: int, after: int) -> str:
    return f"{before / 2**20:9.2f} -> {after / 2**20:8.2f} MiB"

"""Quantizes or repacks a checkpoint without its model, one tensor at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from tqdm import tqdm

from paddle_ext import nn
from paddle_ext._runtime.arrays import Array, to_array, to_tensor
from paddle_ext.checkpoint import Checkpoint, PathLike, Spec
from paddle_ext.formats import INT8, LayerSpec, QuantConfig, half_for
from paddle_ext.models.io import layouts, model_files
from paddle_ext.models.io.layouts import EMBEDDINGS
from paddle_ext.models.io.packed_layers import PackedLayers, packed_layers
from paddle_ext.models.io.writing import Contents, refuse_to_replace, write_file
from paddle_ext.models.layers.patterns import LEFT_OUT, Patterns, choose, matches
from paddle_ext.nn.quantized import quantize_weight


def _relative_error(layer: nn.QuantizedLinear, weight: Array) -> float:
    """|W' - W| / |W|. It goes by rows, so that no whole float64 copy is made."""
    kind, error, total = layer.quant_config.format, 0.0, 0.0
    unpacked = to_array(kind.unpack(kind.weight(layer.packed())))
    for row, restored in zip(weight, unpacked, strict=False):
        exact = row.astype(np.float64)
        error += np.square(restored[: len(row)].astype(np.float64) - exact).sum()
        total += np.square(exact).sum()
    return (error / total) ** 0.5 if total else 0.0


def _sizes(before: int, after: int) -> str:
    return f"{before / 2**20:9.2f} -> {after / 2**20:8.2f} MiB"


def _copied(
    file: Checkpoint, kept: Iterable[str], specs: Mapping[str, Spec], width: int
) -> Iterator[tuple[str, Array]]:
    """The tensors that stay as they are. They come last, so the total is printed after them."""
    yield from ((name, file.read(name)) for name in kept)
    before, after = (sum(spec.nbytes for spec in each.values()) for each in (file.specs, specs))
    tqdm.write(f"{'all tensors':{width}}  {_sizes(before, after)}")


def _repacked(packed: PackedLayers) -> Contents:
    file, replaced = packed.file, packed.tensors
    kept = {name: spec for name, spec in file.specs.items() if name not in replaced}
    specs = dict(kept)
    for name in packed.names:
        for key, spec in packed.layout(name).items():
            if f"{name}.{key}" in kept:
                raise ValueError(f"{file.path} has the tensor {name}.{key}, which its format lacks")
            specs[f"{name}.{key}"] = Spec(*spec)

    def arrays() -> Iterator[tuple[str, Array]]:
        for name in tqdm(packed.names, "repacking", unit=" layers", leave=False, disable=None):
            yield from ((f"{name}.{key}", array) for key, array in packed.arrays(name).items())
            tqdm.write(f"{name:{width}}  repacked as {layers[name]}")
        yield from _copied(file, kept, specs, width)

    layers = {name: packed.spec(name) for name in packed.names}
    width = max(map(len, ["all tensors", *packed.names]))
    layout = {"linear_layout": file.metadata["linear_layout"]}
    return Contents(specs, arrays(), model_files.describe_layers(layers) | layout)


def converted(
    file: Checkpoint,
    algo: str | None = None,
    group_size: int = -1,
    *,
    include: Patterns = "*",
    exclude: Patterns = (),
    layout: str | None = None,
    zero_point: bool = False,
) -> Contents:
    """The quantized file, whose layers are made and printed as it is written."""
    given = {"algo": algo is not None, "group_size": group_size != -1, "include": include != "*"}
    given |= {"exclude": bool(exclude), "layout": layout is not None, "zero_point": zero_point}
    config = QuantConfig(INT8.algo if algo is None else algo, group_size, zero_point)
    source = file.path
    if (found := file.metadata.get("format", "")).startswith("paddle_ext."):
        raise ValueError(f"{file.path} has format {found!r}; it must be a float checkpoint")
    if packed := packed_layers(file):
        if option := next(filter(given.get, given), None):
            raise ValueError(
                f"{option} is given; it must not be, as {source} is already quantized, "
                "and its layers are repacked as they are"
            )
        return _repacked(packed)
    matrices = layouts.matrices(file)
    picked = choose("quantize", {name: [name] for name in matrices}, include, exclude)
    chosen = {n: spec for n, spec in matrices.items() if n in picked and not matches(n, EMBEDDINGS)}
    if not chosen:
        raise ValueError(
            f"include is {include!r}; it must match a linear layer in {source}, "
            "and exclude must not"
        )
    layout = layouts.choose_layout(file, chosen, layout)

    weights = {f"{name}.weight" for name in chosen}
    kept = {name: spec for name, spec in file.specs.items() if name not in weights}
    specs, layers = dict(kept), {}
    for name, (shape, dtype) in chosen.items():
        k, n = shape[::-1] if layout == "NK" else shape
        layers[name] = LayerSpec(config, k, n)
        for key, spec in layers[name].layout(half_for(dtype)).items():
            if f"{name}.{key}" in specs:
                raise ValueError(
                    f"{source} has the tensor {name}.{key}; it must be a float checkpoint"
                )
            specs[f"{name}.{key}"] = Spec(*spec)

    def convert(name: str) -> list[tuple[str, Array]]:
        weight = file.read(f"{name}.weight")
        weight = weight.T if layout == "NK" else weight
        try:
            layer = quantize_weight(to_tensor(weight, "cpu"), config)
        except ValueError as error:
            raise ValueError(f"{name}.weight in {source}: {error}") from None
        packed = [(f"{name}.{key}", to_array(tensor)) for key, tensor in layer.packed().items()]
        sizes = _sizes(weight.nbytes, sum(array.nbytes for _, array in packed))
        tqdm.write(f"{name:{width}}  {sizes}  error {_relative_error(layer, weight):.2%}")
        return packed

    def arrays() -> Iterator[tuple[str, Array]]:
        tqdm.write(
            f"Linear weights are taken as [{layout[0]}, {layout[1]}], for K inputs and N outputs."
        )
        for name in tqdm(chosen, "quantizing", unit=" layers", leave=False, disable=None):
            yield from convert(name)
        for name in sorted(matrices.keys() - chosen.keys()):
            reason = "an embedding" if matches(name, EMBEDDINGS) else LEFT_OUT
            tqdm.write(f"{name:{width}}  kept: {reason}")
        yield from _copied(file, kept, specs, width)

    width = max(map(len, matrices))
    return Contents(
        specs, arrays(), model_files.describe_layers(layers) | {"linear_layout": layout}
    )


def quantize_checkpoint(source: PathLike, target: PathLike, *args: Any, **options: Any) -> None:
    """Write a file for `load_quantized`, and print each layer's size and error.

    The further arguments are `algo` (by default int8), `group_size`, `include`, `exclude` and
    `zero_point`, as in `quantize`, and `layout`, which is that of the linear weights: "KN" as in
    Paddle, or "NK" as in PyTorch. By default the file's tensors and its config.json decide. A GPTQ,
    AWQ or compressed-tensors checkpoint is repacked as it is, and takes none of them.
    """
    refuse_to_replace(file := Checkpoint(source), target)
    write_file(target, converted(file, *args, **options))

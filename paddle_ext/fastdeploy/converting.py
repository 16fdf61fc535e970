"""Quantizes a checkpoint's experts, and writes them under FastDeploy's keys."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from tqdm import tqdm

from paddle_ext._runtime.arrays import Array, to_array, to_tensor
from paddle_ext.checkpoint import Checkpoint, PathLike, Spec
from paddle_ext.fastdeploy.experts import SHUFFLED, shuffled_prefixes
from paddle_ext.formats import INT2, half_for
from paddle_ext.formats.base import CHUNK
from paddle_ext.formats.experts import LAYERS, encode_experts, expert_format
from paddle_ext.models.io import layouts
from paddle_ext.models.io.writing import KIND, Contents, refuse_to_replace, write_file
from paddle_ext.models.layers.patterns import Patterns, choose

_EXPERT_LAYER = re.compile(r"(.*\.experts)\.(\d+)\.(up_gate|gate|up|down)_proj")


def _find_experts(file: Checkpoint, include: Patterns, exclude: Patterns) -> dict[str, list[str]]:
    """By each chosen expert's name, its float layers: the gates, their partners, and the last."""
    groups: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for match in filter(None, map(_EXPERT_LAYER.fullmatch, layouts.matrices(file))):
        groups[match[1]][f"{match[1]}.{match[2]}"].add(match[3])
    names = {name: [name, name.removesuffix(".experts")] for name in groups}
    chosen = choose("quantize", names, include, exclude, "layer of experts")
    if not chosen:
        raise ValueError(
            f"{file.path} has no float tensor named *.experts.<number>.down_proj.weight that the "
            "patterns choose; it must have one"
        )
    experts = {}
    for expert, found in (item for name in sorted(chosen) for item in groups[name].items()):
        needed = ["up_gate", "down"] if "up_gate" in found else ["gate", "up", "down"]
        if found != set(needed):
            raise ValueError(f"{expert} in {file.path} has {sorted(found)}; it must have {needed}")
        experts[expert] = [f"{expert}.{name}_proj" for name in needed]
    return experts


def _sizes(file: Checkpoint, layers: list[str], layout: str) -> tuple[int, int]:
    """H and I of one expert."""
    shapes = [file.spec(f"{name}.weight").shape[:: 1 if layout == "KN" else -1] for name in layers]
    *firsts, (inner, hidden) = shapes
    if (
        hidden % CHUNK
        or inner % CHUNK
        or firsts != [[hidden, 2 * inner // len(firsts)]] * len(firsts)
    ):
        raise ValueError(
            f"{', '.join(layers)} in {file.path} have the sizes [K, N] {shapes}; they must make "
            "[H, 2 * I] and [I, H], with H and I multiples of 64"
        )
    return hidden, inner


def quantize_experts(
    source: PathLike,
    target: PathLike,
    algo: str = "weight_only_int8",
    *,
    include: Patterns = "*",
    exclude: Patterns = (),
    layout: str | None = None,
) -> None:
    """Write a file for `load_experts`, one expert at a time. Other tensors are copied as they are.

    The patterns are for whole layers of experts, such as "layers.3.mlp". int2 rows are shuffled,
    as FastDeploy's fused kernel needs. `layout` is as in `quantize_checkpoint`.
    """
    kind, file = expert_format(algo), Checkpoint(source)
    refuse_to_replace(file, target)
    experts = _find_experts(file, include, exclude)
    replaced = {name for layers in experts.values() for name in layers}
    layout = layouts.choose_layout(file, replaced, layout)
    kept = {n: spec for n, spec in file.specs.items() if n.removesuffix(".weight") not in replaced}
    if bias := next((n for n in kept if n.removesuffix(".bias") in replaced), None):
        raise ValueError(
            f"{file.path} has {bias}; FastDeploy's quantized experts must have no bias"
        )
    specs, halves = dict(kept), {}
    for expert, layers in experts.items():
        hidden, inner = _sizes(file, layers, layout)
        half = halves[expert] = half_for(file.spec(f"{layers[-1]}.weight").dtype)
        for layer, (k, n) in zip(LAYERS, [(hidden, 2 * inner), (inner, hidden)], strict=True):
            for tensor, spec in kind.layout(k, n, half).items():
                specs[kind.checkpoint_key(f"{expert}.{layer}", tensor)] = Spec(*spec)

    def convert(expert: str) -> Iterator[tuple[str, Array]]:
        weights = [file.read(f"{name}.weight").astype(halves[expert]) for name in experts[expert]]
        *firsts, down = (weight if layout == "KN" else weight.T for weight in weights)
        floats = (to_tensor(array[None], None) for array in (np.hstack(firsts), down))
        try:
            encoded = encode_experts(*floats, algo=algo)
        except ValueError as error:
            raise ValueError(f"{expert} in {file.path}: {error}") from None
        for layer, weight in zip(LAYERS, encoded[:2], strict=True):
            for tensor, stack in weight._asdict().items():
                yield kind.checkpoint_key(f"{expert}.{layer}", tensor), to_array(stack)[0]

    def arrays() -> Iterator[tuple[str, Array]]:
        for expert in tqdm(experts, "quantizing", unit=" experts", leave=False, disable=None):
            yield from convert(expert)
        yield from ((name, file.read(name)) for name in kept)

    prefixes = {expert.rpartition(".experts.")[0] for expert in experts}
    shuffled = {*shuffled_prefixes(file), *(prefixes if kind is INT2 else ())}
    metadata = {SHUFFLED: json.dumps(dict.fromkeys(sorted(shuffled), True)), KIND: "experts"}
    write_file(target, Contents(specs, arrays(), file.metadata | metadata))
    before, after = (sum(s.nbytes for s in each.values()) / 2**20 for each in (file.specs, specs))
    print(
        f"{len(experts)} experts in {len(prefixes)} layers, taken as [{layout[0]}, {layout[1]}], "
        f"are {algo}: {before:.2f} -> {after:.2f} MiB in {target}"
    )

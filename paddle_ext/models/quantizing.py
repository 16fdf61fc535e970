"""Turns a model's Linear layers into WeightOnlyLinear, and saves and loads the result."""

from __future__ import annotations

from collections import Counter

import paddle
from paddle.nn import Layer
from tqdm import tqdm

from paddle_ext import nn
from paddle_ext.models import files
from paddle_ext.models.walk import (
    Patterns,
    Report,
    named_layers,
    replace,
    why_not_replaceable,
    why_skipped,
)
from paddle_ext.nn.weight_only import packed_shapes


def _choose(model: Layer, include: Patterns, exclude: Patterns, report: Report) -> list[str]:
    layers = list(named_layers(model))
    owners = Counter(id(p) for _, layer in layers for p in layer._parameters.values())
    chosen = []
    for name, layer in layers:
        if not isinstance(layer, paddle.nn.Linear):
            continue
        if reason := why_skipped(name, layer, include, exclude):
            report.skipped[name] = reason
        elif owners[id(layer.weight)] > 1:
            report.skipped[name] = "its weight is tied to another layer's"
        else:
            chosen.append(name)
    return chosen


def quantize(
    model: Layer,
    algo: str = "weight_only_int8",
    group_size: int = -1,
    *,
    include: Patterns = "*",
    exclude: Patterns = (),
    progress: bool = True,
) -> Report:
    """Turn Linear layers into WeightOnlyLinear, in place.

    Each float weight is let go before the next layer is touched. `include` and `exclude` are
    shell-style patterns for a layer's name or its last parts, such as "lm_head" or "layers.0.*".
    """
    packed_shapes(0, 0, algo, group_size)  # Refuses bad options, even if no layer is chosen.
    report = Report()
    for name in tqdm(_choose(model, include, exclude, report), "quantizing", disable=not progress):
        linear = dict(named_layers(model))[name]
        replace(model, linear, nn.WeightOnlyLinear.from_linear(linear, algo, group_size))
        report.replaced[name] = algo + (f", groups of {group_size}" if group_size > 0 else "")
    return report


def save_quantized(model: Layer, path: files.PathLike) -> None:
    """Write the model's whole state to one safetensors file."""
    layers = {
        name: {"algo": layer.algo, "group_size": layer.group_size}
        for name, layer in named_layers(model)
        if isinstance(layer, nn.WeightOnlyLinear)
    }
    files.write(path, "quantized", model.state_dict(), layers)


def load_quantized(model: Layer, path: files.PathLike) -> None:
    """Load what `save_quantized` wrote into a float or quantized model of the same structure.

    A file that does not fit raises before the model is changed.
    """
    arrays, described = files.read(path, "quantized")
    layers, state = dict(named_layers(model)), model.state_dict()
    needed = {name: tensor.shape for name, tensor in state.items()}
    swaps = []
    for name, options in described.items():
        old = layers.get(name)
        if old is None or why_not_replaceable(name, old):
            raise ValueError(
                f"{path} has the tensor {name}.quant_weight; "
                f"the model must have a Linear named {name!r}"
            )
        is_quantized = isinstance(old, nn.WeightOnlyLinear)
        k, n = (old.in_features, old.out_features) if is_quantized else old.weight.shape
        algo, group_size = options.get("algo"), options.get("group_size")
        shapes = packed_shapes(k, n, algo, group_size)
        # A layer that the model holds twice has its tensors under both names.
        first = old.quant_weight if is_quantized else old.weight
        for prefix in [key.rpartition(".")[0] for key, tensor in state.items() if tensor is first]:
            needed.pop(f"{prefix}.weight", None)
            needed |= {f"{prefix}.quant_weight": shapes[0], f"{prefix}.weight_scale": shapes[1]}
        swaps.append(
            (name, old, first.place, (algo, group_size), {"in_features": k, "out_features": n})
        )
    files.check_shapes(path, arrays, needed)

    for name, old, place, options, sizes in swaps:
        packed, scale = (
            files.on_place(arrays[f"{name}.{key}"], place)
            for key in ("quant_weight", "weight_scale")
        )
        replace(model, old, nn.WeightOnlyLinear(packed, scale, old.bias, *options, **sizes))
    for name, tensor in model.state_dict().items():
        files.assign(tensor, arrays[name])

"""Saves and loads a model with quantized layers."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import paddle
from paddle.nn import Layer

from paddle_ext import nn
from paddle_ext._dispatch import Tensor, dtype_name
from paddle_ext.check.arrays import for_paddle
from paddle_ext.checkpoint import Checkpoint, PathLike, Spec
from paddle_ext.models import files
from paddle_ext.models.algos import layer_for
from paddle_ext.models.walk import (
    Patterns,
    layer_at,
    matches,
    named_layers,
    replace,
    why_not_replaceable,
)
from paddle_ext.nn.quantized import features, half_for

_OPTIONS = ("algo", "group_size", "in_features", "out_features")


def save_quantized(model: Layer, path: PathLike) -> None:
    """Write the model's whole state to one safetensors file."""
    layers = {
        name: {key: getattr(layer, key) for key in _OPTIONS}
        for name, layer in named_layers(model)
        if isinstance(layer, nn.QuantizedLinear)
    }
    files.save(path, "quantized", model.state_dict(), layers)


def _read_layer(file: Checkpoint, name: str, described: Any, old: Layer | None) -> Layer:
    """The file's layer `name`, with the bias of `old`, whose place it will take."""
    if old is None or why_not_replaceable(name, old):
        raise ValueError(
            f"{file.path} has the quantized layer {name}; the model must have such a Linear"
        )
    k, n = features(old)
    if (sizes := [described.get("in_features", k), described.get("out_features", n)]) != [k, n]:
        raise ValueError(
            f"{name}.weight in {file.path} has shape {sizes}; the model needs {[k, n]}"
        )
    algo, group_size = described.get("algo"), described.get("group_size")
    try:
        layer = layer_for(algo, group_size)
    except ValueError as error:
        raise ValueError(f"{name} in {file.path}: {error}") from None
    scale = file.specs.get(f"{name}.{layer.SCALE}")
    layout = layer.layout(k, n, algo, group_size, half_for(scale.dtype if scale else ""))
    is_quantized = isinstance(old, nn.QuantizedLinear)
    place = getattr(old, old.SCALE if is_quantized else "weight").place
    packed = {}
    for key, spec in layout.items():
        files.check_tensor(file, f"{name}.{key}", Spec(*spec), exact=True)
        packed[key] = paddle.to_tensor(for_paddle(file.read(f"{name}.{key}")), place=place)
    new = layer(
        **packed, bias=old.bias, algo=algo, group_size=group_size, in_features=k, out_features=n
    )
    new.float_dtype = old.float_dtype if is_quantized else dtype_name(old.weight)
    return new


def _match_the_rest(
    file: Checkpoint, model: Layer, new: dict[Layer, Layer], ignore: Patterns
) -> list[tuple[Tensor, str, bool]]:
    """Each tensor that stays in the model, its name in the file, and whether to transpose it."""
    state, known, names_of = model.state_dict(), set(), defaultdict(list)
    for name, tensor in state.items():
        prefix, _, key = name.rpartition(".")
        if key != "bias" and (owner := layer_at(model, prefix)) in new:
            known |= {f"{prefix}.{key}" for key in new[owner].packed()}
        else:
            known.add(name)
            names_of[id(tensor)].append(name)
    found = []
    for names in names_of.values():  # A tied tensor has several, and the file needs only one.
        name = next((name for name in names if name in file.specs), names[0])
        prefix, _, key = name.rpartition(".")
        is_linear = key == "weight" and isinstance(layer_at(model, prefix), paddle.nn.Linear)
        flips = is_linear and file.metadata.get("linear_layout") == "NK"
        shape, dtype = files.spec_of(state[name])
        files.check_tensor(file, name, Spec(shape[::-1] if flips else shape, dtype))
        found.append((state[name], name, flips))
    extra = [name for name in file.specs.keys() - known if not matches(name, ignore)]
    files.refuse_extra(file, extra)
    return found


def load_quantized(model: Layer, path: PathLike, *, ignore: Patterns = ()) -> None:
    """Load what `save_quantized` or the `quantize` command wrote.

    The model has the same structure, and may be float or quantized. A file that does not fit raises
    before the model is changed. `ignore` has patterns for tensors that the model may lack.
    """
    named_layers(model)  # Refuses what is not a model.
    file, described = files.open_file(path, "quantized")
    new = {}
    for name, options in described.items():
        old = layer_at(model, name)
        new[old] = _read_layer(file, name, options, old)
    for tensor, name, flips in _match_the_rest(file, model, new, ignore):
        files.assign(tensor, file.read(name).T if flips else file.read(name))
    replace(model, new)

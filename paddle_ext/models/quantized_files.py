"""Saves and loads a model with quantized layers."""

from __future__ import annotations

import numpy as np
from paddle.nn import Layer

from paddle_ext import nn
from paddle_ext._runtime import compat
from paddle_ext._runtime.compat import Tensor
from paddle_ext.checkpoint import Checkpoint, PathLike
from paddle_ext.models import files, in_place
from paddle_ext.models.kinds import Kind, features_of, kind_of
from paddle_ext.models.lora_files import describe_adapters, read_scalings
from paddle_ext.models.packed_layers import PackedLayers, packed_layers
from paddle_ext.models.patterns import Patterns, matches
from paddle_ext.models.report import warn
from paddle_ext.models.state import Assignments
from paddle_ext.models.walk import join, layer_at, layers_of_kind, prepare_to_change
from paddle_ext.nn.quantized import EXTRAS, float_dtype, stored_weight


def describe_model(model: Layer) -> dict[str, str]:
    """The metadata of a file that holds the model's state."""
    layers = {
        name: {key: getattr(layer, key) for key in files.LAYER_SETTINGS}
        | {key: True for key in EXTRAS if key in layer.packed()}
        for name, layer in layers_of_kind(model, Kind.QUANTIZED).items()
    }
    return files.describe("quantized", layers, describe_adapters(model))


def save_quantized(model: Layer, path: PathLike) -> None:
    """Write the model's whole state to one safetensors file."""
    files.save(path, model.state_dict(), describe_model(model))


def _why_not_loadable(name: str, layer: Layer | None) -> str | None:
    if layer is None and name.rpartition(".")[2] == "base":
        return "it was saved with adapters, so call add_lora first"
    if kind_of(layer) is Kind.ADAPTED:
        return "it was saved without adapters, so call add_lora afterwards"
    if kind_of(layer) not in (Kind.LINEAR, Kind.QUANTIZED):
        return "the model has no such layer" if layer is None else f"it is a {type(layer).__name__}"
    return in_place.why_unchangeable(layer)


def _read_layer(packed: PackedLayers, name: str, old: Layer) -> nn.QuantizedLinear:
    """The file's packed weight for the model's layer `old`, as a layer without a bias."""
    path, described = packed.file.path, packed.described[name]
    if reason := _why_not_loadable(name, old):
        raise ValueError(
            f"{path} has the quantized layer {name}; the model must have such a Linear ({reason})"
        )
    k, n = features_of(old)
    sizes = [described.setdefault("in_features", k), described.setdefault("out_features", n)]
    if sizes != [k, n]:
        raise ValueError(f"{name}.weight in {path} has shape {sizes}; the model needs {[k, n]}")
    new = packed.read(name, compat.place_of(stored_weight(old)))
    new.float_dtype = float_dtype(old)
    return new


def _same_weight(first: nn.QuantizedLinear, second: nn.QuantizedLinear) -> bool:
    pairs = zip(first.packed().values(), second.packed().values(), strict=False)
    return first is second or (
        list(first.packed()) == list(second.packed())
        and all(np.array_equal(a.numpy(), b.numpy()) for a, b in pairs)
    )


def _other_tensors(
    packed: PackedLayers, model: Layer, new: dict[Layer, nn.QuantizedLinear], ignore: Patterns
) -> dict[str, Tensor]:
    """The model's tensors, less the weights that are replaced. Refuses a file that has more."""
    file, tensors, replaced = packed.file, {}, packed.tensors
    for name, tensor in model.state_dict().items():
        prefix, _, key = name.rpartition(".")
        owner = layer_at(model, prefix)
        if owner in new and key in in_place.weight_names(owner):
            replaced |= {join(prefix, key) for key in new[owner].packed()}
        else:
            tensors[name] = tensor
    extra = file.specs.keys() - tensors.keys() - replaced
    # AutoGPTQ gave a bias of zeros to each layer that had none.
    biases = extra & {join(name, "bias") for name in packed.described}
    extra -= {name for name in biases if not file.read(name).any()}
    files.refuse_extra(file, (name for name in extra if not matches(name, ignore)))
    return tensors


def load_quantized(model: Layer, path: PathLike, *, ignore: Patterns = ()) -> None:
    """Load what `save_quantized` or the `quantize` command wrote, or a published checkpoint.

    A published one is a GPTQ, AWQ or compressed-tensors folder (docs/checkpoints.md).

    The model has the same structure, and may be float or quantized. Built under `paddle.LazyGuard`,
    it never holds the float weights that are replaced. A file that does not fit raises before the
    model is changed. `ignore` has patterns for tensors that the model may lack.
    """
    has_adapters = bool(layers_of_kind(model, Kind.ADAPTED))
    file = Checkpoint(path)
    if (packed := packed_layers(file)) is None:
        raise ValueError(
            f"{path} has format {file.metadata.get('format')!r}; it must be "
            "'paddle_ext.quantized', or a GPTQ, AWQ or compressed-tensors checkpoint"
        )
    new: dict[Layer, nn.QuantizedLinear] = {}
    for name in packed.described:
        old = layer_at(model, name)
        read = _read_layer(packed, name, old)
        if not _same_weight(new.setdefault(old, read), read):
            raise ValueError(
                f"{name} in {path} differs from another layer there; "
                "they must be equal, as the model holds them as one layer"
            )
    assignments = Assignments(file, model, _other_tensors(packed, model, new, ignore))
    scalings = {}
    if "adapters" in file.metadata:
        scalings = read_scalings(model, files.described_layers(file, "adapters"), path)
    elif has_adapters:
        warn(f"{path} does not hold the adapters' alpha; they keep the one that add_lora was given")

    prepare_to_change(model)
    for old, quantized in new.items():
        in_place.become_quantized(old, quantized)
    assignments.apply()
    for layer, scaling in scalings.items():
        layer.scaling = scaling

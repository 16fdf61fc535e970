"""Saves and loads a model with quantized layers."""

from __future__ import annotations

import numpy as np
from paddle.nn import Layer

from paddle_ext import nn
from paddle_ext._runtime import compat
from paddle_ext._runtime.compat import Tensor
from paddle_ext.checkpoint import Checkpoint, PathLike
from paddle_ext.models.io import model_files
from paddle_ext.models.io.assignments import Assignments
from paddle_ext.models.io.packed_layers import PackedLayers, packed_layers
from paddle_ext.models.io.writing import write_file
from paddle_ext.models.layers import experts, in_place, originals
from paddle_ext.models.layers.kinds import Kind, features_of, kind_of
from paddle_ext.models.layers.patterns import Patterns, matches
from paddle_ext.models.layers.report import warn
from paddle_ext.models.layers.walk import adapted_layers, join, layer_at, prepare_to_change
from paddle_ext.nn.quantized import float_dtype, stored_weight


def save_quantized(model: Layer, path: PathLike) -> None:
    """Write the model's whole state to one safetensors file."""
    with experts.separated(model, experts.stacks_for_files):
        metadata = model_files.describe_model(model)
        write_file(path, model_files.contents_of(model.state_dict(), metadata))


def _unloadable_reason(name: str, layer: Layer | None) -> str | None:
    if layer is None and name.rpartition(".")[2] == "base":
        return "it was saved with adapters, so call add_lora first"
    if kind_of(layer) is Kind.ADAPTED:
        return "it was saved without adapters, so call add_lora afterwards"
    if kind_of(layer) not in (Kind.LINEAR, Kind.QUANTIZED):
        return "the model has no such layer" if layer is None else f"it is a {type(layer).__name__}"
    return in_place.unchangeable_reason(layer)


def _read_layer(packed: PackedLayers, name: str, old: Layer) -> nn.QuantizedLinear:
    """The file's packed weight for the model's layer `old`, as a layer without a bias."""
    path = packed.file.path
    if reason := _unloadable_reason(name, old):
        raise ValueError(
            f"{path} has the quantized layer {name}; the model must have such a Linear ({reason})"
        )
    needed = features_of(old)
    if (sizes := packed.spec(name, needed).features) != needed:
        raise ValueError(
            f"{name}.weight in {path} has shape {list(sizes)}; the model needs {list(needed)}"
        )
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
    biases = extra & {join(name, "bias") for name in packed.names}
    extra -= {name for name in biases if not file.read(name).any()}
    model_files.refuse_extra(file, (name for name in extra if not matches(name, ignore)))
    return tensors


def _load(model: Layer, packed: PackedLayers, ignore: Patterns) -> None:
    adapted, file, path = adapted_layers(model), packed.file, packed.file.path
    new: dict[Layer, nn.QuantizedLinear] = {}
    for name in packed.names:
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
        described = model_files.described_layers(file, "adapters")
        for name, layer in adapted.items():
            scaling = described.get(name, {}).get("scaling")
            scalings[layer] = model_files.checked_scaling(scaling, name, path)
    elif adapted:
        warn(f"{path} does not hold the adapters' alpha; they keep the one that add_lora was given")

    prepare_to_change(model)
    for old, quantized in new.items():
        in_place.become_quantized(old, quantized)
    assignments.apply()
    originals.mark_as_unknown(model)
    for layer, scaling in scalings.items():
        layer.scaling = scaling


def load_quantized(model: Layer, path: PathLike, *, ignore: Patterns = ()) -> None:
    """Load what `save_quantized` or the `quantize` command wrote, or a published checkpoint.

    A published one is a GPTQ, AWQ or compressed-tensors folder (docs/checkpoints.md).

    The model has the same structure, and may be float or quantized. Built under `paddle.LazyGuard`,
    it never holds the float weights that are replaced. A file that does not fit raises before the
    model is changed. `ignore` has patterns for tensors that the model may lack.
    """
    adapted_layers(model)  # Refuses what is no model.
    file = Checkpoint(path)
    if (packed := packed_layers(file)) is None:
        raise ValueError(
            f"{path} has format {file.metadata.get('format')!r}; it must be "
            "'paddle_ext.quantized', or a GPTQ, AWQ or compressed-tensors checkpoint"
        )
    with experts.separated(model, experts.stacks_with_layers_in(file.specs)):
        _load(model, packed, ignore)

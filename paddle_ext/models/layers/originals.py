"""What a model was before LoRA fine-tuning, so that it can compute that again or go back to it.

The adapters need no record. Each other tensor that fine-tuning changes gets an `Original` on the
layers that hold it, with a copy of its values in the host's memory.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple, NoReturn

import numpy as np
from paddle.nn import Layer

from paddle_ext._runtime import compat
from paddle_ext._runtime.arrays import Array, to_array, to_tensor
from paddle_ext._runtime.compat import Tensor
from paddle_ext._runtime.dispatch import dtype_name
from paddle_ext.models.layers import in_place
from paddle_ext.models.layers.kinds import Kind, kind_of
from paddle_ext.models.layers.walk import ADAPTERS_ARE_OFF, join, named_layers
from paddle_ext.nn.experts import GroupedExperts

_RECORDS = "_before_fine_tuning"


class Original(NamedTuple):
    tensor: Tensor
    """The one that the layer held. Loading may have untied the layer from it since."""
    values: Array | None
    """None if the model was loaded with this tensor already trained."""
    is_from_file: bool
    """Whether `load_lora` made it trainable, and not `add_lora`."""


class _Slot(NamedTuple):
    name: str
    layer: Layer
    key: str
    tensor: Tensor
    original: Original | None

    def record(self, original: Original) -> None:
        vars(self.layer)[_RECORDS] = vars(self.layer).get(_RECORDS, {}) | {self.key: original}


def _stacked_adapters(layer: Layer) -> dict[str, Tensor]:
    return layer.adapters() if isinstance(layer, GroupedExperts) else {}


def _slots(model: Layer) -> list[_Slot]:
    """Each place that holds a tensor, but for the adapters."""
    return [
        _Slot(join(name, key), layer, key, tensor, vars(layer).get(_RECORDS, {}).get(key))
        for name, layer in named_layers(model)
        if kind_of(layer) is not Kind.ADAPTED
        for key, tensor in (compat.own_parameters(layer) | compat.own_buffers(layer)).items()
        if tensor is not None and key not in _stacked_adapters(layer)
    ]


def remember(model: Layer, tensors: Iterable[Tensor], is_from_file: bool = False) -> None:
    """Call this before fine-tuning changes the tensors. The first record of each counts."""
    wanted, made = set(map(id, tensors)), {}
    for slot in _slots(model):
        if id(slot.tensor) in wanted and slot.original is None:
            if id(slot.tensor) not in made:
                values = to_array(slot.tensor).copy() if compat.has_values(slot.tensor) else None
                made[id(slot.tensor)] = Original(slot.tensor, values, is_from_file)
            slot.record(made[id(slot.tensor)])


def mark_as_unknown(model: Layer, tensors: Iterable[Tensor] = ()) -> None:
    """After a whole fine-tuned model is loaded: these tensors, and those with a record."""
    ids = set(map(id, tensors))
    for slot in _slots(model):
        if slot.original or id(slot.tensor) in ids:
            slot.record(Original(slot.tensor, None, False))


def is_trained(layer: Layer, key: str) -> bool:
    return key in vars(layer).get(_RECORDS, ())


def forget(model: Layer) -> None:
    for _, layer in named_layers(model):
        vars(layer).pop(_RECORDS, None)


def refuse_unknown(model: Layer, replaced: Collection[int], path: Any) -> None:
    """`replaced` are the ids of the tensors that the file at `path` has."""
    for slot in _slots(model):
        if slot.original and slot.original.values is None and id(slot.tensor) not in replaced:
            raise ValueError(
                f"{path} lacks {slot.name}, which the model has from another fine-tuning; "
                "load the adapter into the model that it was trained on"
            )


def _put(slot: _Slot, tensor: Tensor, values: Array, stop_gradient: bool) -> None:
    if getattr(slot.layer, slot.key) is not tensor:
        setattr(slot.layer, slot.key, tensor)
    in_place.set_values(tensor, values)
    tensor.stop_gradient = stop_gradient


@contextlib.contextmanager
def going_back(model: Layer) -> Iterator[None]:
    """Gives the model its original tensors and ties again, unless the block raises."""
    known = [(s, s.original) for s in _slots(model) if s.original and s.original.values is not None]
    with contextlib.ExitStack() as undo:
        for slot, _ in known:
            undo.callback(
                _put, slot, slot.tensor, to_array(slot.tensor).copy(), slot.tensor.stop_gradient
            )
        for slot, (tensor, values, is_from_file) in known:
            assert values is not None
            _put(slot, tensor, values, is_from_file or tensor.stop_gradient)
        yield
        undo.pop_all()


def _like(tensor: Tensor, values: Array) -> Tensor:
    return to_tensor(values.astype(dtype_name(tensor)), tensor.place)


def _refuse_to_save(_: Any) -> NoReturn:
    raise ValueError(ADAPTERS_ARE_OFF)


@contextlib.contextmanager
def adapters_off(model: Layer) -> Iterator[None]:
    """Within this block, the model computes as it did before `add_lora` or `load_lora`.

    That goes for the parameters that `also_train` names too. None of them gets a gradient, and the
    model cannot be saved or changed.
    """
    adapted = [
        m for _, m in named_layers(model) if kind_of(m) is Kind.ADAPTED or _stacked_adapters(m)
    ]
    layers = [layer for layer in adapted if layer.adapter_is_on]
    ups = [
        p for m in layers for key, p in compat.own_parameters(m).items() if key.endswith("lora_b")
    ]
    stand_ins = {id(up): (up, np.zeros(up.shape, "float32")) for up in ups}
    for slot in _slots(model) if layers else ():
        if slot.original and slot.original.values is not None:
            stand_ins[id(slot.tensor)] = slot.tensor, slot.original.values
        elif slot.original or not slot.tensor.stop_gradient:
            raise ValueError(
                f"adapters_off: {slot.name} is trained, and its values from before are not known; "
                "start from the base model, and name it in also_train or load it with load_lora"
            )
    with contextlib.ExitStack() as stack:
        for tensor, values in stand_ins.values():  # A traced program reads only these.
            stack.enter_context(compat.holding(tensor, _like(tensor, values)))
        for layer in layers:
            layer.adapter_is_on = False
            stack.callback(delattr, layer, "adapter_is_on")
        if layers:
            stack.callback(model.register_state_dict_hook(_refuse_to_save).remove)
        yield

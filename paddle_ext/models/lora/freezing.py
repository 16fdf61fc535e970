"""Freezes all of a model but its adapters, without cutting them off from their gradients.

Paddle's `recompute` records a block only if one of its inputs needs a gradient. Once the embedding
is frozen none does, and the adapters inside the block would never learn. So hooks mark as needing a
gradient what needed one before: the result of each frozen layer. A model without an embedding also
has its first float input marked. Its other inputs, such as masks, may have no gradient to give.
A block that none of these marks reaches runs without being recomputed.
"""

from __future__ import annotations

from typing import Any

import paddle
from paddle.nn import Layer

from paddle_ext._runtime import compat
from paddle_ext._runtime.compat import traceable
from paddle_ext.models.layers.in_place import TRAINED_AS
from paddle_ext.models.layers.kinds import Kind, is_embedding, kind_of
from paddle_ext.models.layers.walk import layers_of_kind, named_layers
from paddle_ext.nn.experts import GroupedExperts
from paddle_ext.nn.plain import OPTIONAL_HOOKS

_FROZEN = "_frozen_by_add_lora"  # On a layer: the names of its parameters that were trainable.


def _is_float(value: Any) -> bool:
    return isinstance(value, paddle.Tensor) and value.is_floating_point()


@traceable
def _needing_gradient(value: Any) -> Any:
    """The same values. They are a copy, because Paddle refuses to change a leaf in place."""
    if not compat.eager_grad_mode() or not _is_float(value) or not value.stop_gradient:
        return value
    leaf = value.detach()
    leaf.stop_gradient = False
    return leaf.clone()


def _mark_output(layer: Layer, inputs: Any, output: Any) -> Any:
    if type(output) is tuple and output:
        return _needing_gradient(output[0]), *output[1:]
    return _needing_gradient(output)


OPTIONAL_HOOKS.append(_mark_output)


def _mark_input(layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None) -> Any:
    values = [*args, *(kwargs or {}).values()]
    for index, value in enumerate(values):
        if _is_float(value):
            values[index] = _needing_gradient(value)
            break
    marked = tuple(values[: len(args)])
    return marked if kwargs is None else (marked, dict(zip(kwargs, values[len(args) :])))  # noqa: B905


def _remove_hooks(layer: Layer) -> None:
    for hooks in compat.forward_hooks(layer):
        for key in [key for key, hook in hooks.items() if hook in (_mark_input, _mark_output)]:
            del hooks[key]


def freeze_all_but_adapters(model: Layer) -> None:
    layers, adapted = named_layers(model), layers_of_kind(model, Kind.ADAPTED).values()
    compat.keep_gradients_in_recompute()
    bases = {id(layer.base) for layer in adapted}
    for _, layer in layers:
        _remove_hooks(layer)
        parameters = {n: p for n, p in compat.own_parameters(layer).items() if p is not None}
        if kind_of(layer) is Kind.ADAPTED:
            layer.lora_a.trainable = layer.lora_b.trainable = True
            continue
        if isinstance(layer, GroupedExperts):  # Its only parameters are adapters.
            for parameter in parameters.values():
                parameter.trainable = True
            continue
        frozen = vars(layer).get(_FROZEN, set())  # If one is trainable again, the user wants it so.
        for name, parameter in parameters.items():
            if parameter.trainable and name not in frozen:
                parameter.trainable = False
                frozen = vars(layer)[_FROZEN] = frozen | {name}
        if (parameters or kind_of(layer) is Kind.QUANTIZED) and id(layer) not in bases:
            layer.register_forward_post_hook(_mark_output)
    if not any(is_embedding(layer) for _, layer in layers):
        options = {"with_kwargs": True} if compat.pre_hooks_take_keywords() else {}
        model.register_forward_pre_hook(_mark_input, **options)


def thaw(model: Layer) -> None:
    """Undoes `freeze_all_but_adapters`."""
    for _, layer in named_layers(model):
        _remove_hooks(layer)
        for name in vars(layer).pop(_FROZEN, ()):
            if (parameter := compat.own_parameters(layer).get(name)) is not None:
                parameter.trainable = True
            elif name == "weight":  # The layer has been quantized since.
                vars(layer).get(TRAINED_AS, {})["trainable"] = True

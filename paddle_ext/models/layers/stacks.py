"""Turns a layer's stacked experts into separate layers, and back.

The separate layers are views of the stacks. So neither way copies a tensor that no tool has
changed, and an optimizer's parameters stay the model's.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle
from paddle.nn import Layer

from paddle_ext import nn
from paddle_ext._runtime import compat
from paddle_ext._runtime.arrays import to_array, to_tensor
from paddle_ext._runtime.compat import Tensor
from paddle_ext._runtime.dispatch import dtype_name
from paddle_ext.formats import INT2, INT25, LayerSpec, half_for
from paddle_ext.formats.base import CHUNK
from paddle_ext.formats.config import PERMUTATION
from paddle_ext.formats.expert_layout import deinterleave, feature_of_row, interleave
from paddle_ext.formats.experts import LAYERS
from paddle_ext.models.layers.in_place import TRAINED_AS
from paddle_ext.models.layers.walk import ADAPTERS_ARE_OFF, FORMER_STACKS
from paddle_ext.nn.experts import Expert
from paddle_ext.nn.lora import ADAPTER_KEYS
from paddle_ext.nn.plain import is_called_plainly
from paddle_ext.nn.quantized import from_packed, stored_weight

ORIGIN = "_class_of_the_experts"
"""The class that a model's list or float stacks of experts had."""
FLOAT_STACKS = dict(zip(LAYERS, ("gate_up_proj", "down_proj"), strict=True))

_SHELLS = "_experts_without_layers"  # A list's experts, while the stacks hold their weights.
_OTHERS = "_sublayers_of_float_stacks"  # Such as their activation.
_CARRIED = ("grad_precision", TRAINED_AS)  # What a quantized layer has and a stack has no use for.
_OURS = (nn.WeightOnlyLinear, nn.WintxLinear)


def _base(layer: Layer) -> Any:
    return layer.base if isinstance(layer, nn.LoRALinear) else layer


def _blank(cls: type[Layer]) -> Any:
    """Its constructor would draw initial values, and so move the random state."""
    Layer.__init__(layer := object.__new__(cls))
    return layer


def _take(owner: Layer, key: str) -> Tensor:
    """Removes a stack. Only the small ones are kept alive for `_put`."""
    tensor = getattr(owner, key)
    delattr(owner, key)
    held = (lambda: tensor) if key.endswith(ADAPTER_KEYS) else weakref.ref(tensor)
    vars(owner).setdefault(FORMER_STACKS, {})[key] = held
    return tensor


def _put(
    owner: Layer,
    key: str,
    parts: Sequence[Tensor],
    change: Callable[[Tensor], Tensor] | None = None,
) -> None:
    """Stacks the parts, in the tensor that `_take` has removed if anything still holds that."""
    first, stack = parts[0], compat.restacked(parts)
    is_parameter = key.endswith((*ADAPTER_KEYS, *FLOAT_STACKS.values()))
    if stack is None:
        stack = to_tensor(np.stack(list(map(to_array, parts))), first.place)
    stack = change(stack) if change else stack
    former = vars(owner).get(FORMER_STACKS, {}).get(key, lambda: None)()
    if former is not None and (former.shape, former.dtype) == (stack.shape, stack.dtype):
        compat.give_values(former, stack)
        stack = former
    elif is_parameter:
        stack = compat.as_parameter(stack, compat.training_options(first))
    if is_parameter:
        stack.trainable = first.trainable
        owner.add_parameter(key, stack)
    else:
        owner.register_buffer(key, stack)


def _parameters(stack: Tensor) -> list[Tensor]:
    options = compat.training_options(stack)
    if compat.has_values(stack):
        return [compat.as_parameter(part, options) for part in compat.unstacked(stack)]
    with paddle.LazyGuard():
        settings = {"default_initializer": paddle.nn.initializer.Constant()}
        return [
            paddle.create_parameter(stack.shape[1:], stack.dtype, **settings)
            for _ in range(stack.shape[0])
        ]


def _fill(owner: Layer, layers: list[list[Layer]]) -> None:
    """Makes experts of each one's two layers, as the owner's sublayers."""
    shells = vars(owner).pop(_SHELLS, None) or [Expert(owner.activation) for _ in layers[0]]
    for index, (shell, *own) in enumerate(zip(shells, *layers, strict=True)):
        compat.own_sublayers(shell).update(zip(LAYERS, own, strict=True))
        for each in shell.sublayers(include_self=True):
            each.training = owner.training
        compat.own_sublayers(owner)[str(index)] = shell
    vars(owner).update(quant_configs={}, adapter_settings={})


def _quantized_layers(owner: Any, name: str) -> list[Layer]:
    config = owner.quant_configs[name]
    kind, stacks = config.format, [_take(owner, key) for key in owner.packed_names(name)]
    (k, n), order = kind.sizes(kind.tensors(*stacks)), {}
    if owner.interleaved:  # Shuffled rows are a permutation.
        stacks[0] = deinterleave(stacks[0])
        order = {PERMUTATION: to_tensor(feature_of_row(k).astype("int32"), stacks[0].place)}
    layers = []
    for parts in zip(*map(compat.unstacked, stacks), strict=True):
        layer = from_packed(
            LayerSpec(config, k, n, bool(order)), kind.tensors(*parts)._asdict() | order
        )
        vars(layer).update(vars(owner).get("_carried", {}).get(name, {}))
        layer.float_dtype = vars(owner).get("float_dtype", layer.float_dtype)
        layers.append(layer)
    if name not in owner.adapter_settings:
        return layers
    adapted = [_blank(nn.LoRALinear) for _ in layers]
    adapters = (_parameters(_take(owner, f"{name}_{key}")) for key in ADAPTER_KEYS)
    for layer, base, down, up in zip(adapted, layers, *adapters, strict=True):
        layer.base, layer.lora_a, layer.lora_b = base, down, up
        layer.scaling, layer.lora_dropout = owner.adapter_settings[name]
    return adapted


def separate_packed(owner: Any) -> None:
    """For a `GroupedExperts`. One that was a list becomes that list again."""
    if not owner.adapter_is_on:
        raise ValueError(ADAPTERS_ARE_OFF)
    was_list = _SHELLS in vars(owner)
    _fill(owner, [_quantized_layers(owner, name) for name in LAYERS])
    compat.exempt_from_decorate(owner, ORIGIN not in vars(owner))
    if was_list:
        compat.set_class(owner, vars(owner)[ORIGIN])


def separate_floats(owner: Layer, activation: str) -> None:
    """For a layer that holds `FLOAT_STACKS`, and is called as `GroupedExperts` is."""
    layers = []
    for key in FLOAT_STACKS.values():
        weights = _parameters(_take(owner, key))
        layers.append([_blank(nn.Linear) for _ in weights])
        for layer, weight in zip(layers[-1], weights, strict=True):
            layer.weight, layer.bias, layer.name = weight, None, None
    vars(owner)[_OTHERS] = dict(compat.own_sublayers(owner))
    compat.own_sublayers(owner).clear()
    vars(owner).update({ORIGIN: type(owner)}, activation=activation, interleaved=False)
    compat.set_class(owner, nn.GroupedExperts)
    _fill(owner, layers)


def _layers(owner: Layer, name: str) -> list[Any]:
    return [compat.own_sublayers(expert).get(name) for expert in owner.children()]


def _all_layers(owner: Layer) -> list[Any]:
    return [layer for name in LAYERS for layer in _layers(owner, name)]


def has_adapters(owner: Layer) -> bool:
    return any(isinstance(layer, nn.LoRALinear) for layer in _all_layers(owner))


def has_quantized(owner: Layer) -> bool:
    return any(isinstance(_base(layer), nn.QuantizedLinear) for layer in _all_layers(owner))


def _is_shuffled(base: Any) -> bool:
    if base.algo != INT2.algo or not base.packed_spec().permuted:
        return False
    return np.array_equal(to_array(base.permutation), feature_of_row(base.in_features))


def _described(layer: Any) -> tuple[Any, ...]:
    base, adapter = _base(layer), None
    if layer is not base:
        adapter = layer.lora_a.shape, layer.lora_a.dtype, layer.scaling, layer.lora_dropout
        adapter += layer.lora_a.trainable, layer.lora_b.trainable  # type: ignore[assignment]
    return base.packed_spec(), stored_weight(base).dtype, str(stored_weight(base).place), adapter


def layouts(owner: Layer) -> list[LayerSpec]:
    return [_base(_layers(owner, name)[0]).packed_spec() for name in LAYERS]


def ungroupable_reason(owner: Layer) -> str | None:
    layers = _all_layers(owner)
    bases = list(map(_base, layers))
    if not all(isinstance(base, nn.QuantizedLinear) for base in bases):
        return "not all of them are quantized"
    is_ours = all(type(base) in _OURS for base in bases)
    if not is_ours or not all(map(is_called_plainly, owner.sublayers())):
        return "they have hooks or classes of their own"
    if any(base.bias is not None for base in bases):
        return "they have biases"
    if any(base.algo == INT25.algo for base in bases):
        return "they are int2.5"
    if any(base.packed_spec().permuted for base in bases) and not all(map(_is_shuffled, bases)):
        return "they have act-order"
    if any(base.in_features % CHUNK for base in bases):
        return "their sizes are not multiples of 64"
    for each in (_layers(owner, name) for name in LAYERS):
        first, *others = map(_described, each)
        if any(other != first for other in others):
            return "they differ in their formats or adapters"
    if len({half_for(dtype_name(stored_weight(base))) for base in bases}) > 1:
        return "their scales differ in dtype"
    return None


def group(owner: Any, activation: str) -> None:
    """Makes separate experts a `GroupedExperts`, if `ungroupable_reason` has nothing against it."""
    experts, layers = list(owner.children()), {name: _layers(owner, name) for name in LAYERS}
    first = {name: _base(each[0]) for name, each in layers.items()}
    if not isinstance(owner, nn.GroupedExperts):
        vars(owner).update({ORIGIN: type(owner), _SHELLS: experts})
        compat.set_class(owner, nn.GroupedExperts)
    compat.exempt_from_decorate(owner)
    compat.own_sublayers(owner).clear()
    for expert in experts:
        compat.own_sublayers(expert).update(dict.fromkeys(LAYERS))
    vars(owner).update(
        activation=activation,
        interleaved=first[LAYERS[0]].packed_spec().permuted,
        float_dtype=first[LAYERS[0]].float_dtype,
        quant_configs={name: base.quant_config for name, base in first.items()},
        adapter_settings={},
        _described={},
        _carried={
            n: {k: v for k, v in vars(base).items() if k in _CARRIED} for n, base in first.items()
        },
    )
    for name, each in layers.items():
        packed = (list(_base(layer).packed().values()) for layer in each)
        for index, (key, parts) in enumerate(
            zip(owner.packed_names(name), zip(*packed, strict=True), strict=False)
        ):
            _put(owner, key, parts, interleave if owner.interleaved and index == 0 else None)
        owner.describe_stack(name)
        if isinstance(each[0], nn.LoRALinear):
            owner.adapter_settings[name] = each[0].scaling, each[0].lora_dropout
            for key in ADAPTER_KEYS:
                _put(owner, f"{name}_{key}", [getattr(layer, key) for layer in each])


def stack_floats(owner: Layer) -> None:
    """Undoes `separate_floats`."""
    layers = {key: _layers(owner, name) for name, key in FLOAT_STACKS.items()}
    compat.own_sublayers(owner).clear()
    compat.own_sublayers(owner).update(vars(owner).pop(_OTHERS))
    compat.set_class(owner, vars(owner).pop(ORIGIN))
    for key, each in layers.items():
        _put(owner, key, [layer.weight for layer in each])

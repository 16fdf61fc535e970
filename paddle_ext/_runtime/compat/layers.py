"""The insides of a `paddle.nn.Layer`: its tensors, sublayers and hooks."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from paddle.nn import Layer

from paddle_ext._runtime.compat.amp import exempt_from_decorate
from paddle_ext._runtime.compat.tensors import Tensor

_CONTENTS = ("_parameters", "_buffers", "_non_persistable_buffer_names_set", "_sub_layers")


def own_parameters(layer: Layer) -> dict[str, Tensor]:
    """The layer's own dict, so a change to it changes the layer. A value may be None."""
    return layer._parameters


def own_buffers(layer: Layer) -> dict[str, Tensor]:
    return layer._buffers


def own_sublayers(layer: Layer) -> dict[str, Layer | None]:
    return vars(layer).get("_sub_layers", {})


def forward_hooks(layer: Layer) -> Sequence[dict[int, Any]]:
    """The pre-hooks and the post-hooks."""
    return layer._forward_pre_hooks, layer._forward_post_hooks


def pre_hooks_take_keywords() -> bool:
    return "with_kwargs" in inspect.signature(Layer.register_forward_pre_hook).parameters


def shallow_copy(layer: Layer) -> Layer:
    """A layer of the same class, on the same tensors and sublayers, and without the hooks."""
    twin: Layer = object.__new__(type(layer))
    Layer.__init__(twin)
    fresh = {name: value for name, value in vars(twin).items() if "hook" in name}
    contents = {name: copy.copy(vars(layer)[name]) for name in _CONTENTS}
    vars(twin).update(vars(layer) | fresh | contents, _original_funcs={})
    vars(twin).pop("forward", None)
    return twin


def take_contents(layer: Layer, source: Layer) -> None:
    """Gives `layer` the parameters, buffers and sublayers of `source`, in place of its own."""
    vars(layer).update({name: copy.copy(vars(source)[name]) for name in _CONTENTS})


def set_layer_dtype(layer: Layer, dtype: str) -> None:
    layer._dtype = dtype


def forget_padding_index(embedding: Layer) -> None:
    embedding._padding_idx = None


def running_statistics(layer: Layer) -> dict[str, Tensor]:
    """A batch norm's, which Paddle holds as parameters that are never trainable."""
    parameters = own_parameters(layer)
    return {name: parameters[name] for name in ("_mean", "_variance") if name in parameters}


def norm_settings(layer: Layer) -> tuple[list[int], float]:
    """The shape and epsilon of Paddle's LayerNorm. Our norms keep theirs under the same names."""
    return layer._normalized_shape, layer._epsilon


def norm_attributes(shape: Sequence[int], epsilon: float) -> dict[str, Any]:
    """The attributes that `norm_settings` reads."""
    return {"_normalized_shape": list(shape), "_epsilon": epsilon}


class PackedLayer(Layer):
    """A layer whose packed tensors `Layer.to` and `amp.decorate` move, and never cast."""

    def __init__(self) -> None:
        super().__init__()
        exempt_from_decorate(self)

    def _is_packed(self, tensor: Tensor) -> bool:
        return True

    def _was_cast_to(self, dtype: Any) -> None:
        pass

    def _apply(self, convert: Callable[..., Tensor], device: Any, dtype: Any, *rest: Any) -> None:
        def keeping_packed(tensor: Tensor, device: Any, dtype: Any, blocking: Any) -> Tensor:
            return convert(tensor, device, None if self._is_packed(tensor) else dtype, blocking)

        super()._apply(keeping_packed, device, dtype, *rest)
        if dtype is not None:
            self._was_cast_to(dtype)

"""Tensors and parameters: their values, places and dtypes."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import paddle
from paddle.base import framework

Tensor = Any
"""A `paddle.Tensor`, or what stands for one in a static graph."""

Parameter = framework.EagerParamBase
_TRAINING_OPTIONS = ("optimize_attr", "regularizer", "need_clip", "trainable")


def as_parameter(tensor: Tensor, options: Mapping[str, Any] | None = None) -> Tensor:
    """A new parameter on the tensor's memory. `options` are what `training_options` returns."""
    return Parameter.from_tensor(tensor, **(options or {}))


def training_options(parameter: Tensor) -> dict[str, Any]:
    return {name: getattr(parameter, name) for name in _TRAINING_OPTIONS}


def has_values(tensor: Tensor) -> bool:
    """False for a parameter that was made under `paddle.LazyGuard` and is not yet initialized."""
    return getattr(tensor, "_init_func", None) is None or tensor._is_initialized()


def give_values(parameter: Tensor, values: Tensor) -> None:
    """Puts a tensor on the memory of `values`. One made under `paddle.LazyGuard` is then whole."""
    values._share_underline_tensor_to(parameter)
    if isinstance(parameter, Parameter):
        parameter._init_func = None


@contextlib.contextmanager
def holding(parameter: Tensor, values: Tensor) -> Iterator[None]:
    """The parameter is frozen and reads as `values`, in traced programs too. Nothing is copied."""
    own, was_frozen = paddle.Tensor(), parameter.stop_gradient
    parameter._share_underline_tensor_to(own)
    try:
        values._share_underline_tensor_to(parameter)
        parameter.stop_gradient = True
        yield
    finally:
        own._share_underline_tensor_to(parameter)
        parameter.stop_gradient = was_frozen


def _with_shape(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    view = tensor._slice(0, len(tensor))
    view.get_tensor()._set_dims(list(shape))
    return view


def unstacked(stack: Tensor) -> list[Tensor]:
    """Each part along the first axis, on the stack's own memory. This runs no kernel."""
    stack = stack.detach() if stack.is_contiguous() else stack.detach().contiguous()
    return [_with_shape(stack._slice(i, i + 1), stack.shape[1:]) for i in range(len(stack))]


def restacked(parts: Sequence[Tensor]) -> Tensor | None:
    """Undoes `unstacked`; or None if the parts no longer lie as that left them."""
    first, size = parts[0], math.prod(parts[0].shape) * parts[0].element_size()
    for index, part in enumerate(parts):
        if (
            not first._is_shared_buffer_with(part)
            or part.data_ptr() != first.data_ptr() + index * size
        ):
            return None
    return _with_shape(first.detach(), [len(parts), *first.shape])


def as_subclass(tensor: Tensor, cls: type) -> Tensor:
    """The tensor as an instance of a subclass of `paddle.Tensor`. A gradient passes through it."""
    instance = cls()
    tensor._share_underline_tensor_to(instance)
    instance.stop_gradient = True
    return instance if tensor.stop_gradient else paddle.assign(tensor, instance)


def place_of(tensor: Tensor) -> Any:
    """Where a tensor is; or, without values, where it will be."""
    known = isinstance(tensor, paddle.Tensor) and has_values(tensor)
    return tensor.place if known else framework._current_expected_place()


def creating_on(place: Any) -> contextlib.AbstractContextManager[None]:
    """Makes new tensors on `place`, whatever the current device is."""
    return framework._dygraph_place_guard(place)


def eager_mode() -> contextlib.AbstractContextManager[None]:
    """Runs ops eagerly, even in a program that has called `paddle.enable_static`."""
    return contextlib.nullcontext() if paddle.in_dynamic_mode() else paddle.base.dygraph.guard()


def name_of_dtype(dtype: Any) -> str:
    """Such as "bfloat16", from any of the ways in which Paddle and NumPy write a dtype."""
    return paddle.base.data_feeder.convert_dtype(dtype).replace("uint16", "bfloat16")

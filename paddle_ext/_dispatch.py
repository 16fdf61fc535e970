"""Sends a call to the right form of a native op, by the right path for Paddle's mode."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import paddle
from paddle.base.layer_helper import LayerHelper

from paddle_ext._native import native

Tensor = Any
"""A `paddle.Tensor`, or what stands for one in a static graph."""

_Function = TypeVar("_Function", bound=Callable[..., Any])
_PADDLE_3 = int(paddle.__version__.split(".")[0]) != 2
_TENSOR_TYPES = (paddle.Tensor, paddle.static.Variable, *([paddle.pir.Value] if _PADDLE_3 else []))
_in_dynamic_mode = paddle.in_dynamic_mode
_is_grad_enabled = paddle.is_grad_enabled


def traceable(function: _Function) -> _Function:
    """Tells `to_static` to call the function as it is: it works in every mode."""
    marker = paddle.jit.marker.unified if _PADDLE_3 else paddle.jit.not_to_static
    return marker(function)


def dtype_name(tensor: Tensor) -> str:
    name = tensor.dtype.name.lower()
    return {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}.get(
        name, name
    )


def check_tensor(op: str, name: str, value: object) -> None:
    if not isinstance(value, _TENSOR_TYPES):
        came = "None" if value is None else f"a {type(value).__name__}"
        raise TypeError(f"{op}: {name} is {came}; it must be a Paddle tensor")


@functools.cache
def _find(name: str) -> Any:
    return native().find_op(name)


def _form(name: str, wanted: Sequence[str], every: Sequence[str]) -> str:
    """The registered name for one set of gradients (see custom_ops/binding/forms.cc)."""
    return name if len(wanted) in (0, len(every)) else "_".join([name, "for", *wanted])


def _through_paddle(form: str, inputs: tuple[Tensor, ...], attrs: tuple[Any, ...]) -> list[Tensor]:
    op, name = _find(form), native().OP_PREFIX + form
    values = op.paddle_attrs(attrs)
    if not _in_dynamic_mode():
        op.check([None if t is None else (t.shape, dtype_name(t)) for t in inputs], attrs)
    if _PADDLE_3 and paddle.framework.in_dynamic_or_pir_mode():
        return list(paddle._C_ops._run_custom_op(name, *inputs, *values))
    if _in_dynamic_mode():
        return list(paddle.base.core.eager._run_custom_op(name, *inputs, *values))
    helper = LayerHelper(name)
    outputs = {
        key: helper.create_variable_for_type_inference("float32") if i < 0 else inputs[i]
        for key, i in zip(op.outputs, map(op.in_place_of, range(len(op.outputs))), strict=True)
    }
    helper.append_op(
        type=name,
        inputs={k: v for k, v in zip(op.inputs, inputs, strict=True) if v is not None},
        outputs=outputs,
        attrs=dict(zip(op.attrs, values, strict=True)),
    )
    return list(outputs.values())


def _by_name(op: Any, inputs: tuple[Tensor, ...]) -> dict[str, Tensor]:
    """The inputs that are present, after a check that they are tensors."""
    present = {}
    for declared, value in zip(op.inputs, inputs, strict=True):
        name, _, optional = declared.partition("@")
        if value is not None or not optional:
            check_tensor(op.name, name, value)
            present[name] = value
    return present


class Op:
    """A native op, with the inputs that have a gradient and the outputs that pass one on."""

    def __init__(
        self, name: str, gradients: Sequence[str] = (), differentiable: Sequence[str] = ("out",)
    ) -> None:
        self.name, self.gradients, self.differentiable = name, gradients, differentiable

    def __call__(
        self, inputs: tuple[Tensor, ...], attrs: tuple[Any, ...], frozen: Sequence[str] = ()
    ) -> list[Tensor]:
        op = _find(self.name)
        if _in_dynamic_mode():
            records = _is_grad_enabled() and bool(self.gradients)
            if outputs := op.run_eagerly(inputs, attrs, records):
                return outputs
        present = _by_name(op, inputs)
        wanted = [
            name
            for name in self.gradients
            if name in present and name not in frozen and not present[name].stop_gradient
        ]
        with paddle.no_grad() if _in_dynamic_mode() and not wanted else contextlib.nullcontext():
            outputs = _through_paddle(_form(self.name, wanted, self.gradients), inputs, attrs)
        for name, output in zip(op.outputs, outputs, strict=True):
            if not wanted or name not in self.differentiable:
                output.stop_gradient = True
        return outputs


class GradientOp:
    """A native op that returns gradients: one for each name, or None where it is not wanted."""

    def __init__(self, name: str, gradients: Sequence[str]) -> None:
        self.name, self.gradients = name, gradients

    def __call__(
        self, inputs: tuple[Tensor, ...], attrs: tuple[Any, ...], wanted: Sequence[str] | None
    ) -> tuple[Tensor, ...]:
        op = _find(self.name)
        wanted = self.gradients if wanted is None else wanted
        if isinstance(wanted, str) or not set(wanted) <= set(self.gradients):
            raise ValueError(
                f"{op.name}: wanted is {wanted!r}; it must be a list of names from {self.gradients}"
            )
        present = _by_name(op, inputs)
        names = [name for name in self.gradients if name in wanted and name in present]
        form, outputs = _form(self.name, names, self.gradients), []
        if names and _in_dynamic_mode():
            outputs = _find(form).run_eagerly(inputs, attrs, _is_grad_enabled())
        if names and not outputs:
            outputs = _through_paddle(form, inputs, attrs)
        found = dict(zip(names, outputs, strict=True))
        return tuple(found.get(name) for name in self.gradients)

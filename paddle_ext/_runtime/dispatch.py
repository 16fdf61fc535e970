"""Sends a call to the right form of a native op, by the right path for Paddle's mode.

A form is one of an op's registered names, which stands for one set of wanted gradients (see
custom_ops/op/forms.cc). An eager call that records no gradient goes straight to the library.
Every other call goes through Paddle's interface for custom ops.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import paddle

from paddle_ext._runtime import compat
from paddle_ext._runtime.compat import Tensor, eager_grad_mode
from paddle_ext._runtime.loading import native, register_lazily


@functools.lru_cache(typed=True)
def _name_of(dtype: Any) -> str:
    return dtype.name.lower().replace("fp", "float").replace("bf16", "bfloat16")


def dtype_name(tensor: Tensor) -> str:
    return _name_of(tensor.dtype)


def check_tensor(op: str, name: str, value: object) -> None:
    if not isinstance(value, compat.TENSOR_TYPES):
        came = "None" if value is None else f"a {type(value).__name__}"
        raise TypeError(f"{op}: {name} is {came}; it must be a Paddle tensor")


class _Native:
    """A registered op. Its signature is read once, as each read builds new lists."""

    def __init__(self, name: str) -> None:
        self.form, self.op = name, native().find_op(name)
        self.name, self.outputs = self.op.name, self.op.outputs
        self.inputs = [(declared.partition("@")[0], "@" in declared) for declared in self.op.inputs]

    @functools.cached_property
    def registered(self) -> str:
        """The op's full name. Each form is registered with Paddle on its first use."""
        name = native().OP_PREFIX + self.form
        register_lazily([name])
        return name

    def by_name(self, inputs: tuple[Tensor, ...]) -> dict[str, Tensor]:
        """The inputs that are present, after a check that they are tensors."""
        present = {}
        for (name, optional), value in zip(self.inputs, inputs, strict=True):
            if value is not None or not optional:
                check_tensor(self.name, name, value)
                present[name] = value
        return present

    def _in_graph(self, declared: tuple[str, bool], tensor: Tensor) -> Tensor:
        """Paddle 3 ends the process when an eager tensor reaches a custom op in a graph."""
        if not isinstance(tensor, paddle.Tensor):
            return tensor
        if (traced := compat.into_traced_graph(tensor)) is None:
            raise TypeError(
                f"{self.name}: {declared[0]} is an eager tensor; it must belong to the static graph"
            )
        return traced

    def run_through_paddle(
        self, inputs: tuple[Tensor, ...], attrs: tuple[Any, ...], gradients: Sequence[int] = ()
    ) -> list[Tensor]:
        """`gradients` is as in `OneFormOp`."""
        op, values = self.op, self.op.paddle_attrs(attrs)
        if paddle.in_dynamic_mode():
            return compat.run_recording(self.registered, inputs, values)
        inputs = tuple(map(self._in_graph, self.inputs, inputs))
        op.check([None if t is None else (t.shape, dtype_name(t)) for t in inputs], attrs)
        inputs = compat.with_all_gradients(inputs, gradients)
        if compat.builds_pir():
            return list(compat.run_custom_op(self.registered, *inputs, *values))
        in_place = map(op.in_place_of, range(len(op.outputs)))
        return compat.append_legacy_op(
            self.registered,
            {key: t for key, t in zip(op.inputs, inputs, strict=True) if t is not None},
            {
                key: None if i < 0 else inputs[i]
                for key, i in zip(op.outputs, in_place, strict=True)
            },
            dict(zip(op.attrs, values, strict=True)),
        )


_find = functools.cache(_Native)


def _form(name: str, wanted: Sequence[str], every: Sequence[str]) -> str:
    """The registered name for one set of gradients (see custom_ops/op/forms.cc)."""
    return name if len(wanted) in (0, len(every)) else "_".join([name, "for", *wanted])


class Op:
    """A native op, with the inputs that have a gradient and the outputs that pass one on."""

    def __init__(
        self, name: str, gradients: Sequence[str] = (), differentiable: Sequence[str] = ("out",)
    ) -> None:
        self.name, self.gradients, self.differentiable = name, gradients, differentiable
        self._forms: dict[tuple[Any, ...], tuple[_Native, bool, list[int]]] = {}

    @functools.cached_property
    def _op(self) -> _Native:
        return _find(self.name)

    def __call__(
        self, inputs: tuple[Tensor, ...], attrs: tuple[Any, ...], frozen: tuple[str, ...] = ()
    ) -> list[Tensor]:
        grad_mode = eager_grad_mode()
        if grad_mode is not None:
            records = grad_mode if self.gradients else False
            if outputs := self._op.op.run_eagerly(inputs, attrs, records):
                return outputs
        # The choice of form depends on this alone, and would cost a small op more than its work.
        key = (frozen, *[(type(t), not getattr(t, "stop_gradient", True)) for t in inputs])
        if key not in self._forms:
            self._forms[key] = self._choose(inputs, frozen)
        form, has_gradients, constants = self._forms[key]
        if grad_mode is not None and not has_gradients:
            with paddle.no_grad():
                return form.run_through_paddle(inputs, attrs)
        outputs = form.run_through_paddle(inputs, attrs)
        for index in constants:
            outputs[index].stop_gradient = True
        return outputs

    def _choose(
        self, inputs: tuple[Tensor, ...], frozen: Sequence[str]
    ) -> tuple[_Native, bool, list[int]]:
        """The form, whether it has any gradient, and the outputs that pass none on."""
        present = self._op.by_name(inputs)
        wanted = [
            name
            for name in self.gradients
            if name in present and name not in frozen and not present[name].stop_gradient
        ]
        passing = self.differentiable if wanted else ()
        constants = [i for i, name in enumerate(self._op.outputs) if name not in passing]
        return _find(_form(self.name, wanted, self.gradients)), bool(wanted), constants


class OneFormOp:
    """A native op that an attribute tells which gradients to give (custom_ops/op/register.h).

    `gradients` are the positions of the inputs that have one. The first `results` outputs pass a
    gradient on, and the others are only for the backward.
    """

    def __init__(self, name: str, gradients: Sequence[int], results: int = 1) -> None:
        self.name, self.gradients, self.results = name, gradients, results

    def wanted(self, inputs: tuple[Tensor, ...]) -> int:
        wanted = 0
        for bit, index in enumerate(() if eager_grad_mode() is False else self.gradients):
            if not getattr(inputs[index], "stop_gradient", True):
                wanted |= 1 << bit
        return wanted

    def __call__(
        self, inputs: tuple[Tensor, ...], attrs: tuple[Any, ...], wanted: int
    ) -> list[Tensor]:
        op, attrs = _find(self.name), (*attrs, wanted)
        if wanted or eager_grad_mode() is None:
            outputs = op.run_through_paddle(inputs, attrs, self.gradients if wanted else ())
            for constant in outputs[self.results if wanted else 0 :]:
                constant.stop_gradient = True
        elif not (outputs := op.op.run_eagerly(inputs, attrs, False)):
            with paddle.no_grad():
                outputs = op.run_through_paddle(inputs, attrs)
        return outputs[: self.results]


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
        present = op.by_name(inputs)
        names = [name for name in self.gradients if name in wanted and name in present]
        form, outputs = _form(self.name, names, self.gradients), []
        if names and paddle.in_dynamic_mode():
            outputs = _find(form).op.run_eagerly(inputs, attrs, paddle.is_grad_enabled())
        if names and not outputs:
            outputs = _find(form).run_through_paddle(inputs, attrs)
        found = dict(zip(names, outputs, strict=True))
        return tuple(found.get(name) for name in self.gradients)

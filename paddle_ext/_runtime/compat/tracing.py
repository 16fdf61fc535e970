"""`to_static`: what it traces, and the programs and methods that it leaves behind."""

from __future__ import annotations

import contextlib
import gc
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import paddle
from paddle.base.dygraph.base import _convert_into_variable, in_to_static_mode
from paddle.jit.dy2static import program_translator, utils
from paddle.nn import Layer

from paddle_ext._runtime.compat.tensors import Tensor

_Function = TypeVar("_Function", bound=Callable[..., Any])


def traceable(function: _Function) -> _Function:
    """Tells `to_static` to call the function as it is, because it works in every mode."""
    marker = getattr(getattr(paddle.jit, "marker", None), "unified", paddle.jit.not_to_static)
    return marker(function)


def into_traced_graph(tensor: Tensor) -> Tensor | None:
    """What stands for an eager tensor in the graph that `to_static` is building; else None."""
    return _convert_into_variable(tensor) if in_to_static_mode() else None


def to_static_defaults_to_cinn() -> bool:
    """As it does in a GPU build of Paddle 3.3, unless ENABLE_CINN_IN_DY2ST is 0."""
    infer = getattr(utils, "infer_use_cinn_backend", None)
    return bool(infer and infer(utils.Backend.CINN, paddle.static.BuildStrategy()))


@contextlib.contextmanager
def without_to_static() -> Iterator[None]:
    """Functions that `to_static` has wrapped run eagerly."""
    was_on = program_translator.ProgramTranslator().enable_to_static
    paddle.jit.enable_to_static(False)
    try:
        yield
    finally:
        paddle.jit.enable_to_static(was_on)


def _is_static_function(value: object) -> bool:
    return issubclass(type(value), program_translator.StaticFunction)


def overrides_forward(layer: Layer) -> bool:
    """Whether the instance has a `forward` of its own.

    `to_static` leaves one on the layers that it has traced. That does not count, as long as it is
    the class's `forward`, or Paddle's translation of it.
    """
    if (own := vars(layer).get("forward")) is None:
        return False
    function, of_class = own, type(layer).forward
    for wrapped in ("dygraph_function", "__func__", "fn"):
        function = getattr(function, wrapped, function)
    if function is of_class:
        return False
    if not getattr(function, program_translator.ALREADY_D2S, False):
        return True
    ours, theirs = function.__code__, program_translator.convert_to_static(of_class).__code__
    return (ours.co_code, ours.co_names) != (theirs.co_code, theirs.co_names)


def set_class(layer: Layer, cls: type) -> None:
    """Changes a layer's class, and with it any `forward` that `to_static` has left on the layer."""
    traced: Any = None if overrides_forward(layer) else vars(layer).pop("forward", None)
    layer.__class__ = cls
    layer._original_funcs.pop("forward", None)
    if _is_static_function(traced):
        static_function: Any = type(traced)
        layer.forward = static_function(layer.forward, traced._input_spec, **traced._kwargs)


def forget_traced_programs(tensors: Iterable[Tensor]) -> None:
    """Makes `to_static` trace again wherever it has cached a program that reads these tensors.

    Such a program may belong to a function or to a parent that the model knows nothing of, so we
    ask the garbage collector. SOT's cache is one for the process, and is emptied whole.
    """
    ids, is_dropped = set(map(id, tensors)), False
    classes = [program_translator.StaticFunction]
    for cls in classes:
        classes += cls.__subclasses__()
    gc.unfreeze()  # `gc.freeze` hides objects from the search.
    for function in filter(_is_static_function, gc.get_referrers(*classes)):
        read = [program.parameters for program in function._program_cache.concrete_programs()]
        if not ids.isdisjoint(map(id, paddle.utils.flatten(read))):
            function._program_cache, is_dropped = program_translator.ProgramCache(), True
    if sot := sys.modules.get("paddle.jit.sot.opcode_translator.executor.executor_cache"):
        sot.OpcodeExecutorCache().clear()
    if is_dropped:  # Paddle 3.3 can crash in a later trace while such a program is half freed.
        gc.collect()

"""Calling a custom op in each of Paddle's modes."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import paddle
from paddle.base import core, framework
from paddle.base.layer_helper import LayerHelper

from paddle_ext._runtime.compat.tensors import Tensor

_HAS_PIR_CUSTOM_OPS = hasattr(getattr(core.pir, "ops", None), "_run_custom_op")
TENSOR_TYPES = (paddle.Tensor, paddle.static.Variable)
TENSOR_TYPES += (paddle.pir.Value,) if _HAS_PIR_CUSTOM_OPS else ()
run_custom_op = (paddle._C_ops if _HAS_PIR_CUSTOM_OPS else core.eager)._run_custom_op
_thread = framework.global_var
_STAND_IN_SHAPE = [1] * 9  # The library takes a bool tensor of this shape for an absent input.


def eager_grad_mode() -> bool | None:
    """Whether eager mode records gradients; or None in a static graph.

    Paddle's two public questions together cost a tenth of a small op's time.
    """
    tracer = _thread._dygraph_tracer_
    return tracer._has_grad if tracer else None


def builds_pir() -> bool:
    return _HAS_PIR_CUSTOM_OPS and paddle.framework.in_pir_mode()


@functools.cache
def _eager_stand_in() -> Tensor:
    return paddle.to_tensor(np.zeros(_STAND_IN_SHAPE, bool), place=paddle.CPUPlace())


def run_recording(name: str, inputs: Sequence[Tensor], attrs: Sequence[Any]) -> list[Tensor]:
    """An eager call. Under `saved_tensors_hooks`, Paddle 2.6 crashes if it saves a None."""
    if not _HAS_PIR_CUSTOM_OPS:
        stand_in = _eager_stand_in()
        inputs = [stand_in if tensor is None else tensor for tensor in inputs]
    return run_custom_op(name, *inputs, *attrs)


def with_all_gradients(inputs: Sequence[Tensor], positions: Sequence[int]) -> tuple[Tensor, ...]:
    """For a graph's op whose gradient op has an output for each of these inputs, wanted or not.

    Such an input cannot be absent. Before PIR it must also need a gradient, so one that needs none
    is replaced by an alias that does.
    """
    filled = list(inputs)
    for index in positions:
        if filled[index] is None:
            filled[index] = paddle.zeros(_STAND_IN_SHAPE, "bool")
        if filled[index].stop_gradient and not builds_pir():
            alias = filled[index] = filled[index].detach()
            alias.stop_gradient = False
            alias.persistable = False  # Or `jit.save` would look for its values.
    return tuple(filled)


def append_legacy_op(
    name: str,
    inputs: Mapping[str, Tensor],
    outputs: Mapping[str, Tensor | None],
    attrs: Mapping[str, Any],
) -> list[Tensor]:
    """Adds an op to a static graph of the kind before PIR. An output that is None is created."""
    helper = LayerHelper(name)
    made = {
        key: helper.create_variable_for_type_inference("float32") if given is None else given
        for key, given in outputs.items()
    }
    helper.append_op(type=name, inputs=dict(inputs), outputs=made, attrs=dict(attrs))
    return list(made.values())

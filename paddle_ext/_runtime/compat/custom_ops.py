"""Calling a custom op in each of Paddle's modes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import paddle
from paddle.base import core, framework
from paddle.base.layer_helper import LayerHelper

from paddle_ext._runtime.compat.tensors import Tensor

_HAS_PIR_CUSTOM_OPS = hasattr(getattr(core.pir, "ops", None), "_run_custom_op")
TENSOR_TYPES = (paddle.Tensor, paddle.static.Variable)
TENSOR_TYPES += (paddle.pir.Value,) if _HAS_PIR_CUSTOM_OPS else ()
run_custom_op = (paddle._C_ops if _HAS_PIR_CUSTOM_OPS else core.eager)._run_custom_op
_thread = framework.global_var


def eager_grad_mode() -> bool | None:
    """Whether eager mode records gradients; or None in a static graph.

    Paddle's two public questions together cost a tenth of a small op's time.
    """
    tracer = _thread._dygraph_tracer_
    return tracer._has_grad if tracer else None


def builds_pir() -> bool:
    return _HAS_PIR_CUSTOM_OPS and paddle.framework.in_pir_mode()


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

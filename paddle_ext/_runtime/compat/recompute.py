"""Paddle's `recompute`, which gives no gradient to a block whose inputs need none."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import paddle


@functools.cache
def keep_gradients_in_recompute() -> None:
    """From now on such a block simply runs, so that the parameters in it get their gradients."""
    from paddle.distributed.fleet.recompute.recompute import RecomputeFunction

    apply = RecomputeFunction.apply
    first_input = list(inspect.signature(RecomputeFunction.forward).parameters).index("args") - 1

    def apply_or_run(*args: Any, **kwargs: Any) -> Any:
        tensors = [x for x in paddle.utils.flatten(args) if isinstance(x, paddle.Tensor)]
        if paddle.is_grad_enabled() and all(x.stop_gradient for x in tensors):
            return args[0](*args[first_input:], **kwargs)
        return apply(*args, **kwargs)

    RecomputeFunction.apply = staticmethod(apply_or_run)

"""Changes to Paddle's `recompute`, in its default, reentrant form."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import paddle


@functools.cache
def keep_gradients_in_recompute() -> None:
    """A block whose inputs need no gradient would get none. From now on it simply runs."""
    from paddle.distributed.fleet.recompute.recompute import RecomputeFunction

    apply = RecomputeFunction.apply
    first_input = list(inspect.signature(RecomputeFunction.forward).parameters).index("args") - 1

    def apply_or_run(*args: Any, **kwargs: Any) -> Any:
        tensors = [x for x in paddle.utils.flatten(args) if isinstance(x, paddle.Tensor)]
        if paddle.is_grad_enabled() and all(x.stop_gradient for x in tensors):
            return args[0](*args[first_input:], **kwargs)
        return apply(*args, **kwargs)

    RecomputeFunction.apply = staticmethod(apply_or_run)


def wrap_recomputed_blocks(wrap: Callable[[Any], Any]) -> None:
    """From now on each `recompute(block, ...)` runs and replays one new `wrap(block)`."""
    from paddle.distributed.fleet.recompute.recompute import RecomputeFunction

    apply = RecomputeFunction.apply

    def apply_wrapped(block: Any, *args: Any, **kwargs: Any) -> Any:
        return apply(wrap(block), *args, **kwargs)

    RecomputeFunction.apply = staticmethod(apply_wrapped)

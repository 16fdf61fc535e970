"""Lets `recompute` leave out a gated MLP's last product, where no gradient can depend on it.

`recompute` runs a block once without a graph, and replays it in the backward only to get the
graph. If the block ends in `residual + mlp(norm(residual))`, the values of the MLP's output are of
no use in that replay. So the first run watches each MLP's output. If the block returns only that
output, its sum with a tensor from before the MLP, and such tensors themselves, then the replay
gives the MLP the mode "replay". Any other ending, such as a norm or dropout, is computed in full.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import paddle

from paddle_ext._runtime import compat
from paddle_ext._runtime.compat import Tensor


class _Watched(paddle.Tensor):
    """An MLP's output that notes what it is added to. Python asks a subclass first."""

    output: Tensor
    harmless: list[tuple[Tensor, int]]
    """The tensors, with their versions, that a block may return without needing the values."""
    earlier: Sequence[Tensor]

    def __add__(self, other: Any) -> Tensor:
        return self._noted(self.output + other, other)

    def __radd__(self, other: Any) -> Tensor:
        return self._noted(other + self.output, other)

    __iadd__ = __add__

    def _noted(self, total: Tensor, other: Any) -> Tensor:
        if any(other is t for t in self.earlier) and self.is_harmless(other):
            self.harmless.append((total, total.inplace_version))
        return total

    def is_harmless(self, value: Any) -> bool:
        value = self.output if value is self else value
        is_unchanged = self.output.inplace_version == self.harmless[0][1]
        return is_unchanged and any(value is t and t.inplace_version == v for t, v in self.harmless)


class Run:
    """One run of a recomputed block. It counts the block's MLPs."""

    def __init__(self, is_replay: bool, skipped: int | None) -> None:
        self.is_replay, self.skipped, self.count = is_replay, skipped, 0
        self.last: _Watched | None = None

    def skips_next(self) -> bool:
        return self.count == self.skipped

    def watch(self, output: Tensor, earlier: Sequence[Tensor]) -> Tensor:
        """Takes each MLP's output, and tensors that existed before it."""
        is_watched = self.skips_next() if self.is_replay else output.stop_gradient
        self.count, self.last = self.count + 1, None
        if not is_watched:
            return output
        self.last = watched = compat.as_subclass(output.detach(), _Watched)
        watched.output, watched.earlier = output, earlier
        watched.harmless = [(tensor, tensor.inplace_version) for tensor in (output, *earlier)]
        return watched

    def ends_in_last(self, outputs: Any) -> bool:
        parts, last = outputs if type(outputs) in (tuple, list) else [outputs], self.last
        return last is not None and all(part is None or last.is_harmless(part) for part in parts)


_RUN: ContextVar[Run | None] = ContextVar("run", default=None)
current_run = _RUN.get


def _unwatched(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_unwatched, value))
    return value.output if isinstance(value, _Watched) else value


def _has_post_hooks(function: Any) -> bool:
    """Of the block, which is a layer, its method, or a closure around it. They see its output."""
    cells = getattr(function, "__closure__", None) or ()
    near = [function, getattr(function, "__self__", None), *map(_contents, cells)]
    return any(isinstance(x, paddle.nn.Layer) and compat.forward_hooks(x)[1] for x in near)


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable is not yet assigned.
        return None


def _watching(function: Callable[..., Any]) -> Callable[..., Any]:
    is_replay, skipped = False, None

    def run_block(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_replay, skipped
        token = _RUN.set(run := Run(is_replay, skipped))
        try:
            outputs = function(*args, **kwargs)
        finally:
            _RUN.reset(token)
        if not is_replay:
            is_needless = run.ends_in_last(outputs) and not _has_post_hooks(function)
            is_replay, skipped = True, run.count - 1 if is_needless else None
        elif skipped is not None and not run.ends_in_last(outputs):
            raise RuntimeError(
                "recompute: the block's replay ends otherwise than its first run did; "
                "it must take the same steps after its last gated MLP"
            )
        return _unwatched(outputs)

    return run_block


@functools.cache
def watch_recompute() -> None:
    compat.wrap_recomputed_blocks(_watching)

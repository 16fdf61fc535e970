"""What `run` prints at the end: the calls that we served, and the layers that we could not."""

from __future__ import annotations

import functools
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import paddle

from paddle_ext.builtin_kernels import KernelReport, kernel_calls, kernel_report


def _after_init(cls: Any, note: Callable[[Any], None]) -> None:
    theirs = cls.__init__

    @functools.wraps(theirs)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        theirs(self, *args, **kwargs)
        note(self)

    cls.__init__ = init


def _is_a_norm_in_plain_ops(cls: Any) -> bool:
    names = getattr(getattr(cls.forward, "__code__", None), "co_names", ())
    is_named_so = any(word in cls.__name__ for word in ("LayerNorm", "RMS", "Rms"))
    return is_named_so and not {"sqrt", "rsqrt"}.isdisjoint(names)


class Summary:
    """Counts layers as they are made, because a script may have freed them by its end."""

    def __init__(self) -> None:
        self.classes, self.linear_by_bias = Counter[type](), Counter[bool]()
        _after_init(paddle.nn.Layer, lambda layer: self.classes.update([type(layer)]))
        _after_init(
            paddle.nn.Linear, lambda layer: self.linear_by_bias.update([layer.bias is not None])
        )

    def _unserved(self, calls: dict[str, int]) -> Iterator[str]:
        if "paddle_ext.models" in sys.modules:  # The script gives its layers our kernels itself.
            return
        counts = self.linear_by_bias
        if count := counts[False] if "linear_v2" in calls else counts.total():
            yield f"{count} of paddle.nn.Linear, run as a matmul: call paddle_ext.patch(model)"
        for cls in filter(_is_a_norm_in_plain_ops, self.classes):
            name, ours = cls.__name__, "LayerNorm" if "LayerNorm" in cls.__name__ else "RMSNorm"
            yield (
                f"{self.classes[cls]} of {name}, written in plain ops: "
                f"call paddle_ext.patch(model, {{{name}: paddle_ext.nn.{ours}}})"
            )

    def print(self, is_child: bool) -> None:
        """A process that the script has started says nothing if it had nothing to serve."""
        calls = {name: count for name, count in kernel_calls().items() if count}
        unserved, report = list(self._unserved(calls)), kernel_report()
        if is_child and not calls and not unserved:
            return
        lines = ["paddle_ext served these calls:" if calls else "paddle_ext served no call."]
        lines += [f"{name:24} {count}" for name, count in calls.items()]
        if unserved:
            lines += ["It left these layers to Paddle:", *unserved]
        if left := [outcome for outcome in report.outcomes if outcome.taken is False]:
            lines += ["It left these kernels to Paddle:", str(KernelReport(left))]
        sys.stdout.flush()
        print("\n".join(lines + report.notes), file=sys.stderr)

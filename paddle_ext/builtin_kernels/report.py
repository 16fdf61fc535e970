"""What `enable` did with each built-in kernel."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple


class Outcome(NamedTuple):
    kernel: str
    device: str
    dtype: str
    taken: bool | None
    """None until a GPU first calls the kernel."""
    reason: str


_STATES = {True: "ours", False: "Paddle's", None: "pending"}


class KernelReport:
    """Prints as a table, with one line for the dtypes that fared alike."""

    def __init__(self, outcomes: Iterable[Outcome], notes: Iterable[str] = ()) -> None:
        self.notes = list(notes)
        self.outcomes = sorted(outcomes, key=lambda outcome: outcome[:3])

    def serves(self, kernel: str, device: str) -> bool:
        """Whether we took the kernel on a device such as "cpu" or "gpu:0", in any dtype."""
        return any(o.taken for o in self.outcomes if (o.kernel, o.device) == (kernel, device))

    def __str__(self) -> str:
        dtypes = defaultdict(list)
        for kernel, device, dtype, taken, reason in self.outcomes:
            dtypes[kernel, device, _STATES[taken], reason].append(dtype)
        lines = [
            f"{kernel:24} {device:6} {state:9} {', '.join(names)}: {reason}"
            for (kernel, device, state, reason), names in dtypes.items()
        ]
        return "\n".join(lines + self.notes)

    __repr__ = __str__

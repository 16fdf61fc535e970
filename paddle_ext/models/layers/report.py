"""What a model tool says of its work."""

from __future__ import annotations

import inspect
import os
import warnings
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

_PACKAGE = f"{Path(__file__).parents[2]}{os.sep}"
_LISTED = 4  # Any more layers that were skipped for one reason share a line.


class OutputError(NamedTuple):
    """What quantizing one layer changes in its outputs on the batches, as a share of their norm."""

    calibrated: float
    uncalibrated: float


@dataclass
class Report:
    """By layer name: what each became, or why it was left alone."""

    replaced: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    errors: dict[str, OutputError] = field(default_factory=dict)
    """Of the layers that calibration has measured."""
    notes: dict[str, str] = field(default_factory=dict)
    """Where calibration had too little to go on, or took another way."""

    def _line(self, name: str) -> str:
        parts = [self.replaced[name]]
        if error := self.errors.get(name):
            parts.append("output error {:.2%} ({:.2%} without calibration)".format(*error))
        parts += [self.notes[name]] if name in self.notes else []
        return f"  {name or '(the model)'}: {'; '.join(parts)}"

    def __str__(self) -> str:
        lines = [f"{len(self.replaced)} layers replaced, {len(self.skipped)} skipped"]
        lines += map(self._line, self.replaced)
        by_reason = defaultdict(list)
        for name, why in self.skipped.items():
            by_reason[why].append(name or "(the model)")
        for why, names in by_reason.items():
            if len(names) > _LISTED:
                names = [f"{len(names)} layers, from {names[0]} to {names[-1]}"]
            lines += [f"  {name}: skipped, {why}" for name in names]
        return "\n".join(lines)


def warn(message: str) -> None:
    """A warning that points to the line that called the tool."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)

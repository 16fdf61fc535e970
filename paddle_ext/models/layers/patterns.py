"""The `include` and `exclude` patterns by which the tools choose layers."""

from __future__ import annotations

import difflib
import fnmatch
from collections.abc import Iterable, Mapping, Sequence

from paddle_ext.models.layers.report import warn

Patterns = str | Sequence[str]
LEFT_OUT = "the patterns leave it out"


def listed(patterns: Patterns) -> list[str]:
    return [patterns] if isinstance(patterns, str) else list(patterns)


def matches(name: str, patterns: Patterns) -> bool:
    """A pattern is a shell-style one, for the whole name or for its last parts."""
    return any(
        fnmatch.fnmatchcase(name, p) or fnmatch.fnmatchcase(name, f"*.{p}")
        for p in listed(patterns)
    )


def singles_out(names: Iterable[str], patterns: Patterns) -> bool:
    """Whether a pattern other than "*" matches one of the names."""
    return any(matches(name, [p for p in listed(patterns) if p != "*"]) for name in names)


def _nearest(pattern: str, names: Iterable[str]) -> str:
    """The name that is most like the pattern, as a whole or in its last parts."""

    def likeness(name: str) -> float:
        parts = name.split(".")
        ends = (".".join(parts[start:]) for start in range(len(parts)))
        return max(difflib.SequenceMatcher(None, pattern, end).ratio() for end in ends)

    return max(names, key=likeness)


def named_by(
    tool: str, argument: str, things: Mapping[str, Sequence[str]], patterns: Patterns, what: str
) -> set[str]:
    """The keys of the things that the patterns match. Warns of a pattern that matches nothing.

    A thing may have several names, and a pattern needs to match only one of them.
    """
    every_name, patterns = [name for names in things.values() for name in names], listed(patterns)
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"{tool}: {argument} holds {pattern!r}; it must hold strings")
        if every_name and not any(matches(name, pattern) for name in every_name):
            warn(
                f"{tool}: the {argument} pattern {pattern!r} matches no {what}; "
                f"the nearest name is {_nearest(pattern, every_name)!r}"
            )
    return {key for key, names in things.items() if any(matches(name, patterns) for name in names)}


def choose(
    tool: str,
    layers: Mapping[str, Sequence[str]],
    include: Patterns,
    exclude: Patterns,
    what: str = "linear layer",
) -> set[str]:
    """The keys of the layers that `include` matches and `exclude` does not."""
    included = named_by(tool, "include", layers, include, what)
    return included - named_by(tool, "exclude", layers, exclude, what)

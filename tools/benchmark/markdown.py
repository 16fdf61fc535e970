"""The tables that the benchmarks write into the docs."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from pathlib import Path


def table(rows: Sequence[Sequence[str]], text_columns: int = 1) -> str:
    """The first row is the header. The columns after `text_columns` are aligned to the right."""
    rule = ["---"] * text_columns + ["--:"] * (len(rows[0]) - text_columns)
    return "\n".join(f"| {' | '.join(row)} |" for row in [rows[0], rule, *rows[1:]])


def fill_blocks(page: Path, body_of: Callable[[str], str]) -> None:
    """Puts `body_of(name)` between each `<!-- name -->` and its `<!-- end -->`."""
    block = re.compile(r"(<!-- ([^\n]+) -->)\n.*?<!-- end -->", re.DOTALL)
    page.write_text(block.sub(lambda m: f"{m[1]}\n{body_of(m[2])}\n<!-- end -->", page.read_text()))

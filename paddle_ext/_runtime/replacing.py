"""Replaces an item, or by way of `vars` an attribute, for the length of a block."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def replacing_item(items: dict[str, Any], key: str, value: Any) -> Iterator[None]:
    old = {key: items[key]} if key in items else {}
    items[key] = value
    try:
        yield
    finally:
        items.update(old) if old else items.pop(key)

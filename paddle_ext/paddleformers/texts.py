"""A text file as batches of tokens."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import paddle

from paddle_ext._runtime.compat import Tensor
from paddle_ext.checkpoint import PathLike
from paddle_ext.models.io.hub import local_path
from paddle_ext.paddleformers.building import require_paddleformers


def load_tokenizer(name_or_folder: PathLike, *, revision: str | None = None) -> Any:
    """PaddleFormers' tokenizer, from where `from_pretrained` finds the model."""
    require_paddleformers()
    from paddleformers.transformers import AutoTokenizer

    folder = local_path(name_or_folder, revision)
    if not any(folder.glob("tokenizer*")):
        raise FileNotFoundError(f"{folder} has no tokenizer; it must be a model's folder with one")
    return AutoTokenizer.from_pretrained(str(folder))


def token_windows(path: PathLike, name_or_folder: PathLike, count: int, size: int) -> list[Tensor]:
    """Up to `count` batches of shape [1, size], spread evenly over the text. None overlap.

    The file is UTF-8. A text of fewer than `size` tokens gives one shorter batch.
    """
    try:
        text = Path(path).read_text("utf-8-sig")
    except UnicodeError as error:
        raise ValueError(f"{path} must be UTF-8 ({error})") from None
    ids = load_tokenizer(name_or_folder)(text, add_special_tokens=False)["input_ids"]
    if not ids:
        raise ValueError(f"{path} gives no tokens; it must hold a text")
    size = min(size, len(ids))
    starts = np.linspace(0, len(ids) - size, min(count, len(ids) // size), dtype=int)
    return [paddle.to_tensor([ids[start : start + size]], "int64") for start in starts]

"""A model's folder, from its path or its name on the Hugging Face hub."""

from __future__ import annotations

import os
import re
from pathlib import Path

from paddle_ext.checkpoint import PathLike

SMALL_FILES = ["*.json", "*.model", "*.jinja", "*.tiktoken", "vocab.txt", "merges.txt"]
"""The configs and the tokenizer."""


def _is_hub_name(text: str) -> bool:
    """A path with a slip in it must not go to the hub, so its first part may not be a folder."""
    is_file_name = text.endswith((".safetensors", ".json"))
    has_form = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", text, re.ASCII)
    return bool(has_form) and not is_file_name and not os.path.exists(text.partition("/")[0])


def local_path(source: PathLike, revision: str | None = None) -> Path:
    """A string such as "owner/model" is downloaded, or found in the hub's cache.

    `revision` is a branch, a tag or a commit there. As in transformers, a path ignores it.
    """
    if not isinstance(source, str) or not _is_hub_name(source):
        return Path(source)
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(
            source,
            revision=revision,
            allow_patterns=["*.safetensors", *SMALL_FILES],
            ignore_patterns=["*/*", "consolidated*"],  # Copies in other layouts.
        )
    except OSError as error:
        reason = str(error).strip().partition("\n")[0]
        raise FileNotFoundError(
            f"{source} is not a file or a folder, and the hub did not give it ({reason})"
        ) from error
    return Path(folder)

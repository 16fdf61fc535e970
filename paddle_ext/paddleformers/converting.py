"""Quantizes a checkpoint into a folder for `from_pretrained`, or with calibration on a text."""

from __future__ import annotations

import glob
from pathlib import Path
from typing import Any

import numpy as np

from paddle_ext._runtime.arrays import to_array, to_tensor
from paddle_ext._runtime.compat import Tensor
from paddle_ext._runtime.dispatch import dtype_name
from paddle_ext.checkpoint import Checkpoint
from paddle_ext.formats import INT8, QuantConfig
from paddle_ext.models.io import folders, layouts
from paddle_ext.models.io.packed_layers import packed_layers
from paddle_ext.models.layers.kinds import ROUTERS
from paddle_ext.models.layers.patterns import matches, singles_out
from paddle_ext.models.quantization import quantize, quantize_checkpoint
from paddle_ext.paddleformers import saving
from paddle_ext.paddleformers.building import without_cache
from paddle_ext.paddleformers.loading import from_pretrained
from paddle_ext.paddleformers.texts import token_windows

WINDOWS, WINDOW_SIZE = 64, 256
_COPIED = ["generation_config.json", "tokenizer*", "special_tokens_map.json", "added_tokens.json"]
_COPIED += ["vocab.*", "merges.txt", "chat_template.*", "*.tiktoken"]


def _companions(file: Checkpoint) -> dict[str, Any]:
    """The config and the tokenizer."""
    if not (config := file.config()):
        raise ValueError(f"{file.path.parent} has no config.json; --folder needs one")
    config.pop("quantization_config", None)  # Our file describes its own layers.
    paths = (path for pattern in _COPIED for path in file.path.parent.glob(pattern))
    return {"config.json": config} | {p.name: p.read_bytes() for p in paths if p.is_file()}


def _leave_heads_and_routers(file: Checkpoint, options: dict[str, Any]) -> None:
    """As `from_pretrained` does, unless `include` names them."""
    names = [name for name in layouts.matrices(file) if matches(name, ["lm_head", *ROUTERS])]
    names = [name for name in names if not singles_out([name], options.get("include", ()))]
    if names and not packed_layers(file):
        options["exclude"] = [*options.get("exclude", ()), *map(glob.escape, names)]


def _narrowed(model: Any, dtypes: set[str]) -> dict[str, Tensor]:
    """The tensors that were widened for the CPU, in the 16 bits that they came in."""
    found = {}
    for name, tensor in model.named_parameters():
        for half in dtypes & {"float16", "bfloat16"} if dtype_name(tensor) == "float32" else ():
            if np.array_equal(narrow := (wide := to_array(tensor)).astype(half), wide):
                found[name] = to_tensor(narrow, "cpu")
    return found


def calibrate_checkpoint(
    source: Path,
    target: Path,
    calibration: Path,
    windows: int = WINDOWS,
    window_size: int = WINDOW_SIZE,
    algo: str = INT8.algo,
    group_size: int = -1,
    **options: Any,
) -> None:
    """Everything that can be checked is, before the minutes that this takes."""
    QuantConfig(algo, group_size, options.get("zero_point", False))
    file = Checkpoint(source)
    if packed_layers(file):
        raise ValueError(f"{file.path} is already quantized; --calibration needs float weights")
    if not target.parent.is_dir() or target.is_dir():
        raise ValueError(f"OUT is {target}; it must name a file in a folder that exists")
    folders.refuse_to_replace(file, target)
    batches = token_windows(calibration, file.path.parent, windows, window_size)
    print(f"Calibrating on {len(batches)} windows of {batches[0].shape[1]} tokens.")
    model = from_pretrained(file.path.parent)
    with without_cache(model):
        print(quantize(model, algo, group_size, calibration=batches, **options))
    saving.save_weights(model, target, _narrowed(model, {s.dtype for s in file.specs.values()}))
    print(f"{target.stat().st_size / 2**20:.2f} MiB in {target}")


def quantize_to_folder(source: Path, folder: Path, **options: Any) -> None:
    """`options` are those of `calibrate_checkpoint` or of `quantize_checkpoint`."""
    saving.refuse_other_weights(folder)
    companions = _companions(file := Checkpoint(source))
    with folders.writing(folder, companions):
        if "calibration" in options:
            calibrate_checkpoint(source, folder / saving.WEIGHTS, **options)
        else:
            _leave_heads_and_routers(file, options)
            quantize_checkpoint(source, folder / saving.WEIGHTS, **options)

"""What `python -m paddle_ext quantize` does with its options."""

from __future__ import annotations

import glob
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from paddle_ext._runtime.arrays import to_array, to_tensor
from paddle_ext._runtime.compat import Tensor
from paddle_ext._runtime.dispatch import dtype_name
from paddle_ext.checkpoint import Checkpoint
from paddle_ext.fastdeploy import quantize_experts
from paddle_ext.formats import INT8, format_named
from paddle_ext.models import folders, layouts, pretrained, quantize, quantize_checkpoint
from paddle_ext.models.hub import local_path
from paddle_ext.models.kinds import ROUTERS, quantized_class
from paddle_ext.models.packed_layers import packed_layers
from paddle_ext.models.patterns import matches, singles_out
from paddle_ext.paddleformers import from_pretrained
from paddle_ext.paddleformers.building import without_cache
from paddle_ext.paddleformers.texts import token_windows

WINDOWS, WINDOW_SIZE = 64, 256
_COPIED = ["generation_config.json", "tokenizer*", "special_tokens_map.json", "added_tokens.json"]
_COPIED += ["vocab.*", "merges.txt", "chat_template.*", "*.tiktoken"]
_CONFLICTS = {
    "fastdeploy": ("group_size", "zero_point", "folder", "calibration"),
    "calibration": ("layout",),
}


def _flag(option: str) -> str:
    return "--" + option.replace("_", "-")


def _check_flags(options: dict[str, Any]) -> None:
    for option in options.keys() & _CONFLICTS.keys():
        for other in filter(options.__contains__, _CONFLICTS[option]):
            raise ValueError(f"{_flag(other)} cannot go with {_flag(option)}")
    for option in sorted(options.keys() & {"windows", "window_size"}):
        if "calibration" not in options or options[option] < 1:
            raise ValueError(
                f"{_flag(option)} is {options[option]}; it must be 1 or more, with --calibration"
            )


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


def _calibrate(
    file: Checkpoint,
    target: Path,
    calibration: Path,
    windows: int = WINDOWS,
    window_size: int = WINDOW_SIZE,
    algo: str = INT8.algo,
    group_size: int = -1,
    **options: Any,
) -> None:
    """Everything that can be checked is, before the minutes that this takes."""
    quantized_class(algo, group_size)
    format_named(algo, zero_point=options.get("zero_point", False))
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
    pretrained.save_weights(model, target, _narrowed(model, {s.dtype for s in file.specs.values()}))
    print(f"{target.stat().st_size / 2**20:.2f} MiB in {target}")


def run(source: str, target: str, **options: Any) -> None:
    """`options` are the flags that were given."""
    _check_flags(options)
    path, out = local_path(source), Path(target)
    if "calibration" not in options:
        paddle.set_device("cpu")

    def write(to: Path) -> None:
        if "calibration" in options:
            _calibrate(Checkpoint(path), to, **options)
        else:
            quantize_checkpoint(path, to, **options)

    if options.pop("fastdeploy", False):
        quantize_experts(path, out, **options)
    elif options.pop("folder", False):
        pretrained.refuse_other_weights(out)
        companions = _companions(file := Checkpoint(path))
        if "calibration" not in options:
            _leave_heads_and_routers(file, options)
        with folders.writing(out, companions):
            write(out / pretrained.WEIGHTS)
    else:
        write(out)

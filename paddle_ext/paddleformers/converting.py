"""Quantizes a checkpoint into a folder for `from_pretrained`, or with calibration on a text."""

from __future__ import annotations

import glob
from pathlib import Path
from typing import Any

from paddle_ext._runtime.arrays import to_array, to_tensor
from paddle_ext._runtime.compat import Tensor
from paddle_ext._runtime.dispatch import dtype_name
from paddle_ext.checkpoint import Checkpoint
from paddle_ext.formats import INT8, QuantConfig
from paddle_ext.models.io import layouts
from paddle_ext.models.io.model_files import QUANTIZED
from paddle_ext.models.io.packed_layers import packed_layers
from paddle_ext.models.io.writing import Contents, check_file, refuse_to_replace, write_file
from paddle_ext.models.layers.experts import separate_for_good
from paddle_ext.models.layers.kinds import ROUTERS
from paddle_ext.models.layers.patterns import matches, singles_out
from paddle_ext.models.quantization.converting import converted
from paddle_ext.models.serving.unfusing import narrowed
from paddle_ext.paddleformers import saving
from paddle_ext.paddleformers.corrections import GENERATION_CONFIG
from paddle_ext.paddleformers.folders import adapter_beside, tokenizer_files
from paddle_ext.paddleformers.loading import Choice, load
from paddle_ext.paddleformers.texts import token_windows

WINDOWS, WINDOW_SIZE = 64, 256


def _companions(file: Checkpoint) -> dict[str, Any]:
    """The config and the tokenizer."""
    if not (config := file.config()):
        raise ValueError(f"{file.path.parent} has no config.json; --folder needs one")
    for part in (config, config.get("text_config") or {}):  # Our file describes its own layers.
        part.pop("quantization_config", None)
    generation = {p.name: p.read_bytes() for p in file.path.parent.glob(GENERATION_CONFIG)}
    return {"config.json": config} | generation | tokenizer_files(file.path.parent)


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
            if (narrow := narrowed(to_array(tensor), half)).dtype == half:
                found[name] = to_tensor(narrow, "cpu")
    return found


def calibration_batches(folder: Path, text: Path, windows: int, window_size: int) -> list[Tensor]:
    batches = token_windows(text, folder, windows, window_size)
    print(f"Calibrating on {len(batches)} windows of {batches[0].shape[1]} tokens.")
    return batches


def _calibrated(
    file: Checkpoint,
    calibration: Path,
    windows: int = WINDOWS,
    window_size: int = WINDOW_SIZE,
    algo: str = INT8.algo,
    group_size: int = -1,
    zero_point: bool = False,
    **patterns: Any,
) -> Contents:
    choice = Choice(QuantConfig(algo, group_size, zero_point), **patterns)
    if packed_layers(file):
        raise ValueError(f"{file.path} is already quantized; --calibration needs float weights")
    batches = calibration_batches(file.path.parent, calibration, windows, window_size)
    model, report = load(file.path.parent, [choice], batches)
    print(report)
    separate_for_good(model)
    contents = saving.weights_of(model, _narrowed(model, {s.dtype for s in file.specs.values()}))
    print(f"{sum(spec.nbytes for spec in contents.specs.values()) / 2**20:.2f} MiB in all")
    return contents


def calibrate_checkpoint(source: Path, target: Path, **options: Any) -> None:
    """Everything that can be checked is, before the minutes that this takes."""
    refuse_to_replace(file := Checkpoint(source), target)
    check_file(target, QUANTIZED)
    write_file(target, _calibrated(file, **options))


def quantize_to_folder(source: Path, target: Path, **options: Any) -> None:
    """`options` are those of `calibrate_checkpoint` or of `quantize_checkpoint`."""
    folder = saving.model_folder(target, _companions(file := Checkpoint(source)), True)
    refuse_to_replace(file, folder.weights)
    if adapter := adapter_beside(file):
        raise ValueError(
            f"{source} has adapters in {adapter}, which the command would leave out; "
            "load it with from_pretrained, and call save_pretrained"
        )
    if "calibration" in options:
        folder.write(_calibrated(file, **options))
    else:
        _leave_heads_and_routers(file, options)
        folder.write(converted(file, **options))

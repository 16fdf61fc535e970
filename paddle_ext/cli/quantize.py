"""Quantize a checkpoint's linear layers."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

_CONFLICTS = {
    "fastdeploy": ("group_size", "zero_point", "folder", "calibration"),
    "calibration": ("layout",),
    "format": ("layout", "fastdeploy"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="IN",
        help="a safetensors file, an index of shards, their folder, or a name on the hub",
    )
    parser.add_argument("target", metavar="OUT", help="the file to write, for load_quantized")
    parser.add_argument("--revision", help="a branch, tag or commit of IN on the hub")
    parser.add_argument("--algo", help="weight_only_int8 (the default), _int4, _int2 or _int2.5")
    parser.add_argument(
        "--group-size", type=int, help="32, 64 or 128 (default: one scale a channel)"
    )
    for flag, effect in [
        ("--zero-point", "give int8 or int4 weights zero points"),
        ("--folder", "make OUT a folder with the config and tokenizer, for from_pretrained"),
        ("--fastdeploy", "quantize only the experts, and write them under FastDeploy's keys"),
    ]:
        parser.add_argument(flag, action="store_true", default=None, help=effect)
    parser.add_argument(
        "--format",
        choices=["paddle_ext", "compressed-tensors", "fastdeploy"],
        help="of the folder: ours (the default), or one that a server loads, with PaddleFormers",
    )
    parser.add_argument("--ranks", type=int, help="the FastDeploy server's tensor-parallel size")
    parser.add_argument(
        "--calibration",
        type=Path,
        metavar="FILE",
        help="a text to calibrate on, with PaddleFormers",
    )
    parser.add_argument("--windows", type=int, help="how many to take from FILE (default: 64)")
    parser.add_argument("--window-size", type=int, help="tokens in each (default: 256)")
    for name, effect in [("include", "quantize only"), ("exclude", "do not quantize")]:
        parser.add_argument(
            f"--{name}",
            action="append",
            metavar="PATTERN",
            help=f"{effect} these layers; may be repeated",
        )
    parser.add_argument(
        "--layout",
        choices=["KN", "NK"],
        help="of linear weights: Paddle's or PyTorch's (default: from the file)",
    )


def _flag(option: str) -> str:
    return "--" + option.replace("_", "-")


def _check_flags(options: dict[str, Any]) -> None:
    if "ranks" in options and options.get("format") != "fastdeploy":
        raise ValueError(f"--ranks is {options['ranks']}; it must go with --format fastdeploy")
    for option in options.keys() & _CONFLICTS.keys():
        for other in filter(options.__contains__, _CONFLICTS[option]):
            raise ValueError(f"{_flag(other)} cannot go with {_flag(option)}")
    for option in sorted(options.keys() & {"windows", "window_size"}):
        if "calibration" not in options or options[option] < 1:
            raise ValueError(
                f"{_flag(option)} is {options[option]}; it must be 1 or more, with --calibration"
            )


def run(source: str, target: str, **options: Any) -> None:
    """`options` are the flags that were given."""
    import paddle

    from paddle_ext.fastdeploy import quantize_experts
    from paddle_ext.models import quantize_checkpoint
    from paddle_ext.models.io.hub import local_path
    from paddle_ext.paddleformers.converting import calibrate_checkpoint, quantize_to_folder
    from paddle_ext.paddleformers.converting_for_servers import quantize_for_server

    if "format" in options:
        options["folder"] = True
        if options["format"] == "paddle_ext":
            del options["format"]
    _check_flags(options)
    command: Any = calibrate_checkpoint
    if "calibration" not in options:
        paddle.set_device("cpu")
        command = quantize_experts if options.pop("fastdeploy", False) else quantize_checkpoint
    if options.pop("folder", False):
        command = quantize_for_server if "format" in options else quantize_to_folder
    command(local_path(source, options.pop("revision", None)), Path(target), **options)

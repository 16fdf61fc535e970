"""The command line: `python -m paddle_ext run | check | build | info | quantize`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import paddle_ext
from paddle_ext.errors import SetupError, require_paddle


def _check(arguments: argparse.Namespace) -> int:
    from paddle_ext.check import run_checks

    return 0 if run_checks(arguments.weights, arguments.device) else 1


def _build(_: argparse.Namespace) -> int:
    print(paddle_ext.library_path())
    return 0


def _info(_: argparse.Namespace) -> int:
    for name, value in {"version": paddle_ext.__version__, **paddle_ext.build_info()}.items():
        print(f"{name:12} {value}")
    return 0


def _quantize(arguments: argparse.Namespace) -> int:
    from paddle_ext import quantize_command

    options = {key: value for key, value in vars(arguments).items() if value is not None}
    del options["run"]
    quantize_command.run(**options)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m paddle_ext", description=paddle_ext.__doc__)
    parser.add_argument("--version", action="version", version=paddle_ext.__version__)
    commands = parser.add_subparsers(required=True, metavar="command")

    run = commands.add_parser("run", help="run a script with paddle_ext.enable()")
    run.add_argument("script", metavar="SCRIPT", help="a Python file")
    run.add_argument("arguments", nargs=argparse.REMAINDER, metavar="ARGS", help="for the script")

    check = commands.add_parser("check", help="run every op, and compare its result and time")
    check.add_argument(
        "--weights", type=Path, metavar="CHECKPOINT", help="use a safetensors checkpoint's tensors"
    )
    check.add_argument("--device", choices=["cpu", "gpu"], help="default: the GPU if there is one")
    check.set_defaults(run=_check)
    commands.add_parser("build", help="build the library, and print its path").set_defaults(
        run=_build
    )
    commands.add_parser("info", help="say what the library was built for").set_defaults(run=_info)

    quantize = commands.add_parser("quantize", help="quantize a checkpoint's linear layers")
    quantize.add_argument(
        "source",
        metavar="IN",
        help="a safetensors file, an index of shards, their folder, or a name on the hub",
    )
    quantize.add_argument("target", metavar="OUT", help="the file to write, for load_quantized")
    quantize.add_argument("--algo", help="weight_only_int8 (the default), _int4, _int2 or _int2.5")
    quantize.add_argument("--group-size", type=int, help="64 or 128 (default: one scale a channel)")
    for flag, effect in [
        ("--zero-point", "give int8 or int4 weights zero points"),
        ("--folder", "make OUT a folder with the config and tokenizer, for from_pretrained"),
        ("--fastdeploy", "quantize only the experts, and write them under FastDeploy's keys"),
    ]:
        quantize.add_argument(flag, action="store_true", default=None, help=effect)
    quantize.add_argument(
        "--calibration",
        type=Path,
        metavar="FILE",
        help="a text to calibrate on, with PaddleFormers",
    )
    quantize.add_argument("--windows", type=int, help="how many to take from FILE (default: 64)")
    quantize.add_argument("--window-size", type=int, help="tokens in each (default: 256)")
    for name, effect in [("include", "quantize only"), ("exclude", "do not quantize")]:
        quantize.add_argument(
            f"--{name}",
            action="append",
            metavar="PATTERN",
            help=f"{effect} these layers; may be repeated",
        )
    quantize.add_argument(
        "--layout",
        choices=["KN", "NK"],
        help="of linear weights: Paddle's or PyTorch's (default: from the file)",
    )
    quantize.set_defaults(run=_quantize)
    return parser


def _exit_status(command: Callable[[], int]) -> int:
    try:
        require_paddle()
        return command()
    except (SetupError, ValueError, OSError, MemoryError) as error:
        print(f"paddle_ext: {error}", file=sys.stderr)
        return 2


def _run_script(words: list[str]) -> int:
    """The script's own errors and exit status pass through."""
    from paddle_ext.running import run_script

    def check_script() -> int:
        if not Path(words[0]).is_file():
            raise ValueError(f"SCRIPT is {words[0]}; it must be a Python file")
        return 0

    if status := _exit_status(check_script):
        return status
    run_script(words)
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 for success, 1 for a mismatch, and 2 when the command could not run."""
    words = sys.argv[1:] if argv is None else list(argv)
    arguments = _parser().parse_args(words)
    if "script" in arguments:
        # argparse drops a `--` from the script's arguments, so they are taken from the words.
        return _run_script(words[words.index(arguments.script, 1) :])
    return _exit_status(lambda: arguments.run(arguments))


def setup_ops(argv: Sequence[str]) -> int:
    """What setup_ops.py does: `build`, or with a command for setuptools, that command."""
    if all(word.startswith("-") for word in argv):
        return main(["build", *argv])

    def package() -> int:
        from paddle_ext.builder.distribution import run_setuptools

        run_setuptools(argv, paddle_ext.__version__)
        return 0

    return _exit_status(package)

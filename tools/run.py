"""Set up what is needed, then run the check or the tests.

    python tools/run.py check [--weights FILE.safetensors]
    python tools/run.py test [pytest arguments]

Packages go into a `.venv-*` folder of the checkout, never into your own environment. That folder
uses the Paddle that is installed, and otherwise gets the CPU build. The tests run in a process for
each core; `-n 0` runs them in one.
"""

from __future__ import annotations

import hashlib
import importlib.util
import os
import site
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# Each worker takes memory on a GPU, beside the tests that need most of it.
WORKERS = min(len(os.sched_getaffinity(0)), 12) if sys.platform == "linux" else 1
COMMANDS = {
    "check": ["-m", "paddle_ext", "check"],
    "test": ["-m", "pytest", f"--numprocesses={WORKERS}", "--dist=loadgroup"],
}


def prepare(extras: list[str]) -> Path:
    """Returns the environment's Python."""
    has_paddle = importlib.util.find_spec("paddle") is not None
    name = hashlib.sha256(repr((sys.prefix, sys.version, has_paddle)).encode()).hexdigest()[:8]
    folder = ROOT / f".venv-{name}"
    python = folder / "bin/python"
    requirement = ",".join(extras if has_paddle else [*extras, "cpu"])
    project = hashlib.sha256((ROOT / "pyproject.toml").read_bytes()).hexdigest()[:8]
    done = folder / f"installed-{project}-{requirement}"
    if done.exists():
        return python

    print(f"Setting up {folder}", file=sys.stderr)
    venv.create(folder, with_pip=True, symlinks=True)
    if has_paddle:
        packages = next(folder.glob("lib/python*/site-packages"))
        outer = [
            *site.getsitepackages(),
            *([site.getusersitepackages()] if site.ENABLE_USER_SITE else []),
        ]
        (packages / "outer.pth").write_text("".join(f"{path}\n" for path in outer))
    target = f".[{requirement}]" if requirement else "."
    if subprocess.run([python, "-m", "pip", "install", "-q", "-e", target], cwd=ROOT).returncode:
        sys.exit(f"pip could not install {target}; see its message above")
    done.touch()
    return python


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in COMMANDS:
        sys.exit(__doc__)
    command, *arguments = sys.argv[1:]
    python = prepare(["test"] if command == "test" else [])
    if command == "test":
        os.chdir(ROOT)
    os.execv(python, [str(python), *COMMANDS[command], *arguments])


if __name__ == "__main__":
    main()

"""Time a whole LoRA step on a GPU beside Unsloth, Liger and PEFT, and write docs/step.md.

Each contender has a process of its own, and they take turns. A library that is not installed is
left out. It needs about 70 GiB of GPU memory, and 16 GB in the folder for temporary files.
"""

from __future__ import annotations

import argparse
import contextlib
import datetime
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from step import plan, report

TOOLS = Path(__file__).resolve().parent
DOCS = TOOLS.parent / "docs"
OURS = {"ours": [], "ours, fp8 gradient": ["fp8"]}
LIBRARIES = {"Unsloth": "unsloth", "Liger": "liger_kernel", "PEFT": "peft"}
ERNIE = "ERNIE-4.5-21B"
CURVE_LAYERS, CURVE_STEPS = 4, 50


class Contender:
    def __init__(self, name: str, folder: str) -> None:
        command = ["step.in_paddle", *OURS[name]] if name in OURS else ["step.in_pytorch", name]
        paths = [str(TOOLS), str(TOOLS.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
        quiet = ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_PROGRESS_BARS", "UNSLOTH_DISABLE_STATISTICS")
        self.name = name
        self.process = subprocess.Popen(
            [sys.executable, "-m", *command],
            cwd=folder,
            env=os.environ | dict.fromkeys(quiet, "1") | {"PYTHONPATH": os.pathsep.join(paths)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def send(self, *request: Any) -> None:
        print(json.dumps(request), file=self.process.stdin, flush=True)

    def reply(self) -> Any:
        for line in self.process.stdout or ():
            if line.startswith(plan.REPLY):
                return json.loads(line.removeprefix(plan.REPLY))
        sys.exit(f"{self.name} has ended with the error above")

    def ask(self, *request: Any) -> Any:
        self.send(*request)
        return self.reply()


@contextlib.contextmanager
def started(names: list[str]) -> Iterator[tuple[dict[str, Contender], str]]:
    with tempfile.TemporaryDirectory() as folder:
        contenders = {name: Contender(name, folder) for name in names}
        try:
            yield contenders, str(Path(folder, "model"))
        finally:
            for contender in contenders.values():
                contender.process.kill()
                contender.process.wait()


def measure(model: plan.Model, names: list[str], results: report.Results) -> dict[str, Any]:
    with started(["floor", *names]) as (contenders, folder):
        for name in OURS:  # They need no checkpoint, and load while it is written.
            contenders[name].send("load", model, folder)
        if set(names) & set(LIBRARIES):
            contenders["floor"].ask("save", model, folder)
        for name in contenders.keys() - OURS.keys():
            contenders[name].send("load", model, folder)
        for contender in contenders.values():
            contender.reply()
        setups = dict.fromkeys(contender.ask("setup") for contender in contenders.values())
        results["setup"] = ", ".join([*setups, str(datetime.date.today())])
        runs: dict[str, dict[str, Any]] = {name: {} for name in contenders}
        for run in plan.RUNS:
            for name, contender in contenders.items():
                runs[name][report.label_of(run)] = found = contender.ask("measure", *run)
                shown = (
                    f"{found[0]:.1f} ms, {found[1] / 2**30:.2f} GiB" if found else "out of memory"
                )
                print(f"{report.label_of(run)}: {name} {shown}", flush=True)
        host = contenders["ours"].ask("host")
        print(f"our layers' host time: {host:.1f} ms", flush=True)
        if model == next(iter(plan.MODELS.values())):
            contenders["ours"].ask("load", model._replace(layers=CURVE_LAYERS), folder)
            results["curves"] = contenders["ours"].ask("curves", CURVE_STEPS)
        return {"runs": runs, "host": host}


def measure_experts(has_unsloth: bool) -> list[list[Any]]:
    """For each contender: its name and layers, its adapters' values, milliseconds and peak."""
    cut, rows = plan.ERNIE._replace(layers=plan.CUT_LAYERS), []
    for model, names in [(plan.ERNIE, ["ours"]), (cut, ["ours", *["Unsloth"] * has_unsloth])]:
        with started(["floor", *names] if "Unsloth" in names else names) as (contenders, folder):
            for name in names:
                if name in LIBRARIES:
                    contenders["floor"].ask("save", model, folder)
                contenders[name].send("load", model, folder)
            for name in names:
                contenders[name].reply()
            for name in names:
                found = contenders[name].ask("measure", *plan.EXPERTS_RUN)
                rows.append([name, model.layers, contenders[name].ask("trained_values"), *found])
                print("ERNIE-4.5-21B:", *rows[-1], flush=True)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", action="append", choices=[*plan.MODELS, ERNIE], help="default: all"
    )
    parser.add_argument("--results", type=Path, default=DOCS / "step.json")
    parser.add_argument("--report", action="store_true", help="rewrite the docs from the results")
    arguments = parser.parse_args()
    if not arguments.report:
        installed = [
            name for name, package in LIBRARIES.items() if importlib.util.find_spec(package)
        ]
        libraries = installed if importlib.util.find_spec("bitsandbytes") else []
        results: report.Results = json.loads((DOCS / "step.json").read_text())
        for name in arguments.model or [*plan.MODELS, ERNIE]:
            print(name, flush=True)
            if name == ERNIE:
                results["experts"] = measure_experts("Unsloth" in libraries)
            else:
                results["models"][name] = measure(plan.MODELS[name], [*OURS, *libraries], results)
            arguments.results.write_text(json.dumps(results) + "\n")
    results = json.loads(arguments.results.read_text())
    report.fill_page(results, DOCS / "step.md")
    report.draw(results, DOCS / "step.png")


if __name__ == "__main__":
    main()

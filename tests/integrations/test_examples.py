"""Each example, run small. The language model's run is in paddleformers_suite."""

import importlib
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from support import HAS_GPU, ROOT

TEXT = "Première ligne.\n第二行。\nทดสอบ 🙂\n"


def where_paddle_runs():
    """An environment that hides a GPU for which Paddle has no code."""
    trial = "from paddle_ext._runtime import compat; exit(not compat.builtins_work_on_gpu())"
    works = HAS_GPU and not subprocess.run([sys.executable, "-c", trial], cwd=ROOT).returncode
    return os.environ | ({} if works else {"CUDA_VISIBLE_DEVICES": ""})


@pytest.fixture
def finetune_lm(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module("finetune_lm")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_text_reads_the_same_however_it_is_saved(finetune_lm, tmp_path, encoding, newline):
    (tmp_path / "text").write_text(TEXT, encoding, newline=newline)
    assert finetune_lm.read_text(tmp_path / "text") == TEXT


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16"])
def test_a_text_in_another_encoding_is_refused(finetune_lm, tmp_path, encoding):
    (tmp_path / "text").write_text("Première", encoding)
    with pytest.raises(SystemExit, match="text must be UTF-8"):
        finetune_lm.main([str(tmp_path / "text")])


def test_the_click_through_model_gains_from_its_peers():
    command = [sys.executable, "-m", "examples.click_through", "--steps", "150"]
    output = subprocess.check_output(command, cwd=ROOT, text=True, env=where_paddle_runs())
    alone, with_peers = map(float, re.findall(r"log loss, .*: (.*)", output))
    assert with_peers < 0.9 * alone < 0.9 * np.log(2)


def test_the_served_experts_are_the_layer():
    command = [sys.executable, "-m", "examples.serve_moe", "--hidden", "128", "--inner", "64"]
    output = subprocess.check_output(
        command, cwd=ROOT, text=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    )
    rows = re.findall(r"same as the layer: (\w+); correlation with float: (.*)", output)
    assert [same for same, _ in rows] == ["True"] * 3
    assert float(rows[-1][1]) > 0.8


def test_the_readmes_snippet_runs_as_pasted():
    snippet = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[0]
    command = [sys.executable, "-c", snippet]
    output = subprocess.check_output(command, cwd=ROOT, text=True, env=where_paddle_runs())
    assert "served: 1" in output and "2 layers replaced" in output
    assert 0 < float(re.findall(r"change: (.*)", output)[0]) < 0.02
    assert re.search(r"gradient: .*\[4, 10\]", output)

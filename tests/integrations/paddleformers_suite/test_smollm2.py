"""A real model, by its name: the example, the command, and the memory that loading takes."""

import importlib
import json
import re
import subprocess
import sys

import numpy as np
import paddle
import pytest
from support import ROOT
from support.tiny_models import assert_same_state, write

from paddle_ext import load_quantized
from paddle_ext.checkpoint import Checkpoint
from paddle_ext.cli import main
from paddle_ext.models.io.hub import local_path
from paddle_ext.paddleformers import from_pretrained, load_tokenizer, token_windows

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def downloaded():
    try:
        return local_path(MODEL)
    except OSError as error:
        pytest.skip(f"needs the network, or the model in the hub's cache ({error!r:.100})")


def test_the_example(downloaded, tmp_path, capsys, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    text, adapter = tmp_path / "text.txt", tmp_path / "adapter"
    start = "Première ligne.\n第二行。\nทดสอบ 🙂\n"
    text.write_text(start + (ROOT / "LICENSE").read_text(), "utf-8-sig", newline="\r\n")
    options = f"--tokens 65 --window 64 --steps 3 --new-tokens 2 --fp8 --save {adapter}"
    algos = ["float", "int8", "int4:64"]
    importlib.import_module("finetune_lm").main([str(text), *options.split(), "--algos", *algos])
    output = capsys.readouterr().out
    rows = {name: values for name, *values in map(str.split, filter(None, output.splitlines()))}
    sizes, perplexities, speeds = np.array([rows[name] for name in algos], float).T
    ours, fp8 = np.array([rows[step] for step in "123"], float).T

    assert sizes[0] > 2 * sizes[1] > 2 * sizes[2]
    assert perplexities[0] < 200  # A model that was loaded wrongly is in the thousands.
    # 64 tokens are too few to measure int8's loss, but they rank the algos.
    int8_loss, int4_loss = np.abs(np.log(perplexities[1:] / perplexities[0]))
    assert int8_loss < int4_loss / 5 < 0.2
    np.testing.assert_allclose(fp8, ours, rtol=0.01)
    assert fp8[-1] != ours[-1] and speeds.min() > 0
    assert ours[-1] < 0.9 * ours[0]
    assert "\n\nPremière ligne.\n第二行" in output
    assert "base_model.model.model.layers.0.mlp.up_proj.lora_A.weight" in Checkpoint(adapter).specs
    assert (
        json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"]
        == MODEL
    )


def test_the_docs_snippet_runs_as_pasted(downloaded, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/paddleformers.md").read_text()
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0], {})
    assert "Paris" in capsys.readouterr().out
    assert sorted(path.name for path in tmp_path.iterdir()) == ["adapter", "tuned"]


def test_the_command_from_a_name_to_a_folder(downloaded, tmp_path):
    options = ["--folder", "--algo", "weight_only_int4", "--include", "layers.1.*"]
    assert main(["quantize", MODEL, str(tmp_path / "out"), *options]) == 0
    twin = from_pretrained(MODEL, "weight_only_int4", include="layers.1.*")
    assert_same_state(from_pretrained(tmp_path / "out"), twin)
    assert load_tokenizer(tmp_path / "out").encode("A text") == load_tokenizer(MODEL).encode(
        "A text"
    )


PEAK = """
import re, sys, paddleformers.transformers.llama.modeling, paddle_ext.paddleformers
def mebibytes(key):
    return int(re.search(key + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
paddle_ext.paddleformers.from_pretrained(sys.argv[1], "weight_only_int4", 64)  # Imports the rest.
before = mebibytes("VmRSS")
model = paddle_ext.paddleformers.from_pretrained(sys.argv[2], "weight_only_int4", 64)
print("peak", mebibytes("VmHWM") - before)
"""


def test_loading_holds_the_quantized_model_and_one_float_tensor(downloaded, folders, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = [sys.executable, "-c", PEAK, folders["llama"], downloaded]
    output = subprocess.check_output(command, cwd=ROOT, text=True)
    quantized, embedding = 162, 108  # In MiB. The float model has 513.
    assert quantized < float(re.findall(r"peak (.*)", output)[0]) < quantized + embedding


@pytest.mark.parametrize("as_folder", [False, True])
def test_the_command_calibrates_on_a_text(downloaded, tmp_path, capsys, as_folder):
    source, out = write("ernie4_5", tmp_path / "model", vocab_size=49152), tmp_path / "out"
    for path in downloaded.glob("tokenizer*"):
        (source / path.name).symlink_to(path)
    options = ["--algo", "weight_only_int4", "--calibration", str(ROOT / "LICENSE")]
    options += ["--windows", "8", "--window-size", "32", *(["--folder"] if as_folder else [])]
    assert main(["quantize", str(source), str(out), *options]) == 0
    assert "Calibrating on 8 windows of 32 tokens" in capsys.readouterr().out
    if as_folder:
        model = from_pretrained(out)
    else:
        load_quantized(model := from_pretrained(source), out)
    batches = token_windows(ROOT / "LICENSE", source, 8, 32)
    assert_same_state(model, from_pretrained(source, "weight_only_int4", calibration=batches))

    def error(model):
        model.eval()
        with paddle.no_grad():
            ids = paddle.concat(batches)
            return float(
                (model(ids, return_dict=True).logits - exact(ids, return_dict=True).logits).norm()
            )

    exact = from_pretrained(source)
    assert error(model) < 0.8 * error(from_pretrained(source, "weight_only_int4"))

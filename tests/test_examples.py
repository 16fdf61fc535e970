"""Each example, run small."""

import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest

from paddle_ext._runtime.compat import builtins_work_on_gpu
from paddle_ext.checkpoint import Checkpoint

ROOT = Path(__file__).parents[1]
TEXT = "Première ligne.\n第二行。\nทดสอบ 🙂\n"


def where_paddle_runs():
    """An environment that hides a GPU for which Paddle has no code."""
    return os.environ | ({} if builtins_work_on_gpu() else {"CUDA_VISIBLE_DEVICES": ""})


@pytest.fixture
def finetune_lm(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module("finetune_lm")


@pytest.fixture
def downloaded_model(finetune_lm):
    try:
        finetune_lm.download(finetune_lm.MODEL)
    except OSError as error:
        pytest.skip(f"needs the network, or the model in the hub's cache ({error!r:.100})")


def test_the_language_model(finetune_lm, downloaded_model, tmp_path, capsys):
    paddle.set_device("cpu")
    text, adapters = tmp_path / "text.txt", tmp_path / "adapters"
    text.write_text(TEXT + (ROOT / "LICENSE").read_text(), "utf-8-sig", newline="\r\n")
    options = f"--tokens 65 --window 64 --steps 3 --new-tokens 2 --fp8 --save {adapters}"
    finetune_lm.main([str(text), *options.split()])
    output = capsys.readouterr().out
    rows = {name: values for name, *values in map(str.split, filter(None, output.splitlines()))}
    sizes, perplexities, speeds = np.array(
        [rows[name] for name in ("float32", "int8", "int4:64")], float
    ).T
    ours, theirs, fp8 = np.array([rows[step] for step in "123"], float).T

    assert sizes[0] > 2 * sizes[1] > 2 * sizes[2]
    assert perplexities[0] < 200  # A model that was loaded wrongly is in the thousands.
    # 64 tokens are too few to measure int8's loss (docs/models.md has it), but they rank the algos.
    int8_loss, int4_loss = np.abs(np.log(perplexities[1:] / perplexities[0]))
    assert int8_loss < int4_loss / 5 < 0.2
    np.testing.assert_allclose(ours, theirs, rtol=0.01)
    np.testing.assert_allclose(fp8, ours, rtol=0.01)
    assert fp8[-1] != ours[-1]
    assert speeds.min() > 0
    assert ours[-1] < 0.9 * ours[0]
    assert "\n\nPremière ligne.\n第二行" in output
    assert "model.layers.0.mlp.up_proj.lora_a" in Checkpoint(adapters).specs


def test_the_cache_gives_the_logits_of_the_whole_text(finetune_lm):
    paddle.set_device("cpu")
    paddle.seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 50, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    llama = finetune_lm.llama
    model = llama.Llama(llama.Config(**sizes, **heads, rms_norm_eps=1e-5, rope_theta=100.0))
    for parameter in model.parameters():
        parameter.set_value(paddle.randn(parameter.shape) * 0.4)
    ids, cache = paddle.randint(0, 50, [9]), {}
    parts = [model(ids[first:end], cache) for first, end in [(0, 4), (4, 5), (5, 9)]]
    np.testing.assert_allclose(paddle.concat(parts).numpy(), model(ids).numpy(), atol=1e-5)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_text_reads_the_same_however_it_is_saved(finetune_lm, tmp_path, encoding, newline):
    (tmp_path / "text").write_text(TEXT, encoding, newline=newline)
    assert finetune_lm.read_text(tmp_path / "text") == TEXT


def test_a_text_in_another_encoding_is_refused(finetune_lm, tmp_path):
    (tmp_path / "text").write_text("Première", "latin-1")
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

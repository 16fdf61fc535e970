"""The `quantize` command's hub names, folders and flags, as far as they need no PaddleFormers."""

import importlib.util
import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from paddle_ext import SetupError
from paddle_ext.checkpoint import Checkpoint
from paddle_ext.cli import main
from paddle_ext.paddleformers import from_pretrained

SHAPES = {"mlp.up_proj": (128, 64), "mlp.gate": (4, 64), "lm_head": (32, 64)}


@pytest.fixture
def source(tmp_path, monkeypatch):
    """A model's folder, which a stand-in for the hub gives under the name owner/model."""
    (folder := tmp_path / "source").mkdir()
    rng = np.random.default_rng(0)
    tensors = {
        f"{n}.weight": rng.normal(size=shape).astype("float16") for n, shape in SHAPES.items()
    }
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text('{"hidden_size": 64}')
    for name in ("tokenizer.json", "merges.txt", "notes.json"):
        (folder / name).write_text("{}")

    def download(name, revision=None, **_):
        if name != "owner/model" or revision not in (None, "v2"):
            raise OSError("404 from the stand-in\nwith more lines")
        return folder

    monkeypatch.setattr(pytest.importorskip("huggingface_hub"), "snapshot_download", download)
    monkeypatch.chdir(tmp_path)
    return folder


def command(line):
    return main(["quantize", *line.split()])


def layers_in(path):
    return json.loads(Checkpoint(path).metadata["layers"])


def test_a_name_becomes_one_file_or_a_folder(source):
    assert command("owner/model file --revision v2 --algo weight_only_int4 --zero-point") == 0
    assert Path("file").is_file() and layers_in("file").keys() == SHAPES.keys()
    assert "lm_head.zero_point" in Checkpoint("file").specs
    for options, expected in [
        ("", ["mlp.up_proj"]),
        ("--include * --include lm_head", ["lm_head", "mlp.up_proj"]),
    ]:
        assert command(f"owner/model out --folder {options}") == 0
        assert sorted(layers_in("out")) == expected
    names = sorted(path.name for path in Path("out").iterdir())
    assert names == ["config.json", "merges.txt", "paddle_ext.safetensors", "tokenizer.json"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("owner/other out", "and the hub did not give it (404 from the stand-in)\n"),
        ("owner/model out --revision v3", "the hub did not give it"),
        ("source source/config.json", "paddle_ext did not write it"),
        ("source source/merges.txt --calibration source/merges.txt", "paddle_ext did not write it"),
        ("source/absent out", "source/absent is not a file or a folder; it must"),
        ("owner/model.safetensors out", "is not a file or a folder; it must"),
        ("source source --folder", "holds model.safetensors; it must hold no other checkpoint"),
        ("source absent/out --folder", "in a folder that exists"),
        ("source out --folder --algo int3", "algo is 'int3'"),
        ("source out --folder --fastdeploy", "--folder cannot go with --fastdeploy"),
        ("source out --calibration text --layout KN", "--layout cannot go with --calibration"),
        ("source out --folder --calibration text", "No such file or directory: 'text'"),
        ("source source/model.safetensors --calibration text", "is part of the input"),
        ("source out --calibration text --windows 0", "--windows is 0; it must be 1 or more"),
        ("source out --window-size 8", "with --calibration"),
    ],
)
def test_a_refused_command_leaves_nothing(source, capsys, line, message):
    before = {path: path.read_bytes() for path in source.iterdir()}
    assert command(line) == 2
    assert message in capsys.readouterr().err
    assert list(source.parent.iterdir()) == [source]
    assert {path: path.read_bytes() for path in source.iterdir()} == before


def test_a_calibration_text_must_be_utf8(source, capsys):
    Path("text").write_text("Café au lait", "latin-1")
    assert command("source out --folder --calibration text") == 2
    assert "text must be UTF-8" in capsys.readouterr().err
    assert not Path("out").exists()


def test_a_folder_needs_a_config(source, capsys):
    (source / "config.json").unlink()
    assert command("source out --folder") == 2
    assert "has no config.json; --folder needs one" in capsys.readouterr().err


def test_without_paddleformers_the_error_names_the_extra(source, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(SetupError, match=r'pip install ".\[paddleformers\]"'):
        from_pretrained(source)

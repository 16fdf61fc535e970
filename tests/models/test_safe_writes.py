"""A save replaces only what we wrote, keeps what the user set up, and is whole or absent."""

import signal
import subprocess
import sys

import numpy as np
import paddle
import pytest
from safetensors.numpy import save_file
from support import ROOT
from support.models import Tunable, adapt

from paddle_ext import save_lora, save_quantized
from paddle_ext.checkpoint import Checkpoint
from paddle_ext.cli import main


@pytest.fixture
def source(tmp_path):
    paddle.set_device("cpu")
    (folder := tmp_path / "source").mkdir()
    state = {name: tensor.numpy() for name, tensor in Tunable().state_dict().items()}
    save_file(state, folder / "model.safetensors")
    for name in ("config.json", "tokenizer.json"):
        (folder / name).write_text('{"hidden_size": 64}')
    return folder


def command(*arguments):
    return main(["quantize", *map(str, arguments)])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_nothing_of_anothers_is_replaced(source, tmp_path, capsys):
    (other := tmp_path / "other").mkdir()
    save_file({"w": np.ones(2)}, other / "model.safetensors", {"format": "pt"})
    (notes := tmp_path / "notes").mkdir()
    for name in ("config.json", "adapter_config.json"):
        (notes / name).write_text('{"mine": true}')
    adapt(model := Tunable())
    save_lora(model, adapter := tmp_path / "adapter")
    before = contents(tmp_path)
    for target in (other / "model.safetensors", source / "config.json", adapter):
        assert command(source, target) == 2
        assert "is not replaced" in capsys.readouterr().err
        with pytest.raises(ValueError, match="is not replaced"):
            save_quantized(model, target)
    assert command(source, other, "--folder") == command(source, notes, "--folder") == 2
    with pytest.raises(ValueError, match=r"adapter_config\.json exists"):
        save_lora(model, notes, format="peft")
    assert contents(tmp_path) == before


def test_a_save_keeps_the_permissions_and_follows_a_link(source, tmp_path):
    save_quantized(Tunable(), file := tmp_path / "private")
    file.chmod(0o600)
    (link := tmp_path / "link").symlink_to(file)
    assert command(source, link) == 0
    assert link.is_symlink() and file.stat().st_mode & 0o777 == 0o600
    assert "up.quant_weight" in Checkpoint(file).specs


def test_a_second_folder_drops_the_first_ones_files_and_keeps_the_users(source, tmp_path):
    out = tmp_path / "out"
    assert command(source, out, "--folder") == 0
    (out / "README.md").write_text("Mine")
    (source / "tokenizer.json").unlink()
    assert command(source, out, "--folder") == 0
    assert {p.name for p in out.iterdir()} == {"README.md", "config.json", "paddle_ext.safetensors"}


def test_a_save_sets_no_signal_handler(source, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(signal, "signal", lambda *arguments: calls.append(arguments))
    save_quantized(Tunable(), tmp_path / "file")
    assert command(source, tmp_path / "out", "--folder") == 0 and not calls


DIE_WHILE_WRITING = """
import os, sys
from paddle_ext.cli import main
os.fsync = lambda _: os.kill(os.getpid(), int(sys.argv[1]))
main(["quantize", *sys.argv[2:]])
"""


@pytest.mark.parametrize(
    ("number", "options"), [(signal.SIGKILL, []), (signal.SIGTERM, ["--folder"])]
)
def test_the_next_write_clears_what_a_killed_one_left(source, tmp_path, number, options):
    arguments = [source, tmp_path / "out", *options]
    assert command(*arguments) == 0
    before = contents(tmp_path)
    killed = [sys.executable, "-c", DIE_WHILE_WRITING, str(number.value), *arguments]
    assert subprocess.run([*killed, "--algo", "weight_only_int4"], cwd=ROOT).returncode == -number
    assert contents(tmp_path).items() > before.items()
    assert command(*arguments) == 0
    assert contents(tmp_path) == before


def test_a_huge_config_is_refused_before_it_is_read(source, tmp_path, capsys):
    with (source / "config.json").open("wb") as file:
        file.truncate(1 << 40)
    assert command(source, tmp_path / "out", "--folder") == 2
    assert "is too large" in capsys.readouterr().err

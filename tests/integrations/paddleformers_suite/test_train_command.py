"""`python -m paddle_ext train`, from a file to an adapter that PaddleFormers and we can read."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest
from support.fused import fused_calls, names
from support.models import BFLOAT16_STEPS, assert_near
from support.published_folders import publish
from support.tiny_models import logits, theirs, write, write_tokenizer

from paddle_ext import load_lora
from paddle_ext.checkpoint import Checkpoint
from paddle_ext.cli import main
from paddle_ext.paddleformers import from_pretrained

ROOT = Path(__file__).parents[3]
EXAMPLE = ROOT / "examples/train/sft.yaml"
ON_A_CPU = {"device": "cpu", "compute_type": "float32", "fp16_opt_level": "O1", "bf16": False}
ON_A_CPU |= {"amp_master_grad": False, "_attn_implementation": "eager"}
WITHOUT_US = "from paddleformers.cli.launcher import launch; launch()"


def turn(role, first):
    return {"role": role, "content": " ".join(f"w{first + 5 * i}" for i in range(3 + first % 4))}


@pytest.fixture
def settings(tmp_path, monkeypatch):
    """What the example's file needs for a small model."""
    monkeypatch.setattr(sys, "argv", ["paddle_ext"])
    with (tmp_path / "SFT.jsonl").open("w") as chats, (tmp_path / "DPO.jsonl").open("w") as pairs:
        for first in range(4, 12):
            asked, good, bad = turn("user", first), *(turn("assistant", first + n) for n in (9, 40))
            print(json.dumps({"messages": [asked, good]}), file=chats)
            answers = {"chosen_response": [good], "rejected_response": [bad]}
            print(json.dumps({"messages": [asked], **answers}), file=pairs)
    return {
        "model_name_or_path": model_folder("llama", tmp_path / "model"),
        "train_dataset_path": tmp_path / "SFT.jsonl",
        "output_dir": tmp_path / "out",
        **{"max_steps": 8, "learning_rate": 0.01, "lora_rank": 4, "max_seq_len": 64},
        **{"random_shuffle": False, "disable_tqdm": True, "per_device_train_batch_size": 8},
    }


def model_folder(name, path):
    """Without a pad token, whose embedding PaddleFormers reads as zeros."""
    return write_tokenizer(write(name, path, fuse_rms_norm=False, pad_token_id=None))


def words(command, settings, **changes):
    return [command, str(EXAMPLE), *(f"{k}={v}" for k, v in (settings | changes).items())]


def mean_loss(folder):
    return json.loads((folder / "train_results.json").read_text())["train_loss"]


def trained(settings, **changes):
    assert main(words("train", settings, **changes)) == 0
    return changes.get("output_dir", settings["output_dir"])


def tensors(folder):
    file = Checkpoint(folder / "peft_model.safetensors.index.json")
    return {name: file.read(name) for name in file.specs}


def test_the_output_is_that_of_the_same_file_without_us(settings, tmp_path, capsys):
    from paddleformers.peft import LoRAModel

    start = trained(settings, max_steps=1, output_dir=tmp_path / "start")
    settings |= {"lora_path": start, "compute_type": "bf16", "packing": True, "max_seq_len": 32}
    with fused_calls() as spy:
        out = trained(settings)
    assert set(names(spy)) == {"project", "gated_mlp", "linear_cross_entropy"}
    printed = capsys.readouterr().out
    assert "replaced   14 x paddle_ext's fused LoRA step" in printed and "device: cpu" in printed
    plain = words("train", settings | ON_A_CPU, output_dir=tmp_path / "plain")
    subprocess.run([sys.executable, "-c", WITHOUT_US, *plain], check=True, capture_output=True)
    assert sorted(os.listdir(out)) == sorted(os.listdir(tmp_path / "plain"))
    assert mean_loss(out) == pytest.approx(mean_loss(tmp_path / "plain"), rel=1e-4)
    assert mean_loss(out) < 0.9 * mean_loss(start)
    found, expected = tensors(out), tensors(tmp_path / "plain")
    assert found.keys() == expected.keys()
    for name in found:
        assert_near(found[name], expected[name], 1e-2)

    base = settings["model_name_or_path"]
    load_lora(model := from_pretrained(base), out)
    assert_near(logits(LoRAModel.from_pretrained(theirs(base), str(out))), logits(model))
    # In Hugging Face's layout, they hand strided arrays to safetensors, which 0.8 writes wrongly.
    export = words("export", settings | ON_A_CPU, save_to_hf=False)
    subprocess.run([sys.executable, "-c", WITHOUT_US, *export], check=True, capture_output=True)
    assert_near(logits(from_pretrained(out / "export")), logits(model))


def loss_on_the_chats(model):
    def ids_of(*turns):
        return [[1, *(int(w[1:]) for w in each["content"].split()), 2] for each in turns]

    found = []
    for first in range(4, 12):
        asked, answer = ids_of(turn("user", first), turn("assistant", first + 9))
        scores = logits(model, [asked + answer])[0, len(asked) : -1]
        found.append(
            float(paddle.nn.functional.cross_entropy(scores, paddle.to_tensor(answer[1:])))
        )
    return np.mean(found)


@pytest.mark.parametrize(
    ("name", "source", "shown"),
    [
        ("ernie4_5", "wint4", "8 x fused LoRA step on weight_only_int4\n"),
        ("gemma3_text", "wint8", "8 x fused LoRA step on weight_only_int8\n"),
        ("phi3", "gptq", "8 x fused LoRA step on weight_only_int4, groups of 64, zero points"),
        ("llama", "awq", "12 x fused LoRA step on weight_only_int4, groups of 64, zero points"),
        ("llama", "compressed-tensors", "keeps its own quantization"),
        ("ernie4_5", "ours", "8 x fused LoRA step on weight_only_int4, groups of 128"),
    ],
)
def test_quantized_models(settings, tmp_path, capsys, name, source, shown):
    folder, options = model_folder(name, tmp_path / name), []
    if source.startswith("wint"):
        settings["compute_type"], options = source, [f"weight_only_int{source[-1]}"]
    elif source == "ours":
        flags = ["--folder", "--algo=weight_only_int4", "--group-size=128"]
        main(["quantize", str(folder), str(folder := tmp_path / source), *flags])
    else:
        publish(folder, tmp_path, source)
        folder = write_tokenizer(tmp_path / source)
    out = trained(settings, model_name_or_path=folder, max_steps=12)
    assert shown in capsys.readouterr().out
    before = loss_on_the_chats(model := from_pretrained(folder, *options))
    load_lora(model, out)
    assert loss_on_the_chats(model) < 0.6 * before


@pytest.mark.parametrize("format", ["flex_checkpoint", "unified_checkpoint"])
def test_it_evaluates_and_resumes(settings, tmp_path, format):
    settings |= {"save_checkpoint_format": format, "load_checkpoint_format": format}
    settings |= {"eval_dataset_path": settings["train_dataset_path"], "eval_steps": 4}
    settings |= {"do_eval": True, "evaluation_strategy": "steps", "eval_dataset_type": "messages"}
    out = trained(settings, save_steps=4, metric_for_best_model="loss")
    best = json.loads((out / "trainer_state.json").read_text())["best_metric"]
    again = trained(
        settings, resume_from_checkpoint=out / "checkpoint-4", output_dir=tmp_path / "b"
    )
    np.testing.assert_equal(tensors(again), tensors(out))
    load_lora(model := from_pretrained(settings["model_name_or_path"], "weight_only_int8"), out)
    assert loss_on_the_chats(model) == pytest.approx(best, rel=0.2)


@pytest.mark.parametrize("changes", [{}, {"fine_tuning": "full", "compute_type": "bf16"}])
def test_dpo(settings, tmp_path, changes):
    settings |= {"stage": "DPO", "train_dataset_path": tmp_path / "DPO.jsonl", **changes}
    assert mean_loss(trained(settings, max_steps=1)) == pytest.approx(np.log(2), abs=BFLOAT16_STEPS)
    assert mean_loss(trained(settings, output_dir=tmp_path / "longer")) < 0.5


def test_all_weights(settings):
    out = trained(settings, fine_tuning="full", compute_type="bf16", learning_rate=0.003)
    before = loss_on_the_chats(from_pretrained(settings["model_name_or_path"]))
    assert loss_on_the_chats(from_pretrained(out)) < 0.5 * before


def test_a_setting_that_we_lack_stays_with_paddleformers(settings, capsys):
    trained(settings, continue_training=False, compute_type="bf16", max_steps=1)
    printed = capsys.readouterr().out
    assert "PaddleFormers loads the model, and we patch it, because of continue_training" in printed
    assert "replaced   14 x paddle_ext's fused LoRA step" in printed


def test_through_their_launcher(settings, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = "from paddle_ext.paddleformers.training.launching import launch; launch()"
    environment = {"CUDA_VISIBLE_DEVICES": "0", "MASTER_PORT": str(port), "POD_IP": "127.0.0.1"}
    environment["PADDLEFORMERS_DIST_LOG"] = str(tmp_path / "logs")
    command = [sys.executable, "-c", launch, *words("train", settings, max_steps=2)]
    subprocess.run(command, check=True, cwd=ROOT, env=os.environ | environment, timeout=300)
    assert "fused LoRA step" in (tmp_path / "logs/workerlog.0").read_text()
    assert len(tensors(settings["output_dir"])) == 28


def test_what_cannot_run_is_named(settings, tmp_path, capsys):
    publish(settings["model_name_or_path"], tmp_path, "gptq")
    (broken := tmp_path / "broken.yaml").write_text("a: [")
    (empty := tmp_path / "empty.yaml").write_text("lora: true")
    packed = {"model_name_or_path": tmp_path / "gptq"}
    for command, message in [
        (["train", "none.yaml"], "RUN.yaml is none.yaml; it must be"),
        (["train", str(broken)], "must map PaddleFormers' settings to values"),
        (["train", str(empty)], "has no model_name_or_path"),
        (["train", str(EXAMPLE), "lora"], "an override is 'lora'; it must be KEY=VALUE"),
        (words("train", settings, train_dataset_path="no.jsonl"), "train_dataset_path is no.jsonl"),
        (words("train", settings, rank_of_lora=4), "rank_of_lora"),
        (words("train", settings, compute_type="nf4"), "PaddleFormers needs a GPU"),
        (
            words("train", settings | packed, compute_type="bf16", fine_tuning="full"),
            "must be LoRA",
        ),
        (words("train", settings | packed, tensor_model_parallel_size=2), "only paddle_ext can"),
    ]:
        assert main(command) == 2 and message in capsys.readouterr().err
    assert not settings["output_dir"].exists()

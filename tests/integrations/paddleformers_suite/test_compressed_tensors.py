"""The folders that we write in compressed-tensors' format, as transformers and we read them."""

import contextlib
import functools
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest
from support import skip_without
from support.config_features import FEATURES
from support.models import adapt, assert_near
from support.published_folders import publish
from support.tiny_models import (
    CONFIGS,
    DENSE,
    IDS,
    VOCABULARY,
    assert_same_state,
    logits,
    write,
    write_tokenizer,
)

from paddle_ext import quantize, separate_experts
from paddle_ext._runtime.replacing import replacing_item
from paddle_ext.checkpoint import Checkpoint
from paddle_ext.cli import main
from paddle_ext.models.layers.kinds import Kind
from paddle_ext.models.layers.walk import layers_of_kind
from paddle_ext.paddleformers import from_pretrained, load_tokenizer, save_pretrained

pytestmark = pytest.mark.xdist_group("compressed_tensors")
INT4, INT8, FORMAT = "weight_only_int4", "weight_only_int8", "compressed-tensors"
ROUNDING = 0.03  # Our layers multiply in bf16, and the reference in a wider type.
BATCHES = np.random.default_rng(4).integers(3, VOCABULARY, (4, 2, 48))


def save(model, folder):
    save_pretrained(model, folder, format=FORMAT)
    return folder


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def calibrated(source, *options):
    return from_pretrained(source, *options, calibration=list(map(paddle.to_tensor, BATCHES)))


def mixed(source):
    model = from_pretrained(source, INT4, 64, include="mlp.*", zero_point=True)
    quantize(model, INT8, include=["o_proj", "lm_head"])
    return model


def experts_in_int4(source):
    quantize(model := from_pretrained(source, INT4, 64, include="experts.*"), INT8)
    return model


def tuned(source):
    adapt(model := from_pretrained(source, INT4, 64), alpha=1, also_train="norm")
    model.model.norm.weight.set_value(model.model.norm.weight * 1.3)
    return model


def published(source):
    publish(source, source.parent, "gptq")
    return from_pretrained(source.parent / "gptq")


WAYS = {
    "int8": lambda source: from_pretrained(source, INT8),
    "groups": lambda source: from_pretrained(source, INT4, 128),
    "zero points": lambda source: from_pretrained(source, INT4, 64, zero_point=True),
    "int8, zero points": lambda source: from_pretrained(source, INT8, 64, zero_point=True),
    "groups of 32": lambda source: calibrated(source, INT4, 32),
    "calibrated": lambda source: calibrated(source, INT4, 64),
    "calibrated channels": lambda source: calibrated(source, INT8),
}
CASES = {f"{name}, {way}": (name, {}, WAYS[way]) for name in CONFIGS for way in WAYS}
del CASES["ernie4_5_moe, groups"]  # Its experts have half a group.
CASES |= {f"{name}, tuned": (name, {}, tuned) for name in DENSE}
CASES |= {f"{name}, mixed": (name, {"tie_word_embeddings": False}, mixed) for name in DENSE}
CASES |= {"ernie4_5_moe, mixed": ("ernie4_5_moe", {}, experts_in_int4)}
CASES |= {"llama, gptq": ("llama", {}, published)}


def run(script, root):
    subprocess.run([sys.executable, Path(__file__).with_name(script), root], check=True)


def save_features(root, sources):
    """transformers makes these models."""
    for case, config in FEATURES.items():
        (sources / case).mkdir()
        job = {"ids": IDS.tolist(), "config": config}
        (sources / case / "job.json").write_text(json.dumps(job))
    run("with_transformers.py", sources)
    for case in FEATURES:
        model = from_pretrained(write_tokenizer(sources / case / "model"), INT8)
        yield case, (model, save(model, root / case / "model").parent)


def logits_without_rounding(model):
    """transformers multiplies by (q - zero) * scale in float32, and our kernels in 16 bits."""
    with separate_experts(model), contextlib.ExitStack() as stack:
        for layer in layers_of_kind(model, Kind.QUANTIZED).values():
            kind, k = layer.quant_config.format, layer.in_features
            levels, scales, zeros = (
                a.astype("float32") for a in kind.to_levels(kind.weight(layer.packed()))
            )
            groups = np.arange(k) // kind.rows_per_group(k)
            weight = paddle.to_tensor((levels - zeros[groups]) * scales[groups])
            forward = functools.partial(paddle.nn.functional.linear, weight=weight, bias=layer.bias)
            stack.enter_context(replacing_item(vars(layer), "forward", forward))
        return logits(model)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Each case's model and folder."""
    skip_without("paddleformers", "torch", "compressed_tensors")
    paddle.set_device("cpu")
    root, found = tmp_path_factory.mktemp("saved"), {}
    for case, (name, changes, load) in CASES.items():
        (folder := root / case).mkdir()
        found[case] = load(write_tokenizer(write(name, folder / "source", **changes))), folder
        save(found[case][0], folder / "model")
    found |= save_features(root, tmp_path_factory.mktemp("sources"))
    for folder in root.iterdir():
        np.save(folder / "ids.npy", IDS)
    run("with_compressed_tensors.py", root)
    return found


@pytest.mark.parametrize("case", [*CASES, *FEATURES])
def test_transformers_gives_our_logits(saved, case):
    model, folder = saved[case]
    theirs = np.load(folder / "theirs.npy")
    assert theirs.ndim, theirs
    assert_near(logits_without_rounding(model), theirs)
    if case in CASES:
        assert_near(logits(model), theirs, ROUNDING)


@pytest.mark.parametrize("case", CASES)
def test_we_read_the_same_bytes_back(saved, case):
    model, folder = saved[case]
    file = Checkpoint(folder / "model")
    assert all((file.read(name) >= 0).all() for name in file.specs if name.endswith("_scale"))
    again = from_pretrained(folder / "model")
    np.testing.assert_array_equal(logits(again), logits(model))
    assert_same_state(again, model)


def test_calibration_makes_the_negative_scales_that_become_zero_points(saved):
    model, folder = saved["llama, calibrated"]
    assert (model.model.layers[0].mlp.up_proj.weight_scale.astype("float32") < 0).any()
    config = json.loads((folder / "model/config.json").read_text())
    (group,) = config["quantization_config"]["config_groups"].values()
    assert group["targets"] == ["Linear"] and group["weights"]["symmetric"] is False
    assert str(folder) not in json.dumps(config)


def test_a_last_group_that_is_half_full_gives_groups_of_64(tmp_path):
    model = from_pretrained(
        write("ernie4_5_moe", tmp_path / "in", moe_intermediate_size=192), INT4, 128
    )
    with pytest.warns(UserWarning, match="has no tokenizer"):
        again = from_pretrained(save(model, tmp_path / "out"))
    mlp = again.model.layers[1].mlp
    with separate_experts(again):
        for each, sizes in [(mlp.experts[0], (64, 64)), (mlp.shared_experts, (128, 64))]:
            assert (each.up_gate_proj.group_size, each.down_proj.group_size) == sizes
    np.testing.assert_array_equal(logits(again), logits(model))


@pytest.mark.parametrize("calibration", [False, True])
def test_the_command_writes_what_save_pretrained_does(tmp_path, calibration):
    source = write_tokenizer(write("ernie4_5", tmp_path / "source"))
    (text := tmp_path / "text").write_text(" ".join(f"w{token}" for token in BATCHES.flat))
    options = ["--folder", "--format", FORMAT, "--algo", INT4, "--group-size", "64"]
    options += ["--calibration", str(text), "--window-size", "48"] * calibration
    assert main(["quantize", str(source), str(tmp_path / "out"), *options]) == 0
    batches = list(paddle.to_tensor(BATCHES.reshape(-1, 1, 48))) if calibration else None
    model = from_pretrained(source, INT4, 64, calibration=batches)
    assert contents(tmp_path / "out") == contents(save(model, tmp_path / "expected"))
    assert load_tokenizer(tmp_path / "out").encode("w5 w7") == [5, 7]


def test_the_command_converts_a_folder_of_ours_with_its_adapters(tmp_path, capsys):
    source = write_tokenizer(write("ernie4_5", tmp_path / "source"))
    save_pretrained(model := tuned(source), tmp_path / "tuned")
    command = ["quantize", str(write_tokenizer(tmp_path / "tuned")), str(tmp_path / "out")]
    assert main([*command, "--format", FORMAT, "--algo", INT4]) == 2
    assert "is already quantized" in capsys.readouterr().err
    assert main([*command, "--format", FORMAT]) == 0
    np.testing.assert_array_equal(logits(from_pretrained(tmp_path / "out")), logits(model))
    assert main(["quantize", str(tmp_path / "out"), str(tmp_path / "back"), "--folder"]) == 2
    assert "which the command would leave out" in capsys.readouterr().err


def test_a_second_save_drops_the_adapter_and_keeps_the_users_tokenizer(tmp_path):
    source = write_tokenizer(write("llama", tmp_path / "source"))
    (out := tmp_path / "out").mkdir()
    (out / "tokenizer.json").write_text("Mine")
    assert (save(tuned(source), out) / "adapter/adapter_config.json").exists()
    save(from_pretrained(source, INT8), out)
    assert {p.name for p in out.iterdir()} == {"config.json", "model.safetensors", "tokenizer.json"}
    assert (out / "tokenizer.json").read_text() == "Mine"


def with_their_adapters(source):
    from paddleformers.peft import LoRAConfig, LoRAModel

    config = LoRAConfig(target_modules=[".*q_proj"], r=4, dtype="float32")
    return LoRAModel(from_pretrained(source, INT4), config).model


def in_act_order(source):
    publish(source, source.parent, "gptq", lambda k: np.random.default_rng(0).permutation(k))
    return from_pretrained(source.parent / "gptq")


@pytest.mark.parametrize(
    ("load", "message"),
    [
        (from_pretrained, "has no quantized layer"),
        (lambda source: from_pretrained(source, "weight_only_int2"), r"q_proj is weight_only_int2"),
        (with_their_adapters, r"q_proj\.lora_A, which a server would pass over"),
        (in_act_order, r"q_proj is in act-order"),
    ],
)
def test_what_the_format_cannot_hold_is_refused(tmp_path, load, message):
    model = load(write("llama", tmp_path / "source"))
    with pytest.raises(ValueError, match=message):
        save(model, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_nothing_of_anothers_is_replaced(tmp_path):
    source = write_tokenizer(write("llama", tmp_path / "source"))
    (adapter := tmp_path / "out/adapter").mkdir(parents=True)
    (adapter / "adapter_config.json").write_text("{}")
    model, before = tuned(source), contents(tmp_path)
    for target, message in [(source, "no other checkpoint"), (adapter.parent, "is not replaced")]:
        with pytest.raises(ValueError, match=message):
            save(model, target)
    with pytest.raises(ValueError, match="format is 'gguf'; it must be 'paddle_ext' or"):
        save_pretrained(model, tmp_path / "other", format="gguf")
    assert contents(tmp_path) == before

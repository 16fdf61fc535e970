"""Adapters go to and from PEFT and PaddleFormers, and give the same logits there."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest
from support import skip_without
from support.models import adapt, assert_near
from support.tiny_models import DENSE, IDS, logits, theirs, write

from paddle_ext import load_lora, save_lora
from paddle_ext.paddleformers import from_pretrained


def disturb(model):
    for parameter in model.parameters():
        if parameter.trainable:
            parameter.set_value(parameter + 0.05 * paddle.randn(parameter.shape))
    return model


def tuned(folder):
    """With two ranks, two scalings, and some whole layers trained."""
    model = from_pretrained(folder)
    trained = ["model.norm", "embed_tokens", "layers.1.self_attn.*v_proj"]
    adapt(model, 4, 1, include="self_attn.*", also_train=trained)
    adapt(model, 6, 0.7, include="mlp.*")
    return disturb(model)


@pytest.fixture(scope="module")
def exchanged(tmp_path_factory):
    skip_without("paddleformers", "peft")
    paddle.set_device("cpu")
    root, results = tmp_path_factory.mktemp("peft"), {}
    for name in DENSE:
        (root / name).mkdir()
        np.save(root / name / "ids.npy", IDS)
        model = tuned(write(name, root / name / "model"))
        save_lora(model, root / name / "ours", format="peft")
        results[name] = root / name, logits(model).numpy()
    subprocess.run([sys.executable, Path(__file__).with_name("with_peft.py"), root], check=True)
    return results


@pytest.mark.parametrize("name", DENSE)
def test_our_adapter_in_peft(exchanged, name):
    folder, expected = exchanged[name]
    assert_near(np.load(folder / "ours.npy"), expected)
    load_lora(model := from_pretrained(folder / "model"), folder / "ours")
    assert_near(logits(model), expected)
    assert {p.shape[1] for n, p in model.named_parameters() if n.endswith("lora_a")} == {4, 6}


@pytest.mark.filterwarnings("ignore:.*no longer ties")
@pytest.mark.parametrize("name", DENSE)
def test_pefts_adapter_here(exchanged, name):
    folder, _ = exchanged[name]
    model, expected = from_pretrained(folder / "model"), np.load(folder / "theirs.npy")
    assert np.abs(logits(model).numpy() - expected).max() > 0.1
    load_lora(model, folder / "theirs")
    assert_near(logits(model), expected)


@pytest.mark.parametrize("name", DENSE)
def test_our_adapter_in_paddleformers(folders, name, tmp_path):
    from paddleformers.peft import LoRAModel

    save_lora(model := tuned(folders[name]), tmp_path, format="paddleformers")
    assert_near(
        logits(LoRAModel.from_pretrained(theirs(folders[name]), str(tmp_path))), logits(model)
    )


@pytest.mark.parametrize("name", DENSE)
def test_paddleformers_adapter_here(folders, name, tmp_path):
    from paddleformers.peft import LoRAConfig, LoRAModel

    options = {"r": 4, "lora_alpha": 3, "rslora": True, "trainable_modules": [".*norm.weight"]}
    config = LoRAConfig(target_modules=[".*_proj"], **options)
    twin = disturb(LoRAModel(theirs(folders[name]), config))
    twin.save_pretrained(str(tmp_path))
    load_lora(model := from_pretrained(folders[name]), tmp_path)
    assert_near(logits(model), logits(twin))

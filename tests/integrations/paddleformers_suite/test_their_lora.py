"""`LoRAModel`'s own layers on the fused step."""

import numpy as np
import paddle
import pytest
from support.fused import fused_calls, names
from support.models import BFLOAT16_STEPS, assert_near
from support.published_folders import publish
from support.tiny_models import IDS, gradients, logits, theirs

from paddle_ext import load_lora, patch, unpatch
from paddle_ext.paddleformers import from_pretrained


def with_lora(model, **options):
    from paddleformers.peft import LoRAConfig, LoRAModel

    config = LoRAConfig(target_modules=[".*proj"], r=4, lora_alpha=8, dtype="float32", **options)
    model, rng = LoRAModel(model, config), np.random.default_rng(0)
    model.mark_only_lora_as_trainable()
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.set_value(rng.normal(0, 0.1, parameter.shape).astype("float32"))
    return model


@pytest.mark.parametrize("name", ["llama", "ernie4_5"])
@pytest.mark.parametrize("patch_first", [False, True])
def test_the_same_results_from_one_op_a_group(folders, name, patch_first):
    twin, model = with_lora(theirs(folders[name]), rslora=True), theirs(folders[name])
    if patch_first:
        patch(model)
    model = with_lora(model, rslora=True)
    if not patch_first:
        assert patch(model).replaced["model.model.layers.0.mlp.down_proj"].endswith("LoRA step")
    assert type(model.model.model.layers[0].mlp.down_proj) is type(
        twin.model.model.layers[0].mlp.down_proj
    )
    assert list(model.state_dict()) == list(twin.state_dict())
    with fused_calls() as spy:
        expected, found = gradients(twin), gradients(model)
    assert names(spy) == ["project", "project", "gated_mlp"] * 2
    assert found.keys() == expected.keys() and all("lora_" in key for key in found)
    for key in found:
        assert_near(found[key], expected[key])
    model.train()
    assert (
        model(
            **dict.fromkeys(["input_ids", "labels"], paddle.to_tensor(IDS)), return_dict=True
        ).logits
        is None
    )
    for step in ("disable_lora", "enable_lora", "merge", "unmerge"):
        getattr(model, step)(), getattr(twin, step)()
        assert_near(logits(model), logits(twin))
    unpatch(model)
    with fused_calls() as spy:
        np.testing.assert_array_equal(logits(model), logits(twin))
    assert not names(spy)


def test_dropout_follows_the_mode_and_the_seed(folders):
    patch(model := with_lora(theirs(folders["llama"]), lora_dropout=0.5))
    evaluated, outputs = logits(model).numpy(), []
    assert_near(evaluated, logits(with_lora(theirs(folders["llama"]))))
    model.train()
    for seed in (0, 0, 1):
        paddle.seed(seed)
        outputs.append(model(paddle.to_tensor(IDS), return_dict=True).logits.numpy())
    np.testing.assert_array_equal(outputs[0], outputs[1])
    assert np.abs(outputs[2] - outputs[0]).max() > 0.1 < np.abs(outputs[0] - evaluated).max()


@pytest.mark.parametrize("kind", ["int4", "zero points", "act-order"])
def test_it_adapts_our_quantized_layers(folders, tmp_path, kind):
    def load():
        if kind == "act-order":
            return from_pretrained(tmp_path / "gptq")
        return from_pretrained(folders["llama"], "weight_only_int4", 64, zero_point=kind != "int4")

    publish(folders["llama"], tmp_path, "gptq", lambda k: np.random.default_rng(k).permutation(k))
    model, twin = with_lora(load()), load()
    before = logits(twin)
    assert set(twin.state_dict()) < set(model.model.state_dict())
    model.save_pretrained(str(tmp_path / "adapter"))
    load_lora(twin, tmp_path / "adapter")
    assert not patch(model).skipped
    with fused_calls() as spy:
        found = gradients(model)
    assert names(spy).count("gated_mlp") == 2 and len(found) == 28
    for key, expected in gradients(twin).items():
        assert_near(found[f"model.{key[:-1]}{key[-1].upper()}"], expected, BFLOAT16_STEPS)
    assert_near(logits(model), logits(twin), BFLOAT16_STEPS)
    model.disable_lora()
    assert_near(logits(model), before, BFLOAT16_STEPS)
    with pytest.raises(ValueError, match="has an adapter of ours"):
        with_lora(twin)

"""A patched model runs its MLPs, projections and loss as one op each, with the same results."""

import numpy as np
import paddle
import pytest
from support.fused import fused_calls, modes, names
from support.models import assert_near
from support.tiny_models import DENSE, IDS, theirs

from paddle_ext import add_lora, patch, unpatch
from paddle_ext.paddleformers import from_pretrained

LABELS = np.where(np.arange(IDS.shape[1]) < 4, -100, np.roll(IDS, -1, 1))
RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform"}


def call(model, **more):
    given = {"input_ids": IDS, "labels": LABELS, **more}
    return model(**{key: paddle.to_tensor(a) for key, a in given.items()}, return_dict=True)


def step(model, **more):
    model.train()
    model.clear_gradients()
    (loss := call(model, **more).loss).backward()
    trained = {n: p.grad.numpy() for n, p in model.named_parameters() if not p.stop_gradient}
    return {"loss": loss.numpy(), **trained}


@pytest.mark.parametrize("name", DENSE)
@pytest.mark.parametrize("more", [{}, {"loss_mask": (IDS % 3 > 0).astype("float32")}])
def test_the_loss_and_every_gradient(folders, name, more):
    model = theirs(folders[name])
    expected = step(model, **more)
    patch(model)
    with fused_calls() as spy:
        found = step(model, **more)
    block = ["project", "gated_mlp"] if name == "llama" else ["gated_mlp"]
    assert names(spy) == [*block, *block, "linear_cross_entropy"]
    assert found.keys() == expected.keys()
    for key in found:
        assert_near(found[key], expected[key])


def test_only_training_with_labels_gives_no_logits(folders):
    model = from_pretrained(folders["llama"])
    model.eval()
    evaluated = call(model)
    model.train()
    assert call(model).logits is None
    assert_near(call(model).loss, evaluated.loss)
    assert_near(model(paddle.to_tensor(IDS), return_dict=True).logits, evaluated.logits)
    hook = model.lm_head.register_forward_post_hook(lambda *_: None)
    assert_near(call(model).logits, evaluated.logits)
    hook.remove()
    assert call(model).logits is None


def test_unpatch_gives_the_logits_back(folders):
    patch(model := theirs(folders["llama"]))
    unpatch(model)
    model.train()
    with fused_calls() as spy:
        assert call(model).logits is not None
    assert not names(spy)


@pytest.mark.parametrize("name", DENSE)
@pytest.mark.parametrize("hooked", [False, True])
def test_recompute_gives_the_same_bits(folders, name, hooked):
    steps = []
    for config in ({}, RECOMPUTE | {"recompute_num_layers": 1}):
        paddle.seed(0)
        model = from_pretrained(folders[name], "weight_only_int4", 64, **config)
        add_lora(model, 4)
        for key, parameter in model.named_parameters():
            if key.endswith("lora_b"):
                parameter.set_value(0.1 * paddle.randn(parameter.shape))
        if hooked:
            model.model.layers[0].mlp.down_proj.register_forward_pre_hook(lambda *_: None)
        with fused_calls() as spy:
            steps.append(step(model))
    # Gemma has a norm after its MLP, whose gradient needs the MLP's result.
    assert modes(spy)[-1] == ("training" if name == "gemma3_text" else "replay")
    for key in steps[0]:
        np.testing.assert_array_equal(steps[1][key], steps[0][key], key)

"""PaddleFormers' Trainer and `generate`, on a model in int4 with our adapters."""

import shutil

import numpy as np
import paddle
import pytest
from support import DATA, release_data
from support.models import assert_near
from support.tiny_models import (
    DENSE,
    IDS,
    Texts,
    assert_same_state,
    logits,
    train,
    training_arguments,
)

from paddle_ext import add_lora, load_lora, save_lora
from paddle_ext.paddleformers import from_pretrained

RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform"}
RECOMPUTE["recompute_num_layers"] = 1


def adapted(folder, **config):
    paddle.seed(0)
    model = from_pretrained(folder, "weight_only_int4", 64, **config)
    add_lora(model, 4, also_train="model.norm")
    return model


def loss_of(model):
    batch = {key: paddle.to_tensor(ids[None]) for key, ids in Texts()[0].items()}
    return float(model(**batch, return_dict=True).loss)


def size_of(path):
    return sum(each.stat().st_size for each in [path, *path.rglob("*")] if each.is_file())


@pytest.mark.parametrize(
    ("name", "format"),
    [("llama", "flex_checkpoint"), ("ernie4_5", "unified_checkpoint"), ("phi3", "sharding_io")],
)
def test_it_trains_with_recompute_and_resumes(folders, name, format, tmp_path):
    formats = dict.fromkeys(release_data.UNIFIED, format)
    model, calls = adapted(folders[name], **RECOMPUTE), []
    before = loss_of(model)
    model.model.layers[0].input_layernorm.register_forward_pre_hook(lambda *_: calls.append(1))
    train(model, tmp_path / "first", **formats)
    assert len(calls) == 2 * 6 and loss_of(model) < 0.9 * before
    assert all(p.numpy().any() for n, p in model.named_parameters() if n.endswith("lora_b"))
    with paddle.utils.unique_name.guard():  # As in a new process. One format stores such names.
        train(plain := adapted(folders[name]), tmp_path / "plain", **formats)
    assert_same_state(plain, model)
    shutil.rmtree(tmp_path / "plain/checkpoint-6")
    with paddle.utils.unique_name.guard():
        train(resumed := adapted(folders[name], **RECOMPUTE), tmp_path / "plain", True, **formats)
    assert_same_state(resumed, model)

    checkpoint = tmp_path / "first/checkpoint-6"
    save_lora(model, tmp_path / "adapter")  # Adam keeps two more values for each.
    assert size_of(checkpoint) < 3 * size_of(tmp_path / "adapter") + 100_000
    load_lora(loaded := from_pretrained(folders[name], "weight_only_int4", 64), checkpoint)
    np.testing.assert_array_equal(logits(loaded), logits(model))


def test_it_resumes_from_a_checkpoint_of_the_last_release(tmp_path):
    model, saved = release_data.to_train(folder := DATA / "e937768"), folder / "checkpoint-3"
    model.model.embed_tokens.weight.zero_()  # That checkpoint has the whole model.
    train(model, tmp_path, str(saved), **release_data.UNIFIED)
    for name, expected in np.load(folder / "trained.npz").items():
        assert_near(model.state_dict()[name], expected, 0.02)
    with pytest.raises(ValueError, match="If it is a Trainer's checkpoint, resume from it"):
        from_pretrained(saved)


@pytest.mark.parametrize("whole", [False, True])
def test_the_trainers_last_save_can_be_loaded(folders, tmp_path, whole):
    trainer = train(model := adapted(folders["ernie4_5"]), tmp_path, save_strategy="no")
    trainer.save_model(last_fc_to_hf=whole)
    load_lora(loaded := from_pretrained(folders["ernie4_5"], "weight_only_int4", 64), tmp_path)
    np.testing.assert_array_equal(logits(loaded), logits(model))
    if whole:
        np.testing.assert_array_equal(logits(from_pretrained(tmp_path)), logits(model))
    else:
        with pytest.raises(ValueError, match=r"holds only adapters; .* load_lora"):
            from_pretrained(tmp_path)


def test_evaluation_and_the_best_model(folders, tmp_path):
    worst = {"metric_for_best_model": "loss", "greater_is_better": True, "eval_steps": 3}
    worst |= {"load_best_model_at_end": True, "evaluation_strategy": "steps"}
    train(model := adapted(folders["llama"]), tmp_path, **worst, **release_data.UNIFIED)
    load_lora(earlier := adapted(folders["llama"]), tmp_path / "checkpoint-3")
    assert_same_state(model, earlier)


def as_preferences(texts):
    """In each text, the second third is the chosen answer, and the last the rejected one."""
    batch = {key: paddle.to_tensor(np.stack([t[key] for t in texts])) for key in texts[0]}
    return {
        "input_ids": batch["input_ids"],
        "position_ids": paddle.arange(12).expand([len(texts), 12]),
        "response_labels": batch["labels"],
        "response_indexs": paddle.to_tensor([[row, 4, 8, 12] for row in range(len(texts))]),
    }


def test_the_dpo_trainers_reference_is_the_model_without_adapters(folders, tmp_path):
    from paddleformers.cli.train.dpo.dpo_argument import DPOConfig
    from paddleformers.cli.train.dpo.dpo_trainer import DPOTrainer

    model = adapted(folders["llama"])
    model.config.dpo_config = config = DPOConfig(lora=True)
    options = {"args": training_arguments(tmp_path, save_strategy="no"), "train_dataset": Texts()}
    trainer = DPOTrainer(model, as_preferences, dpo_config=config, **options)
    losses, log_metric = [], trainer.log_metric
    trainer.log_metric = lambda **m: (losses.append(float(m["dpo_loss"])), log_metric(**m))
    trainer.train()
    assert losses[0] == pytest.approx(np.log(2), abs=1e-4) and losses[-1] < 0.6


@pytest.mark.parametrize("name", DENSE)
def test_generate_takes_the_likeliest_tokens(folders, name):
    model, prompt = adapted(folders[name]), paddle.to_tensor(IDS[:1, :5])
    model.eval()
    new = model.generate(prompt, max_new_tokens=4)[0]
    assert new.shape == [1, 4]
    scores = model(paddle.concat([prompt, new], 1), return_dict=True).logits
    np.testing.assert_array_equal(scores[0, 4:-1].argmax(-1), new[0])

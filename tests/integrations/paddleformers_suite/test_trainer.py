"""PaddleFormers' Trainer and `generate`, on a model in int4 with our adapters."""

import numpy as np
import paddle
import pytest
from support.tiny_models import DENSE, IDS, VOCABULARY, assert_same_state, logits

from paddle_ext import add_lora
from paddle_ext.paddleformers import from_pretrained

RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform"}
RECOMPUTE["recompute_num_layers"] = 1


class Texts(paddle.io.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        ids = 3 + (index + np.arange(13) * 5) % (VOCABULARY - 3)
        return {"input_ids": ids[:-1], "labels": ids[1:]}


def adapted(folder, **config):
    paddle.seed(0)
    model = from_pretrained(folder, "weight_only_int4", 64, **config)
    add_lora(model, 4, also_train="model.norm")
    return model


def arguments(folder, **options):
    from paddleformers.trainer import TrainingArguments

    return TrainingArguments(
        str(folder),
        device="cpu",
        amp_master_grad=False,
        max_steps=6,
        save_steps=3,
        logging_steps=1,
        learning_rate=1e-2,
        per_device_train_batch_size=4,
        report_to="none",
        **options,
    )


def train(model, folder, resume=None, **options):
    from paddleformers.trainer import Trainer

    trainer = Trainer(model, args=arguments(folder, **options), train_dataset=Texts())
    trainer.train(resume)
    return trainer


def loss_of(model):
    batch = {key: paddle.to_tensor(ids[None]) for key, ids in Texts()[0].items()}
    return float(model(**batch, return_dict=True).loss)


@pytest.mark.parametrize("name", ["llama", "ernie4_5"])
def test_it_trains_with_recompute_and_resumes(folders, name, tmp_path):
    formats = dict.fromkeys(
        ["save_checkpoint_format", "load_checkpoint_format"], "unified_checkpoint"
    )
    model, calls = adapted(folders[name], **RECOMPUTE), []
    before = loss_of(model)
    model.model.layers[0].input_layernorm.register_forward_pre_hook(lambda *_: calls.append(1))
    train(model, tmp_path / "first", **formats)
    assert len(calls) == 2 * 6 and loss_of(model) < 0.9 * before
    assert all(p.numpy().any() for n, p in model.named_parameters() if n.endswith("lora_b"))
    train(plain := adapted(folders[name]), tmp_path / "plain", **formats)
    assert_same_state(plain, model)
    resumed = adapted(folders[name], **RECOMPUTE)
    train(resumed, tmp_path / "second", str(tmp_path / "first/checkpoint-3"), **formats)
    assert_same_state(resumed, model)
    with pytest.raises(ValueError, match="If it is a Trainer's checkpoint, resume from it"):
        from_pretrained(tmp_path / "first/checkpoint-3")


def test_the_trainers_last_save_can_be_loaded(folders, tmp_path):
    trainer = train(model := adapted(folders["ernie4_5"]), tmp_path, save_strategy="no")
    trainer.save_model(last_fc_to_hf=True)
    np.testing.assert_array_equal(logits(from_pretrained(tmp_path)), logits(model))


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
    options = {"args": arguments(tmp_path, save_strategy="no"), "train_dataset": Texts()}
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

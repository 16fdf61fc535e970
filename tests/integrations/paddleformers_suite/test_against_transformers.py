"""A loaded model computes what transformers computes, with each config feature set to matter."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest
from support import skip_without
from support.config_features import FEATURES, GEMMA, config
from support.models import adapt, assert_near
from support.tiny_models import COMMON, DENSE, IDS, VOCABULARY, logits, write

from paddle_ext import merge_lora
from paddle_ext.models.io.hub import local_path
from paddle_ext.paddleformers import from_pretrained, load_tokenizer, save_pretrained

TOKENS = np.where(np.arange(IDS.shape[1]) % 5 == 3, COMMON["pad_token_id"], IDS)
JOBS = {
    f"{case}, keys of {version}": {"config": stated, "as_given": version == 4}
    for case, stated in FEATURES.items()
    for version in (4, 5)
}
JOBS |= {
    f"{name}, tie {tie}, head {head}": {
        "config": config(name, tie_word_embeddings=tie),
        "as_given": True,
        "head": head,
    }
    for name in DENSE
    for tie, head in [(True, "own"), (..., "own"), (True, "copy")]
}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 4}
JOBS["gemma3 with images"] = {
    "config": {
        "model_type": "gemma3",
        "text_config": config("gemma3_text", **GEMMA),
        "vision_config": VISION,
        "mm_tokens_per_image": 4,
    }
}
GENERATING = [*DENSE, "gemma3, two bases", "phi3, partial rotary", "phi3, sliding"]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is 2 + 3?"}]


def ask(folder, ids=TOKENS, **job):
    folder.mkdir()
    (folder / "job.json").write_text(json.dumps({"ids": np.asarray(ids).tolist(), **job}))
    return folder / "model"


def chat_ids():
    tokenizer = load_tokenizer(SMOLLM2)
    text = tokenizer.apply_chat_template(CHAT, tokenize=False, add_generation_prompt=True)
    return tokenizer(text, return_tensors="np")["input_ids"]


def save_merged(name, folder, scratch):
    """The head has an adapter, so that merging unties it."""
    adapt(
        model := from_pretrained(write(name, scratch, num_hidden_layers=3)),
        include=["*", "lm_head"],
        alpha=1,
    )
    merge_lora(model)
    model.save_pretrained(str(folder))
    np.save(folder.with_name("ours.npy"), logits(model, TOKENS))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    skip_without("paddleformers", "torch")
    paddle.set_device("cpu")
    root, scratch = tmp_path_factory.mktemp("jobs"), tmp_path_factory.mktemp("scratch")
    for case, job in JOBS.items():
        ask(root / case, **job, new_tokens=4 * (case.removesuffix(", keys of 5") in GENERATING))
    for name in DENSE:
        save_merged(name, ask(root / f"merged {name}"), scratch / name)
    save_pretrained(from_pretrained(scratch / "llama", "weight_only_int4"), ask(root / "int4"))
    try:
        ask(root / "chat", chat_ids(), new_tokens=20).symlink_to(local_path(SMOLLM2))
    except OSError:
        assert not (root / "chat").exists()
    script = Path(__file__).with_name("with_transformers.py")
    subprocess.run([sys.executable, script, root], check=True)
    return root


@pytest.mark.parametrize("case", JOBS)
def test_the_logits(root, case, tmp_path):
    model, expected = from_pretrained(root / case / "model"), np.load(root / case / "results.npz")
    assert_near(logits(model, TOKENS), expected["logits"])
    assert_near(logits(model, TOKENS[:, :5]), expected["short"])
    if "keys of 5" in case:
        fused = from_pretrained(root / case / "model", attn_implementation="sdpa")
        assert_near(logits(fused, TOKENS), expected["logits"])
    is_own = "keys of 5" in case and "every other" not in case  # On that, their rules raise.
    (type(model).save_pretrained if is_own else save_pretrained)(model, str(tmp_path))
    assert_near(logits(from_pretrained(tmp_path), TOKENS), expected["logits"])


@pytest.mark.parametrize("case", GENERATING)
@pytest.mark.parametrize(("attention", "new"), [("eager", 1), ("sdpa", 1), ("sdpa", 3)])
def test_decoding_with_a_cache(root, case, attention, new):
    folder, ids = root / f"{case}, keys of 5", paddle.to_tensor(TOKENS)
    model = from_pretrained(folder / "model", attn_implementation=attention)
    options = {"use_cache": True, "return_dict": True}
    with paddle.no_grad():
        cache = model(ids[:, :-new], **options).past_key_values
        last = model(ids[:, -new:], past_key_values=cache, **options).logits
    assert_near(last, np.load(folder / "results.npz")["logits"][:, -new:])


@pytest.mark.parametrize("case", GENERATING)
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_generating_for_a_padded_batch(root, case, attention):
    folder, mask = root / f"{case}, keys of 5", np.arange(TOKENS.shape[1]) >= [[0], [3]]
    ids, mask = paddle.to_tensor(TOKENS), paddle.to_tensor(mask.astype("int64"))
    model = from_pretrained(folder / "model", attn_implementation=attention)
    new = model.generate(ids, attention_mask=mask, max_new_tokens=4)[0]
    np.testing.assert_array_equal(new, np.load(folder / "results.npz")["new"])


@pytest.mark.parametrize("name", DENSE)
def test_a_merged_model_that_saves_itself_opens_there_and_here(root, name):
    folder = root / f"merged {name}"
    expected = np.load(folder / "ours.npy")
    assert_near(np.load(folder / "results.npz")["logits"], expected)
    assert_near(logits(from_pretrained(folder / "model"), TOKENS), expected)


def test_a_save_of_theirs_that_drops_a_tensor_raises(folders, tmp_path, monkeypatch):
    model = from_pretrained(folders["llama"])
    rules = type(model)._gen_inv_aoa_config(model.config)["aoa_statements"]
    rules = [rule for rule in rules if "embed_tokens" not in rule]
    lossy = {"aoa_statements": [*rules, "model.embed_tokens.weight -> _"]}
    monkeypatch.setattr(type(model), "_gen_inv_aoa_config", lambda config: lossy)
    with pytest.raises(ValueError, match=r"saved \d+ of the model's \d+ values"):
        model.save_pretrained(str(tmp_path))


def test_other_loaders_fail_on_a_quantized_folder(root):
    from paddleformers.transformers import AutoModelForCausalLM

    assert "no file named" in str(np.load(root / "int4/results.npz")["error"])
    with pytest.raises(OSError, match="no file named"):
        AutoModelForCausalLM.from_pretrained(str(root / "int4/model"), convert_from_hf=True)


def test_a_real_model_on_a_chat(root):
    if not (root / "chat").exists():
        pytest.skip("needs the network, or the model in the hub's cache")
    model, ids, expected = from_pretrained(SMOLLM2), chat_ids(), np.load(root / "chat/results.npz")
    assert model.config.pad_token_id in ids
    assert_near(logits(model, ids), expected["logits"])
    new = model.generate(paddle.to_tensor(ids), max_new_tokens=20)[0]
    np.testing.assert_array_equal(new, expected["new"])


def test_the_pad_tokens_embedding_gets_no_gradient(folders):
    logits(model := from_pretrained(folders["llama"]), TOKENS).sum().backward()
    is_trained = model.get_input_embeddings().weight.grad.numpy().any(1)
    assert set(np.flatnonzero(is_trained)) == set(TOKENS.flat) - {model.config.pad_token_id}


def test_the_stop_tokens_are_loaded_and_saved(tmp_path):
    folder, prompt = write("llama", tmp_path / "model"), paddle.to_tensor(IDS[:1, :5])
    second = int(from_pretrained(folder).generate(prompt, max_new_tokens=6)[0][0, 1])
    stops = {"eos_token_id": [VOCABULARY - 1, second]}
    (folder / "generation_config.json").write_text(json.dumps(stops))
    save_pretrained(from_pretrained(folder), tmp_path / "ours")
    from_pretrained(folder).save_pretrained(str(tmp_path / "own"))
    for name in ("model", "ours", "own"):
        new = from_pretrained(tmp_path / name).generate(prompt, max_new_tokens=6)[0]
        assert new.shape[1] <= 2 and int(new[0, -1]) == second


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 1}, r"has the tensor model\.layers\.1\..* correct the config"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers in .* must be at most 4096"),
        ({"vocab_size": 10**12}, "vocab_size in .* must be at most"),
        ({"rope_scaling": {"rope_type": "new"}}, "rope_type in .* is 'new'"),
        ({"tie_word_embeddings": False}, r"lm_head\.weight"),
    ],
)
@pytest.mark.parametrize("name", DENSE)
def test_a_config_that_does_not_fit_the_file_is_refused(name, changes, message, tmp_path):
    folder = write(name, tmp_path / "model", tie_word_embeddings=True)
    stated = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(stated | changes))
    with pytest.raises(ValueError, match=message):
        from_pretrained(folder)

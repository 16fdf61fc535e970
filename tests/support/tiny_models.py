"""Small checkpoints with Hugging Face's names and layouts, and PaddleFormers' own loader."""

import json

import numpy as np
import paddle
from safetensors.numpy import save_file

from paddle_ext.models.patching.blocks import class_before_patch

HIDDEN, INNER, HEAD, VOCABULARY = 128, 256, 32, 96
COMMON = {"hidden_size": HIDDEN, "intermediate_size": INNER, "vocab_size": VOCABULARY}
COMMON |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": HEAD}
COMMON |= {"num_hidden_layers": 2, "max_position_embeddings": 64, "rms_norm_eps": 1e-5}
COMMON |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "torch_dtype": "float32"}
COMMON |= {"rope_theta": 10000.0, "tie_word_embeddings": False}
MOE = {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 64, "moe_num_shared_experts": 1}
MOE |= {"moe_layer_start_index": 1, "num_nextn_predict_layers": 0, "moe_group": "dummy"}
CONFIGS = {
    "llama": {"architectures": ["LlamaForCausalLM"]},
    "ernie4_5": {"architectures": ["Ernie4_5ForCausalLM"], "tie_word_embeddings": True},
    "phi3": {"architectures": ["Phi3ForCausalLM"], "original_max_position_embeddings": 64},
    "gemma3_text": {"architectures": ["Gemma3ForCausalLM"], "tie_word_embeddings": True},
    "ernie4_5_moe": {"architectures": ["Ernie4_5_MoeForCausalLM"], **MOE},
}
DENSE = list(CONFIGS)[:-1]
IDS = np.random.default_rng(0).integers(3, VOCABULARY, (2, 12))


def _mlp(prefix, inner):
    shapes = {"gate": (inner, HIDDEN), "up": (inner, HIDDEN), "down": (HIDDEN, inner)}
    return {f"{prefix}.{name}_proj.weight": shape for name, shape in shapes.items()}


def _block(config, index):
    name, head = config["model_type"], config["head_dim"]
    sizes = {"qkv": 8} if name == "phi3" else {"q": 4, "k": 2, "v": 2}
    shapes = {f"self_attn.{key}_proj.weight": (n * head, HIDDEN) for key, n in sizes.items()}
    shapes["self_attn.o_proj.weight"] = (HIDDEN, 4 * head)
    norms = ["input", "post_attention"]
    if name == "gemma3_text":
        norms += ["pre_feedforward", "post_feedforward"]
        shapes |= {f"self_attn.{key}_norm.weight": (head,) for key in "qk"}
    shapes |= {f"{key}_layernorm.weight": (HIDDEN,) for key in norms}
    if name == "phi3":
        shapes["mlp.gate_up_proj.weight"] = (2 * INNER, HIDDEN)
        return shapes | {"mlp.down_proj.weight": (HIDDEN, INNER)}
    if name != "ernie4_5_moe" or index == 0:
        return shapes | _mlp("mlp", INNER)
    for expert in ["shared_experts", *(f"experts.{e}" for e in range(4))]:
        shapes |= _mlp(f"mlp.{expert}", config["moe_intermediate_size"])
    return shapes | {
        "mlp.gate.weight": (4, HIDDEN),
        "mlp.moe_statics.e_score_correction_bias": (1, 4),
    }


def write(name, folder, **changes):
    config = COMMON | {"model_type": name} | CONFIGS[name] | changes
    shapes = {
        "model.embed_tokens.weight": (config["vocab_size"], HIDDEN),
        "model.norm.weight": (HIDDEN,),
    }
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (config["vocab_size"], HIDDEN)
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{k}": shape for k, shape in _block(config, index).items()}
    rng, centre = np.random.default_rng(1), 0 if name == "gemma3_text" else 1
    tensors = {
        key: rng.normal(*((centre, 0.2) if len(shape) == 1 else (0, 0.08)), shape).astype("float32")
        for key, shape in shapes.items()
    }
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_tokenizer(folder):
    """Each token is a word, from "w3" up, and a chat's turn ends with the stop token."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    words = [*special.values(), *(f"w{index}" for index in range(3, VOCABULARY))]
    tokenizer = Tokenizer(models.WordLevel({w: i for i, w in enumerate(words)}, "w3"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(list(special.values()))
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{% for m in messages %}<s> {{ m.content }} </s> {% endfor %}"
    template += "{% if add_generation_prompt %}<s> {% endif %}"
    config = special | {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


class Texts(paddle.io.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        ids = 3 + (index + np.arange(13) * 5) % (VOCABULARY - 3)
        return {"input_ids": ids[:-1], "labels": ids[1:]}


def training_arguments(folder, **options):
    from paddleformers.trainer import TrainingArguments

    steps = {"max_steps": 6, "save_steps": 3, "logging_steps": 1, "learning_rate": 1e-2}
    settings = steps | {"per_device_train_batch_size": 4, "report_to": "none"}
    return TrainingArguments(str(folder), **settings | options)


def train(model, folder, resume=None, **options):
    from paddleformers.trainer import Trainer

    data = {"train_dataset": Texts(), "eval_dataset": Texts()}
    trainer = Trainer(model, args=training_arguments(folder, **options), **data)
    trainer.train(resume)
    return trainer


def theirs(folder):
    """The model in PaddleFormers' own layers, by its own loader."""
    from paddleformers.transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(str(folder))
    config.fuse_rms_norm = False  # That kernel is for GPUs.
    return AutoModelForCausalLM.from_pretrained(
        str(folder), config=config, dtype="float32", convert_from_hf=True
    )


def _route_in_plain_ops(block, x):
    """For a model that is not patched, as ERNIE's routing kernels are for GPUs."""
    scores = paddle.nn.functional.softmax(x @ block.gate.weight)
    ranked = scores + block.moe_statics.e_score_correction_bias[0]
    scores = scores * (ranked >= ranked.topk(MOE["moe_k"])[0][..., -1:]).astype(scores.dtype)
    scores, out = scores / scores.sum(-1, keepdim=True), block.shared_experts(x)
    for index, expert in enumerate(block.experts):
        out = out + expert(x) * scores[..., index, None]
    return out, None, None, None


def logits(model, ids=IDS):
    for layer in model.sublayers():
        if type(layer).__name__ == "Ernie4_5_MoeSparseMoeBlock" and not class_before_patch(layer):
            type(layer).forward = _route_in_plain_ops
    model.eval()
    return model(paddle.to_tensor(ids), return_dict=True).logits


def gradients(model):
    model.clear_gradients()
    out = logits(model)
    out.backward(paddle.to_tensor(np.random.default_rng(2).normal(size=out.shape), "float32"))
    return {n: p.grad.numpy() for n, p in model.named_parameters() if p.grad is not None}


def assert_same_state(model, other):
    found, expected = model.state_dict(), other.state_dict()
    assert found.keys() == expected.keys()
    for name, tensor in found.items():
        assert tensor.dtype == expected[name].dtype, name
        np.testing.assert_array_equal(tensor.numpy(), expected[name].numpy(), name)

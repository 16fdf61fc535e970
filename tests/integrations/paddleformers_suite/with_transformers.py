"""transformers' side of the tests. It runs in a process of its own, without Paddle.

For each folder in the given one, it reads job.json. If that has a `config`, it makes a random model
and saves it in `model`. It then loads `model`, and saves what that computes, or why it cannot.
"""

# ruff: noqa: E402
import json
import sys
from pathlib import Path

# A dependency of PaddleFormers has a module of this name, on which transformers would fail.
sys.modules["torchcodec"] = None

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file


def make(folder, config, as_given=False, head=None):
    """transformers 5 saves a config in its own keys. `as_given` keeps those of older ones."""
    torch.manual_seed(0)
    settings = transformers.AutoConfig.for_model(**json.loads(json.dumps(config)))
    has_images = "text_config" in config
    auto = "AutoModelForImageTextToText" if has_images else "AutoModelForCausalLM"
    model = getattr(transformers, auto).from_config(settings, dtype=torch.float32)
    for name, parameter in model.named_parameters():
        parameter.data.normal_(float("norm" in name and "gemma" not in config["model_type"]), 0.1)
    model.save_pretrained(folder)
    if as_given:
        (folder / "config.json").write_text(json.dumps(config))
    if head:
        tensors = load_file(folder / "model.safetensors")
        table = tensors["model.embed_tokens.weight"]
        tensors["lm_head.weight"] = table.clone() if head == "copy" else table.flip(0)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@torch.no_grad()
def compute(folder, ids, new_tokens):
    """In generating, each row has three more tokens of padding on its left than the one before."""
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options).eval()
    ids = torch.tensor(ids)
    # The short one comes first, as a dynamic rotary embedding remembers the longest sequence.
    found = {"short": model(ids[:, :5]).logits, "logits": model(ids).logits}
    if new_tokens:
        mask = (torch.arange(ids.shape[1]) >= 3 * torch.arange(len(ids))[:, None]).long()
        out = model.generate(ids, attention_mask=mask, max_new_tokens=new_tokens)
        found["new"] = out[:, ids.shape[1] :]
    return {name: tensor.numpy() for name, tensor in found.items()}


if __name__ == "__main__":
    for each in Path(sys.argv[1]).iterdir():
        job = json.loads((each / "job.json").read_text())
        ids, new_tokens = job.pop("ids"), job.pop("new_tokens", 0)
        if job:
            make(each / "model", **job)
        try:
            np.savez(each / "results.npz", **compute(each / "model", ids, new_tokens))
        except OSError as error:
            np.savez(each / "results.npz", error=str(error))

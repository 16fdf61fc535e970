"""PEFT's side of test_adapters_elsewhere.py. It runs in a process of its own, without Paddle.

For each model in the given folder, it makes an adapter, loads ours, and saves the logits of both.
"""

# ruff: noqa: E402
import sys
from pathlib import Path

# A dependency of PaddleFormers has a module of this name, on which transformers would fail.
sys.modules["torchcodec"] = None

import numpy as np
import peft
import torch
from transformers import AutoModelForCausalLM


def logits(model, folder):
    with torch.no_grad():
        return model.eval()(torch.from_numpy(np.load(folder / "ids.npy"))).logits.numpy()


def main(folder):
    def base():
        return AutoModelForCausalLM.from_pretrained(folder / "model", dtype=torch.float32)

    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=4,
        lora_alpha=3,
        use_rslora=True,
        target_modules=["q_proj", "v_proj", "qkv_proj", "up_proj", "gate_up_proj", "down_proj"],
        rank_pattern={"v_proj": 6, "layers.1.mlp.down_proj": 2},
        alpha_pattern={"q_proj": 5},
        modules_to_save=["lm_head", "input_layernorm", "k_proj"],
    )
    model = peft.get_peft_model(base(), config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder / "theirs")
    np.save(folder / "theirs.npy", logits(model, folder))
    np.save(
        folder / "ours.npy", logits(peft.PeftModel.from_pretrained(base(), folder / "ours"), folder)
    )


if __name__ == "__main__":
    for each in Path(sys.argv[1]).iterdir():
        main(each)

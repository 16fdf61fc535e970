"""PEFT's side of test_experts.py. It runs in a process of its own, without Paddle.

It loads our adapter, and saves the logits and the gradients that `dy.npy` gives. Then it makes an
adapter on the stacked experts, and saves that with its logits.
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


def main(folder):
    def base():
        options = {"dtype": torch.float32, "experts_implementation": "eager"}
        return AutoModelForCausalLM.from_pretrained(folder / "model", **options).eval()

    ids = torch.from_numpy(np.load(folder / "ids.npy"))
    model = peft.PeftModel.from_pretrained(base(), folder / "ours", is_trainable=True).eval()
    logits = model(ids).logits
    logits.backward(torch.from_numpy(np.load(folder / "dy.npy")).float())
    grads = {name: p.grad.numpy() for name, p in model.named_parameters() if p.grad is not None}
    np.savez(folder / "ours.npz", logits=logits.detach().numpy(), **grads)

    torch.manual_seed(0)
    stacks = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    options = {"rank_pattern": {"experts.down_proj": 2}, "target_modules": ["o_proj"]}
    model = peft.get_peft_model(base(), peft.LoraConfig(r=4, lora_alpha=6, **stacks, **options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder / "theirs")
    np.save(folder / "theirs.npy", model.eval()(ids).logits.detach().numpy())


if __name__ == "__main__":
    main(Path(sys.argv[1]))

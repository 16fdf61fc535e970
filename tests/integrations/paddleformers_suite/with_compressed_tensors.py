"""transformers' side of test_compressed_tensors.py. It runs in a process of its own.

For each folder in the given one, it loads `model`, with its adapter if it has one, and saves the
logits for ids.npy.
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
from compressed_tensors.compressors import PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationConfig
from compressed_tensors.utils.match import is_match
from safetensors.torch import load_file, save_file


def decompressed(folder):
    """transformers 5.3 stacks the experts, and cannot fill a stack from packed tensors."""
    config = json.loads((folder / "config.json").read_text())
    schemes = QuantizationConfig(**config.pop("quantization_config")).config_groups.values()
    tensors = load_file(folder / "model.safetensors")
    for name in [key.removesuffix("weight_packed") for key in tensors if "weight_packed" in key]:
        (scheme,) = (
            each for each in schemes if is_match(name[:-1], torch.nn.Linear(1, 1), each.targets)
        )
        keys = PackedQuantizationCompressor.compression_param_names(scheme)
        layer = {key: tensors.pop(name + key) for key in keys}
        layer["weight_scale"] = layer["weight_scale"].float()
        tensors[f"{name}weight"] = PackedQuantizationCompressor.decompress(layer, scheme)["weight"]
    (target := folder.with_name("float")).mkdir()
    save_file({k: t.contiguous() for k, t in tensors.items()}, target / "model.safetensors")
    (target / "config.json").write_text(json.dumps(config))
    return target


@torch.no_grad()
def logits(folder, ids):
    has_experts = "moe_k" in (folder / "config.json").read_text()
    is_old = transformers.__version__.startswith("5.3.")
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        decompressed(folder) if has_experts and is_old else folder,
        dtype=torch.float32,
        attn_implementation="eager",
        output_loading_info=True,
    )
    assert not any(report.values()), report
    out = model.eval()(ids)  # The first call decompresses the weights.
    if (folder / "adapter").exists():
        import peft

        out = peft.PeftModel.from_pretrained(model, folder / "adapter").eval()(ids)
    return out.logits.numpy()


if __name__ == "__main__":
    for each in Path(sys.argv[1]).iterdir():
        try:
            found = logits(each / "model", torch.from_numpy(np.load(each / "ids.npy")))
        except Exception as error:
            found = repr(error)
        np.save(each / "theirs.npy", found)

"""Writes tests/data/published, with the code of the libraries whose formats we read.

    pip install torch auto-round==0.16.1 compressed-tensors==0.21.0
    pip install --no-deps autoawq==0.2.7.post3
    python tests/published_data.py

Each folder is a checkpoint of test_published.py's model. `expected.npz` has each quantized layer's
[K, N] as the library's own code decodes it. auto-round and AutoAWQ pack the tensors, and their
configs are written here. compressed-tensors writes its config too.
"""

import importlib.util
import json
import sys
import types
from pathlib import Path

import numpy as np
import torch
from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp
from compressed_tensors.compressors import ModelCompressor, PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import save_file

HOME = Path(__file__).parents[1] / "data/published"
QUANTIZED = ("up", "down")


class Model(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = torch.nn.Linear(width, 32), torch.nn.Linear(32, 32, bias=False)
        self.head = torch.nn.Linear(32, 32, bias=False)


def rounded(weight, bits, size, symmetric):
    """Scales and zeros of shape [N, groups], and the weight on their grid."""
    top, groups = 2**bits - 1, weight.float().split(size if size > 0 else weight.shape[1], 1)
    low, high = (torch.stack([f(g, 1) for g in groups], 1) for f in (torch.amin, torch.amax))
    if symmetric:
        high = torch.maximum(high, -low)
        low = -high
    scales = ((high - low) / top).half().float()
    zeros = torch.full_like(scales, 2 ** (bits - 1)) if symmetric else (-low / scales).round()
    parts = [
        ((group / s[:, None] + z[:, None]).round().clamp(0, top) - z[:, None]) * s[:, None]
        for group, s, z in zip(groups, scales.T, zeros.T, strict=True)
    ]
    return scales, zeros, torch.cat(parts, 1)


def gptq(model, bits, size, symmetric, version=1, act_order=False):
    expected, module = {}, qlinear_torch_zp if version == 1 else qlinear_torch
    for name in QUANTIZED:
        linear = getattr(model, name)
        n, k = linear.weight.shape
        order = torch.randperm(k) if act_order else torch.arange(k)
        scales, zeros, linear.weight.data = rounded(linear.weight[:, order], bits, size, symmetric)
        layer = module.QuantLinear(bits, size, k, n, linear.bias is not None, g_idx=True)
        layer.device = "cpu"
        layer.pack(linear, scales, zeros, None, "cpu")
        if act_order:  # The packer takes rows in the order of their groups, and the file does not.
            groups = layer.g_idx[order.argsort()]
            weight = linear.weight.data[:, order.argsort()]
            linear.weight.data, each = weight, module.QuantLinear(bits, 1, k, n, False)
            each.device = "cpu"
            each.pack(linear, scales[:, groups], zeros[:, groups], None, "cpu")
            layer.qweight, layer.g_idx = each.qweight, groups
        bias, layer.bias = layer.bias, None
        expected[name] = layer(torch.eye(k))
        layer.bias = bias
        setattr(model, name, layer)
    config = {"quant_method": "gptq", "bits": bits, "group_size": size, "sym": symmetric}
    layout = "gptq" if version == 1 else "gptq_v2"
    return expected, config | {"desc_act": act_order, "checkpoint_format": layout}


def awq(model, size):
    """The package's `__init__` imports every model that it knows, so it is passed over."""
    if "awq" not in sys.modules:
        home = Path(importlib.util.find_spec("awq").origin).parent
        for name in ("awq", "awq.modules", "awq.modules.linear"):
            sys.modules[name] = types.ModuleType(name)
            sys.modules[name].__path__ = [str(home.joinpath(*name.split(".")[1:]))]
    gemm, expected = importlib.import_module("awq.modules.linear.gemm"), {}
    for name in QUANTIZED:
        linear = getattr(model, name)
        group = min(size, linear.in_features)
        scales, zeros, linear.weight.data = rounded(linear.weight, 4, group, False)
        layer = gemm.WQLinear_GEMM.from_linear(linear, 4, group, False, scales.T, zeros.T)
        expected[name] = gemm.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, 4, group)
        setattr(model, name, layer)
    config = {"quant_method": "awq", "bits": 4, "group_size": size}
    return expected, config | {"zero_point": True, "version": "gemm"}


def compressed(model, bits, size, symmetric, dtype):
    model.to(dtype)
    scheme = {"num_bits": bits, "symmetric": symmetric, "strategy": "channel"}
    grouped = scheme | {"strategy": "group", "group_size": size} if size > 0 else scheme
    groups = {"wide": {"targets": ["up"], "weights": grouped}}
    groups["narrow"] = {"targets": ["down"], "weights": scheme}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["head"]))
    for name in QUANTIZED:
        layer = getattr(model, name)
        parts = layer.weight.view(*layer.weight_scale.shape, -1)
        found = calculate_qparams(parts.amin(2), parts.amax(2), layer.quantization_scheme.weights)
        layer.weight_scale.copy_(found[0])
        layer.weight_zero_point.copy_(found[1])
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    compressor.compress_model(model)
    expected = {}
    for name in QUANTIZED:
        layer = getattr(model, name)
        state = PackedQuantizationCompressor.decompress(
            layer.state_dict(), layer.quantization_scheme
        )
        expected[name] = state["weight"].T
    return expected, compressor


CASES = {
    "gptq_4bit_symmetric": (256, gptq, 4, 128, True),
    "gptq_4bit_act_order": (192, gptq, 4, 64, False, 1, True),
    "gptq_8bit_short_group": (160, gptq, 8, 128, False),
    "gptq_v2_4bit_groups_of_256": (512, gptq, 4, 256, False, 2),
    "gptq_v2_8bit_symmetric_act_order": (256, gptq, 8, 128, True, 2, True),
    "gptq_v2_4bit_channel": (96, gptq, 4, -1, False, 2),
    "awq_4bit": (256, awq, 128),
    "awq_4bit_groups_of_32": (64, awq, 32),
    "compressed_4bit_symmetric_groups_of_32": (96, compressed, 4, 32, True, torch.bfloat16),
    "compressed_4bit_symmetric": (256, compressed, 4, 128, True, torch.bfloat16),
    "compressed_4bit": (128, compressed, 4, 64, False, torch.float16),
    "compressed_8bit_channel": (70, compressed, 8, -1, False, torch.bfloat16),
    "refused_gptq_3bit": (64, gptq, 3, 64, True),
}


@torch.no_grad()
def main():
    results = {}
    for case, (width, write, *options) in CASES.items():
        torch.manual_seed(0)
        model, folder = Model(width).half(), HOME / case
        expected, config = write(model, *options)
        folder.mkdir(parents=True, exist_ok=True)
        is_dict = isinstance(config, dict)
        text = json.dumps({"quantization_config": config} if is_dict else {}, indent=2)
        (folder / "config.json").write_text(text + "\n")
        if not is_dict:
            config.update_config(str(folder))
        state = {name: tensor.contiguous() for name, tensor in model.state_dict().items()}
        save_file(state, folder / "model.safetensors", {"format": "pt"})
        if not case.startswith("refused"):
            results |= {f"{case}.{name}": w.float().numpy() for name, w in expected.items()}
    np.savez_compressed(HOME / "expected.npz", **results)


if __name__ == "__main__":
    main()

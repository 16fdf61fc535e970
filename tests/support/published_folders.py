"""Turns a small model's folder into a GPTQ, AWQ or compressed-tensors one."""

import json

import numpy as np
from safetensors.numpy import load_file, save_file


def as_words(fields, order=range(8)):
    """Eight 4-bit fields of the last axis in each int32."""
    fields = fields.reshape(*fields.shape[:-1], -1, 8)[..., list(order)].astype("uint32")
    return np.ascontiguousarray(
        (fields << np.arange(0, 32, 4, dtype="uint32")).sum(-1, "uint32")
    ).view("int32")


def publish(source, folder, method, order_of=np.arange):
    """Writes a published folder of random codes, and beside it the same weights in float."""
    rng, packed, floats = np.random.default_rng(3), {}, load_file(source / "model.safetensors")
    for key, weight in dict(floats).items():
        if not key.endswith("proj.weight"):
            packed[key] = weight
            continue
        (n, k), name = weight.shape, key.removesuffix(".weight")
        codes, zeros = rng.integers(0, 16, (k, n)), rng.integers(6, 10, (k // 64, n))
        zeros[:] = 8 if name.endswith("k_proj") else zeros
        scales = (2.0 ** rng.integers(-7, -5, zeros.shape)).astype("float16")
        groups = order_of(k) // 64
        floats[key] = ((codes - zeros[groups]) * scales[groups]).T.astype("float32", order="C")
        if method == "gptq":
            tensors = {"qweight": as_words(codes.T).T.copy(), "qzeros": as_words(zeros - 1)}
            tensors |= {"g_idx": groups.astype("int32"), "bias": np.zeros(n, "float16")}
        elif method == "compressed-tensors":
            tensors = {"weight_packed": as_words(codes.T), "weight_scale": scales.T.copy()}
            tensors |= {"weight_zero_point": as_words(zeros).T.copy()}
            tensors |= {"weight_shape": np.array([n, k])}
        else:
            order = [0, 2, 4, 6, 1, 3, 5, 7]
            tensors = {"qweight": as_words(codes, order), "qzeros": as_words(zeros, order)}
        tensors |= {} if "weight_scale" in tensors else {"scales": scales}
        packed |= {f"{name}.{key}": array for key, array in tensors.items()}
    config = json.loads((source / "config.json").read_text())
    described = {"quant_method": method, "bits": 4, "group_size": 64, "sym": False}
    described |= {"checkpoint_format": "gptq"} if method == "gptq" else {}
    if method == "compressed-tensors":
        weights = {"num_bits": 4, "group_size": 64, "strategy": "group", "symmetric": False}
        group = {"targets": ["Linear"], "weights": weights | {"type": "int"}}
        described = {"quant_method": method, "format": "pack-quantized", "ignore": ["lm_head"]}
        described["config_groups"] = {"group_0": group}
    for path, tensors, more in [
        (folder / method, packed, {"quantization_config": described}),
        (folder / "float", floats, {}),
    ]:
        path.mkdir()
        save_file(tensors, path / "model.safetensors", {"format": "pt"})
        (path / "config.json").write_text(json.dumps(config | more))

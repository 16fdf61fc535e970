"""A model's folder as FastDeploy's ERNIE-4.5 reads and computes it, in float64.

Each tensor is taken by the key and in the shape that the server's source asks for, and none may be
left over. Each rank computes its part from its own file, and the parts are added.
"""

import json

import numpy as np

from paddle_ext import fastdeploy, quant
from paddle_ext._runtime.arrays import to_array, to_tensor
from paddle_ext.checkpoint import Checkpoint


class Rank:
    def __init__(self, folder, half):
        file, self.half = Checkpoint(folder / "model.safetensors"), half
        assert file.metadata["format"] == "np"
        self.left = {name: file.read(name) for name in file.specs}

    def pop(self, key, shape, dtype=None):
        array = self.left.pop(key)
        assert (list(array.shape), array.dtype.name) == (shape, dtype or self.half), key
        return array

    def floats(self, *spec):
        return self.pop(*spec).astype("float64")

    def matrix(self, name, k, n, method="wint8"):
        if method == "wint2":
            specs = {"quant_weight": ([k // 4, n], "uint8")}
            specs |= {"weight_scale": ([-(-k // 128), n], "uint8"), "code_scale": ([n], "float32")}
            specs |= {"code_zp": ([n], "float32"), "super_scales": ([n],)}
        else:
            specs = {
                "quant_weight": ([n * int(method[-1]) // 8, k], "int8"),
                "weight_scale": ([n],),
            }
        tensors = [to_tensor(self.pop(f"{name}.{key}", *s), "cpu") for key, s in specs.items()]
        if method == "wint2":
            weight = fastdeploy.unshuffle_rows(fastdeploy.winx_unzip(*tensors, "weight_only_int2"))
        else:
            weight = quant.weight_dequantize(*tensors, f"weight_only_int{method[-1]}")
        return to_array(weight).astype("float64")

    def mlp(self, name, x, inner, method="wint8"):
        both = x @ self.matrix(f"{name}.up_gate_proj", x.shape[-1], 2 * inner, method)
        gate, up = np.split(both, 2, -1)
        down = self.matrix(f"{name}.down_proj", inner, x.shape[-1], method)
        return (gate / (1 + np.exp(-gate)) * up) @ down


def softmax(x):
    return (exps := np.exp(x - x.max(-1, keepdims=True))) / exps.sum(-1, keepdims=True)


class Server:
    def __init__(self, folder):
        self.config = config = json.loads((folder / "config.json").read_text())
        assert not config.keys() & {"torch_dtype", "transformers_version"}
        assert config["architectures"][0] in ("Ernie4_5_ForCausalLM", "Ernie4_5_MoeForCausalLM")
        described = config["quantization_config"]
        assert (described["quantization"], described["is_quantized"]) == ("wint2", True)
        self.wide = described["moe_quant_config"]["moe_w4_quant_config"]
        self.ranks = [Rank(f, config["dtype"]) for f in sorted(folder.glob("rank*")) or [folder]]

    def share(self, key):
        return self.config[key] // len(self.ranks)

    def norm(self, name, x):
        first, *others = (rank.floats(f"{name}.weight", [x.shape[-1]]) for rank in self.ranks)
        assert all(np.array_equal(first, other) for other in others)
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + self.config["rms_norm_eps"]) * first

    def attention(self, rank, name, x):
        (length, hidden), size = x.shape, self.config["head_dim"]
        heads, shared = self.share("num_attention_heads"), self.share("num_key_value_heads") or 1
        qkv = x @ rank.matrix(f"{name}.qkv_proj", hidden, (heads + 2 * shared) * size)
        q, k, v = np.split(qkv.reshape(length, -1, size).swapaxes(0, 1), [heads, heads + shared])
        angles = np.outer(range(length), self.config["rope_theta"] ** -(np.r_[:size:2] / size))
        q, k = ((t.copy().view(complex) * np.exp(1j * angles)).view(float) for t in (q, k))
        k, v = (t.repeat(heads // shared, 0) for t in (k, v))
        scores = np.where(np.tri(length), q @ k.swapaxes(1, 2) / size**0.5, -np.inf)
        out = (softmax(scores) @ v).swapaxes(0, 1).reshape(length, -1)
        return out @ rank.matrix(f"{name}.o_proj", heads * size, hidden)

    def mlp(self, rank, name, x, index):
        config, count = self.config, self.config.get("moe_num_experts")
        if not count or index < config["moe_layer_start_index"]:
            return rank.mlp(name, x, self.share("intermediate_size"))
        assert config["moe_use_aux_free"]
        scores = softmax(x @ rank.floats(f"{name}.gate.weight", [x.shape[-1], count], "float32"))
        bias = rank.floats(f"{name}.moe_statics.e_score_correction_bias", [1, count], "float32")
        scores *= scores + bias >= np.sort(scores + bias)[:, -config["moe_k"], None]
        scores /= scores.sum(-1, keepdims=True)
        inner = self.share("moe_intermediate_size")
        method = self.wide["quant_type"] if index <= self.wide["quant_end_layer"] else "wint2"
        out = rank.mlp(f"{name}.shared_experts", x, inner * config["moe_num_shared_experts"])
        for e in range(count):
            out += scores[:, e, None] * rank.mlp(f"{name}.experts.{e}", x, inner, method)
        return out

    def logits(self, ids):
        shape, ranks = [self.share("vocab_size"), self.config["hidden_size"]], self.ranks
        table = np.vstack([rank.floats("ernie.embed_tokens.weight", shape) for rank in ranks])
        x = table[ids]
        for index in range(self.config["num_hidden_layers"]):
            name = f"ernie.layers.{index}"
            normed = self.norm(f"{name}.input_layernorm", x)
            x = x + sum(self.attention(rank, f"{name}.self_attn", normed) for rank in ranks)
            normed = self.norm(f"{name}.post_attention_layernorm", x)
            x = x + sum(self.mlp(rank, f"{name}.mlp", normed, index) for rank in ranks)
        head = table.T
        if not self.config["tie_word_embeddings"]:
            head = np.hstack([rank.floats("lm_head.weight", shape[::-1]) for rank in ranks])
        out = self.norm("ernie.norm", x) @ head
        assert not any(rank.left for rank in ranks)
        return out

"""A Llama-style language model in plain Paddle, with Hugging Face's layer names."""

from __future__ import annotations

import json
from pathlib import Path
from types import SimpleNamespace as Config

import numpy as np
import paddle
from paddle import Tensor, nn

from paddle_ext.checkpoint import Checkpoint

Cache = dict[nn.Layer, tuple[Tensor, Tensor]]
"""Each attention layer's keys and values, for the tokens so far."""


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, nn.initializer.Constant(), bias_attr=False)


class RMSNorm(nn.Layer):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.weight, self.eps = self.create_parameter([config.hidden_size]), config.rms_norm_eps

    def forward(self, x: Tensor) -> Tensor:
        return x * paddle.rsqrt(x.square().mean(-1, keepdim=True) + self.eps) * self.weight


class Attention(nn.Layer):
    def __init__(self, config: Config) -> None:
        super().__init__()
        width, self.groups = config.hidden_size, config.num_key_value_heads
        self.head_size = width // config.num_attention_heads
        self.q_proj, self.o_proj = linear(width, width), linear(width, width)
        self.k_proj, self.v_proj = (linear(width, self.groups * self.head_size) for _ in "kv")

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor, cache: Cache) -> Tensor:
        def heads(y: Tensor) -> Tensor:  # [groups, heads of a group, tokens, head_size]
            return y.reshape([len(x), self.groups, -1, self.head_size]).transpose([1, 2, 0, 3])

        def rotate(y: Tensor) -> Tensor:
            low, high = y.chunk(2, -1)
            return y * cos + paddle.concat([-high, low], -1) * sin

        q, k, v = (
            rotate(heads(self.q_proj(x))),
            rotate(heads(self.k_proj(x))),
            heads(self.v_proj(x)),
        )
        if self in cache:
            k, v = (paddle.concat(pair, 2) for pair in zip(cache[self], (k, v), strict=True))
        cache[self] = k, v
        scores = paddle.matmul(q, k, transpose_y=True) * self.head_size**-0.5 + mask
        return self.o_proj((nn.functional.softmax(scores) @ v).transpose([2, 0, 1, 3]).flatten(1))


class Mlp(nn.Layer):
    def __init__(self, config: Config) -> None:
        super().__init__()
        width, inner = config.hidden_size, config.intermediate_size
        self.gate_proj, self.up_proj = linear(width, inner), linear(width, inner)
        self.down_proj = linear(inner, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(nn.functional.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Layer):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.input_layernorm, self.self_attn = RMSNorm(config), Attention(config)
        self.post_attention_layernorm, self.mlp = RMSNorm(config), Mlp(config)

    def forward(self, x: Tensor, *positions: Tensor, cache: Cache) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), *positions, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(nn.Layer):
    """Maps one sequence of token ids to logits, in float32. The head is the embedding table."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, self.model = config, nn.Layer()
        self.model.embed_tokens = nn.Embedding(
            config.vocab_size, config.hidden_size, weight_attr=nn.initializer.Constant()
        )
        self.model.layers = nn.LayerList([Block(config) for _ in range(config.num_hidden_layers)])
        self.model.norm = RMSNorm(config)

    def forward(self, ids: Tensor, cache: Cache | None = None) -> Tensor:
        """With a `cache`, which it extends, the ids follow the tokens that the cache holds."""
        cache = {} if cache is None else cache
        start = next(iter(cache.values()))[0].shape[2] if cache else 0
        end, half = (
            start + len(ids),
            self.config.hidden_size // self.config.num_attention_heads // 2,
        )
        angles = np.outer(
            range(start, end), np.tile(self.config.rope_theta ** (-np.arange(half) / half), 2)
        )
        mask = np.triu(np.full((len(ids), end), -np.inf), start + 1)
        positions = [paddle.to_tensor(a, "float32") for a in (np.cos(angles), np.sin(angles), mask)]
        x = self.model.embed_tokens(ids)
        for block in self.model.layers:
            x = block(x, *positions, cache=cache)
        return paddle.matmul(self.model.norm(x), self.model.embed_tokens.weight, transpose_y=True)


def load(folder: Path) -> Llama:
    config = json.loads((folder / "config.json").read_bytes())
    needed = {"model_type": "llama", "tie_word_embeddings": True, "rope_scaling": None}
    for key, value in needed.items():
        if config.get(key) != value:
            raise ValueError(
                f"{folder} has {key} {config.get(key)!r}; this example needs {value!r}"
            )
    model, file = Llama(Config(**config)), Checkpoint(folder)
    state = model.state_dict()
    if extra := file.specs.keys() - state.keys() - {"lm_head.weight"}:
        raise ValueError(f"{folder} has the tensor {min(extra)}, which this example's model lacks")
    for name, parameter in state.items():
        array = file.read(name).T if name.endswith("_proj.weight") else file.read(name)
        parameter.set_value(np.ascontiguousarray(array, "float32"))
    return model

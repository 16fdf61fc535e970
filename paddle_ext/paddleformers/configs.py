"""Reads a model's config.json as transformers does, into a config of PaddleFormers."""

from __future__ import annotations

import copy
import re
from pathlib import Path
from typing import Any

import paddle

from paddle_ext._runtime import compat
from paddle_ext.checkpoint import read_json
from paddle_ext.paddleformers.rotary import FULL, ROPE_TYPES, SLIDING, Rope, ropes_of
from paddle_ext.paddleformers.sources import Source

_DTYPES = ("float32", "bfloat16", "float16")
_ERNIE = {"rope_theta": 5e5, "rms_norm_eps": 1e-5, "max_position_embeddings": 131072}
_ERNIE |= {"vocab_size": 103424}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"pad_token_id": None, "rope_theta": 1e4, "max_position_embeddings": 2048},
    "phi3": {
        "rope_theta": 1e4,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
    },
    "gemma3_text": {
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "max_position_embeddings": 131072,
    },
    "ernie4_5": {**_ERNIE, "num_attention_heads": 16, "num_key_value_heads": 2},
    "ernie4_5_moe": {**_ERNIE, "num_attention_heads": 20, "num_key_value_heads": 4, "moe_k": 6},
}
"""The model types that are checked against transformers, each with its defaults there, where
PaddleFormers has others or where the rotary embedding needs them."""

_MAX_COUNT, _MAX_EXPERTS, _MAX_SIZE = 1 << 12, 1 << 16, 1 << 22


def _check_limits(stated: dict[str, Any], path: Path) -> None:
    """A config takes time and memory in step with these numbers, before any tensor is read."""
    counts = {"layers": 1, "experts": 1}
    for key, value in stated.items():
        if type(value) is dict and key.endswith("_config"):
            _check_limits(value, path)
        counted = re.search(r"(?:^|_)n(?:um)?_.*(layers|experts|labels)$", key)
        if isinstance(value, int | float) and (counted or re.search(r"_(size|dim|heads)$", key)):
            if value > (limit := _MAX_COUNT if counted else _MAX_SIZE):
                raise ValueError(f"{key} in {path} is {value}; it must be at most {limit}")
            if counted:
                counts[counted[1]] = max(counts.get(counted[1], 1), int(value))
    if counts["layers"] * counts["experts"] > _MAX_EXPERTS:
        raise ValueError(
            f"{path} has {counts['layers']} layers of {counts['experts']} experts; "
            f"it must have at most {_MAX_EXPERTS} experts in all"
        )


def read_stated(path: Path, wants_language_model: bool) -> dict[str, Any]:
    """Of a model that also takes images, the config of its language model."""
    _check_limits(stated := read_json(path), path)
    text = stated.get("text_config")
    if wants_language_model and type(text) is dict and text.get("model_type") in FAMILIES:
        shared = ("dtype", "torch_dtype", "eos_token_id", "tie_word_embeddings")
        stated = {key: stated[key] for key in shared if key in stated} | text
        family = text["model_type"].removesuffix("_text").title()
        stated["architectures"] = [f"{family}ForCausalLM"]
    stated.pop("quantization_config", None)  # Our layers describe themselves.
    return stated


def _follow_tensors(config: Any, stated: dict[str, Any], source: Source) -> None:
    """Sets what transformers decides by the tensors, or PaddleFormers by another key."""
    if source.has_own_head():
        config.tie_word_embeddings = False
    elif config.model_type == "llama" and "tie_word_embeddings" not in stated:
        config.tie_word_embeddings = source.is_ours and "lm_head.weight" not in source.shapes
    if config.get("use_bias"):
        config.mlp_bias = any(re.search(r"\.mlp\..*proj(\.base)?\.bias$", n) for n in source.shapes)
        config.lm_head_bias = any(re.fullmatch(r"lm_head(\.base)?\.bias", n) for n in source.shapes)
    if config.model_type == "ernie4_5_moe" and not source.is_converted:
        config.num_nextn_predict_layers = 0  # They are for training on several tokens at once.


def refuse_what_is_lacking(config: Any, ropes: dict[str, Rope], path: Path) -> None:
    """PaddleFormers would pass over each of these settings."""
    for kind in (rope["rope_type"] for rope in ropes.values()):
        if kind not in ROPE_TYPES:
            raise ValueError(f"rope_type in {path} is {kind!r:.60}; it must be in {ROPE_TYPES}")
    lacked = {
        "use_bidirectional_attention": True,
        "fuse_swiglu": config.get("hidden_activation", config.get("hidden_act", "silu")) != "silu",
    }
    for key in (key for key, is_lacked in lacked.items() if is_lacked and config.get(key)):
        raise ValueError(f"{key} is on for {path}; PaddleFormers needs it off for this model")


def make_config(
    stated: dict[str, Any], source: Source, dtype: Any, settings: dict[str, Any]
) -> tuple[Any, dict[str, Rope]]:
    """The config, and for one of `FAMILIES` its rotary settings. `settings` override the file."""
    from paddleformers.transformers.auto.configuration import CONFIG_MAPPING

    path, model_type = source.file.path.with_name("config.json"), stated.get("model_type")
    if not isinstance(model_type, str) or model_type not in CONFIG_MAPPING:
        raise ValueError(f"model_type in {path} is {model_type!r:.60}; PaddleFormers must have it")
    given, ropes = FAMILIES.get(model_type, {}) | stated, {}
    if model_type in FAMILIES:
        ropes = ropes_of(given, settings)
        given |= {"rope_scaling": None, "rope_parameters": None}
    config = CONFIG_MAPPING[model_type].from_dict(copy.deepcopy(given))
    _follow_tensors(config, stated, source)
    for key, value in settings.items():
        if not hasattr(config, key):
            raise TypeError(
                f"from_pretrained got the option {key!r}; it must be one of its own, "
                f"or an attribute of {type(config).__name__}"
            )
        setattr(config, key, value)
    if ropes or "rope_theta" in (config.get("rope_parameters") or {}):
        _state_rope(config, ropes or ropes_of(config.to_dict(), settings))
    if dtype is None:  # Paddle's CPU kernels take no 16-bit floats.
        dtype = "float32" if paddle.get_device() == "cpu" else config.dtype or "float32"
    config.dtype = dtype if isinstance(dtype, str) else compat.name_of_dtype(dtype)
    if config.dtype not in _DTYPES:
        raise ValueError(f"dtype is {dtype!r}; it must be {' or '.join(map(repr, _DTYPES))}")
    return config, ropes


def _state_rope(config: Any, ropes: dict[str, Rope]) -> None:
    """In the keys of transformers 4 and of 5, as PaddleFormers reads some of each."""
    rope = ropes[FULL]
    config.rope_parameters, config.rope_theta = dict(rope), rope["rope_theta"]
    config.rope_scaling = None if rope["rope_type"] == "default" else dict(rope)
    if "partial_rotary_factor" in rope:
        config.partial_rotary_factor = rope["partial_rotary_factor"]
    if SLIDING in ropes:
        config.rope_local_base_freq = ropes[SLIDING]["rope_theta"]

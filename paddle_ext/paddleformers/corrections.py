"""Makes a PaddleFormers model embed, count positions and generate as it does in transformers."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle.nn import Layer

from paddle_ext._runtime import compat
from paddle_ext._runtime.compat import Tensor
from paddle_ext.checkpoint import read_json

GENERATION_CONFIG = "generation_config.json"


def _without_gradient_at(token: int, layer: Layer, inputs: Any, out: Tensor) -> Tensor:
    if layer.weight.stop_gradient or not inputs:
        return out
    return paddle.where((inputs[0] == token).unsqueeze(-1), out.detach(), out)


def keep_the_pad_embedding(model: Layer) -> None:
    """PyTorch only keeps the gradient from the pad token's row, and Paddle reads it as zeros."""
    table, token = model.get_input_embeddings(), model.config.pad_token_id
    compat.forget_padding_index(table)
    if token is not None:
        hook = functools.partial(_without_gradient_at, token % model.config.vocab_size)
        table.register_forward_post_hook(hook)


def _positions_after_the_cache(layer: Layer, args: Any, kwargs: dict[str, Any]) -> Any:
    cache, given = (
        kwargs.get("past_key_values"),
        (kwargs.get(k) for k in ("input_ids", "inputs_embeds")),
    )
    x = next((each for each in (*args[:1], *given) if each is not None), None)
    if cache is None or x is None or len(args) > 1 or kwargs.get("position_ids") is not None:
        return args, kwargs
    positions = paddle.arange(x.shape[1]) + cache.get_seq_length()
    return args, kwargs | {"position_ids": positions.expand(x.shape[:2])}


def count_cached_positions(model: Layer) -> None:
    """Without `position_ids`, most of PaddleFormers' models start from 0 in every call."""
    model.base_model.register_forward_pre_hook(_positions_after_the_cache, with_kwargs=True)


def _mask_for_generation(theirs: Any, ids: Tensor, pad: int | None, stops: Any) -> Any:
    """A pad token that is also a stop token is text in a prompt. Theirs knows only one stop token."""
    return theirs(ids, pad, pad if stops is not None and pad in np.ravel(stops) else stops)


def load_generation_config(model: Layer, folder: Path) -> None:
    from paddleformers.generation import GenerationConfig

    theirs = model.prepare_attention_mask_for_generation
    model.prepare_attention_mask_for_generation = functools.partial(_mask_for_generation, theirs)
    if (path := folder / GENERATION_CONFIG).is_file():
        # With this key, `generate` would put the model's config in place of the file's.
        model.generation_config = GenerationConfig(
            **read_json(path) | {"_from_model_config": False}
        )


def generation_config_of(model: Layer) -> dict[str, bytes]:
    """By its name, the file to save, if any. Their own saving passes over Llama's."""
    if (config := model.generation_config) is None:
        return {}
    return {GENERATION_CONFIG: config.to_json_string().encode()}

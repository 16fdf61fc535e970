"""Makes a PaddleFormers model embed, count positions and generate as it does in transformers."""

from __future__ import annotations

import functools
from pathlib import Path
from types import ModuleType
from typing import Any

import paddle
from paddle.nn import Layer

from paddle_ext._runtime import compat
from paddle_ext._runtime.compat import Tensor
from paddle_ext.checkpoint import read_json
from paddle_ext.paddleformers.compat.modeling import make_window_masks_at_once

GENERATION_CONFIG = "generation_config.json"
_LOADED_FROM = "_loaded_by_paddle_ext"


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


def _mask_for_the_cached_keys(index: int, layer: Layer, args: Any, kwargs: dict[str, Any]) -> Any:
    cache, mask = kwargs.get("past_key_values"), kwargs.get("attention_mask")
    if cache is None or mask is None or not (seen := cache.get_seq_length(index)):
        return args, kwargs
    dropped = seen - cache.layers[index].keys.shape[-2]
    return args, kwargs | {"attention_mask": mask[..., dropped:]}


def follow_the_cache(model: Layer) -> None:
    """Without `position_ids`, most of PaddleFormers' models start from 0 in every call. And where
    a sliding window's cache has dropped the first keys, they drop the mask's last columns."""
    model.base_model.register_forward_pre_hook(_positions_after_the_cache, with_kwargs=True)
    for index, block in enumerate(
        model.base_model.layers if model.config.get("sliding_window") else ()
    ):
        hook = functools.partial(_mask_for_the_cached_keys, index)
        block.self_attn.register_forward_pre_hook(hook, with_kwargs=True)


def load_generation_config(model: Layer, folder: Path) -> None:
    from paddleformers.generation import GenerationConfig

    vars(model)[_LOADED_FROM] = folder.resolve()
    if (path := folder / GENERATION_CONFIG).is_file():
        stated = read_json(path) | {"_from_model_config": False}  # Else `generate` discards it.
        model.generation_config = GenerationConfig(**stated)


def loaded_from(model: Layer) -> Path | None:
    """The folder that `from_pretrained` read."""
    return vars(model).get(_LOADED_FROM)


def _options_to_generate(model: Layer, ids: Tensor, config: Any, given: dict[str, Any]) -> Any:
    def setting(key: str) -> Any:
        found = (given.get(key), getattr(config, key, None), model.config.get(key))
        return next((each for each in found if each is not None), None)

    options = {}
    if "do_sample" in given:  # PaddleFormers reads it only from a file.
        single = "sampling" if given["do_sample"] else "greedy_search"
        options["decode_strategy"] = "beam_search" if (setting("num_beams") or 1) > 1 else single
    pad, stops = setting("pad_token_id"), setting("eos_token_id")
    if ids is not None and isinstance(stops, list) and (pad is None or pad in stops):
        # Such a pad token is text in a prompt. PaddleFormers sees that only for one stop token.
        options["attention_mask"] = paddle.ones_like(ids)
    return options | given


def correct_generate(generation_utils: ModuleType) -> None:
    """Only the models that `from_pretrained` has loaded get other results."""
    make_window_masks_at_once(generation_utils)
    theirs = generation_utils.GenerationMixin.generate

    @functools.wraps(theirs)
    def generate(
        self: Layer,
        input_ids: Tensor = None,
        generation_config: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if _LOADED_FROM in vars(self):
            config = generation_config or self.generation_config
            kwargs = _options_to_generate(self, input_ids, config, kwargs)
        return theirs(self, input_ids, generation_config, *args, **kwargs)

    generation_utils.GenerationMixin.generate = generate


def generation_config_of(model: Layer) -> dict[str, bytes]:
    """By its name, the file to save, if any. Their own saving passes over Llama's."""
    if (config := model.generation_config) is None:
        return {}
    return {GENERATION_CONFIG: config.to_json_string().encode()}

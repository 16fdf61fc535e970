"""Chooses a model's attention kernel, and makes the fused ones compute what the eager one does.

PaddleFormers' `sdpa` and `flashmask` pass over the model's scale. `flashmask` also passes over a
dense mask, which holds the padding and the sliding window, and `sdpa` may drop the bounds between
packed documents. So we give each call to the fastest kernel that can take its mask.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import paddle
from paddle.nn import Layer

from paddle_ext._runtime import amp
from paddle_ext._runtime.compat import Tensor
from paddle_ext._runtime.dispatch import dtype_name
from paddle_ext.errors import SetupError
from paddle_ext.models.layers.walk import named_layers
from paddle_ext.paddleformers import trials
from paddle_ext.paddleformers.compat.modeling import ATTENTION, attention_functions, dense_mask
from paddle_ext.paddleformers.trials import has_gpu

EAGER = "eager"
FUSED = ("flashmask", "sdpa")
"""The faster comes first."""
_CHOICE = "_attention_of_paddle_ext"  # On an attention layer.


def _causal_mask(queries: Any, keys: Any) -> Tensor:
    """The queries are the last of the keys."""
    is_later = paddle.arange(keys) > paddle.arange(keys - queries, keys).unsqueeze(1)
    return is_later.astype("float32").unsqueeze([0, 1]) * -1e30


def _attend(
    choice: str,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor = None,
    attn_mask_startend_row_indices: Tensor = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **_: Any,
) -> Any:
    """The tensors are [batch, heads, length, head size]."""
    (queries, head), keys = query.shape[2:], key.shape[2]
    mask, rows = attention_mask, attn_mask_startend_row_indices
    if scaling is not None and not math.isclose(scaling, head**-0.5):
        query = query * (scaling * head**0.5)
    if rows is not None and choice == "flashmask" and not dropout:
        return _their_functions()["flashmask"](module, query, key, value, rows)
    if rows is not None:
        mask = dense_mask(rows, query.dtype)
    elif mask is None and 1 < queries < keys:
        mask = _causal_mask(queries, keys)
    if mask is not None:
        mask, dtype = mask[..., :keys], dtype_name(query)
        if dtype_name(mask) != dtype:  # A row of padding must not become -inf throughout.
            (mask,) = amp.cast(
                dtype, mask.astype("float32").clip(min=paddle.finfo(query.dtype).min)
            )
    by_token = [each.transpose([0, 2, 1, 3]) for each in (query, key, value)]
    out = paddle.nn.functional.scaled_dot_product_attention(
        *by_token, mask, dropout, mask is None and queries != 1, module.training
    )
    return out.flatten(2), None


def _serve(
    name: str, module: Any, query: Tensor, key: Tensor, value: Tensor, **options: Any
) -> Any:
    choice = getattr(module, _CHOICE, None)
    if choice is not None and paddle.in_dynamic_mode():
        return _attend(choice, module, query, key, value, **options)
    if choice is not None:  # The fused functions need sizes that a static graph may not know.
        name = EAGER
        if options["attention_mask"] is None and options["attn_mask_startend_row_indices"] is None:
            mask = _causal_mask(paddle.shape(query)[2], paddle.shape(key)[2])
            options["attention_mask"] = mask.astype(query.dtype)
    return _their_functions()[name](module, query, key, value, **options)


# `to_static` follows calls only through a module's own functions, and not through closures.
def _flashmask(*args: Any, **kwargs: Any) -> Any:
    return _serve("flashmask", *args, **kwargs)


def _sdpa(*args: Any, **kwargs: Any) -> Any:
    return _serve("sdpa", *args, **kwargs)


@functools.cache
def _their_functions() -> dict[str, Callable[..., Any]]:
    """The first call puts ours in their place."""
    theirs = dict(table := attention_functions())
    table.update(flashmask=_flashmask, sdpa=_sdpa)
    return theirs


def _is_right(choice: str, dtype: str, head: int) -> bool:
    """With shared key heads: without a mask, with padding on the left, and with two documents."""
    length, module = 128, SimpleNamespace(training=True, num_key_value_groups=2)
    causal, is_real = _causal_mask(length, length), paddle.arange(length) >= 5
    padded = paddle.where(is_real, causal, paddle.full_like(causal, -1e30))
    ends = paddle.to_tensor(np.where(np.arange(length) < 50, 50, length), "int32")
    rows = ends.reshape([1, 1, length, 1])

    def outputs(attend: Callable[..., Any], first: Tensor, *inputs: Tensor) -> Tensor:
        masks = [{"attention_mask": first}, {"attention_mask": padded}]
        masks.append({"attn_mask_startend_row_indices": rows})
        outs = [attend(module, *inputs, scaling=head**-0.5, **each)[0] for each in masks]
        return paddle.concat(outs).astype("float32") * is_real.astype("float32").unsqueeze(1)

    fused = functools.partial(outputs, functools.partial(_attend, choice), None)
    plain = functools.partial(outputs, _their_functions()[EAGER], causal)
    return trials.agrees(fused, plain, [[1, heads, length, head] for heads in (4, 2, 2)], dtype)


def head_size(config: Any) -> int:
    return config.get("head_dim") or config.hidden_size // config.num_attention_heads


def fastest(config: Any) -> str:
    """On a CPU, the fused ones are Paddle's plain ops too."""
    tried = FUSED if has_gpu() else ()
    return next((each for each in tried if works(each, config)), EAGER)


def works(choice: str, config: Any) -> bool:
    return choice == EAGER or _is_right(choice, config.dtype, head_size(config))


def choose(config: Any, wanted: str | None) -> None:
    """Sets the config's attention, before the model is built."""
    if wanted in FUSED and not works(wanted, config):
        raise SetupError(
            f"attn_implementation is {wanted!r}, which fails on {paddle.get_device()} in "
            f"{config.dtype}; leave it out to get the fastest that works, {fastest(config)!r}"
        )
    setattr(config, ATTENTION, wanted or fastest(config))


def layers_of(model: Layer) -> list[Layer]:
    return [layer for name, layer in named_layers(model) if name.endswith(".self_attn")]


def install(model: Layer) -> None:
    if (choice := getattr(model.config, ATTENTION)) in FUSED:
        _their_functions()
        for layer in layers_of(model):
            vars(layer)[_CHOICE] = choice


def limit_windows_at_once(masking_utils: ModuleType) -> None:
    """They make the same row indices one element at a time, and wait for the GPU at each."""

    def limited(startend_row_indices: Tensor, window_size: int = 5) -> Tensor:
        if (rows := startend_row_indices) is None:
            return None
        ends = (paddle.arange(rows.shape[2]) + window_size).astype(rows.dtype).unsqueeze(1)
        starts = paddle.minimum(rows[..., :1], ends)
        return starts if rows.shape[3] == 1 else paddle.concat([starts, rows[..., 1:]], -1)

    masking_utils.prepare_sliding_window_startend_row_indices = limited  # type: ignore[attr-defined]

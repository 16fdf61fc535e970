"""Rotary position embeddings as transformers computes them, in PaddleFormers' models.

PaddleFormers has the formulas for the frequencies, but it reads their settings from other places in
the config, has one set for all layer types, and keeps a long sequence's frequencies for later ones.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import paddle
from paddle.nn import Layer

from paddle_ext._runtime.compat import Tensor, traceable
from paddle_ext.models.layers.walk import layer_at, named_layers
from paddle_ext.paddleformers.attention import head_size

Rope = dict[str, Any]
FULL, SLIDING = "full_attention", "sliding_attention"
ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "longrope", "llama3")
_ORIGINAL = "original_max_position_embeddings"


def _completed(rope: Rope, config: Mapping[str, Any], base: str) -> Rope:
    kind = rope.get("rope_type", rope.get("type", "default"))
    if config["model_type"] == "phi3" and kind in ("su", "yarn"):
        kind = "longrope"
    rope = {"rope_theta": config.get(base), **rope, "rope_type": kind}
    if config.get("partial_rotary_factor") is not None:
        rope.setdefault("partial_rotary_factor", config["partial_rotary_factor"])
    if kind in ("yarn", "longrope", "llama3"):
        stated = config.get(_ORIGINAL) or rope.get(_ORIGINAL)
        rope[_ORIGINAL] = stated or config.get("max_position_embeddings")
    return {key: value for key, value in rope.items() if key != "type"}


def ropes_of(config: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Rope]:
    """The `rope_parameters` of each layer type, from a config of transformers 4 or 5."""
    config = {**config, **settings}
    stated = settings.get("rope_parameters") or config.get("rope_parameters") or {}
    is_by_type = FULL in stated or SLIDING in stated
    full = dict(stated.get(FULL) or {}) if is_by_type else dict(stated)
    scaling = (settings if "rope_parameters" in settings else config).get("rope_scaling")
    if scaling:
        full = {k: full[k] for k in ("rope_theta", "partial_rotary_factor") if k in full} | scaling
    full |= {
        key: settings[key] for key in ("rope_theta", "partial_rotary_factor") if key in settings
    }
    ropes = {FULL: _completed(full, config, "rope_theta")}
    if "rope_local_base_freq" in config:
        sliding = dict(stated.get(SLIDING) or {})
        if "rope_local_base_freq" in settings:
            sliding["rope_theta"] = settings["rope_local_base_freq"]
        ropes[SLIDING] = _completed(sliding, config, "rope_local_base_freq")
    return ropes


def _frequencies(rope: Rope, head: int, longest: int, length: int | None) -> tuple[Tensor, float]:
    """Each pair's angle for one position, and the factor on the sines and cosines."""
    from paddleformers.transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    if (kind := rope["rope_type"]) == "default":
        kind, rope = "linear", rope | {"factor": 1.0}
    if kind in ("yarn", "longrope") and rope.get("factor"):  # They take it from the two lengths.
        longest = rope["factor"] * rope[_ORIGINAL]
    config = SimpleNamespace(
        rope_parameters={"factor": None, **rope},
        head_dim=head,
        hidden_size=head,
        num_attention_heads=1,
        partial_rotary_factor=rope.get("partial_rotary_factor", 1.0),
        max_position_embeddings=longest,
        original_max_position_embeddings=rope.get(_ORIGINAL),
    )
    return ROPE_INIT_FUNCTIONS[kind](config, seq_len=length)


class RotaryEmbedding(Layer):
    """Returns the cosines and sines of all layer types side by side. A layer takes its own part."""

    for_kernel: Callable[[Tensor], Tensor] | None = None
    """Rearranges a table for Paddle's fused kernel, where that works."""

    def __init__(self, ropes: list[Rope], head: int, longest: int) -> None:
        super().__init__()
        self.ropes, self.sizes = ropes, (head, longest)
        self.depends_on_length = any(r["rope_type"] in ("dynamic", "longrope") for r in ropes)
        # A list is not a buffer, so that casting the model leaves the frequencies in float32.
        self.tables = [_frequencies(rope, head, longest, None) for rope in ropes]

    @traceable
    def _tables_for(self, position_ids: Tensor) -> list[tuple[Tensor, float]]:
        if paddle.in_dynamic_mode() and self.depends_on_length:
            length = int(position_ids.max()) + 1
            return [_frequencies(rope, *self.sizes, length) for rope in self.ropes]
        if paddle.in_dynamic_mode():
            return self.tables
        if self.depends_on_length:
            raise ValueError(
                "the model's rope_type is 'dynamic' or 'longrope', which depend on the length; "
                "it must be another for a static graph"
            )
        return [(paddle.assign(table.numpy()), factor) for table, factor in self.tables]

    def forward(self, x: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        tables = self._tables_for(position_ids)
        with paddle.amp.auto_cast(False):
            positions = position_ids.astype("float32").unsqueeze(-1)
            angles = [((positions * each).tile([2]), factor) for each, factor in tables]
            cos = paddle.concat([angle.cos() * factor for angle, factor in angles], -1)
            sin = paddle.concat([angle.sin() * factor for angle, factor in angles], -1)
        cos, sin = cos.astype(x.dtype), sin.astype(x.dtype)
        if self.for_kernel and paddle.in_dynamic_mode() and x.shape[:-1] == cos.shape[:-1]:
            return self.for_kernel(cos), self.for_kernel(sin)
        return cos, sin


def _take_part(index: int, layer: Layer, args: Any, kwargs: dict[str, Any]) -> Any:
    own = tuple(each.chunk(2, -1)[index] for each in kwargs["position_embeddings"])
    return args, kwargs | {"position_embeddings": own}


def install(model: Layer, ropes: dict[str, Rope]) -> None:
    config = model.config
    head = head_size(config)
    for name, layer in named_layers(model):
        if type(layer).__name__.endswith("RotaryEmbedding"):
            parent, _, key = name.rpartition(".")
            ours = RotaryEmbedding(list(ropes.values()), head, config.max_position_embeddings)
            setattr(layer_at(model, parent), key, ours)
        elif SLIDING in ropes and hasattr(layer, "is_sliding"):
            hook = functools.partial(_take_part, int(layer.is_sliding))
            layer.register_forward_pre_hook(hook, with_kwargs=True)
    if SLIDING in ropes:  # PaddleFormers has built the model from one type's. Both must be saved.
        config.rope_parameters = ropes

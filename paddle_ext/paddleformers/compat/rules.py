"""The rules by which a PaddleFormers model reads and writes Hugging Face's tensors."""

from __future__ import annotations

import ast
import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from paddle.nn import Layer

_STACKS_EXPERTS = re.compile(r"\.experts\.0\..*-> \S*\.experts\.(gate_up|down)_proj,")
_TIES_THE_HEAD = re.compile(r"\S*embed_tokens\.weight -> lm_head\.weight|lm_head\.weight -> _")


def _corrected(rules: list[str], config: Any) -> list[str]:
    """Their rules may tie or drop an untied head, and pass over a fused MLP or its biases."""
    if config.model_type == "gemma3_text" and not any("layers.1.mlp" in rule for rule in rules):
        first, later = [r for r in rules if "layers.0.mlp" in r], range(1, config.num_hidden_layers)
        rules = rules + [r.replace("layers.0.", f"layers.{i}.") for i in later for r in first]
    rules = [r for r in rules if config.tie_word_embeddings or not _TIES_THE_HEAD.fullmatch(r)]
    if config.get("mlp_bias") and not any(".bias" in r for r in rules if "fused_ffn" in r):
        fused = (rule for rule in rules if "fused_ffn" in rule)
        rules += [re.sub(r"\.weight(\^T)?", ".bias", rule) + ", axis=0" for rule in fused]
    return rules


def loading_rules(model: Layer) -> list[str] | None:
    """The "AOA statements" by which the model's class reads Hugging Face's tensors, if any.

    They are for the model with a layer for each expert.
    """
    if not hasattr(model, "_gen_aoa_config"):
        return None
    rules = _corrected(model._gen_aoa_config(model.config)["aoa_statements"], model.config)
    return [rule for rule in rules if not _STACKS_EXPERTS.search(rule)]


@contextlib.contextmanager
def correct_saving_rules(model: Layer) -> Iterator[None]:
    """For the model's own `save_pretrained`."""

    def corrected(config: Any) -> dict[str, Any]:
        found = type(model)._gen_inv_aoa_config(config)
        rules = _corrected(found["aoa_statements"], config)
        if config.get("mlp_bias"):  # Paddle loses a split's result unless a later rule names it.
            fused = [name for name in model.state_dict() if name.endswith(".up_gate_proj.bias")]
            parts = [name.replace("up_gate", part) for name in fused for part in ("gate", "up")]
            rules += [f"{name} -> {name}" for name in parts]
        return found | {"aoa_statements": rules}

    if hasattr(model, "_gen_inv_aoa_config"):
        model._gen_inv_aoa_config = corrected
    try:
        yield
    finally:
        vars(model).pop("_gen_inv_aoa_config", None)


class Conversion:
    """Paddle's reading of the rules that turn a file's tensors into a model's.

    `sources` has the file's shapes. `targets` has each whole shape, and its shards' offsets.
    """

    def __init__(
        self,
        rules: Sequence[str],
        sources: Mapping[str, Sequence[int]],
        targets: Mapping[str, tuple[Sequence[int], Sequence[Sequence[int]]]],
    ) -> None:
        from paddle.distributed.flex_checkpoint.aoa.aoa_engine import AOAEngine
        from paddle.distributed.flex_checkpoint.dcp.sharded_weight import ShardedWeightDesc

        def described(name: str, shape: Sequence[int], offsets: Iterable[Sequence[int]]) -> Any:
            whole = tuple(shape)
            return [ShardedWeightDesc(name, whole, whole, tuple(at), "float32") for at in offsets]

        self._engine = AOAEngine(
            {"aoa_statements": list(rules), "enable_traceback": False},
            {name: described(name, shape, [[0] * len(shape)]) for name, shape in sources.items()},
            {name: described(name, *target) for name, target in targets.items()},
        )

    def shape(self, name: str) -> list[int] | None:
        """None where the rules take the tensor from no file."""
        found = self._engine.output_vars[name]
        return None if found is None else list(found.shape)

    def pieces(self, name: str, part: Sequence[slice]) -> Iterable[tuple[str, Any, list[int], Any]]:
        """Each piece's source, its slices there, the order of its axes, and its slices here."""
        for source, taken, to, steps in self._engine.find_source_slices(name, tuple(part)):
            axes = list(range(len(taken)))
            for step in steps or ():
                if step.startswith("["):  # The other steps are casts.
                    axes = [axes[axis] for axis in ast.literal_eval(step)]
            yield source, taken, axes, to

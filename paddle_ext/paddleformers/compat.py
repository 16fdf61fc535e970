"""The private names of PaddleFormers, and of Paddle's checkpoint rules, that we use."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from paddle.nn import Layer


def loading_rules(model: Layer) -> list[str] | None:
    """The "AOA statements" by which the model's class reads Hugging Face's tensors, if any."""
    if not hasattr(model, "_gen_aoa_config"):
        return None
    return model._gen_aoa_config(model.config)["aoa_statements"]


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

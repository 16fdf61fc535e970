"""Matches a file's tensors to a model's, and then copies them in. Nothing changes until all fit."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from paddle.nn import Layer

from paddle_ext._runtime import compat
from paddle_ext._runtime.arrays import Array, for_paddle, to_tensor
from paddle_ext._runtime.compat import Tensor
from paddle_ext._runtime.dispatch import dtype_name
from paddle_ext.checkpoint import Checkpoint, Spec
from paddle_ext.models.io import model_files
from paddle_ext.models.layers.kinds import Kind, is_transposed, kind_of
from paddle_ext.models.layers.report import warn
from paddle_ext.models.layers.walk import layer_at


class _Source(NamedTuple):
    """One of the file's tensors, and the layer that holds it in the model."""

    name: str
    owner: Layer | None
    key: str
    transposed: bool


class Assignments:
    """What a file will put into these tensors of a model, which are keyed as in its `state_dict`.

    A tied tensor has several names, and the file needs only one of them. Where it has several with
    different values, the saved model was not tied there, and so this one is untied.
    """

    def __init__(self, file: Checkpoint, model: Layer, tensors: Mapping[str, Tensor]) -> None:
        self.file, self.model = file, model
        names = defaultdict(list)
        for name, tensor in tensors.items():
            names[id(tensor)].append(name)
        self._assignments = [self._match(tensors[each[0]], each) for each in names.values()]

    def _sources(self, tensor: Tensor, names: list[str]) -> list[_Source]:
        owners = {name: layer_at(self.model, name.rpartition(".")[0]) for name in names}
        # A weight that is tied to an embedding lies as the embedding does, in any file.
        transposed = self.file.metadata.get("linear_layout") == "NK" and all(
            name.rpartition(".")[2] == "weight"
            and kind_of(owner) is Kind.LINEAR
            and not is_transposed(owner)
            for name, owner in owners.items()
        )
        shape, dtype = model_files.spec_of(tensor)
        present = [name for name in names if name in self.file.specs] or names[:1]
        for name in present:
            model_files.check_tensor(
                self.file, name, Spec(shape[::-1] if transposed else shape, dtype)
            )
        return [_Source(n, owners[n], n.rpartition(".")[2], transposed) for n in present]

    def _read(self, source: _Source) -> Array:
        array = self.file.read(source.name)
        return array.T if source.transposed else array

    def _match(self, tensor: Tensor, names: list[str]) -> tuple[Tensor, list[list[_Source]]]:
        """The tensor, and its sources in groups of equal values."""
        groups: list[list[_Source]] = []
        for source in self._sources(tensor, names):
            same = (g for g in groups if self._read(g[0]).tobytes() == self._read(source).tobytes())
            if group := next(same, None):
                group.append(source)
                continue
            earlier = [other for group in groups for other in group]
            can_untie = source.owner is not None and source.key in compat.own_parameters(
                source.owner
            )
            if earlier and (not can_untie or any(e[1:3] == source[1:3] for e in earlier)):
                raise ValueError(
                    f"{earlier[0].name} and {source.name} in {self.file.path} differ; "
                    "they must be equal, as the model holds them as one tensor"
                )
            groups.append([source])
        return tensor, groups

    def apply(self) -> None:
        for tensor, (first, *others) in self._assignments:
            place, dtype = compat.place_of(tensor), dtype_name(tensor)
            values = np.asarray(self._read(first[0]), dtype, order="C")
            if compat.has_values(tensor):
                tensor.set_value(for_paddle(values))
            else:
                compat.give_values(tensor, to_tensor(values, place))
            for group in others:
                own = to_tensor(self._read(group[0]).astype(dtype), place)
                parameter = compat.as_parameter(own, compat.training_options(tensor))
                for source in group:
                    setattr(source.owner, source.key, parameter)
                warn(
                    f"{group[0].name} differs from {first[0].name} in {self.file.path}, "
                    "so the model no longer ties them"
                )

"""Reads the quantized layers of a checkpoint, one at a time and without a model.

The checkpoint is one of ours, or a published one, whose codes, scales and zeros are repacked.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from paddle_ext import nn
from paddle_ext._runtime.arrays import BFLOAT16, Array, to_tensor
from paddle_ext.checkpoint import Checkpoint, Spec
from paddle_ext.formats import LayerSpec, Layout, QuantConfig, half_for
from paddle_ext.formats.config import PERMUTATION
from paddle_ext.formats.weight_only import GROUP_SIZES, Levels
from paddle_ext.models.io import layouts, model_files
from paddle_ext.models.io.published_configs import published_format
from paddle_ext.models.io.published_formats import PublishedFormat
from paddle_ext.models.layers.walk import join
from paddle_ext.nn.quantized import from_packed

ORIGINS = "paddle_ext.origins"
"""In the metadata of a published format that we wrote: each layer's own group size, and whether it
had zero points. Where it had none, a zero of -1 stands for a negative scale."""


class PackedLayers(ABC):
    file: Checkpoint
    names: list[str]

    @abstractmethod
    def spec(self, name: str, features: tuple[int, int] | None = None) -> LayerSpec:
        """`features` are the sizes in the model, for a file that does not state them."""

    @abstractmethod
    def layout(self, name: str) -> Layout:
        """The shapes and dtypes of `arrays`."""

    @abstractmethod
    def arrays(self, name: str) -> dict[str, Array]:
        """The layer's packed tensors, in our layout."""

    @abstractmethod
    def keys(self, name: str) -> list[str]:
        """The last parts of the names of the file's tensors that hold the layer's weight."""

    @property
    def tensors(self) -> set[str]:
        return {join(name, key) for name in self.names for key in self.keys(name)}

    def read(self, name: str, place: Any) -> nn.QuantizedLinear:
        """The layer, without a bias."""
        packed = {key: to_tensor(array, place) for key, array in self.arrays(name).items()}
        try:
            return from_packed(self.spec(name), packed)
        except ValueError as error:
            raise ValueError(f"{name} in {self.file.path}: {error}") from None


class _Ours(PackedLayers):
    def __init__(self, file: Checkpoint) -> None:
        self.file, self._described = file, model_files.layers_in(file, "quantized")
        self.names = list(self._described)

    def spec(self, name: str, features: tuple[int, int] | None = None) -> LayerSpec:
        for key, size in zip(("in_features", "out_features"), features or (), strict=False):
            self._described[name].setdefault(key, size)
        try:
            return model_files.parse_spec(self._described[name])
        except ValueError as error:
            raise ValueError(f"{name} in {self.file.path}: {error}") from None

    def layout(self, name: str) -> Layout:
        spec = self.spec(name)
        scale = self.file.specs.get(join(name, spec.config.format.scale))
        return spec.layout(half_for(scale.dtype if scale else ""))

    def arrays(self, name: str) -> dict[str, Array]:
        for key, spec in self.layout(name).items():
            model_files.check_tensor(self.file, join(name, key), Spec(*spec), exact=True)
        return {key: self.file.read(join(name, key)) for key in self.keys(name)}

    def keys(self, name: str) -> list[str]:
        return list(self.layout(name))


class _Grouping(NamedTuple):
    """A published layer's groups, as ours."""

    size: int
    permutation: Array | None
    scales: Array
    zeros: Array


class _Published(PackedLayers):
    def __init__(self, source: PublishedFormat) -> None:
        self.file, self.source = source.file, source
        self.file.metadata["linear_layout"] = layouts.of_hugging_face(self.file)
        suffix = f".{source.keys[0]}"
        self.names = [key.removesuffix(suffix) for key in self.file.specs if key.endswith(suffix)]
        self._origins = model_files.described_layers(self.file, ORIGINS)
        self._described = {name: self._describe(name) for name in self.names}

    def _describe(self, name: str) -> tuple[LayerSpec, str]:
        """The layer, and the 16-bit dtype that holds its scales best."""
        (k, n, bits, _), grouping = self.source.sizes(name), self._grouping(name)
        scales = grouping.scales.astype("float64")
        if not np.isfinite(scales).all():
            raise ValueError(f"the scales of {name} in {self.file.path} hold NaN or Inf")
        with np.errstate(over="ignore"):  # The file's own dtype wins a tie.
            halves = dict.fromkeys([half_for(grouping.scales.dtype.name), "float16", BFLOAT16.name])
            half = min(halves, key=lambda half: np.abs(scales.astype(half) - scales).max())
        size, zero_point = grouping.size, bool(grouping.zeros.any())
        if origin := self._origins.get(name):
            size = k if k in GROUP_SIZES and size < 0 and origin.get("group_size") == k else size
            zero_point = (
                bool(origin.get("zero_point")) or not np.isin(grouping.zeros, (0, -1)).all()
            )
        config = QuantConfig(f"weight_only_int{bits}", size, zero_point)
        return LayerSpec(config, k, n, grouping.permutation is not None), half

    def _grouping(self, name: str) -> _Grouping:
        """Sorts the rows by group. A group of 96 or 256 rows becomes several of ours."""
        sizes = self.source.sizes(name)
        groups, rows = self.source.groups(name, sizes), np.arange(sizes.k)
        order = np.argsort(groups, kind="stable")
        groups = groups[order]
        for step in (sizes.k, *GROUP_SIZES):
            if np.array_equal(groups, groups[rows // step * step]):
                break
        else:
            counts = np.unique(np.bincount(groups)[:-1]).tolist()
            raise ValueError(
                f"{name} in {self.file.path} has groups of {' and '.join(map(str, counts))} rows; "
                "they must have a multiple of 32, or be whole channels"
            )
        zeros = self.source.zeros(name, sizes)[groups[::step]].astype("int16")
        zeros = (zeros - (1 << sizes.bits - 1)).astype("int8")
        return _Grouping(
            -1 if step == sizes.k else step,
            None if np.array_equal(order, rows) else order.astype("int32"),
            self.source.scales(name, sizes)[groups[::step]],
            zeros,
        )

    def spec(self, name: str, features: tuple[int, int] | None = None) -> LayerSpec:
        return self._described[name][0]

    def layout(self, name: str) -> Layout:
        return self.spec(name).layout(self._described[name][1])

    def arrays(self, name: str) -> dict[str, Array]:
        sizes, (_, order, scales, zeros) = self.source.sizes(name), self._grouping(name)
        kind: Any = self.spec(name).config.format
        levels = (self.source.codes(name, sizes) - np.uint8(1 << sizes.bits - 1)).view("int8")
        weight = Levels(levels if order is None else levels[order], scales, zeros)
        if not kind.has_zero_point and zeros.any():
            weight = weight.mirrored(zeros < 0, kind.rows_per_group(sizes.k))
        arrays = kind.from_levels(weight, self._described[name][1])
        return arrays if order is None else arrays | {PERMUTATION: order}

    def keys(self, name: str) -> list[str]:
        return [key for key in self.source.keys if join(name, key) in self.file.specs]


def packed_layers(file: Checkpoint) -> PackedLayers | None:
    """None for a float checkpoint. One in a format that we do not read is refused.

    For a published file, this also sets `linear_layout` in `file.metadata`.
    """
    if file.metadata.get("format", "").startswith("paddle_ext."):
        return _Ours(file)
    source = published_format(file)
    return _Published(source) if source else None

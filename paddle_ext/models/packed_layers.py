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
from paddle_ext.formats import INT4, INT8, Layout, format_of, half_for
from paddle_ext.models import files, layouts
from paddle_ext.models.kinds import quantized_class
from paddle_ext.models.published_formats import PublishedFormat, published_format
from paddle_ext.models.report import warn
from paddle_ext.models.walk import join
from paddle_ext.nn.quantized import EXTRAS


class PackedLayers(ABC):
    file: Checkpoint
    described: files.Layers
    """By a layer's name, what our files say of it (docs/formats.md)."""

    @property
    def features(self) -> dict[str, tuple[int, int]]:
        return {name: self._features(name) for name in self.described}

    @property
    def tensors(self) -> set[str]:
        """The names of the file's tensors that hold these layers' weights."""
        return {join(name, key) for name in self.described for key in self._keys(name)}

    def layout(self, name: str) -> Layout:
        """The tensors that `read` gives the layer."""
        options = self.described[name]
        algo, group_size = options.get("algo", ""), options.get("group_size", 0)
        extras: dict[str, Any] = {key: options.get(key, False) for key in EXTRAS}
        try:
            cls = quantized_class(algo, group_size)
            half = self._half(name, cls.SCALE)
            return cls.layout(*self._features(name), algo, group_size, half, **extras)
        except ValueError as error:
            raise ValueError(f"{name} in {self.file.path}: {error}") from None

    def read(self, name: str, place: Any) -> nn.QuantizedLinear:
        """The layer, without a bias."""
        packed = {key: to_tensor(array, place) for key, array in self.arrays(name).items()}
        settings = {key: self.described[name][key] for key in files.LAYER_SETTINGS}
        cls = quantized_class(settings["algo"], settings["group_size"])
        try:
            return cls(**packed, bias=None, **settings)
        except ValueError as error:
            raise ValueError(f"{name} in {self.file.path}: {error}") from None

    def _features(self, name: str) -> tuple[int, int]:
        sizes: Any = tuple(self.described[name].get(key) for key in files.LAYER_SETTINGS[2:])
        if not all(type(size) is int and size >= 0 for size in sizes):
            raise ValueError(f"in_features and out_features are {sizes}; they must be sizes")
        return sizes

    @abstractmethod
    def arrays(self, name: str) -> dict[str, Array]:
        """The layer's packed tensors, in our layout."""

    @abstractmethod
    def _keys(self, name: str) -> list[str]: ...

    @abstractmethod
    def _half(self, name: str, scale: str) -> str: ...


class _Ours(PackedLayers):
    def __init__(self, file: Checkpoint) -> None:
        self.file, self.described = file, files.layers_in(file, "quantized")

    def arrays(self, name: str) -> dict[str, Array]:
        for key, spec in self.layout(name).items():
            files.check_tensor(self.file, join(name, key), Spec(*spec), exact=True)
        return {key: self.file.read(join(name, key)) for key in self._keys(name)}

    def _keys(self, name: str) -> list[str]:
        return list(self.layout(name))

    def _half(self, name: str, scale: str) -> str:
        spec = self.file.specs.get(join(name, scale))
        return half_for(spec.dtype if spec else "")


class _Grouping(NamedTuple):
    """A published layer's groups, as ours."""

    size: int
    permutation: Array | None
    scales: Array
    zero_points: Array | None


class _Published(PackedLayers):
    def __init__(self, source: PublishedFormat) -> None:
        self.file, self.source, self.described = source.file, source, {}
        self.file.metadata["linear_layout"] = layouts.of_hugging_face(self.file)
        self._halves: dict[str, str] = {}
        self._rounded: list[str] = []
        for key in self.file.specs:
            name, _, last = key.rpartition(".")
            if last == source.keys[0]:
                self._describe(name)
        if self._rounded:
            warn(
                f"{len(self._rounded)} layers in {self.file.path}, such as {self._rounded[0]}, "
                "have scales of more than 16 bits, which are rounded to 16"
            )

    def _describe(self, name: str) -> None:
        (k, n, bits, _), grouping = self.source.sizes(name), self._grouping(name)
        scales = grouping.scales.astype("float64")
        if not np.isfinite(scales).all():
            raise ValueError(f"the scales of {name} in {self.file.path} hold NaN or Inf")
        with np.errstate(over="ignore"):  # The file's own dtype wins a tie.
            halves = dict.fromkeys([half_for(grouping.scales.dtype.name), "float16", BFLOAT16.name])
            errors = {half: np.abs(scales.astype(half) - scales).max() for half in halves}
        self._halves[name] = min(errors, key=errors.__getitem__)
        self._rounded += [name] if min(errors.values()) else []
        extras = {"zero_point": grouping.zero_points, "permutation": grouping.permutation}
        settings = (INT4 if bits == 4 else INT8).algo, grouping.size, k, n
        self.described[name] = dict(zip(files.LAYER_SETTINGS, settings, strict=True))
        self.described[name] |= {key: True for key, array in extras.items() if array is not None}

    def _grouping(self, name: str) -> _Grouping:
        """Sorts the rows by group. A group of 192 or 256 rows becomes several of ours."""
        sizes = self.source.sizes(name)
        groups, rows = self.source.groups(name, sizes), np.arange(sizes.k)
        order = np.argsort(groups, kind="stable")
        groups = groups[order]
        for step in (sizes.k, 128, 64):
            if np.array_equal(groups, groups[rows // step * step]):
                break
        else:
            counts = np.unique(np.bincount(groups)[:-1]).tolist()
            raise ValueError(
                f"{name} in {self.file.path} has groups of {' and '.join(map(str, counts))} rows; "
                "they must have a multiple of 64, or be whole channels"
            )
        zeros = self.source.zeros(name, sizes)[groups[::step]].astype("int16")
        zeros = (zeros - (1 << sizes.bits - 1)).astype("int8")
        return _Grouping(
            -1 if step == sizes.k else step,
            None if np.array_equal(order, rows) else order.astype("int32"),
            self.source.scales(name, sizes)[groups[::step]],
            zeros if zeros.any() else None,
        )

    def arrays(self, name: str) -> dict[str, Array]:
        sizes, grouping = self.source.sizes(name), self._grouping(name)
        size, order, scales, zeros = grouping
        kind: Any = format_of(self.described[name]["algo"], self.described[name])
        levels = (self.source.codes(name, sizes) - np.uint8(1 << sizes.bits - 1)).view("int8")
        levels = levels if order is None else levels[order]
        arrays = kind.from_levels(levels, scales, zeros, size, self._halves[name])
        return arrays if order is None else arrays | {"permutation": order}

    def _keys(self, name: str) -> list[str]:
        return [key for key in self.source.keys if join(name, key) in self.file.specs]

    def _half(self, name: str, scale: str) -> str:
        return self._halves[name]


def packed_layers(file: Checkpoint) -> PackedLayers | None:
    """None if the file is neither one of ours nor a published quantized one.

    For a published file, this also sets `linear_layout` in `file.metadata`.
    """
    if file.metadata.get("format", "").startswith("paddle_ext."):
        return _Ours(file)
    source = published_format(file)
    return _Published(source) if source else None

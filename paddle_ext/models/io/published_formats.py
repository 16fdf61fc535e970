"""The layouts of GPTQ, AWQ and compressed-tensors: their configs, and how to unpack their tensors.

docs/checkpoints.md describes them. In all three, W = (code - zero) * scale, and an int32 holds
several unsigned fields, the first in its lowest bits.
"""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import numpy as np

from paddle_ext._runtime.arrays import Array
from paddle_ext.checkpoint import Checkpoint

Config = dict[str, Any]
_LAYOUT_KEYS = ("checkpoint_format", "format")
_NEWEST_GPTQMODEL = (7, 7)  # The last release whose way of writing zeros has been checked.
# With any of these, a layer computes something else than x @ W, and no tensor need show it.
_TRANSFORMS = ("rotation", "rotation_config", "hadamard_config", "transform_config", "adapter")


class Sizes(NamedTuple):
    k: int
    n: int
    bits: int
    groups: int


def _fields(words: Array, bits: int) -> Array:
    """The uint8 fields of int32 words, along the last axis."""
    octets = np.ascontiguousarray(words).view("uint8")
    return octets if bits == 8 else np.stack([octets & 15, octets >> 4], -1).reshape(len(words), -1)


def _words(count: int, bits: int) -> int:
    return -(-count * bits // 32)


class PublishedFormat(ABC):
    """Reads the layers of one checkpoint. Making one refuses a config that we cannot follow."""

    maker: ClassVar[str]
    keys: ClassVar[tuple[str, ...]]
    """The names of a layer's codes, scales, zeros and group index, and of any other tensor."""

    def __init__(self, file: Checkpoint, config: Config) -> None:
        self.file, self.config = file, config
        for key in _TRANSFORMS:
            self._require(key, config.get(key) or None, None)
        self.group_sizes = self.check_config(config)

    @abstractmethod
    def check_config(self, config: Config) -> list[Any]:
        """Returns the group sizes that the config names."""

    @abstractmethod
    def sizes(self, name: str) -> Sizes:
        """Of the layer `name`, after a check of its tensors' shapes."""

    @abstractmethod
    def codes(self, name: str, sizes: Sizes) -> Array:
        """uint8 [K, N]"""

    @abstractmethod
    def zeros(self, name: str, sizes: Sizes) -> Array:
        """uint8 [groups, N]"""

    def scales(self, name: str, sizes: Sizes) -> Array:
        """[groups, N]"""
        return self.file.read(f"{name}.{self.keys[1]}")

    def has_act_order(self, sizes: Sizes) -> bool:
        """Whether the config says that such a layer's groups are not runs of rows."""
        return False

    def groups(self, name: str, sizes: Sizes) -> Array:
        """The group of each of the K rows."""
        if (key := f"{name}.{self.keys[3]}") in self.file.specs:
            self._check(key, [sizes.k], "int")
            groups = self.file.read(key).astype("int64")
            if groups.min() >= 0 and groups.max() < sizes.groups:
                return groups
            if (groups != -1).any():  # compressed-tensors fills an unused index with -1.
                raise ValueError(
                    f"{key} in {self.file.path} has values from {groups.min()} to {groups.max()}; "
                    f"they must be from 0 to {sizes.groups - 1}"
                )
        if sizes.groups > 1 and self.has_act_order(sizes):
            raise ValueError(
                f"{self.file.path} lacks the tensor {key}, which act-order needs, "
                "and its config says desc_act or actorder"
            )
        return np.arange(sizes.k) // self._group_size(name, sizes)

    def _group_size(self, name: str, sizes: Sizes) -> int:
        """The config's. A layer that overrides it has a power of two, or groups of equal size."""
        if sizes.groups == 1:
            return sizes.k

        def fitting(candidates: list[Any]) -> set[int]:
            valid = (size for size in candidates if type(size) is int and size > 0)
            return {size for size in valid if -(-sizes.k // size) == sizes.groups}

        others = [sizes.k // sizes.groups, *(1 << power for power in range(32))]
        if len(found := fitting(self.group_sizes) or fitting(others)) != 1:
            raise ValueError(
                f"{name} in {self.file.path} has {sizes.groups} groups for {sizes.k} inputs, and "
                f"its config has the group sizes {self.group_sizes}; exactly one must fit"
            )
        return found.pop()

    def _require(self, key: str, value: Any, *allowed: Any) -> None:
        if value not in allowed:
            raise ValueError(
                f"{self.file.path} is a {self.maker} checkpoint whose {key} is {value!r:.60}; "
                f"it must be {' or '.join(map(repr, allowed))}"
            )

    def _matrix(self, key: str) -> list[int]:
        if len(shape := self.file.spec(key).shape) != 2 or 0 in shape:
            raise ValueError(f"{key} in {self.file.path} has shape {shape}; it must be a matrix")
        return shape

    def _check(self, key: str, shape: list[int], dtype: str) -> None:
        found = self.file.spec(key)
        if found.shape != shape or dtype not in found.dtype:
            raise ValueError(
                f"{key} in {self.file.path} is {found.dtype} {found.shape}; "
                f"{self.maker}'s layout needs {dtype} {shape}"
            )


class Gptq(PublishedFormat):
    maker, keys = "GPTQ", ("qweight", "scales", "qzeros", "g_idx")

    def check_config(self, config: Config) -> list[Any]:
        stated = [str(config[key]).lower() for key in _LAYOUT_KEYS if config.get(key)]
        layout = "marlin" if config.get("is_marlin_format") else [*stated, "gptq"][0]
        self._require("checkpoint_format", layout, "gptq", "gptq_v2")
        self._require("format", [layout, *stated][-1], layout)
        self._require("bits", config.get("bits"), 4, 8)
        self._require("pack_dtype", config.get("pack_dtype", "int32"), "int32")
        self.version = (2 if layout == "gptq_v2" else 1) if stated else None
        return [config.get("group_size")]

    def has_act_order(self, sizes: Sizes) -> bool:
        return bool(self.config.get("desc_act")) and not self.config.get("static_groups")

    def sizes(self, name: str) -> Sizes:
        groups, n = self._matrix(f"{name}.scales")
        bits = self._matrix(f"{name}.qzeros")[1] * 32 // n  # A layer may override the config's.
        self._require(f"number of bits in {name}", bits, 4, 8)
        words = self._matrix(f"{name}.qweight")[0]
        self._check(f"{name}.qweight", [words, n], "int32")
        self._check(f"{name}.qzeros", [groups, _words(n, bits)], "int32")
        self._check(f"{name}.scales", [groups, n], "float")
        return Sizes(words * 32 // bits, n, bits, groups)

    def codes(self, name: str, sizes: Sizes) -> Array:
        return _fields(self.file.read(f"{name}.qweight").T, sizes.bits).T

    def _borrows_across_fields(self) -> bool:
        """GPTQModel subtracts from the whole word, so a zero of 0 borrows from the next column."""
        writer = re.search(r"gptqmodel:(\d+)\.(\d+)", str(self.config.get("meta")).lower())
        return writer is not None and (int(writer[1]), int(writer[2])) <= _NEWEST_GPTQMODEL

    def zeros(self, name: str, sizes: Sizes) -> Array:
        words, where = self.file.read(f"{name}.qzeros"), f"{name}.qzeros in {self.file.path}"
        ones, middle = (1 << sizes.bits) - 1, 1 << sizes.bits - 1
        if self.version != 2:  # Version 1 stores each zero less one.
            if (_fields(words, sizes.bits) == ones).any() and not self._borrows_across_fields():
                raise ValueError(
                    f"{where} has a field of all ones, which writers mean in different ways; the "
                    "config's meta.quantizer must name the writer, and we know only gptqmodel, "
                    "up to {}.{}".format(*_NEWEST_GPTQMODEL)
                )
            words = words.view("uint32") + np.uint32(0xFFFFFFFF // ones)
        zeros = _fields(words, sizes.bits)[:, : sizes.n]
        if self.version is None and (zeros != middle).any():
            raise ValueError(
                f"{where} is asymmetric, and the config does not say how its zeros are stored; it "
                "must have a checkpoint_format: 'gptq' (as AutoGPTQ wrote them) or 'gptq_v2'"
            )
        if self.config.get("sym") and any((zeros == middle + off).all() for off in (-1, 1)):
            raise ValueError(
                f"{where} has zeros of {zeros[0, 0]} when read as GPTQ "
                f"version {self.version}; a symmetric layer's must be {middle}, so the config's "
                "checkpoint_format names the wrong version"
            )
        return zeros


class Awq(PublishedFormat):
    maker, keys = "AWQ", ("qweight", "scales", "qzeros", "g_idx")

    def check_config(self, config: Config) -> list[Any]:
        for key in ("version", "format"):
            self._require(key, str(config.get(key) or "gemm").lower(), "gemm")
        if config.get("backend") == "llm-awq":
            self._require("backend", "llm-awq", "autoawq")
        self._require("bits", config.get("bits", config.get("w_bit")), 4)
        return [config.get("group_size", config.get("q_group_size"))]

    def sizes(self, name: str) -> Sizes:
        (k, words), (groups, _) = self._matrix(f"{name}.qweight"), self._matrix(f"{name}.scales")
        self._check(f"{name}.qweight", [k, words], "int32")
        self._check(f"{name}.qzeros", [groups, words], "int32")
        self._check(f"{name}.scales", [groups, 8 * words], "float")
        return Sizes(k, 8 * words, 4, groups)

    def _unpacked(self, key: str) -> Array:
        """A word holds its even columns first, and then its odd ones."""
        fields = _fields(self.file.read(key), 4)
        return fields.reshape(-1, 2, 4).swapaxes(1, 2).reshape(fields.shape)

    def codes(self, name: str, sizes: Sizes) -> Array:
        return self._unpacked(f"{name}.qweight")

    def zeros(self, name: str, sizes: Sizes) -> Array:
        return self._unpacked(f"{name}.qzeros")


class CompressedTensors(PublishedFormat):
    maker = "compressed-tensors"
    keys = ("weight_packed", "weight_scale", "weight_zero_point", "weight_g_idx", "weight_shape")

    def check_config(self, config: Config) -> list[Any]:
        self._require("kv_cache_scheme", config.get("kv_cache_scheme"), None)
        self.schemes: list[Config] = []
        groups = config.get("config_groups")
        for group in groups.values() if isinstance(groups, dict) and groups else [None]:
            if not isinstance(group, dict) or not isinstance(weights := group.get("weights"), dict):
                raise ValueError(
                    f"{self.file.path} has the config group {group!r:.60}; it must describe weights"
                )
            self._require("format", group.get("format") or config.get("format"), "pack-quantized")
            for key in ("input_activations", "output_activations"):
                self._require(key, group.get(key), None)
            self._require("type", weights.get("type", "int"), "int")
            self._require("num_bits", weights.get("num_bits"), 4, 8)
            self._require("strategy", weights.get("strategy"), "group", "channel")
            self.schemes.append(weights)
        return [scheme.get("group_size") for scheme in self.schemes]

    def has_act_order(self, sizes: Sizes) -> bool:
        orders = [s.get("actorder") for s in self.schemes if s["num_bits"] == sizes.bits]
        return any(str(order).lower() in ("group", "dynamic", "true") for order in orders)

    def sizes(self, name: str) -> Sizes:
        self._check(f"{name}.weight_shape", [2], "int")
        n, k = self.file.read(f"{name}.weight_shape").tolist()
        words, groups = (self._matrix(f"{name}.{key}")[1] for key in self.keys[:2])
        stated = sorted({scheme["num_bits"] for scheme in self.schemes})
        bits = next((bits for bits in stated if _words(k, bits) == words), stated[0])
        self._check(f"{name}.weight_packed", [n, _words(k, bits)], "int32")
        self._check(f"{name}.weight_scale", [n, groups], "float")
        return Sizes(k, n, bits, groups)

    def codes(self, name: str, sizes: Sizes) -> Array:
        return _fields(self.file.read(f"{name}.weight_packed"), sizes.bits)[:, : sizes.k].T

    def zeros(self, name: str, sizes: Sizes) -> Array:
        key = f"{name}.weight_zero_point"
        if key not in self.file.specs and any(s.get("symmetric", True) for s in self.schemes):
            return np.full((sizes.groups, sizes.n), 1 << sizes.bits - 1, "uint8")
        self._check(key, [_words(sizes.n, sizes.bits), sizes.groups], "int32")
        return _fields(self.file.read(key).T, sizes.bits)[:, : sizes.n]

    def scales(self, name: str, sizes: Sizes) -> Array:
        return super().scales(name, sizes).T

"""What describes a format: its tensors and their shapes, and how to pack, multiply and split."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from paddle_ext._runtime.arrays import Array
from paddle_ext._runtime.compat import Tensor
from paddle_ext.ops.lora import Adapter

Layout = dict[str, tuple[list[int], str]]
"""The shape and dtype of each tensor of a packed weight, by its name."""

Weight = Any
"""A format's named tuple of tensors: one matrix, or a stack of them along a first axis."""

CHUNK = 64
"""Every format stores K in chunks of this many rows."""


def half_for(dtype: str) -> str:
    """The dtype of a weight's scales. A wider weight gets bfloat16, for its range."""
    return "float16" if dtype == "float16" else "bfloat16"


@dataclass(frozen=True)
class Format(ABC):
    """A subclass refuses a `group_size` that it lacks."""

    algo: str
    group_size: int = -1

    tensors: ClassVar[Any]
    """The class of its `Weight`."""
    scale: ClassVar[str]
    """The name of the tensor whose dtype the product runs in."""
    has_zero_point: ClassVar[bool] = False
    multiples: ClassVar[tuple[int, int]] = (CHUNK, 16)
    """A layer pads K and N with zeros to multiples of these."""
    checkpoint_names: ClassVar[Mapping[str, str]] = {}
    """FastDeploy's name for a tensor, where that is not ours."""

    @property
    def file_version(self) -> int:
        """The first version of our model files that can hold it."""
        return 1

    def padded_sizes(self, k: int, n: int) -> tuple[int, int]:
        return k + -k % self.multiples[0], n + -n % self.multiples[1]

    def checkpoint_key(self, layer: str, tensor: str) -> str:
        """In FastDeploy's checkpoints."""
        return f"{layer}.{self.checkpoint_names.get(tensor, tensor)}"

    def check_grad_precision(self, precision: str | None) -> None:
        if precision is not None:
            raise ValueError(f"grad_precision is {precision!r}; it must be None for {self.algo}")

    def weight(self, named: Mapping[str, Tensor]) -> Weight:
        """From tensors by name. Those that this format does not use may be missing."""
        return self.tensors(*map(named.get, self.tensors._fields))

    @abstractmethod
    def layout(self, k: int, n: int, half: str = "bfloat16") -> Layout:
        """For padded sizes."""

    @abstractmethod
    def sizes(self, weight: Weight) -> tuple[int, int]:
        """K and N, as stored."""

    @abstractmethod
    def pack(self, matrix: Tensor, importance: Tensor | None = None) -> Weight:
        """From a padded, 16-bit [K, N]. A format may weigh each row's error by `importance`."""

    @abstractmethod
    def unpack(self, weight: Weight) -> Tensor:
        """The padded, 16-bit [K, N]."""

    @abstractmethod
    def linear(
        self,
        x: Tensor,
        weight: Weight,
        bias: Tensor,
        features: tuple[int, int],
        grad_precision: str | None = None,
        adapter: Adapter | None = None,
    ) -> Tensor:
        """x @ W + bias, and the adapter's update, as one op for any float x and bias.

        `features` are W's unpadded sizes.
        """

    @abstractmethod
    def take_rows(self, weight: Weight, rows: range) -> Weight:
        """`rows` holds whole chunks, and starts where a group does."""

    @abstractmethod
    def take_columns(self, weight: Weight, columns: Array) -> Weight:
        """`columns` are indices, which for int8 and int4 must come in aligned runs of 16."""

    @abstractmethod
    def join_columns(self, weights: Sequence[Weight]) -> Weight:
        """The matrices side by side."""

"""A linear layer on a frozen int8 or int4 weight."""

from __future__ import annotations

import itertools
from dataclasses import replace

import numpy as np

from paddle_ext._runtime import compat
from paddle_ext._runtime.arrays import on_host
from paddle_ext._runtime.compat import Tensor
from paddle_ext.formats import QuantConfig
from paddle_ext.formats.config import PERMUTATION
from paddle_ext.formats.weight_only import Asymmetric, WeightOnlyFormat
from paddle_ext.nn.quantized import QuantizedLinear, from_packed


class WeightOnlyLinear(QuantizedLinear):
    """x @ W + bias, from the two results of `weight_quantize(W)`, ours or Paddle's.

    With `zero_point`, the weight is (q - zero_point) * scale. With `permutation`, an int32
    [in_features], packed row i is row permutation[i] of W, and the layer gathers x to match.
    """

    FAMILY = WeightOnlyFormat

    def __init__(
        self,
        quant_weight: Tensor,
        weight_scale: Tensor,
        bias: Tensor | None = None,
        algo: str = "weight_only_int8",
        group_size: int = -1,
        *,
        in_features: int | None = None,
        out_features: int | None = None,
        grad_precision: str | None = None,
        zero_point: Tensor | None = None,
        permutation: Tensor | None = None,
    ) -> None:
        packed = Asymmetric(quant_weight, weight_scale, zero_point)._asdict()
        packed[PERMUTATION] = permutation
        config = QuantConfig(algo, group_size, zero_point is not None)
        super().__init__(packed, bias, config, in_features, out_features)
        config.format.check_grad_precision(grad_precision)
        self.grad_precision = grad_precision

    def split(self, count: int, axis: int) -> list[WeightOnlyLinear]:
        """Shards of W for tensor parallelism, as even as whole tiles and groups allow.

        Row shards (`axis` 0) take consecutive parts of x, and their results add up; the first has
        the bias. Column shards (`axis` 1) each take x, and give consecutive parts of the result.
        """
        if axis not in (0, 1):
            raise ValueError(f"split: axis is {axis!r}; it must be 0 (rows) or 1 (columns)")
        if axis == 0 and self.packed_spec().permuted:
            raise ValueError(
                "split: axis is 0; it must be 1 for a layer with a permutation (act-order), "
                "whose groups of rows take features from all over x"
            )
        sizes = self.in_features, self.out_features
        step = 16 if axis else max(64, self.group_size)
        steps = -(-sizes[axis] // step)
        if not isinstance(count, int) or not 1 <= count <= steps:
            raise ValueError(
                f"split: count is {count!r}; it must be from 1 to {steps}, "
                f"as a shard takes whole steps of {step} from {sizes[axis]}"
            )
        bounds = [min(steps * i // count * step, sizes[axis]) for i in range(count + 1)]
        whole = (0, sizes[1 - axis])
        return [
            self._part(*((whole, part) if axis else (part, whole)))
            for part in itertools.pairwise(bounds)
        ]

    def _part(self, rows: tuple[int, int], columns: tuple[int, int]) -> WeightOnlyLinear:
        (k0, k1), (n0, n1), packed = rows, columns, self.packed()
        kind = self.quant_config.format
        k_end, n_end = kind.padded_sizes(k1, n1)
        weight = kind.take_rows(kind.weight(packed), range(k0, k_end))
        weight = kind.take_columns(weight, np.arange(n0, n_end))
        bias = None if k0 else on_host(self.bias, lambda array: array[n0:n1])
        if bias is not None and isinstance(self.bias, compat.Parameter):
            bias = compat.as_parameter(bias, compat.training_options(self.bias))
        order = {PERMUTATION: on_host(packed.get(PERMUTATION), np.copy)}
        spec = replace(self.packed_spec(), in_features=k1 - k0, out_features=n1 - n0)
        shard = from_packed(spec, weight._asdict() | order, bias)
        shard.float_dtype, shard.grad_precision = self.float_dtype, self.grad_precision
        return shard

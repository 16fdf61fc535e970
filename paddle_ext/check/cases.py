"""For one weight of a checkpoint, the cases that put it through each op that it fits."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from paddle_ext._runtime.arrays import Array, to_array, to_tensor
from paddle_ext.check import families
from paddle_ext.check.families import Family
from paddle_ext.check.weights import Weight
from paddle_ext.formats import INT2, INT4, INT8, INT25, Format

ROWS, HALF = 256, "bfloat16"

Case = tuple[Family, dict[str, Array]]
"""A case, and the arrays that take the place of some of its random inputs."""


def _packed(kind: Format, matrix: Array, device: str, group_size: int = -1) -> dict[str, Array]:
    weight = replace(kind, group_size=group_size).pack(to_tensor(matrix.astype(HALF), device))
    return {name: to_array(t) for name, t in weight._asdict().items() if t is not None}


def _quantized_cases(matrix: Array, device: str) -> Iterator[Case]:
    k, n = matrix.shape
    for kind, group_size in [(INT8, -1), (INT4, 64)]:
        case = families.WeightOnly(
            rows=ROWS, k=k, n=n, dtype=HALF, weight_dtype=kind.weight_dtype, group_size=group_size
        )
        yield case, _packed(kind, matrix, device, group_size)
    corner = matrix[:512, :64]  # The 2-bit encoders are slow on a CPU.
    for two_bit in (INT2, INT25):
        unzip = families.Unzip(batch=1, k=k, n=n, dtype=HALF, method=two_bit.algo)
        yield unzip, {two_bit.scale: matrix[:1]}
        linear = families.WintxLinear(
            rows=ROWS, k=len(corner), n=corner.shape[1], dtype=HALF, method=two_bit.algo
        )
        yield linear, _packed(two_bit, corner, device)
    yield families.Routing(rows=ROWS, width=k, dtype=HALF), {}
    for experts in (families.Experts, families.WeightOnlyExperts):
        yield experts(rows=ROWS, hidden=min(k, 256), inner=128, experts=4, dtype=HALF), {}


def cases_for(weight: Weight, device: str) -> Iterator[Case]:
    values, dtype = weight.values, "float32" if device == "cpu" else HALF
    bias = {} if weight.bias is None else {"bias": weight.bias}
    if values.ndim == 1:
        norm = families.LayerNorm(rows=ROWS, width=len(values), dtype=dtype, wide_parameters=True)
        yield norm, {"scale": values, **bias}
        return
    k, n = values.shape
    yield families.Linear(rows=ROWS, k=k, n=n, dtype=dtype), {"weight": values, **bias}
    yield families.ParamGradAdd(rows=ROWS, k=k, n=n, dtype=dtype), {}
    if k >= 9:
        d, c = min(k // 9, 128), min(n, 256)
        yield families.RankAttention(rows=ROWS, d=d, c=c), {"param": values[: 9 * d, :c]}
    if k >= 64 and n >= 16:
        yield from _quantized_cases(values[: k // 64 * 64, : n // 16 * 16], device)

"""Chooses int8 or int4 levels that keep a layer's outputs, on the device that holds its weight.

With H = R R^T for an upper triangular R, the output error of E = W - Q is |R^T E|^2. Row i of that
is R[i, i] * (E[i] + the sum over j < i of R[j, i] / R[i, i] * E[j]). So each row in turn is rounded
with that sum added, which is GPTQ's error feedback (Frantar et al., arXiv:2210.17323), and its own
rounding error counts R[i, i]^2 times. The scales are searched first, under those weights. As they
are then fixed, the rows can take any order, and the result needs no permutation.
"""

from __future__ import annotations

import numpy as np
import paddle

from paddle_ext import ops
from paddle_ext._runtime.arrays import to_tensor
from paddle_ext._runtime.compat import Tensor
from paddle_ext.formats.weight_only import Levels, WeightOnlyFormat
from paddle_ext.models.quantization.hessians import Factors

_BLOCK = 64  # Rows whose feedback to all later rows is one GEMM.
_PANEL = 1 << 26  # Columns are independent, and go in panels of about this many weights.


def _reciprocal(scales: Tensor) -> Tensor:
    return paddle.where(scales.abs() > 1e-37, 1 / scales, paddle.zeros_like(scales))


def _candidates(group: Tensor, kind: WeightOnlyFormat, half: str) -> tuple[Tensor, Tensor]:
    """Scales and zero points, [candidates, N], that span from 110% of the range down."""
    lowest, highest = kind.limits
    shares = np.arange(1.1, 0.39 if kind.group_size < 0 else 0.59, -0.05, dtype="float32")[:, None]
    low, high = group.min(0).clip(max=0), group.max(0).clip(min=0)
    if kind.has_zero_point:
        step = high / (highest - lowest) - low / (highest - lowest)
    else:  # A scale's sign is free, so the largest weight takes the side that has one more level.
        step = paddle.where(high > -low, high, low) / lowest
    scales = (to_tensor(shares, group.place) * step).astype(half).astype("float32")
    if not kind.has_zero_point:
        return scales, paddle.zeros_like(scales)
    below = (-0.5 - (high / 2 + low / 2) * _reciprocal(scales)).floor()
    return scales.tile([2, 1]), paddle.concat([below, below + 1]).clip(lowest, highest)


def _search(group: Tensor, importance: Tensor, kind: WeightOnlyFormat, half: str) -> list[Tensor]:
    """Each column's best scale and zero point, as [1, N]."""
    scales, zeros = _candidates(group, kind, half)
    errors, rows = [], (each.unbind() for each in (scales, _reciprocal(scales), zeros))
    for scale, reciprocal, zero in zip(*rows, strict=True):
        if kind.has_zero_point:
            steps = (group * reciprocal + zero).round_().clip_(*kind.limits) - zero
        else:
            steps = (group * reciprocal).round_().clip_(*kind.limits)
        errors.append(importance @ (steps * scale - group).square())
    best = paddle.stack(errors).argmin(0, keepdim=True)
    return [each.take_along_axis(best, 0) for each in (scales, zeros)]


def _round(
    weight: Tensor, scales: Tensor, zeros: Tensor, feedback: Tensor, kind: WeightOnlyFormat
) -> Tensor:
    """The levels. Row j's error reaches row i times feedback[i, j]. Scales and zeros are [K, N]."""
    levels, errors = [], paddle.zeros_like(weight)
    for first in range(0, len(weight), _BLOCK):
        block = slice(first, min(first + _BLOCK, len(weight)))
        own, scale, zero = weight[block], scales[block], zeros[block]
        wanted = own + ops.linear_v2(feedback[block, :first], errors[:first]) if first else own
        within = feedback[block, block].t().unsqueeze(2)
        parts = (own + zero * scale, scale, _reciprocal(scale), zero)
        found, rows = [], [within.unbind(), *(part.split(len(own)) for part in parts)]
        for row, (shares, shifted, step, reciprocal, offset) in enumerate(zip(*rows, strict=True)):
            levels.append(
                (wanted[row : row + 1] * reciprocal + offset).round_().clip_(*kind.limits)
            )
            found.append(shifted - levels[-1] * step)
            wanted = paddle.addmm(wanted, shares, found[-1])
        errors[block] = paddle.concat(found)
    return paddle.concat(levels)


def choose_levels(weight: Tensor, factors: Factors, kind: WeightOnlyFormat, half: str) -> Levels:
    """For a float32 [K, N]. The scales are values of the dtype `half`."""
    order, inverse_order, root, _ = factors
    (k, n), pivots = weight.shape, root.diagonal()
    feedback, importance = (root / pivots).t(), pivots.square().index_select(inverse_order)
    size = kind.rows_per_group(k)
    groups, width, panels = order // size, max(_PANEL // k, 1), []
    for first in range(0, n, width):
        panel = weight[:, first : first + width].contiguous()
        found = [
            _search(panel[i : i + size], importance[i : i + size], kind, half)
            for i in range(0, k, size)
        ]
        scales, zeros = (paddle.concat(each) for each in zip(*found, strict=True))
        spread = [each.index_select(groups) for each in (scales, zeros)]
        levels = _round(panel.index_select(order), spread[0], spread[1], feedback, kind)
        levels = levels.index_select(inverse_order).numpy().astype("int8")
        panels.append([levels, scales.numpy(), zeros.numpy().astype("int8")])
    return Levels(*(np.hstack(parts) for parts in zip(*panels, strict=True)))

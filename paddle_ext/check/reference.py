"""The ops in NumPy and float64, written from their formulas and sharing no code with them."""

from __future__ import annotations

from collections.abc import Sequence

import ml_dtypes
import numpy as np

from paddle_ext._runtime.arrays import Array
from paddle_ext._runtime.formulas import (  # noqa: F401
    layer_norm,
    layer_norm_grad,
    linear,
    linear_grad,
    rank_attention,
    rank_attention_grad,
    scale_of_each,
    weight_dequantize,
    weight_levels,
    wide,
)


def cast(array: Array, dtype: np.dtype) -> Array:
    """As a layer's op casts: float64 goes to a 16-bit dtype by way of float32."""
    return array.astype(np.promote_types(dtype, "float32")).astype(dtype)


def sum_noise(dtype: np.dtype) -> float:
    """How far a GEMM's sum on `dtype` may be off, as a share of the sum of its terms' sizes."""
    return 1e-15 if dtype == np.float64 else 1e-6


def rounded_product(x: Array, weight: Array) -> tuple[Array, Array]:
    """x @ weight rounded to x's dtype, and how far the noise of its sums could move that."""
    product = linear(x, weight)
    noise = sum_noise(x.dtype) * linear(np.abs(x), np.abs(weight))
    low, middle, high = (wide((product + s * noise).astype(x.dtype)) for s in (-1, 0, 1))
    return middle, np.maximum(high - middle, middle - low)


def philox(counters: Array, rounds: int) -> Array:
    """Philox4x32 under a key of 0. The counters are uint64 [n], and the result is uint32 [n, 4]."""
    low, half, zeros = np.uint64(0xFFFFFFFF), np.uint64(32), np.zeros_like(counters)
    a, b, c, d = counters & low, counters >> half, zeros, zeros
    for index in range(rounds):
        of_a, of_c = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        keys = [np.uint64(index * step % 2**32) for step in (0x9E3779B9, 0xBB67AE85)]
        a, b, c, d = of_c >> half ^ b ^ keys[0], of_c & low, of_a >> half ^ d ^ keys[1], of_a & low
    return np.stack([a, b, c, d], 1).astype(np.uint32)


def dropout_mask(seed: Array | None, shape: Sequence[int], rate: float) -> Array:
    """True for the elements that stay. Each output of Philox decides eight, by 15 bits each."""
    count = int(np.prod(shape))
    if seed is None:
        return np.ones(shape, bool)
    runs = np.arange(count // 8 + 1, dtype=np.uint64)
    bits = philox(seed.view(np.uint64) + runs * np.uint64(0x9E3779B97F4A7C15), 7).view(np.uint16)
    return (bits.ravel()[:count] & 0x7FFF >= int(rate * 32768)).reshape(shape)


def fp8_grad(
    out_grad: Array, packed: Array, scale: Array, bits: int, group_size: int = -1
) -> tuple[Array, Array]:
    """out_grad @ W^T with the roundings of docs/ops.md, and the sum of its terms' sizes."""

    def peak(values: Array, axis: int) -> Array:
        return np.abs(values).max(axis, keepdims=True, initial=np.float32(2**-100))

    def e4m3(values: Array) -> Array:
        return wide(values.astype(ml_dtypes.float8_e4m3fn))

    levels, scales = weight_levels(packed, bits).astype("float32"), scale.astype("float32")
    channel_peaks, up = peak(np.atleast_2d(scales), 0)[0], np.float32(512 >> bits)
    weight = e4m3(levels * scale_of_each(scales / channel_peaks * up, len(levels), group_size))
    scaled = out_grad.astype("float32") * channel_peaks
    row_peaks = peak(scaled, -1)
    dy = e4m3(scaled * (np.float32(448) / row_peaks)) * wide(row_peaks) / (448 * float(up))
    return dy @ weight.T, np.abs(dy) @ np.abs(weight.T)


def unzip_int2(
    zipped: Array, local_scale: Array, code_scale: Array, code_zp: Array, super_scale: Array
) -> Array:
    """One [K, N] matrix, rounded to the dtype of super_scale."""
    # The product of a byte and a float32 is exact in float64, which makes this a fused one.
    fused = (zipped * wide(code_scale) + wide(code_zp)).astype(np.float32)
    codes = np.floor(fused + np.float32(0.5)).astype(np.int64)
    k = np.arange(4 * len(zipped))[:, None]
    levels = (codes[k[:, 0] // 4] >> (9 - 3 * (k % 4)) & 63) - 32
    local = local_scale[k[:, 0] // 128] >> np.where(k // 64 % 2 == 0, 4, 0) & 15
    return (local * wide(super_scale) * levels).astype(super_scale.dtype)


def unzip_int25(zipped: Array, super_scale: Array) -> Array:
    words = zipped.view(np.uint16).astype(np.int64)
    group, row = np.divmod(np.arange(len(words) // 10 * 64), 64)
    shifts = np.array([13, 11, 9, 6, 4, 2, 0])[row % 7, None]
    levels = (words[10 * group + row // 7] >> shifts & 7) - 4
    step = (words[10 * group + 9] & 0x1FFF) * wide(super_scale)
    return (levels * step).astype(np.float32).astype(super_scale.dtype)


def unzip(zipped: Array, *scales: Array) -> Array:
    """One matrix or a stack of them, in either format."""
    if zipped.ndim == 3:
        entries = [[None if s is None else s[i] for s in scales] for i in range(len(zipped))]
        return np.stack([unzip(z, *entry) for z, entry in zip(zipped, entries, strict=True)])
    return (
        unzip_int2(zipped, *scales) if zipped.dtype == np.uint8 else unzip_int25(zipped, scales[3])
    )


def dequantize(algo: str, tensors: Sequence[Array], rounded: bool = True) -> Array:
    """One matrix in any format, with one scale a channel. It is float64 if it is not `rounded`."""
    *others, scale = tensors
    scale = scale if rounded else wide(scale)
    if algo.startswith("weight_only_int2"):
        return unzip(*others, scale)
    return weight_dequantize(others[0], scale, int(algo[-1]))


def deinterleave(zipped: Array) -> Array:
    """The experts' int2 bytes in the plain layout."""
    *stack, rows, columns = zipped.shape
    blocks = zipped.reshape(*stack, columns // 8, rows // 16, 8, 16)
    return np.moveaxis(blocks, [-4, -2], [-2, -1]).reshape(zipped.shape)


def unshuffle(decoded: Array) -> Array:
    """Input feature 8b + 2a + c of a group is its decoded row 16a + 2b + c."""
    k = np.arange(decoded.shape[-2])
    return decoded[..., k // 64 * 64 + k % 8 // 2 * 16 + k % 64 // 8 * 2 + k % 2, :]


def expert_ffn(x: Array, up_gate: Array, down: Array, bias: Array = None) -> tuple[Array, Array]:
    """One expert's result, and how far it may move if roundings on the way fall otherwise.

    h and the activation are rounded to x's dtype. A value that a float32 sum's noise could carry
    over the middle between two of its neighbours may become either.
    """

    def rounded(values: Array) -> Array:
        return wide(values.astype(x.dtype))

    def swiglu(gate: Array, up: Array) -> Array:
        return gate * up * (1 + np.tanh(gate / 2)) / 2

    h = linear(x, up_gate, bias)
    noise = 1e-6 * (linear(np.abs(x), np.abs(up_gate)) + np.abs(h))
    activation = rounded(swiglu(*np.split(rounded(h), 2, -1)))
    gates, ups = zip(*(np.split(rounded(h + s * noise), 2, -1) for s in (-1, 1)), strict=True)
    others = [rounded(swiglu(g, u) * f) for g in gates for u in ups for f in (1 - 1e-5, 1 + 1e-5)]
    moved = np.abs(np.stack(others) - activation).max(0)
    return linear(activation, down), linear(moved, np.abs(down))


def route(
    logits: Array, top_k: int, bias: Array = None, normalize: bool = True
) -> tuple[Array, Array, Array]:
    """(prefix_sum, weights, rows)"""
    powers = np.exp(wide(logits) - logits.max(1, keepdims=True))
    probabilities = powers / powers.sum(1, keepdims=True)
    scores = logits if bias is None else probabilities + bias
    choices = np.argsort(-scores, 1, kind="stable")[:, :top_k]
    weights = np.take_along_axis(probabilities, choices, 1)
    rows = np.argsort(np.argsort(choices, None, kind="stable")).reshape(choices.shape)
    counts = np.bincount(choices.reshape(-1), minlength=logits.shape[1])
    return counts.cumsum(), weights / (weights.sum(1, keepdims=True) if normalize else 1), rows


def combine(by_expert: Array, weights: Array, rows: Array) -> Array:
    return (wide(by_expert)[rows] * wide(weights)[..., None]).sum(1)

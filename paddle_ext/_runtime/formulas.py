"""Paddle's built-in ops in NumPy and float64, sharing no code with our kernels.

`enable` compares with these where Paddle has no kernel. `check.reference` adds our other ops.
"""

from __future__ import annotations

import numpy as np

from paddle_ext._runtime.arrays import Array


def wide(array: Array | None, absent: float = 0) -> Array:
    return np.float64(absent) if array is None else np.asarray(array, np.float64)


def layer_norm(
    x: Array, scale: Array, bias: Array, epsilon: float = 1e-5, centered: bool = True
) -> tuple[Array, Array, Array]:
    """(out, mean, variance) over the last axis. RMS norm is the one that is not centered."""
    x = wide(x)
    mean = x.mean(-1, keepdims=True) * centered
    variance = np.square(x - mean).mean(-1, keepdims=True)
    out = (x - mean) / np.sqrt(variance + epsilon) * wide(scale, 1) + wide(bias)
    return out, mean[..., 0], variance[..., 0]


def layer_norm_grad(
    x: Array, scale: Array, out_grad: Array, epsilon: float = 1e-5, centered: bool = True
) -> tuple[Array, Array, Array]:
    normalized, _, variance = layer_norm(x, None, None, epsilon, centered)
    dy = wide(out_grad)
    g = dy * wide(scale, 1)
    projected = g - g.mean(-1, keepdims=True) * centered
    projected -= normalized * (g * normalized).mean(-1, keepdims=True)
    rows = tuple(range(dy.ndim - 1))
    return (
        projected / np.sqrt(variance + epsilon)[..., None],
        (dy * normalized).sum(rows),
        dy.sum(rows),
    )


def linear(x: Array, weight: Array, bias: Array = None) -> Array:
    return wide(x) @ wide(weight) + wide(bias)


def linear_grad(x: Array, weight: Array, out_grad: Array) -> tuple[Array, Array, Array]:
    dy, rows = wide(out_grad), tuple(range(x.ndim - 1))
    return dy @ wide(weight).T, np.tensordot(wide(x), dy, (rows, rows)), dy.sum(rows)


def weight_levels(packed: Array, bits: int) -> Array:
    """The integers q[K, N]."""
    depth, channels = packed.shape[1], packed.shape[0] * 8 // bits
    k, n = np.arange(depth)[:, None], np.arange(channels)
    codes = packed.view(np.uint8).reshape(-1)
    if bits == 8:
        within = k % 64 // 16 * 16 + 2 * (k % 8) + k % 16 // 8
        levels = codes[n // 2 * 2 * depth + k // 64 * 128 + n % 2 * 64 + within] - 128.0
    else:
        within = k % 64 // 32 * 32 + 4 * (k % 8) + k % 32 // 8
        nibble = n // 4 * 4 * depth + k // 64 * 256 + n % 4 * 64 + within
        levels = (codes[nibble // 2] >> nibble % 2 * 4 & 15) - 8.0
    return levels


def scale_of_each(scale: Array, depth: int, group_size: int) -> Array:
    return scale if group_size < 0 else scale[np.arange(depth) // group_size]


def weight_dequantize(packed: Array, scale: Array, bits: int, group_size: int = -1) -> Array:
    """[K, N], rounded to the dtype of scale as the format asks."""
    levels = weight_levels(packed, bits)
    return (levels * scale_of_each(wide(scale), len(levels), group_size)).astype(scale.dtype)


def _live_pairs(rank_offset: Array) -> list[tuple[int, Array, Array]]:
    """(block, rows, peers) for each block of the parameter."""
    max_rank = rank_offset.shape[1] // 2
    ranks, peer_ranks, peers = rank_offset[:, :1], rank_offset[:, 1::2], rank_offset[:, 2::2]
    blocks = np.where((ranks > 0) & (peer_ranks > 0), (ranks - 1) * max_rank + peer_ranks - 1, -1)
    return [(b, np.nonzero(blocks == b)[0], peers[blocks == b]) for b in range(max_rank**2)]


def rank_attention(x: Array, rank_offset: Array, rank_param: Array) -> Array:
    d, out = x.shape[1], np.zeros((len(x), rank_param.shape[1]))
    for block, rows, peers in _live_pairs(rank_offset):
        np.add.at(out, rows, wide(x[peers]) @ wide(rank_param[block * d : (block + 1) * d]))
    return out


def rank_attention_grad(
    x: Array, rank_offset: Array, rank_param: Array, out_grad: Array
) -> tuple[Array, Array]:
    """(x_grad, rank_param_grad)"""
    d, x_grad, param_grad = x.shape[1], np.zeros(x.shape), np.zeros(rank_param.shape)
    for block, rows, peers in _live_pairs(rank_offset):
        part, dy = slice(block * d, (block + 1) * d), wide(out_grad[rows])
        param_grad[part] = wide(x[peers]).T @ dy
        np.add.at(x_grad, peers, dy @ wide(rank_param[part]).T)
    return x_grad, param_grad

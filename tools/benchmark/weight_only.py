"""The weight-only linear layer, in both directions."""

from __future__ import annotations

import functools
import importlib.util
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
import triton
import triton.language as tl

from benchmark import rivals
from benchmark.harness import (
    Call,
    Case,
    Sample,
    kernel_of,
    normal,
    to_paddle,
    to_torch,
    upstream_peer,
)
from paddle_ext import nn, ops, quant
from paddle_ext._runtime.loading import native
from paddle_ext.check import families

WEIGHTS = [(4096, 4096), (11008, 4096), (8192, 8192)]
ROWS = [16, 128, 512, 2048, 8192]
RAGGED_ROWS = [1, 50, 300, 1000, 5000, 20000]
OLDER_GPUS = {80: 163, 89: 99}  # With their KiB of shared memory.
OLDER_WEIGHTS = [(4096, 4096), (11008, 4096), (3584, 18944)]
OLDER_ROWS = [1, 16, 32, 64, 128, 256]
BLOCK = 2048
FP8_SHAPES = [(4096, 4096, 4096), (4096, 14336, 4096), (4096, 4096, 14336), (16384, 4096, 4096)]
FP8_SHAPES += [(5000, 3584, 18944), (1024, 4096, 4096)]
FP8_SLACK = 0.05  # Of the largest value. The error by norm is measured, and goes in the label.


@triton.jit
def _stream_dequantize(
    codes: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    k: tl.constexpr,
    bits: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """The traffic of upstream's dequantize at full speed: its codes in, and [N, K] out."""
    first = tl.program_id(0) * block
    packed = tl.load(codes + first * bits // 8 + tl.arange(0, block * bits // 8))
    if bits == 4:
        packed = tl.interleave(packed << 4 >> 4, packed >> 4)
    values = packed.to(tl.float32) * tl.load(scales + first // k).to(tl.float32)
    tl.store(out + first + tl.arange(0, block), values.to(tl.bfloat16))


class Layer:
    def __init__(self, n: int, k: int, bits: int, group_size: int = -1) -> None:
        self.n, self.k, self.bits, self.group_size = n, k, bits, group_size
        algo = f"weight_only_int{bits}"
        self.packed, self.scale = quant.weight_quantize(
            to_paddle(normal(k, n) / 50), algo, None, group_size
        )
        self.dense = to_torch(
            quant.weight_dequantize(self.packed, self.scale, algo, None, group_size)
        ).T.contiguous()
        self.codes, self.scales = to_torch(self.packed), to_torch(self.scale)
        self.label = f"{n} x {k}, int{bits}" + (
            f", groups of {group_size}" if group_size > 0 else ""
        )

    def _dequantized(self) -> torch.Tensor:
        out = torch.empty_like(self.dense)
        _stream_dequantize[(out.numel() // BLOCK,)](
            self.codes, self.scales, out, self.k, self.bits, BLOCK
        )
        return out

    def case(self, m: int, backward: bool, with_upstream: bool = False) -> Case:
        family = families.WeightOnly(
            rows=m,
            k=self.k,
            n=self.n,
            dtype="bfloat16",
            has_bias=False,
            weight_dtype=f"int{self.bits}",
            group_size=self.group_size,
        )
        sample = Sample(family, quant_weight=self.codes, weight_scale=self.scales)
        x, dy = sample.torch.x, sample.torch.dy

        def product(weight: torch.Tensor) -> torch.Tensor:
            return dy.to(weight.dtype) @ weight if backward else x.to(weight.dtype) @ weight.T

        peers: dict[str, Call] = {}
        if with_upstream:
            peers["upstream's steps"] = lambda: product(self._dequantized())
        if with_upstream and backward and self.group_size < 0:  # Paddle's gradient takes no groups.
            tensors = (self.codes, self.scales, dy, torch.empty_like(x))
            sizes = (m, self.k, self.n, self.bits)
            peers |= upstream_peer("weight_only_linear_grad", self.dense.nbytes, *tensors, *sizes)
        return sample.case(
            "weight_only_linear_grad" if backward else "weight_only_linear",
            f"{self.label}, M = {m}",
            lambda: [product(self.dense.double())],
            floor=lambda: product(self.dense),
            peers=peers,
        )


def _torchao(layer: Layer) -> rivals.Product:
    from torchao.prototype.hqq import triton_mixed_mm

    codes = layer.codes.view(torch.uint8).view(layer.k // 2, layer.n)
    zeros, group_size = -8 * layer.scales, layer.group_size
    return lambda dy: triton_mixed_mm(dy, codes, layer.scales, zeros, group_size, transposed=True)


def beside_humming(layer: Layer, rows: Sequence[int], arch: int | None = None) -> Iterator[Case]:
    humming = rivals.Humming(layer.dense, layer.group_size) if rivals.HAS_HUMMING else None
    for m in rows:
        case = layer.case(m, False)
        if humming:
            case.peers["Humming"] = functools.partial(humming.product(m, arch), normal(m, layer.k))
        yield case


def peers() -> Iterator[Case]:
    """Other fused kernels."""
    layer = Layer(11008, 4096, 4, 128)
    for case in beside_humming(layer, ROWS[:-1]):
        yield replace(case, shape=f"forward, {case.shape}")
    for m in ROWS[:-1]:
        case = layer.case(m, True)
        if importlib.util.find_spec("torchao"):
            case.peers["torchao"] = functools.partial(_torchao(layer), normal(m, layer.n))
        yield replace(case, shape=f"backward, {case.shape}")


def as_older_gpus() -> Iterator[Case]:
    """Our kernels and Humming's for sm_80 and sm_89, in those GPUs' shared memory, run here."""
    for (n, k), (arch, kib) in itertools.product(OLDER_WEIGHTS, OLDER_GPUS.items()):
        layer, int4pack = Layer(n, k, 4, 128), rivals.int4pack(n, k, 128)
        native().limit_arch(arch)
        native().limit_shared_memory(kib << 10)
        try:
            for m, case in zip(OLDER_ROWS, beside_humming(layer, OLDER_ROWS, arch), strict=True):
                case.peers["PyTorch int4"] = functools.partial(int4pack, normal(m, k))
                yield replace(case, shape=f"as sm_{arch}, {n} x {k}, M = {m}")
        finally:
            native().limit_arch(0)
            native().limit_shared_memory(0)


def _cases(backward: bool) -> Iterator[Case]:
    for (n, k), bits in itertools.product(WEIGHTS, (4, 8)):
        layer = Layer(n, k, bits)
        yield from (layer.case(m, backward, with_upstream=True) for m in ROWS)
    for bits in (4, 8):
        yield from (
            Layer(11008, 4096, bits).case(m, backward, with_upstream=True) for m in RAGGED_ROWS
        )
    for bits, group_size in [(4, 64), (8, 128)]:
        layer = Layer(11008, 4096, bits, group_size)
        yield from (layer.case(m, backward, with_upstream=True) for m in ROWS[:-1])


def _fp8_case(layer: Layer, m: int) -> Case:
    dy = normal(m, layer.n)
    given = {"x": to_paddle(normal(m, layer.k)), "weight": layer.packed, "bias": None}
    given |= {"weight_scale": layer.scale, "out_grad": to_paddle(dy)}
    given |= {"weight_dtype": f"int{layer.bits}", "group_size": layer.group_size}
    grad = functools.partial(ops.weight_only_linear_grad, **given)
    exact = dy.double() @ layer.dense.double()
    error = (to_torch(grad(precision="fp8")) - exact).norm() / exact.norm()
    return Case(
        f"{layer.label}, M = {m}, error {error:.1%}",
        lambda: [grad(precision="fp8")],
        lambda: [exact],
        kernel_of("weight_only_linear_fp8_grad", **given),
        floor=lambda: dy @ layer.dense,
        paddle_peers={"our 16-bit kernel": grad},
        slack=FP8_SLACK,
    )


def fp8() -> Iterator[Case]:
    for bits, group_size in [(4, -1), (4, 128), (8, -1)]:
        yield from (_fp8_case(Layer(n, k, bits, group_size), m) for m, n, k in FP8_SHAPES)


def _zero_point_cases(layer: Layer, m: int) -> Iterator[Case]:
    """Forward and backward, beside the same codes and scales without zero points."""
    half = 1 << layer.bits - 1
    zeros = torch.randint(-half, half, layer.scales.shape, dtype=torch.int8, device="cuda")
    weight = {"weight": layer.packed, "bias": None, "weight_scale": layer.scale}
    weight |= {"weight_dtype": f"int{layer.bits}", "group_size": layer.group_size}
    extra = {"zero_point": to_paddle(zeros)}
    algo = f"weight_only_int{layer.bits}"
    dense = to_torch(
        quant.weight_dequantize(layer.packed, layer.scale, algo, None, layer.group_size, **extra)
    )
    x, dy = normal(m, layer.k), normal(m, layer.n)

    def case(op: str, left: torch.Tensor, right: torch.Tensor, **inputs: object) -> Case:
        run = functools.partial(getattr(ops, op), **inputs, **weight)
        return Case(
            f"{'backward' if 'grad' in op else 'forward'}, {layer.label}, M = {m}",
            lambda: [run(**extra)],
            lambda: [left.double() @ right.double()],
            kernel_of(f"{op}_zero_point", **inputs, **weight, **extra),
            floor=lambda: left @ right,
            paddle_peers={"without zero points": run},
        )

    yield case("weight_only_linear", x, dense, x=to_paddle(x))
    yield case("weight_only_linear_grad", dy, dense.T, x=to_paddle(x), out_grad=to_paddle(dy))


def zero_point() -> Iterator[Case]:
    for n, k, bits, group_size in [
        (11008, 4096, 4, 128),
        (4096, 4096, 4, 64),
        (4096, 4096, 8, 128),
        (11008, 4096, 8, 32),
    ]:
        layer = Layer(n, k, bits, group_size)
        for m in [1, *ROWS]:
            yield from _zero_point_cases(layer, m)


def groups_of_32() -> Iterator[Case]:
    for n, k in [(11008, 4096), (4096, 4096), (3584, 18944)]:
        layer, usual = Layer(n, k, 4, 32), Layer(n, k, 4, 128)
        for m, backward in itertools.product([1, 8, 40, *ROWS], (False, True)):
            case = layer.case(m, backward)
            case.shape = f"{'backward' if backward else 'forward'}, {case.shape}"
            case.paddle_peers = {"groups of 128": usual.case(m, backward).ours}
            yield case


def _fp16_scales_case(layer: Layer, m: int) -> Case:
    """A bf16 model on a published checkpoint, beside the same layer with its scales in bf16."""
    x, algo = normal(m, layer.k), f"weight_only_int{layer.bits}"
    given = to_paddle(x)
    ours, plain = (
        nn.WeightOnlyLinear(layer.packed, scale, None, algo, layer.group_size)
        for scale in (to_paddle(layer.scales.half()), layer.scale)
    )
    return Case(
        f"{layer.label}, M = {m}",
        lambda: [ours(given)],
        lambda: [x.double() @ layer.dense.double().T],
        layer.case(m, backward=False).kernel,
        floor=lambda: x @ layer.dense.T,
        paddle_peers={"bf16 scales": lambda: plain(given)},
    )


def fp16_scales() -> Iterator[Case]:
    for n in (4096, 11008):
        layer = Layer(n, 4096, 4, 128)
        yield from (_fp16_scales_case(layer, m) for m in [1, *ROWS])


def backward() -> Iterator[Case]:
    return _cases(backward=True)


def forward() -> Iterator[Case]:
    return _cases(backward=False)

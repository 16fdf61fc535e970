"""Layer norm and RMS norm."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator
from typing import Any

import torch

from benchmark.harness import Call, Case, Sample, kernel_of, normal, upstream_peer
from paddle_ext.check import families
from paddle_ext.check.families.base import backward_of

BF16, FP32, FP64 = "bfloat16", "float32", "float64"
MAIN = [(16384, 768), (16384, 1024), (16384, 4096), (8192, 5120), (8192, 8192), (4096, 16384)]
MAIN += [(262144, 128)]
SMALL = [(512, 4096), (2048, 1024), (4096, 768)]
WIDTHS = [64, 96, 128, 192, 256, 320, 384, 512, 576, 640, 768, 896, 1024, 1133, 1152, 1280, 1536]
WIDTHS += [1600, 2048, 2304, 2560, 3072, 3584, 4096, 5120, 6144, 7168, 8192, 10240, 12288, 14336]
WIDTHS += [16384, 18432, 20480, 32768]
SWEEP_ELEMENTS = 1 << 26


class Norm(Sample):
    def __init__(self, rows: int, width: int, dtype: str = BF16, **options: Any) -> None:
        self.norm = families.LayerNorm(rows=rows, width=width, dtype=dtype, **options)
        super().__init__(self.norm)
        self.width, self.has_peers = width, not self.norm.wide_parameters
        self.x, self.scale, self.bias, self.dy = vars(self.torch).values()
        self.label = f"{rows} x {width}" + {BF16: "", FP32: ", fp32", FP64: ", fp64"}[dtype]
        self.label += "" if self.has_peers else ", fp32 parameters"

    def exact(self, x: torch.Tensor, centered: bool = True) -> tuple[torch.Tensor, ...]:
        """out, x_grad, scale_grad and, when centered, bias_grad."""
        leaves = [t.double().requires_grad_() for t in (x, self.scale, self.bias)[: 2 + centered]]
        norm = torch.nn.functional.layer_norm if centered else torch.nn.functional.rms_norm
        out = norm(leaves[0], [self.width], *leaves[1:], eps=1e-5)
        return out.detach(), *torch.autograd.grad(out, leaves, self.dy.double())

    def _torch_forward(self) -> tuple[torch.Tensor, ...]:
        return torch.native_layer_norm(self.x, [self.width], self.scale, self.bias, 1e-5)

    def forward(self) -> Case:
        x = self.x.double()
        return self.case(
            "layer_norm",
            self.label,
            lambda: [self.exact(self.x)[0], x.mean(-1), x.var(-1, correction=0)],
            floor=lambda: -self.x,
            peers={"PyTorch": self._torch_forward} if self.has_peers else {},
        )

    def _backward_peers(self, compiled: bool) -> dict[str, Call]:
        _, mean, rstd = self._torch_forward()
        arguments = (self.dy, self.x, [self.width], mean, rstd, self.scale, self.bias, [True] * 3)
        backward = torch.ops.aten.native_layer_norm_backward
        peers = {"PyTorch": lambda: backward(*arguments)}
        if self.x.dtype != torch.float64:
            saved = (self.x, self.scale, mean, self.x.float().var(-1, correction=0), self.dy)
            grads = map(torch.empty_like, (self.x, self.scale, self.bias))
            sizes = (*self.x.shape, self.x.element_size())
            peers |= upstream_peer("layer_norm_grad", 128 * self.width, *saved, *grads, *sizes)
        if not compiled:
            return peers
        if importlib.util.find_spec("cudnn"):
            importlib.import_module("cudnn.ops.norm.layernorm")  # Registers the op.
            tensors = (self.dy, self.x, self.scale.float()[None], mean, rstd)
            peers["cuDNN"] = lambda: torch.ops.cudnn.layernorm_bwd(
                *(tensor[..., None, None] for tensor in tensors)
            )
        torch.compiler.reset()
        fused = torch.compile(lambda *arguments: backward(*arguments), dynamic=False)
        peers["torch.compile"] = lambda: fused(*arguments)
        if importlib.util.find_spec("liger_kernel"):
            from liger_kernel.ops.layer_norm import layer_norm_backward

            given = (self.dy, self.x, self.scale, self.bias, mean.view(-1), rstd.view(-1))
            peers["Liger"] = lambda: layer_norm_backward(*given)
        return peers

    def backward(self, compiled: bool = False) -> Case:
        frozen = self.norm.wanted == ("x",)
        return self.case(
            "layer_norm_grad",
            self.label + (", frozen parameters" if frozen else ""),
            lambda: self.exact(self.x)[1 : 2 if frozen else 4],
            floor=lambda: self.x + self.dy,
            form="_for_x" if frozen else "",
            peers=self._backward_peers(compiled) if self.has_peers and not frozen else {},
        )

    def fused(self, centered: bool, adds: bool) -> Iterator[Case]:
        """Forward and backward. Each floor is elementwise passes that move the same bytes."""
        name = ("add_" if adds else "") + ("layer_norm" if centered else "rms_norm")
        family = families.FusedNorm(
            rows=len(self.x),
            width=self.width,
            dtype=BF16,
            centered=centered,
            has_residual=adds,
            autograd=True,
        )
        sample = Sample(
            family, x=self.x, scale=self.scale, dy=self.dy, bias=self.bias if centered else None
        )
        x, scale, bias, dy, residual, sum_grad = sample.paddle.values()
        total = self.x + sample.torch.residual if adds else self.x

        def exact_grads() -> list[torch.Tensor]:
            _, x_grad, *others = self.exact(total, centered)
            return [*([x_grad + sample.torch.dsum] * 2 if adds else [x_grad]), *others]

        read = torch.stack([self.x] * (1 + adds))
        yield Case(
            f"{name}, {self.label}",
            lambda: family.forward(x, residual, scale, bias),
            lambda: [self.exact(total, centered)[0], total][: 1 + adds],
            kernel_of(name, x=x, scale=scale, residual=residual),
            floor=lambda: -read,
        )
        flat = normal(2, self.x.numel() * (5 if adds else 3) // 3)
        yield Case(
            f"{name} backward, {self.label}",
            backward_of(family.forward, [x, residual, scale, bias], *[dy, sum_grad][: 1 + adds]),
            exact_grads,
            self.backward().kernel,
            floor=lambda: flat[0] + flat[1],
        )


def _main_shapes() -> Iterator[Norm]:
    yield from (Norm(*shape) for shape in MAIN)
    yield Norm(16384, 4096, FP32)
    yield from (Norm(*shape) for shape in SMALL)


def _sweep() -> Iterator[Norm]:
    yield from (Norm(SWEEP_ELEMENTS // width, width) for width in WIDTHS)
    yield from (
        Norm(SWEEP_ELEMENTS // width, width, wide_parameters=True) for width in (768, 4096, 12288)
    )
    yield from (Norm(rows, 1 << 20) for rows in (4, 64))
    yield from (Norm(SWEEP_ELEMENTS // 4 // width, width, FP64) for width in (1024, 4096))


def backward() -> Iterator[Case]:
    return (norm.backward(compiled=True) for norm in _main_shapes())


def forward() -> Iterator[Case]:
    return (norm.forward() for norm in _main_shapes())


def backward_sweep() -> Iterator[Case]:
    yield from (norm.backward() for norm in _sweep())
    yield from (
        Norm(SWEEP_ELEMENTS // width, width, wanted=("x",)).backward()
        for width in (768, 4096, 12288)
    )


def forward_sweep() -> Iterator[Case]:
    return (norm.forward() for norm in _sweep())


def fused() -> Iterator[Case]:
    for shape in [(16384, 1024), (16384, 4096), (8192, 8192)]:
        for centered, adds in [(True, True), (False, False), (False, True)]:
            yield from Norm(*shape).fused(centered, adds)

"""Layer norm and RMS norm."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator, Sequence

import paddle
import torch

from benchmark.harness import Call, Case, backward_of, normal, specs, to_paddle
from paddle_ext import functional, kernel_for, ops

BF16, FP32, FP64 = torch.bfloat16, torch.float32, torch.float64
MAIN = [
    (16384, 768),
    (16384, 1024),
    (16384, 4096),
    (8192, 5120),
    (8192, 8192),
    (4096, 16384),
    (262144, 128),
]
WIDTHS = [
    64,
    96,
    128,
    192,
    256,
    320,
    384,
    512,
    576,
    640,
    768,
    896,
    1024,
    1133,
    1152,
    1280,
    1536,
    1600,
]
WIDTHS += [2048, 2304, 2560, 3072, 3584, 4096, 5120, 6144, 7168, 8192, 10240, 12288, 14336, 16384]
WIDTHS += [18432, 20480, 32768]
SWEEP_ELEMENTS = 1 << 26


class Norm:
    def __init__(
        self,
        rows: int,
        width: int,
        dtype: torch.dtype = BF16,
        parameters: torch.dtype | None = None,
    ) -> None:
        self.width, parameters = width, parameters or dtype
        self.x, self.dy = (
            normal(rows, width, dtype=dtype, mean=0.3),
            normal(rows, width, dtype=dtype),
        )
        self.scale, self.bias = (
            normal(width, dtype=parameters, mean=1),
            normal(width, dtype=parameters),
        )
        self.inputs = to_paddle(self.x), to_paddle(self.scale), to_paddle(self.bias)
        self.specs = specs(x=self.x, scale=self.scale, bias=self.bias)
        self.label = f"{rows} x {width}" + {BF16: "", FP32: ", fp32", FP64: ", fp64"}[dtype]
        self.label += ", fp32 parameters" if parameters != dtype else ""
        self.has_peers = parameters == dtype

    def exact(self, x: torch.Tensor, centered: bool = True) -> tuple[torch.Tensor, ...]:
        """out, x_grad, scale_grad and, when centered, bias_grad."""
        leaves = [t.double().requires_grad_() for t in (x, self.scale, self.bias)[: 2 + centered]]
        norm = torch.nn.functional.layer_norm if centered else torch.nn.functional.rms_norm
        out = norm(leaves[0], [self.width], *leaves[1:], eps=1e-5)
        return out.detach(), *torch.autograd.grad(out, leaves, self.dy.double())

    def _builtin(self, *inputs: paddle.Tensor) -> paddle.Tensor:
        return paddle.nn.functional.layer_norm(inputs[0], self.width, *inputs[1:])

    def _torch_forward(self) -> tuple[torch.Tensor, ...]:
        return torch.native_layer_norm(self.x, [self.width], self.scale, self.bias, 1e-5)

    def forward(self) -> Case:
        return Case(
            self.label,
            lambda: ops.layer_norm(*self.inputs)[:1],
            lambda: self.exact(self.x)[:1],
            kernel_for("layer_norm", **self.specs),
            floor=lambda: -self.x,
            peers={"PyTorch": self._torch_forward} if self.has_peers else {},
            builtin=lambda: lambda: self._builtin(*self.inputs),
        )

    def _backward_peers(self, compiled: bool) -> dict[str, Call]:
        _, mean, rstd = self._torch_forward()
        arguments = (self.dy, self.x, [self.width], mean, rstd, self.scale, self.bias, [True] * 3)
        backward = torch.ops.aten.native_layer_norm_backward
        peers = {"PyTorch": lambda: backward(*arguments)}
        if not compiled:
            return peers
        torch.compiler.reset()
        fused = torch.compile(lambda *arguments: backward(*arguments), dynamic=False)
        peers["torch.compile"] = lambda: fused(*arguments)
        if importlib.util.find_spec("liger_kernel"):
            from liger_kernel.ops.layer_norm import layer_norm_backward

            saved = (self.dy, self.x, self.scale, self.bias, mean.view(-1), rstd.view(-1))
            peers["Liger"] = lambda: layer_norm_backward(*saved)
        return peers

    def backward(self, wanted: Sequence[str] | None = None, compiled: bool = False) -> Case:
        saved = (*ops.layer_norm(*self.inputs)[1:], to_paddle(self.dy))
        statistic = (self.x.shape[:1], "float64" if self.x.dtype == FP64 else "float32")
        form = "layer_norm_grad_for_x" if wanted else "layer_norm_grad"
        return Case(
            self.label + (", frozen parameters" if wanted else ""),
            lambda: ops.layer_norm_grad(*self.inputs, *saved, wanted=wanted),
            lambda: self.exact(self.x)[1 : 2 if wanted else 4],
            kernel_for(
                form, **self.specs, **specs(out_grad=self.dy), mean=statistic, variance=statistic
            ),
            floor=lambda: self.x + self.dy,
            peers=self._backward_peers(compiled) if self.has_peers and not wanted else {},
            builtin=None if wanted else lambda: backward_of(self._builtin, self.inputs, saved[2]),
        )

    def fused(self, centered: bool, adds: bool) -> Iterator[Case]:
        """Forward and backward. Each floor is elementwise passes that move the same bytes."""
        name = ("add_" if adds else "") + ("layer_norm" if centered else "rms_norm")
        norm = functional.layer_norm if centered else functional.rms_norm
        residual, sum_grad = normal(2, *self.x.shape)
        inputs = [*map(to_paddle, [self.x, residual][: 1 + adds]), *self.inputs[1 : 2 + centered]]
        total = self.x + residual if adds else self.x
        tensors = {"x": self.x, "scale": self.scale} | ({"residual": residual} if adds else {})
        kernel = kernel_for(name, **specs(**tensors))

        def call(x: paddle.Tensor, *rest: paddle.Tensor) -> Sequence[paddle.Tensor]:
            if adds:
                return norm(x, self.width, *rest[1:], residual=rest[0])
            return [norm(x, self.width, *rest)]

        def exact_grads() -> list[torch.Tensor]:
            _, x_grad, *others = self.exact(total, centered)
            return [*([x_grad + sum_grad] * 2 if adds else [x_grad]), *others]

        both = torch.stack([self.x, residual])
        yield Case(
            f"{name}, {self.label}",
            lambda: call(*inputs),
            lambda: [self.exact(total, centered)[0], total][: 1 + adds],
            kernel,
            floor=lambda: -(both if adds else self.x),
        )
        flat = normal(2, self.x.numel() * (5 if adds else 3) // 3)
        statistic = (self.x.shape[:1], "float32")
        saved = {"out_grad": self.specs["x"], "mean": statistic, "variance": statistic}
        yield Case(
            f"{name} backward, {self.label}",
            backward_of(call, inputs, *map(to_paddle, [self.dy, sum_grad][: 1 + adds])),
            exact_grads,
            kernel_for("layer_norm_grad", **self.specs, **saved),
            floor=lambda: flat[0] + flat[1],
        )


def _main_shapes() -> Iterator[Norm]:
    yield from (Norm(*shape) for shape in MAIN)
    yield Norm(16384, 4096, FP32)
    yield Norm(512, 4096)


def _sweep() -> Iterator[Norm]:
    yield from (Norm(SWEEP_ELEMENTS // width, width) for width in WIDTHS)
    yield from (Norm(SWEEP_ELEMENTS // width, width, BF16, FP32) for width in (768, 4096, 12288))
    yield from (Norm(rows, 1 << 20) for rows in (4, 64))
    yield from (Norm(SWEEP_ELEMENTS // 4 // width, width, FP64) for width in (1024, 4096))


def backward() -> Iterator[Case]:
    return (norm.backward(compiled=True) for norm in _main_shapes())


def forward() -> Iterator[Case]:
    return (norm.forward() for norm in _main_shapes())


def backward_sweep() -> Iterator[Case]:
    yield from (norm.backward() for norm in _sweep())
    yield from (
        Norm(SWEEP_ELEMENTS // width, width).backward(["x"]) for width in (768, 4096, 12288)
    )


def forward_sweep() -> Iterator[Case]:
    return (norm.forward() for norm in _sweep())


def fused() -> Iterator[Case]:
    for shape in [(16384, 1024), (16384, 4096), (8192, 8192)]:
        for centered, adds in [(True, True), (False, False), (False, True)]:
            yield from Norm(*shape).fused(centered, adds)

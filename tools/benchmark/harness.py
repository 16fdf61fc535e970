"""Checks a case, then times Paddle and PyTorch calls the same way."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import paddle
import torch
from paddle.device.cuda.graphs import CUDAGraph

from paddle_ext._runtime.compat import Tensor
from paddle_ext.check.arrays import tolerance
from paddle_ext.report import Kernel

Call = Callable[[], Any]
ROUNDS = 25


@dataclass
class Case:
    shape: str
    ours: Callable[[], Sequence[Tensor]]
    exact: Callable[[], Sequence[torch.Tensor]]
    kernel: Kernel
    floor: Call
    peers: dict[str, Call] = field(default_factory=dict)
    paddle_peers: dict[str, Call] = field(default_factory=dict)
    builtin: Callable[[], Call] | None = None
    """Makes the call of Paddle's own op. It is not asked where Paddle's ops cannot run."""
    slack: torch.Tensor | float = 0
    """For a chain of ops: the further error that is allowed, as a share of the largest value."""
    peak_bytes: dict[str, int] = field(default_factory=dict)


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16, mean: float = 0) -> torch.Tensor:
    return (torch.randn(shape, device="cuda") + mean).to(dtype)


def to_paddle(tensor: torch.Tensor | None) -> Tensor:
    """Shares the memory."""
    if tensor is None:
        return None
    torch.cuda.synchronize()
    return paddle.utils.dlpack.from_dlpack(torch.utils.dlpack.to_dlpack(tensor))


def to_torch(tensor: Tensor) -> torch.Tensor:
    paddle.device.synchronize()
    return torch.utils.dlpack.from_dlpack(paddle.utils.dlpack.to_dlpack(tensor))


def specs(**arguments: object) -> dict[str, Any]:
    """The arguments as `kernel_for` takes them."""
    return {
        name: (a.shape, str(a.dtype).removeprefix("torch.")) if isinstance(a, torch.Tensor) else a
        for name, a in arguments.items()
        if a is not None
    }


class _Seed(paddle.autograd.PyLayer):
    """Hands out_grads to the backward as they are. `paddle.grad` would copy them first."""

    @staticmethod
    def forward(context: Any, *outputs: Tensor, out_grads: Sequence[Tensor]) -> Tensor:
        context.out_grads = tuple(out_grads)
        return paddle.to_tensor([0.0], place=paddle.CPUPlace())

    @staticmethod
    def backward(context: Any, _: Tensor) -> tuple[Tensor, ...]:
        return context.out_grads


def backward_of(function: Callable[..., Any], inputs: Sequence[Tensor], *out_grads: Tensor) -> Call:
    """The backward alone of a Paddle function."""
    leaves = [tensor.detach() for tensor in inputs]
    for leaf in leaves:
        leaf.stop_gradient = False
    outputs = function(*leaves)
    end = _Seed.apply(
        *(outputs if isinstance(outputs, Sequence) else [outputs]), out_grads=out_grads
    )
    return lambda: paddle.grad(end, leaves, end.detach(), retain_graph=True)


def check(case: Case) -> None:
    results = [to_torch(tensor) for tensor in case.ours() if tensor is not None]
    for index, (result, exact) in enumerate(zip(results, case.exact(), strict=True)):
        allowed = tolerance(exact.double().abs(), str(result.dtype).removeprefix("torch."))
        allowed += case.slack * exact.abs().max()
        worst = ((result.double() - exact).abs() / allowed).max().item()
        if result.shape != exact.shape or not worst <= 1:
            raise AssertionError(f"{case.shape}: output {index} is {worst:.3g} times its tolerance")


class PaddleGraph:
    def __init__(self, call: Call) -> None:
        call()
        paddle.device.synchronize()
        self.graph = CUDAGraph()
        self.graph.capture_begin()
        self.outputs = call()
        self.graph.capture_end()
        self.replay = self.graph.replay

    def reset(self) -> None:
        del self.outputs
        self.graph.reset()


def torch_graph(call: Call) -> torch.cuda.CUDAGraph:
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph


@functools.cache
def _larger_than_l2() -> torch.Tensor:
    return torch.empty(256 << 20, dtype=torch.uint8, device="cuda")


def time_graphs(graphs: dict[str, Any]) -> dict[str, float]:
    """Median microseconds of a replay on a cold L2. The graphs take turns, to share any drift."""
    events: dict[str, list[Any]] = {name: [] for name in graphs}
    flush = _larger_than_l2()
    torch.cuda.synchronize()
    with torch.cuda.stream(
        torch.cuda.ExternalStream(paddle.device.cuda.current_stream().cuda_stream)
    ):
        for turn in range(ROUNDS):
            names = list(graphs)
            for name in names[::-1] if turn % 2 else names:
                start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
                flush.zero_()
                start.record()
                graphs[name].replay()
                end.record()
                events[name].append((start, end))
    torch.cuda.synchronize()
    for graph in graphs.values():
        graph.reset()
    return {
        name: 1e3 * statistics.median(start.elapsed_time(end) for start, end in pairs)
        for name, pairs in events.items()
    }

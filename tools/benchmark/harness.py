"""Checks a case, then times Paddle and PyTorch calls the same way."""

from __future__ import annotations

import functools
import inspect
import math
import random
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np
import paddle
import torch
import upstream
from paddle.device.cuda.graphs import CUDAGraph

from paddle_ext import kernel_for, ops
from paddle_ext._runtime.compat import Tensor
from paddle_ext._runtime.dispatch import dtype_name
from paddle_ext.check import samples
from paddle_ext.check.arrays import tolerance
from paddle_ext.check.families.base import Family, OpCall
from paddle_ext.library import Kernel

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
    builtin: Callable[[], Call | None] | None = None
    """Makes the call of Paddle's own op. It is not asked where Paddle's ops cannot run."""
    slack: torch.Tensor | float = 0
    """For a chain of ops: the further error that is allowed, as a share of the largest value."""
    peak_bytes: dict[str, int] = field(default_factory=dict)
    is_eager: bool = False
    """Whether our call is repeated as it is, and not replayed from a CUDA graph."""


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16, mean: float = 0) -> torch.Tensor:
    return (torch.randn(shape, device="cuda") + mean).to(dtype)


def to_paddle(tensor: torch.Tensor | None) -> Tensor:
    if tensor is None:
        return None
    torch.cuda.synchronize()
    return paddle.utils.dlpack.from_dlpack(torch.utils.dlpack.to_dlpack(tensor))


def to_torch(tensor: Tensor) -> torch.Tensor:
    paddle.device.synchronize()
    return torch.utils.dlpack.from_dlpack(paddle.utils.dlpack.to_dlpack(tensor))


def _draw(described: samples.Input) -> torch.Tensor:
    """On the GPU, where NumPy would take seconds. The kinds that only refine a distribution, for
    the tests' sake, are drawn from the plain one."""
    shape, dtype = tuple(described.shape), getattr(torch, described.dtype)
    match described:
        case samples.Normal(mean=mean, spread=spread):
            return (spread * torch.randn(shape, device="cuda") + mean).to(dtype)
        case samples.Uniform(low=low, high=high):
            return torch.empty(shape, device="cuda").uniform_(low, high).to(dtype)
        case samples.Codes():
            limits = torch.iinfo(dtype)
            return torch.randint(limits.min, limits.max + 1, shape, dtype=dtype, device="cuda")
    return torch.from_numpy(described.sample(np.random.default_rng(0))).cuda()


def draw(inputs: samples.Inputs) -> dict[str, torch.Tensor]:
    return {name: None if each is None else _draw(each) for name, each in inputs.items()}


def upstream_peer(name: str, temporary_bytes: int, *arguments: Any) -> dict[str, Call]:
    """The column of Paddle's own kernels, where they are built. See tools/upstream."""
    if not upstream.is_built():
        return {}

    def call() -> None:
        size = upstream.SPARE_BYTES + temporary_bytes
        workspace = torch.empty(size, dtype=torch.uint8, device="cuda")
        upstream.launch(name, torch.cuda.current_stream().cuda_stream, workspace, *arguments)

    return {"Paddle": call}


def random_rows(rng: random.Random, least: int, most: int) -> int:
    """Uniform in its logarithm."""
    return round(math.exp(rng.uniform(math.log(least), math.log(most))))


def kernel_of(form: str, **arguments: Any) -> Kernel:
    """`kernel_for`, on Paddle tensors."""
    given: dict[str, Any] = {
        name: (value.shape, dtype_name(value)) if isinstance(value, paddle.Tensor) else value
        for name, value in arguments.items()
        if value is not None and name not in ("wanted", "input_grad")
    }
    return kernel_for(form, **given)


class Sample:
    """One case of a family, with its inputs in both frameworks. `given` replaces random ones."""

    def __init__(self, family: Family, **given: torch.Tensor) -> None:
        self.family, described = family, family.described()
        drawn = draw({name: each for name, each in described.items() if name not in given})
        self.torch = SimpleNamespace(**drawn, **given)
        self.paddle = {name: to_paddle(getattr(self.torch, name)) for name in described}

    @functools.cached_property
    def calls(self) -> dict[str, OpCall]:
        return self.family.record(self.paddle)[1]

    def case(
        self, op: str, shape: str, exact: Call, floor: Call, form: str = "", **rest: Any
    ) -> Case:
        """Times the family's call of `op`. `form` is what the registered name has after that."""
        call = self.calls[op]
        arguments = inspect.signature(getattr(ops, op)).bind(*call.args, **call.kwargs).arguments
        kernel, builtin = kernel_of(op + form, **arguments), lambda: self.family.builtin(call)
        return Case(shape, call.repeat, exact, kernel, floor, builtin=builtin, **rest)


def errors(case: Case) -> Iterator[str]:
    """A line for each result that is further from float64 than the tolerance allows."""
    results = [to_torch(tensor) for tensor in case.ours() if tensor is not None]
    for index, (result, exact) in enumerate(zip(results, case.exact(), strict=True)):
        allowed = tolerance(exact.double().abs(), str(result.dtype).removeprefix("torch."))
        allowed += case.slack * exact.abs().max()
        worst = ((result.double() - exact).abs() / allowed).max().item()
        if result.shape != exact.shape or not worst <= 1:
            yield f"{case.shape}: output {index} is {worst:.3g} times its tolerance"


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

"""Rank attention. The floor is always the one SGEMM [R D, B] @ [B, C] of a table with no gaps."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from benchmark.harness import Call, Case, Sample, kernel_of, to_paddle, to_torch, upstream_peer
from paddle_ext import functional, ops
from paddle_ext._runtime.dispatch import GradientOp
from paddle_ext.check import families

SHAPES = [(4096, 128, 128), (16384, 128, 128), (32768, 128, 128), (8192, 512, 256)]
_GRAD = GradientOp("rank_attention_backward", ("x", "rank_param"))


class Attention(Sample):
    """The family runs both gradients at once. Here each is timed alone, and so is `out`."""

    def __init__(
        self,
        rows: int,
        d: int,
        c: int,
        max_rank: int = 3,
        pages: Sequence[int] = (),
        hot_rows: bool = False,
    ) -> None:
        """With `hot_rows`, every row names row 0 as each of its peers."""
        sizes = tuple(pages or [max_rank])
        super().__init__(
            families.RankAttention(rows=rows, d=d, c=c, max_rank=max_rank, pages=sizes)
        )
        self.x, self.table, self.param, self.dy = vars(self.torch).values()
        if hot_rows:
            self.table[:, 2::2] = 0
            self.paddle["table"] = to_paddle(self.table)
        x, table, param, self.out_grad = self.paddle.values()
        self.inputs, self.max_rank = (x, table, param), max_rank
        self.arguments = {"x": x, "rank_offset": table, "rank_param": param, "max_rank": max_rank}
        self.input_help = to_torch(ops.rank_attention(*self.inputs, max_rank)[0])
        self.ranks = (
            self.table[:, 0] == torch.arange(1, max_rank + 1, device="cuda")[:, None]
        ).float()
        self.label = f"{rows} x {d} x {c}" + (f", R = {max_rank}" if max_rank != 3 else "")
        self.label += ", skewed" if pages else ", hot rows" if hot_rows else ""

    def _exact(self) -> list[torch.Tensor]:
        """out, x_grad and rank_param_grad."""
        x, param = self.x.double().requires_grad_(), self.param.double().requires_grad_()
        peers = (x[self.table[:, 2::2]] * (self.table[:, 1::2, None] > 0)).flatten(1)
        blocks = param.view(self.max_rank, -1, param.shape[1])
        out = (self.ranks[..., None] * (peers @ blocks)).sum(0)
        return [out.detach(), *torch.autograd.grad(out, [x, param], self.dy.double())]

    def _sgemm(self) -> torch.Tensor:
        return self.input_help.T @ self.dy

    def _upstream(self, name: str, *tensors: torch.Tensor) -> dict[str, Call]:
        """Paddle keeps an [R D, C] matrix for each row. Its forward counts those in 32 bits."""
        elements = self.input_help.numel() * self.dy.shape[1]
        if name == "rank_attention" and elements >= 2**31:
            return {}
        sizes = (len(self.x), self.max_rank, self.x.shape[1], self.dy.shape[1])
        return upstream_peer(name, 4 * elements, *tensors, *sizes)

    def param_grad(self, with_upstream: bool = False) -> Case:
        saved = (self.input_help, self.table[:, 0].float(), self.dy)
        return Case(
            self.label,
            lambda: [
                ops.rank_attention_grad(*self.inputs, None, None, self.out_grad, self.max_rank)
            ],
            lambda: self._exact()[2:],
            kernel_of(
                "rank_attention_grad_for_rank_param", **self.arguments, out_grad=self.out_grad
            ),
            floor=self._sgemm,
            peers=self._upstream("rank_attention_grad", *saved, torch.empty_like(self.param))
            if with_upstream
            else {},
        )

    def products(self, with_upstream: bool = False) -> Iterator[Case]:
        outputs = map(torch.empty_like, (self.input_help, self.dy, self.ranks[0]))
        tensors = (self.x, self.table, self.param, *outputs)
        yield Case(
            f"forward, {self.label}",
            lambda: [functional.rank_attention(*self.inputs, self.max_rank)],
            lambda: self._exact()[:1],
            kernel_of("rank_attention_out", **self.arguments),
            floor=self._sgemm,
            peers=self._upstream("rank_attention", *tensors) if with_upstream else {},
        )
        yield Case(
            f"x's gradient, {self.label}",
            lambda: _GRAD(
                (*self.inputs, None, None, self.out_grad), (self.max_rank, 0, False), ["x"]
            ),
            lambda: self._exact()[1:2],
            kernel_of("rank_attention_grad_for_x", **self.arguments, out_grad=self.out_grad),
            floor=self._sgemm,
        )


def _sweep() -> Iterator[Attention]:
    for d, c in [(64, 32), (64, 64), (100, 200), (256, 64), (250, 130)]:
        yield Attention(16384, d, c)
    yield from (Attention(16384, 128, 128, max_rank) for max_rank in (2, 5, 8))
    yield Attention(32768, 128, 128, pages=[1] * 12 + [2, 2, 3, 4])


def param_grad() -> Iterator[Case]:
    yield from (Attention(*shape).param_grad(with_upstream=True) for shape in SHAPES)
    yield from (attention.param_grad() for attention in _sweep())


def products() -> Iterator[Case]:
    for shape in SHAPES:
        yield from Attention(*shape).products(with_upstream=True)
    for attention in _sweep():
        yield from attention.products()


def hot_rows() -> Iterator[Case]:
    for is_hot in (False, True):
        yield [*Attention(20000, 128, 128, hot_rows=is_hot).products()][1]

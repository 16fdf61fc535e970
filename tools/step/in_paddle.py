"""The step on our layers: `python -m step.in_paddle [fp8]`.

Attention, RoPE, the embedding, the sums and AdamW are Paddle's built-in ops.
"""

from __future__ import annotations

import functools
import math
import sys
import time
from typing import Any

import numpy as np
import paddle
from paddle.distributed.fleet.utils import recompute
from paddle.incubate.nn.functional import fused_rotary_position_embedding
from paddle.nn.functional.flash_attention import flash_attention

import paddle_ext
from paddle_ext import nn
from paddle_ext._runtime.arrays import Array, to_array, to_tensor
from paddle_ext._runtime.compat import Tensor
from paddle_ext.formats import QuantConfig
from paddle_ext.formats.experts import Experts, stack
from step import plan
from step.plan import HEAD_WIDTH, Model, Run


def _linear(k: int, n: int, has_bias: bool = False) -> paddle.nn.Layer:
    weight = paddle.ParamAttr(initializer=paddle.nn.initializer.Normal(0, 0.02))
    return nn.Linear(k, n, weight, None if has_bias else False)


def _mlp(width: int, inner: int) -> paddle.nn.Layer:
    return nn.GatedMLP(_linear(width, inner), _linear(width, inner), _linear(inner, width))


@functools.cache
def _packed_experts(model: Model) -> list[list[Array]]:
    """One layer's, on the host. Every layer gets a copy."""
    sizes = [(model.width, 2 * model.expert_inner), (model.expert_inner, model.width)]
    kind, stacks = QuantConfig("weight_only_int4", plan.GROUP_SIZE).format, []
    for k, n in sizes:
        matrices = (
            kind.pack(_linear(k, n).weight.astype("bfloat16")) for _ in range(model.experts)
        )
        stacks.append(list(map(to_array, stack(matrices))))
    return stacks


class Mixture(paddle.nn.Layer):
    def __init__(self, model: Model) -> None:
        super().__init__()
        up_gate, down = ([to_tensor(a, None) for a in each] for each in _packed_experts(model))
        self.experts, self.top_k = nn.GroupedExperts(Experts(up_gate, down)), model.top_k
        self.shared = _mlp(model.width, 2 * model.expert_inner)
        self.router = _linear(model.width, model.experts)

    def forward(self, x: Tensor) -> Tensor:
        logits = self.router(x).reshape([-1, self.router.weight.shape[1]]).astype("float32")
        best, ids = logits.topk(self.top_k)
        return self.experts(x, ids, paddle.nn.functional.softmax(best)) + self.shared(x)


class Block(paddle.nn.Layer):
    def __init__(self, model: Model, is_mixture: bool = False) -> None:
        super().__init__()
        width, inner, kv_width = model.width, model.inner, model.kv_heads * HEAD_WIDTH
        self.first, self.second = nn.RMSNorm(width), nn.RMSNorm(width)
        qkv = [_linear(width, n, model.has_qkv_bias) for n in (width, kv_width, kv_width)]
        self.qkv, self.out = paddle.nn.LayerList(qkv), _linear(width, width)
        self.mlp = Mixture(model) if is_mixture else _mlp(width, inner)

    def forward(self, x: Tensor, sin: Tensor, cos: Tensor) -> Tensor:
        q, k, v = (t.reshape([0, 0, -1, HEAD_WIDTH]) for t in nn.project(self.first(x), self.qkv))
        q, k = (
            fused_rotary_position_embedding(t, sin=sin, cos=cos, use_neox_rotary_style=False)[0]
            for t in (q, k)
        )
        attended = flash_attention(q, k, v, causal=True)[0].reshape([0, 0, -1])
        normalized, x = self.second(self.out(attended), x)
        return x + self.mlp(normalized)


class LanguageModel(paddle.nn.Layer):
    def __init__(self, model: Model, grad_precision: str | None) -> None:
        super().__init__()
        self.embedding = paddle.nn.Embedding(model.vocabulary, model.width)
        self.blocks = paddle.nn.LayerList()
        for index in range(model.layers):
            self.blocks.append(block := Block(model, is_mixture := bool(index and model.experts)))
            options: dict[str, Any] = {"grad_precision": grad_precision, "progress": False}
            options["exclude"] = ["router"] if is_mixture else []
            paddle_ext.quantize(block, "weight_only_int4", plan.GROUP_SIZE, **options)
        self.norm, self.head = nn.RMSNorm(model.width), _linear(model.width, model.vocabulary)
        paddle_ext.add_lora(
            self, model.rank, plan.ALPHA, exclude=["head", "router"][: 1 + bool(model.experts)]
        )

    def forward(
        self, ids: Tensor, labels: Tensor, angles: list[Tensor], recomputes: bool
    ) -> Tensor:
        x = self.embedding(ids)
        for block in self.blocks:
            x = recompute(block, x, *angles) if recomputes else block(x, *angles)
        return nn.linear_cross_entropy(self.norm(x), self.head, labels)


def rotary_tables(length: int) -> list[Tensor]:
    frequencies = 5e5 ** -(np.arange(HEAD_WIDTH) % (HEAD_WIDTH // 2) * 2 / HEAD_WIDTH)
    angles, dtype = (
        np.outer(np.arange(length), frequencies)[None, :, None],
        paddle.get_default_dtype(),
    )
    return [to_tensor(f(angles).astype(dtype), paddle.get_device()) for f in (np.sin, np.cos)]


class Contender:
    def __init__(self, grad_precision: str | None) -> None:
        paddle.set_default_dtype("bfloat16")
        paddle_ext.build_info()  # Builds the library.
        self.grad_precision, self.rng = grad_precision, np.random.default_rng(0)

    def setup(self) -> str:
        return f"Paddle {paddle.__version__}"

    def load(self, sizes: list[Any], folder: str) -> None:
        """The weights are random, so the folder is not read."""
        self.sizes = Model(*sizes)
        self.model = LanguageModel(self.sizes, self.grad_precision)
        self.trained = [p for p in self.model.parameters() if not p.stop_gradient]
        self.optimizer = paddle.optimizer.AdamW(plan.LEARNING_RATE, parameters=self.trained)
        self.measure(*plan.RUNS[0])

    def _batch(self, run: Run) -> list[Any]:
        device, shape = paddle.get_device(), (2, run.batch, run.length)
        tokens = [
            to_tensor(each, device) for each in self.rng.integers(0, self.sizes.vocabulary, shape)
        ]
        return [*tokens, rotary_tables(run.length), run.recomputes]

    def trained_values(self) -> int:
        return sum(math.prod(parameter.shape) for parameter in self.trained)

    def _update(self) -> None:
        self.optimizer.step()
        self.optimizer.clear_grad(False)

    def measure(self, *run: Any) -> tuple[float, int]:
        """Milliseconds, and the peak in bytes."""
        batch, cuda = self._batch(Run(*run)), paddle.device.cuda
        ms = plan.median_ms(
            lambda: self.model(*batch).backward(), paddle.device.synchronize, self._update
        )
        cuda.empty_cache()
        return ms, cuda.max_memory_allocated()

    def host(self) -> float:
        """The host's milliseconds for our layers' part of a step, on too few tokens to wait for.

        Nothing else is run: k and v go to the backward as they are, and no residual is added.
        """
        ids, labels, *_ = self._batch(Run(1, 128, False))
        model, seconds = self.model, []
        for _ in range(7):
            x, ends = model.embedding(ids), list[Tensor]()
            paddle.device.synchronize()
            start = time.perf_counter()
            for block in model.blocks:
                q, *others = nn.project(block.first(x), block.qkv)
                x, ends = block.mlp(block.second(block.out(q))), ends + others
            loss = nn.linear_cross_entropy(model.norm(x), model.head, labels)
            ends.append(loss)
            paddle.autograd.backward(ends, [end.detach() for end in ends])
            seconds.append(time.perf_counter() - start)
            self.optimizer.clear_grad(False)
        return 1e3 * float(np.median(seconds[2:]))

    def curves(self, steps: int) -> list[list[float]]:
        """The losses on four batches in turn, with our fused layers and with the separate ones."""
        batches, curves = [self._batch(plan.RUNS[0]) for _ in range(4)], list[list[float]]()
        first = [p.clone() for p in self.trained]
        for _ in range(2):
            self.optimizer = paddle.optimizer.AdamW(plan.LEARNING_RATE, parameters=self.trained)
            for parameter, values in zip(self.trained, first, strict=True):
                parameter.copy_(values.detach(), True)
            curves.append([])
            for step in range(steps):
                loss = self.model(*batches[step % len(batches)])
                loss.backward()
                self._update()
                curves[-1].append(float(loss))
            for layer in self.model.sublayers():
                if layer is self.model.head or isinstance(layer, nn.LoRALinear):
                    layer.register_forward_pre_hook(lambda *_: None)  # Such a layer is not fused.
        return curves


if __name__ == "__main__":
    plan.serve(Contender("fp8" if "fp8" in sys.argv else None))

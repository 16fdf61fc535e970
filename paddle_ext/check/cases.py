"""For one weight, the calls of each op to check: ours, float64's and Paddle's own."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import paddle

from paddle_ext import ops, quant
from paddle_ext._runtime.compat import Tensor, builtins_work_on_gpu
from paddle_ext.check import reference, samples
from paddle_ext.check.arrays import Array, to_array, to_tensor
from paddle_ext.check.weights import Weight

ROWS = 256


@dataclass(frozen=True)
class Case:
    op: str
    ours: Callable[[], Sequence[Tensor]]
    exact: Callable[[], Sequence[Array]]
    builtin: Callable[[], object] | None = None
    slack: Array = 0


class Cases:
    def __init__(self, device: str, rng: np.random.Generator) -> None:
        self.device, self.rng = device, rng
        self.dtype = "float32" if device == "cpu" else "bfloat16"
        self.has_builtins = device == "cpu" or builtins_work_on_gpu()

    def of(self, weight: Weight) -> Iterator[Case]:
        """Each case must be run before the next is drawn."""
        bias = np.zeros(weight.values.shape[-1]) if weight.bias is None else weight.bias
        if weight.values.ndim == 1:
            yield from self._layer_norm(weight.values, bias)
            return
        yield from self._linear(weight.values, bias)
        k, n = weight.values.shape
        if k >= 9:
            yield from self._rank_attention(weight.values[: min(k // 9, 128) * 9, :256])
        if k >= 64 and n >= 16:
            packable = weight.values[: k // 64 * 64, : n // 16 * 16].astype("bfloat16")
            yield from self._weight_only(packable, 8, -1)
            yield from self._weight_only(packable, 4, 64)
            yield from self._unzip(packable)
            yield from self._wintx_linear(packable[:512, :64], "weight_only_int2")
            yield from self._wintx_linear(packable[:512, :64], "weight_only_int2.5")
            yield from self._moe(weight.values[:64, :4])

    def _tensors(self, *arrays: Array, trainable: bool = False) -> list[Tensor]:
        return [to_tensor(array, self.device, trainable) for array in arrays]

    def _three(self, arrays: Sequence[Array]) -> tuple[Tensor, Tensor, Tensor]:
        first, second, third = self._tensors(*arrays)
        return first, second, third

    def _activations(self, dtype: str, *widths: int) -> list[Array]:
        return [self.rng.normal(0.1, 1, (ROWS, width)).astype(dtype) for width in widths]

    def _builtins(
        self, function: Callable[..., Tensor], inputs: Sequence[Array], out_grad: Tensor
    ) -> tuple[Callable[[], object] | None, Callable[[], object] | None]:
        """A built-in's forward, and its backward alone."""
        if not self.has_builtins:
            return None, None
        frozen, leaves = self._tensors(*inputs), self._tensors(*inputs, trainable=True)
        out = function(*leaves)
        return lambda: function(*frozen), lambda: paddle.grad(
            out, leaves, out_grad, retain_graph=True
        )

    def _layer_norm(self, scale: Array, bias: Array) -> Iterator[Case]:
        x, dy = self._activations(self.dtype, len(scale), len(scale))
        arrays = [x, scale.astype(np.float32), bias.astype(np.float32)]
        inputs, out_grad = self._three(arrays), to_tensor(dy, self.device)
        _, mean, variance = ops.layer_norm(*inputs)
        forward, backward = self._builtins(
            lambda x, w, b: paddle.nn.functional.layer_norm(x, len(scale), w, b), arrays, out_grad
        )
        yield Case(
            "layer_norm",
            lambda: ops.layer_norm(*inputs),
            lambda: reference.layer_norm(*arrays),
            forward,
        )
        yield Case(
            "layer_norm_grad",
            lambda: ops.layer_norm_grad(*inputs, mean, variance, out_grad),
            lambda: reference.layer_norm_grad(x, arrays[1], dy),
            backward,
        )

    def _linear(self, weight: Array, bias: Array) -> Iterator[Case]:
        x, dy = self._activations(self.dtype, *weight.shape)
        arrays = [x, weight.astype(self.dtype), bias.astype(self.dtype)]
        inputs, out_grad = self._three(arrays), to_tensor(dy, self.device)
        forward, backward = self._builtins(paddle.nn.functional.linear, arrays, out_grad)
        yield Case(
            "linear_v2",
            lambda: [ops.linear_v2(*inputs)],
            lambda: [reference.linear(*arrays)],
            forward,
        )
        yield Case(
            "linear_v2_grad",
            lambda: ops.linear_v2_grad(*inputs, out_grad),
            lambda: reference.linear_grad(x, arrays[1], dy),
            backward,
        )
        yield Case(
            "linear_param_grad_add",
            lambda: ops.linear_param_grad_add(inputs[0], out_grad),
            lambda: reference.linear_grad(x, arrays[1], dy)[1:],
        )

    def _weight_only(self, weight: Array, bits: int, group_size: int) -> Iterator[Case]:
        x, dy = self._activations("bfloat16", *weight.shape)
        dense, inputs, out_grad = self._tensors(weight, x, dy)
        packed, scale = quant.weight_quantize(dense, f"weight_only_int{bits}", None, group_size)
        restored = reference.weight_dequantize(to_array(packed), to_array(scale), bits, group_size)
        tensors, options = (inputs, packed, None, scale), (f"int{bits}", None, group_size)
        yield Case(
            "weight_only_linear",
            lambda: [ops.weight_only_linear(*tensors, *options)],
            lambda: [reference.linear(x, restored)],
        )
        yield Case(
            "weight_only_linear_grad",
            lambda: [ops.weight_only_linear_grad(*tensors, out_grad, *options)],
            lambda: [reference.linear(dy, restored.T)],
        )

    def _rank_attention(self, param: Array) -> Iterator[Case]:
        x, dy = self._activations("float32", len(param) // 9, param.shape[1])
        arrays = [x, samples.page_views(self.rng, ROWS, 3, [1, 2, 3, 4]), param.astype(np.float32)]
        inputs, out_grad = self._three(arrays), to_tensor(dy, self.device)
        input_help, _, ins_rank = ops.rank_attention(*inputs)
        yield Case(
            "rank_attention",
            lambda: ops.rank_attention(*inputs)[1:2],
            lambda: [reference.rank_attention(*arrays)],
        )
        yield Case(
            "rank_attention_grad",
            lambda: ops.rank_attention_grad(
                *inputs, input_help, ins_rank, out_grad, input_grad=True
            ),
            lambda: reference.rank_attention_grad(x, arrays[1], arrays[2], dy),
        )

    def _unzip(self, weight: Array) -> Iterator[Case]:
        """Random codes, at the matrix's size and with its first row as the scales."""
        k, n = weight.shape
        int2 = [*samples.int2_weight(self.rng, k, n, "bfloat16")[:4], weight[0]]
        words = samples.int25_weight(self.rng, k, n, "bfloat16")[0]
        zipped, local_scale, code_scale, code_zp, scale, zipped_words = self._tensors(*int2, words)
        yield Case(
            "winx_unzip",
            lambda: [
                ops.winx_unzip(zipped, local_scale, code_scale, code_zp, scale, "weight_only_int2")
            ],
            lambda: [reference.unzip_int2(*int2)],
        )
        yield Case(
            "winx_unzip",
            lambda: [ops.winx_unzip(zipped_words, None, None, None, scale, "weight_only_int2.5")],
            lambda: [reference.unzip_int25(words, weight[0])],
        )

    def _wintx_linear(self, weight: Array, method: str) -> Iterator[Case]:
        x, dy = self._activations("bfloat16", *weight.shape)
        dense, inputs, out_grad = self._tensors(weight, x, dy)
        packed = quant.winx_zip(dense, method)
        restored = reference.unzip(*(None if t is None else to_array(t) for t in packed))
        yield Case(
            "wintx_linear",
            lambda: [ops.wintx_linear(inputs, *packed, method)],
            lambda: [reference.linear(x, restored)],
        )
        yield Case(
            "wintx_linear_grad",
            lambda: [ops.wintx_linear_grad(inputs, *packed, out_grad, method)],
            lambda: [reference.linear(dy, restored.T)],
        )

    def _moe(self, weight: Array) -> Iterator[Case]:
        """Four experts with random codes. The matrix routes the tokens."""
        (x,) = self._activations("bfloat16", 64)
        logits = reference.linear(x, weight).astype(np.float32)
        ends, weights, rows = reference.route(logits, 2)
        by_expert = x[np.argsort(rows, None) // 2]
        tokens = self._tensors(x, logits)
        routed = ops.moe_dispatch(tokens[0], tokens[1], 2)
        yield Case(
            "moe_dispatch",
            lambda: ops.moe_dispatch(tokens[0], tokens[1], 2)[::2],
            lambda: [by_expert, weights],
        )
        yield Case(
            "moe_combine",
            lambda: [ops.moe_combine(routed[0], *routed[2:])],
            lambda: [reference.combine(by_expert, weights, rows)],
        )
        stacks = [samples.int2_experts(self.rng, 4, 64, n, "bfloat16") for n in (128, 64)]
        arguments = self._tensors(*samples.expert_arguments(stacks[0], stacks[1]))
        up_gate, down = (reference.unshuffle(reference.unzip(*stack)) for stack in stacks)

        def exact() -> list[Array]:
            results = map(reference.expert_ffn, np.split(by_expert, ends[:-1]), up_gate, down)
            return [np.concatenate(parts) for parts in zip(*results, strict=True)]

        yield Case(
            "moe_expert_ffn_wint2",
            lambda: [ops.moe_expert_ffn_wint2(*routed[:2], *arguments)],
            lambda: exact()[:1],
            slack=exact()[1],
        )

"""A LoRA step at rank 16, forward and backward through autograd: one layer, and a decoder layer.

The decoder layer is Llama-3-8B's. Attention, the activation and the residual sums are left out, so
its two RMS norms and seven linear layers are five chains:

    x -> norm -> q        x -> k        x -> v        x -> o -> norm -> gate        x -> up -> down
"""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import paddle
import torch

from benchmark import block, weight_only
from benchmark.harness import Case, normal, to_paddle
from paddle_ext import functional, nn
from paddle_ext._runtime import compat
from paddle_ext._runtime.compat import Tensor
from paddle_ext.check.families.base import Seed, leaf
from paddle_ext.library import Kernel

RANK, SCALING, GROUP_SIZE = 16, 2.0, 128
SHAPES = [(4096, 4096, 4096), (4096, 4096, 14336), (512, 4096, 4096), (8192, 1024, 1024)]
TOKENS, WIDTH, KV_WIDTH, INNER = 4096, 4096, 1024, 14336


class Norm:
    """Frozen, as `add_lora` leaves it."""

    k = n = WIDTH

    def __init__(self) -> None:
        self.weight = normal(WIDTH, mean=1)
        self.shared = to_paddle(self.weight)

    def ours(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x, WIDTH, self.shared, 1e-5)

    def upstream(self, x: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.rms_norm(x, [WIDTH], self.weight.to(x.dtype), 1e-5)


class Adapted:
    """A frozen weight, in int4 or else in bf16, and its fp32 adapters."""

    def __init__(self, k: int, n: int, is_packed: bool = True) -> None:
        self.k, self.n, self.is_packed = k, n, is_packed
        self.layer = layer = weight_only.Layer(n, k, 4, GROUP_SIZE)
        if is_packed:
            base = nn.WeightOnlyLinear(
                layer.packed, layer.scale, None, "weight_only_int4", GROUP_SIZE
            )
        else:
            base = nn.Linear(1, 1, bias_attr=False)
            base.weight = compat.as_parameter(
                to_paddle(layer.dense.T.contiguous()), {"trainable": False}
            )
        self.ours = nn.LoRALinear(base, RANK, SCALING * RANK)
        sizes = [(k, RANK), (RANK, n)]
        self.adapters = [normal(*size, dtype=torch.float32) / size[0] ** 0.5 / 4 for size in sizes]
        self.ours.lora_a, self.ours.lora_b = (
            compat.as_parameter(to_paddle(t)) for t in self.adapters
        )
        for adapter in self.adapters:
            adapter.requires_grad_()

    def upstream(self, x: torch.Tensor) -> torch.Tensor:
        a, b = self.adapters
        if self.is_packed and x.dtype == torch.bfloat16:
            out = block.DequantizeAndMultiply.apply(x, self.layer)
        else:
            out = x @ self.layer.dense.T.to(x.dtype)
        return out + x @ a.to(x.dtype) @ (b * SCALING).to(x.dtype)

    def in_peft(self, four_bits: bool) -> torch.nn.Module:
        """With bf16 adapters, PEFT's fastest setting. With fp32 ones it casts each x to fp32."""
        import peft

        holder: Any = torch.nn.Sequential(torch.nn.Linear(self.k, self.n, False, "meta"))
        holder[0].weight = torch.nn.Parameter(self.layer.dense, False)
        if four_bits:
            import bitsandbytes.nn as bnb

            holder[0] = bnb.Linear4bit(
                self.k, self.n, False, torch.bfloat16, False, "nf4", device="meta"
            )
            weight = bnb.Params4bit(
                self.layer.dense.cpu(), False, compress_statistics=False, quant_type="nf4"
            )
            holder[0].weight, holder.is_loaded_in_4bit = weight.to("cuda"), True
        config = peft.LoraConfig(r=RANK, lora_alpha=int(SCALING * RANK), target_modules=["0"])
        adapted = peft.inject_adapter_in_model(config, holder)[0]
        for adapter in (adapted.lora_A, adapted.lora_B):
            adapter.to(torch.bfloat16)
            torch.nn.init.normal_(adapter["default"].weight, std=0.02)
        return adapted


class Step:
    def __init__(self, tokens: int, chains: Sequence[Sequence[Any]]) -> None:
        self.chains = chains
        self.linears = [part for chain in chains for part in chain if isinstance(part, Adapted)]
        self.inputs = [normal(tokens, chain[0].k) for chain in chains]
        self.out_grads = [normal(tokens, chain[-1].n) for chain in chains]
        self.shared_inputs = list(map(to_paddle, self.inputs))
        self.shared_grads = list(map(to_paddle, self.out_grads))
        self.operands = [(normal(tokens, each.k), normal(tokens, each.n)) for each in self.linears]

    def forward(self, inputs: Sequence[Any], side: Callable[[Any], Any]) -> list[Any]:
        return [
            functools.reduce(lambda x, part: side(part)(x), chain, first)
            for chain, first in zip(self.chains, inputs, strict=True)
        ]

    def ours(self) -> list[Tensor]:
        """The outputs, and the gradients of the inputs and of the adapters."""
        inputs = list(map(leaf, self.shared_inputs))
        adapters = [t for each in self.linears for t in (each.ours.lora_a, each.ours.lora_b)]
        outputs = self.forward(inputs, lambda part: part.ours)
        end = Seed.apply(*outputs, out_grads=self.shared_grads)
        return [
            *(out.detach() for out in outputs),
            *paddle.grad(end, inputs + adapters, end.detach()),
        ]

    def in_torch(
        self, dtype: torch.dtype, modules: dict[Any, Any] | None = None
    ) -> list[torch.Tensor]:
        """Upstream's steps; or with `modules` in place of the linear layers."""
        inputs, given = [x.detach().to(dtype).requires_grad_() for x in self.inputs], modules or {}
        outputs = self.forward(inputs, lambda part: given.get(part, part.upstream))
        adapters = [p for each in given.values() for p in each.parameters() if p.requires_grad]
        adapters = adapters or [t for each in self.linears for t in each.adapters]
        grads = torch.autograd.grad(
            outputs, inputs + adapters, [g.to(dtype) for g in self.out_grads]
        )
        return [*(out.detach() for out in outputs), *grads]

    def products(self) -> None:
        for linear, (x, out_grad) in zip(self.linears, self.operands, strict=True):
            torch.mm(x, linear.layer.dense.T)
            torch.mm(out_grad, linear.layer.dense)

    def case(self, shape: str, slack: float = block.SLACK) -> Case:
        return Case(
            shape,
            self.ours,
            functools.partial(self.in_torch, torch.float64),
            Kernel("several", 0),
            floor=self.products,
            peers={"upstream's steps": functools.partial(self.in_torch, torch.bfloat16)},
            slack=slack,
        )


def layers() -> Iterator[Case]:
    for name, is_packed in [("int4", True), ("bf16", False)]:
        for m, k, n in SHAPES:
            yield Step(m, [[Adapted(k, n, is_packed)]]).case(f"{m} x {k} x {n}, {name}")


def _bytes_of(module: torch.nn.Module) -> int:
    weight = module.base_layer.weight
    return weight.nbytes + (
        weight.quant_state.absmax.nbytes if hasattr(weight, "quant_state") else 0
    )


def decoder_layer() -> Iterator[Case]:
    """Peak memory counts the frozen weights, and all that the step allocates."""
    q, k, v, o, gate, up = (
        Adapted(WIDTH, n) for n in (WIDTH, KV_WIDTH, KV_WIDTH, WIDTH, INNER, INNER)
    )
    step = Step(TOKENS, [[Norm(), q], [k], [v], [o, Norm(), gate], [up, Adapted(INNER, WIDTH)]])
    packed = sum(each.layer.codes.nbytes + each.layer.scales.nbytes for each in step.linears)
    peers = {}
    for name, package in [("PEFT on bf16", "peft"), ("PEFT on bitsandbytes", "bitsandbytes")]:
        if importlib.util.find_spec("peft") and importlib.util.find_spec(package):
            peers[name] = {each: each.in_peft(package != "peft") for each in step.linears}
    for precision in (None, "fp8"):
        for each in step.linears:
            each.ours.grad_precision = precision
        case = (
            step.case("int4, fp8 gradient", 2 * weight_only.FP8_SLACK)
            if precision
            else step.case("int4")
        )
        case.peak_bytes = {"ours": packed + block.paddle_peak(step.ours)}
        case.peak_bytes |= {
            name: packed + block.torch_peak(call) for name, call in case.peers.items()
        }
        for name, modules in peers.items():
            case.peers[name] = call = functools.partial(step.in_torch, torch.bfloat16, modules)
            case.peak_bytes[name] = sum(map(_bytes_of, modules.values())) + block.torch_peak(call)
        yield case

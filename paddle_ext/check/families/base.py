"""What a family is, and how its fields are declared."""

from __future__ import annotations

import copy
import itertools
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, NamedTuple

import numpy as np
import paddle

from paddle_ext import ops
from paddle_ext._runtime.arrays import Array
from paddle_ext._runtime.compat import Tensor
from paddle_ext.check.samples import Inputs, Normal, Quarters, Rng, sample
from paddle_ext.formats import INT2, INT25
from paddle_ext.library import Gpu, local_gpu

HALVES = ("float16", "bfloat16")
FLOATS = (*HALVES, "float32", "float64")


def size(typical: int, most: int, step: int = 1) -> Any:
    """A size, which random tests draw as a multiple of `step` from 0 to `most`."""
    return field(default=typical, metadata={"kind": "size", "most": most, "step": step})


def option(*values: Any, kind: str = "option") -> Any:
    return field(default=values[0], metadata={"kind": kind, "values": values})


def attribute(*values: Any) -> Any:
    """An option that `run` hands to the op as it is. Tests also try it with bad values."""
    return option(*values, kind="attribute")


def any_of(*names: str) -> Any:
    """An option that is a non-empty subset of the names, and by default all of them."""
    sizes = range(len(names), 0, -1)
    return option(*(subset for n in sizes for subset in itertools.combinations(names, n)))


class OpCall(NamedTuple):
    """One call that a case made of a function of `paddle_ext.ops`."""

    op: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[Tensor]

    def repeat(self) -> list[Tensor]:
        """Calls the op again. Returns the results that are not None."""
        results = getattr(ops, self.op)(*self.args, **self.kwargs)
        return [t for t in (results if isinstance(results, tuple) else [results]) if t is not None]


class _Recorder:
    """Stands in for `paddle_ext.ops`, and keeps the last call of each function."""

    def __init__(self) -> None:
        self.calls: dict[str, OpCall] = {}

    def __getattr__(self, op: str) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            results = getattr(ops, op)(*args, **kwargs)
            listed = list(results) if isinstance(results, tuple) else [results]
            self.calls[op] = OpCall(op, args, kwargs, [t for t in listed if t is not None])
            return results

        return call


class Expected(list[Array]):
    """The exact outputs in float64, and in `slack` how far each may move beyond the tolerance."""

    def __init__(self, outputs: Sequence[Any]) -> None:
        pairs = [output if isinstance(output, tuple) else (output, 0) for output in outputs]
        self.slack = [slack for _, slack in pairs]
        super().__init__(None if a is None else np.asarray(a, "float64") for a, _ in pairs)


@dataclass(frozen=True, kw_only=True)
class Family:
    ops: ClassVar[Any] = ops
    """`run` calls the ops by way of this, so that `record` can watch."""
    codes: ClassVar[tuple[str, ...]] = ()
    """Float inputs that only make integers, so that no NaN passes through them."""

    def described(self) -> Inputs:
        """The inputs by name, with None for an absent one."""
        raise NotImplementedError

    run: ClassVar[Callable[..., list[Tensor]]]
    """Takes the inputs as tensors, and leaves them unchanged. Returns all the ops' outputs."""
    exact: ClassVar[Callable[..., list[Any]]]
    """The same in float64, from arrays. Where a NaN spreads here says what depends on an input.

    An output whose definition rounds on the way is a pair: its value, and how far it may move.
    """

    def flops(self, op: str) -> int:
        """The floating-point operations of the GEMMs in one call of `op`."""
        return 0

    def builtin(self, call: OpCall) -> Callable[[], Any] | None:
        """Paddle's own way to do the same, where it has a public one."""
        return None

    @property
    def term(self) -> float:
        """The size of a sum's terms, where they may cancel in all of an output at once."""
        return 0

    @property
    def uses_autograd(self) -> bool:
        """Such a case cannot be put in a static graph or a CUDA graph."""
        return getattr(self, "autograd", False)

    def inputs(self, rng: Rng) -> dict[str, Array]:
        return sample(self.described(), rng)

    def expected(self, arrays: Mapping[str, Array]) -> Expected:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore", RuntimeWarning)  # For the mean of nothing.
            return Expected(self.exact(**arrays))

    def record(self, tensors: Mapping[str, Tensor]) -> tuple[list[Tensor], dict[str, OpCall]]:
        """Runs the case. Returns its outputs, and its call of each op."""
        watched, recorder = copy.copy(self), _Recorder()
        vars(watched)["ops"] = recorder
        return watched.run(**tensors), recorder.calls

    @classmethod
    def fields_of(cls, *kinds: str) -> dict[str, Mapping[str, Any]]:
        return {f.name: f.metadata for f in fields(cls) if f.metadata["kind"] in kinds}


def factors(sizes: Sequence[int], tf32: bool = False) -> type[Normal]:
    """How to draw the operands of GEMMs with these sizes.

    Rounding alone could exceed the tolerance in very long sums, and in results so small that all of
    one may cancel. Such GEMMs get values whose sums are exact.
    """
    return Quarters if tf32 or min(sizes) < 16 or max(sizes) > 2**15 else Normal


def current_gpu() -> Gpu | None:
    """The GPU that Paddle's current device is; or None on the CPU."""
    return local_gpu() if paddle.get_device() != "cpu" else None


def rounds_weights(algo: str, rows: int, n: int) -> bool:
    """False where a packed forward scales its sums instead of its weights (docs/ops.md)."""
    is_fused = algo in (INT2.algo, INT25.algo) and n % 16 == 0 and n >= 32
    return rows > 16 or (current_gpu() is not None and not is_fused)


def rounds_int2_experts(rows: int, experts: int, low_latency: bool = False) -> bool:
    """The same for `moe_expert_ffn_wint2`. In its low-latency form, `rows` is each expert's."""
    return current_gpu() is None or rows > (16 if low_latency else 4 * experts)


def layer_scales(scales: Array, x: Array) -> Array:
    """A layer's scales in its GEMM's dtype, which is fp16 only if both they and x are."""
    return scales if x.dtype == np.float16 else scales.astype("bfloat16")


def leaf(tensor: Tensor | None) -> Tensor:
    """The same values, as a new leaf that needs a gradient."""
    if isinstance(tensor, paddle.Tensor):
        tensor = tensor.detach()
        tensor.stop_gradient = False
    return tensor


class Seed(paddle.autograd.PyLayer):
    """Hands out_grads to the backward as they are. `paddle.grad` would copy them first."""

    @staticmethod
    def forward(context: Any, *outputs: Tensor, out_grads: Sequence[Tensor]) -> Tensor:
        context.out_grads = tuple(out_grads)
        return paddle.to_tensor([0.0], place=paddle.CPUPlace())

    @staticmethod
    def backward(context: Any, _: Tensor) -> tuple[Tensor, ...]:
        return context.out_grads


def backward_of(
    function: Callable[..., Any], inputs: Sequence[Tensor], *out_grads: Tensor
) -> Callable[[], Any]:
    """The backward alone of a Paddle function, to be timed."""
    leaves = list(map(leaf, inputs))
    outputs = function(*leaves)
    end = Seed.apply(
        *(outputs if isinstance(outputs, Sequence) else [outputs]), out_grads=out_grads
    )
    wanted = [tensor for tensor in leaves if tensor is not None]
    return lambda: paddle.grad(end, wanted, end.detach(), retain_graph=True)

"""What was built, and which kernel a call would get."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from paddle_ext._runtime.compat import has_gpu
from paddle_ext._runtime.loading import native, register_lazily
from paddle_ext.builder import ensure_built


class Gpu(NamedTuple):
    arch: int
    sm_count: int
    shared_bytes: int
    bytes_per_cycle: float = 12.8
    """Of global memory, for each SM."""
    fmas_per_cycle: float = 1024
    """The 16-bit multiply-adds of an SM's tensor cores. Both defaults are an A100's."""


class Kernel(NamedTuple):
    name: str
    workspace_bytes: int


H100 = Gpu(arch=90, sm_count=132, shared_bytes=227 * 1024, fmas_per_cycle=2048)
A100 = Gpu(arch=80, sm_count=108, shared_bytes=163 * 1024)

_DEFAULTS = {
    "epsilon": 1e-5,
    "begin_norm_axis": 1,
    "variant": "auto",
    "weight_dtype": "int8",
    "algo": "weight_only_int8",
    "quant_method": "weight_only_int2",
    "arch": 0,
    "group_size": -1,
    "max_rank": 3,
    "max_size": 0,
    "scaling": 1.0,
    "dropout": 0.0,
}


def load() -> None:
    """Register every op with Paddle. A saved model needs this first; other code does not."""
    register_lazily(native().OP_PREFIX + name for name in native().op_names())


def library_path() -> str:
    """The library that holds the ops, built if need be. It needs no Python to load."""
    return str(ensure_built().ops_library)


def build_info() -> dict[str, Any]:
    """The versions and architectures of the loaded library, and its CPU thread count."""
    module = native()
    return {**json.loads(module.BUILD), "threads": module.thread_count(), "path": library_path()}


def local_gpu() -> Gpu | None:
    if not has_gpu():
        return None
    gpu = native().describe_gpu(0)
    return Gpu(gpu.arch, gpu.sm_count, gpu.shared_bytes, *gpu.rates)


def kernel_for(op: str, *, gpu: Gpu | None = None, **arguments: Any) -> Kernel:
    """The GPU kernel and workspace that a call would get. Nothing runs, so no GPU is needed.

    `op` is a registered name less its prefix, and a tensor is given as `(shape, dtype)`:
    `kernel_for("layer_norm", x=([512, 4096], "bfloat16"))`. `gpu` is by default the local one,
    or an H100.
    """
    module = native()
    found = module.find_op(op.replace("_grad", "_backward"))
    if found is None:
        names = [name for name in module.op_names() if "_for_" not in name]
        raise ValueError(f"op is {op!r}; it must be one of {names}")
    inputs: Sequence[Any] = [arguments.pop(name.partition("@")[0], None) for name in found.inputs]
    names = [name for name in found.attrs if not name.endswith("_bits")]
    defaults = _DEFAULTS | ({"quant_method": "weight_only_int8"} if op == "moe_expert_ffn" else {})
    defaults["fp8_grad"] = "_fp8" in op
    attrs = tuple(arguments.pop(name, defaults.get(name, False)) for name in names)
    if arguments:
        raise TypeError(f"{op} has no argument {next(iter(arguments))!r}")
    launched = found.kernels(inputs, attrs, module.Gpu(*(gpu or local_gpu() or H100)))
    # A layer's op may cast its result last, which is not the kernel that the caller asks about.
    kernels = [Kernel(name, size) for name, size in launched if name != "convert"]
    return kernels[-1] if kernels else Kernel("none", 0)

"""winx_unzip, on the expert shapes of ERNIE-4.5."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch

from benchmark.harness import Case, specs, to_paddle
from paddle_ext import kernel_for, ops
from paddle_ext.check import reference, samples

SHAPES = [(2, 8192, 7168), (4, 3584, 8192)]
NAMES = ("zipped_weight", "local_scale", "code_scale", "code_zp", "super_scale")


def _on_gpu(array: np.ndarray, batch: int) -> torch.Tensor:
    is_bfloat16 = array.dtype == "bfloat16"
    tensor = torch.from_numpy(array.view(np.int16) if is_bfloat16 else array).cuda()
    return torch.stack([tensor.view(torch.bfloat16) if is_bfloat16 else tensor] * batch)


def _case(batch: int, k: int, n: int, method: str) -> Case:
    """A strip of columns is decoded by the reference, and repeated across the matrix."""
    strip, rng = 64, np.random.default_rng(0)
    if method == "int2":
        arrays = samples.int2_weight(rng, k, strip, "bfloat16")
        exact = reference.unzip_int2(*arrays)
    else:
        arrays = samples.int25_weight(rng, k, strip, "bfloat16")
        exact = reference.unzip_int25(arrays[0], arrays[4])
    *tensors, out = (
        None if a is None else _on_gpu(a, batch).tile(n // strip) for a in [*arrays, exact]
    )
    inputs = {name: to_paddle(tensor) for name, tensor in zip(NAMES, tensors, strict=True)}
    quant_method, filled = f"weight_only_{method}", torch.empty_like(out)
    return Case(
        f"{batch} x {k} x {n}, {method}",
        lambda: [ops.winx_unzip(**inputs, quant_method=quant_method)],
        lambda: [out],
        kernel_for(
            "winx_unzip",
            **specs(**dict(zip(NAMES, tensors, strict=True))),
            quant_method=quant_method,
        ),
        floor=lambda: filled.fill_(1.5),
    )


def cases() -> Iterator[Case]:
    return (_case(*shape, method) for shape in SHAPES for method in ("int2", "int2.5"))

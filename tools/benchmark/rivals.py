"""Other libraries' int4 kernels, each on its own layout of a weight of the same size."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch

Product = Callable[[torch.Tensor], torch.Tensor]
HAS_HUMMING = importlib.util.find_spec("humming") is not None


def int4pack(n: int, k: int, group_size: int) -> Product:
    """PyTorch's built-in kernel, which uses mma.sync."""
    codes = torch.randint(256, (n, k // 2), dtype=torch.uint8, device="cuda")
    packed = torch._convert_weight_to_int4pack(codes, 8)
    scales = torch.randn(k // group_size, n, 2, device="cuda").bfloat16()
    return lambda x: torch._weight_int4pack_mm(x, packed, group_size, scales)


class Humming:
    """Humming's kernels for a bf16 [N, K] weight. Each is compiled when it is first called."""

    def __init__(self, dense: torch.Tensor, group_size: int) -> None:
        from humming.layer import HummingLayer

        (n, k), config = dense.shape, {"dtype": "int4", "group_size": group_size}
        self.layer: Any = HummingLayer(
            shape_n=n, shape_k=k, weight_config=config, torch_dtype=torch.bfloat16
        ).cuda()
        self.layer.load_from_unquantized(dense)
        self.layer.transform()

    def product(self, m: int, arch: int | None = None) -> Product:
        """The kernel that Humming chooses for m rows on this GPU, or on the older `arch`."""
        from humming.tune import get_heuristics_config, heuristics_map

        layer = self.layer.humming_config
        if arch is None:
            config = get_heuristics_config(layer, m)
        else:
            config = heuristics_map[arch].get_config(layer, m) | {"mma_type": "mma"}
        return functools.partial(self.layer, tuning_config=config)

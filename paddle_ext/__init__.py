"""Fast layer norm, linear, weight-only, rank attention and 2-bit ops for PaddlePaddle."""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from paddle_ext.errors import SetupError, require_paddle

if TYPE_CHECKING:
    from paddle_ext import (
        checkpoint,
        fastdeploy,
        functional,
        models,
        nn,
        ops,
        paddleformers,
        quant,
        static,
    )
    from paddle_ext.builtin_kernels import disable, enable, kernel_calls
    from paddle_ext.library import build_info, kernel_for, library_path, load
    from paddle_ext.models.layers.experts import separate_experts
    from paddle_ext.models.lora import adapters_off, add_lora, load_lora, merge_lora, save_lora
    from paddle_ext.models.patching import patch, unpatch
    from paddle_ext.models.quantization import load_quantized, quantize, save_quantized

__version__ = "0.1.0"
__all__ = [
    "SetupError",
    "adapters_off",
    "add_lora",
    "build_info",
    "checkpoint",
    "disable",
    "enable",
    "fastdeploy",
    "functional",
    "kernel_calls",
    "kernel_for",
    "library_path",
    "load",
    "load_lora",
    "load_quantized",
    "merge_lora",
    "models",
    "nn",
    "ops",
    "paddleformers",
    "patch",
    "quant",
    "quantize",
    "save_lora",
    "save_quantized",
    "separate_experts",
    "static",
    "unpatch",
]

# The module of each function.
_HOMES = {
    **dict.fromkeys(["build_info", "kernel_for", "library_path", "load"], "library"),
    **dict.fromkeys(["disable", "enable", "kernel_calls"], "builtin_kernels"),
    **dict.fromkeys(["patch", "unpatch"], "models.patching"),
    "separate_experts": "models.layers.experts",
    **dict.fromkeys(["load_quantized", "quantize", "save_quantized"], "models.quantization"),
    **dict.fromkeys(
        ["adapters_off", "add_lora", "load_lora", "merge_lora", "save_lora"], "models.lora"
    ),
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that the command line can say that Paddle is missing."""
    is_module = name.isidentifier() and name[0] != "_" and find_spec(f"paddle_ext.{name}")
    if not is_module and name not in __all__:
        raise AttributeError(f"module 'paddle_ext' has no attribute {name!r}")
    require_paddle()
    if is_module:
        return import_module(f"paddle_ext.{name}")
    if _HOMES[name].startswith("models."):  # The integration registers its layers with the tools.
        import_module("paddle_ext.paddleformers")
    return getattr(import_module(f"paddle_ext.{_HOMES[name]}"), name)

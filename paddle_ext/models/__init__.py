"""Tools that change a whole model in place."""

from paddle_ext.models.adapters import add_lora, load_lora, merge_lora, save_lora
from paddle_ext.models.patching import patch, unpatch
from paddle_ext.models.quantizing import load_quantized, quantize, save_quantized
from paddle_ext.models.walk import Report

__all__ = [
    "Report",
    "add_lora",
    "load_lora",
    "load_quantized",
    "merge_lora",
    "patch",
    "quantize",
    "save_lora",
    "save_quantized",
    "unpatch",
]

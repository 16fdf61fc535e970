"""Tools that change a whole model in place."""

from paddle_ext.models.adapters import add_lora, merge_lora
from paddle_ext.models.converting import quantize_checkpoint
from paddle_ext.models.lora_files import load_lora, save_lora
from paddle_ext.models.patching import patch, unpatch
from paddle_ext.models.quantized_files import load_quantized, save_quantized
from paddle_ext.models.quantizing import quantize
from paddle_ext.models.report import Report

__all__ = [
    "Report",
    "add_lora",
    "load_lora",
    "load_quantized",
    "merge_lora",
    "patch",
    "quantize",
    "quantize_checkpoint",
    "save_lora",
    "save_quantized",
    "unpatch",
]

"""Quantizing a model or a checkpoint, with or without calibration, and the resulting files."""

from paddle_ext.models.quantization.converting import quantize_checkpoint
from paddle_ext.models.quantization.files import load_quantized, save_quantized
from paddle_ext.models.quantization.quantizing import quantize

__all__ = ["load_quantized", "quantize", "quantize_checkpoint", "save_quantized"]

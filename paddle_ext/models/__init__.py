"""The tools that change a whole model in place. Users reach them as `paddle_ext.<tool>`."""

from paddle_ext.models.layers.report import Report
from paddle_ext.models.quantization import quantize_checkpoint

__all__ = ["Report", "quantize_checkpoint"]

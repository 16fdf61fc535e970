"""`paddleformers-cli train`, on our kernels."""

from paddle_ext.paddleformers.training.launching import train

__all__ = ["train"]

"""Loads and saves PaddleFormers models with our layers. Only a call imports PaddleFormers."""

from paddle_ext.paddleformers import integration
from paddle_ext.paddleformers.loading import from_pretrained
from paddle_ext.paddleformers.saving import save_pretrained
from paddle_ext.paddleformers.texts import load_tokenizer, token_windows

__all__ = ["from_pretrained", "load_tokenizer", "save_pretrained", "token_windows"]

integration.register()

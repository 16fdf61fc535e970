"""LoRA adapters for a whole model, and their files."""

from paddle_ext.models.lora.adapters import add_lora, merge_lora
from paddle_ext.models.lora.files import load_lora, save_lora

__all__ = ["add_lora", "load_lora", "merge_lora", "save_lora"]

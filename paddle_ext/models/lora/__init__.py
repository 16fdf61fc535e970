"""LoRA adapters for a whole model, and their files."""

from paddle_ext.models.layers.originals import adapters_off
from paddle_ext.models.lora.adding import add_lora
from paddle_ext.models.lora.files import load_lora, save_lora
from paddle_ext.models.lora.merging import merge_lora

__all__ = ["adapters_off", "add_lora", "load_lora", "merge_lora", "save_lora"]

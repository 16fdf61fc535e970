"""Writes a quantized language model in the formats that servers load, without rounding it again."""

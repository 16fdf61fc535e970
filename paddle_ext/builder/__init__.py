"""Builds the native library for the Paddle that is installed, once, into a cache."""

from paddle_ext.builder.cache import Build, ensure_built
from paddle_ext.builder.target import Target

__all__ = ["Build", "Target", "ensure_built"]

"""`patch` and `unpatch`."""

from paddle_ext.models.patching.tools import patch, unpatch

__all__ = ["patch", "unpatch"]

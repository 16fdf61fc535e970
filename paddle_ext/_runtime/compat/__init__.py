"""Every private Paddle name that we use, and every test of what this Paddle can do.

The rest of the package uses only Paddle's public interface and these names. When a new release of
Paddle breaks something, the fix belongs here. Test for a feature, and not for a version.
"""

# ruff: noqa: F403
from paddle_ext._runtime.compat.amp import *
from paddle_ext._runtime.compat.custom_ops import *
from paddle_ext._runtime.compat.devices import *
from paddle_ext._runtime.compat.layers import *
from paddle_ext._runtime.compat.recompute import *
from paddle_ext._runtime.compat.tensors import *
from paddle_ext._runtime.compat.tracing import *

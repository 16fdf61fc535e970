"""Enables our kernels in each Python process that a script under `run` starts.

`run` puts this folder on PYTHONPATH, so Python imports this file as it starts. A Python of another
environment is left alone.
"""

import contextlib
import importlib
import os
import sys
from pathlib import Path

_FOLDER = Path(__file__).parent
sys.path[:] = [path for path in sys.path if path != str(_FOLDER)]

_this = sys.modules.pop(__name__)
with contextlib.suppress(ModuleNotFoundError):  # The one that this file hides.
    importlib.import_module(__name__)
sys.modules.setdefault(__name__, _this)

if os.environ.get("PADDLE_EXT_RUN_PREFIX") == sys.prefix:
    sys.path.append(str(_FOLDER.parents[2]))  # A checkout is not installed.
    from paddle_ext.cli.run import enable_with_paddle

    sys.path.pop()
    enable_with_paddle(True)

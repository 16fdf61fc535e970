"""Build the native libraries ahead of their first use.

    python setup_ops.py                # into the cache, as `python -m paddle_ext build` does
    python setup_ops.py install        # and install them as the distribution paddle-ext-ops
    python setup_ops.py bdist_wheel    # and package them as a wheel in dist/

With a command, the other arguments are those of setuptools, such as `--install-lib FOLDER`.
"""

import sys

from paddle_ext.cli import setup_ops

if __name__ == "__main__":
    sys.exit(setup_ops(sys.argv[1:]))

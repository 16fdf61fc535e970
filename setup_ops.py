"""Build the native library ahead of first use. The same as `python -m paddle_ext build`."""

import sys

from paddle_ext.cli import main

if __name__ == "__main__":
    sys.exit(main(["build", *sys.argv[1:]]))

import sys

from paddle_ext.cli import main

sys.exit(main())

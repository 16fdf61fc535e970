import sys
import warnings

from paddle_ext.cli import main

# On a command line, the source line that caused a warning says nothing to the user.
if sys.argv[1:2] != ["run"]:
    warnings.formatwarning = lambda message, *_: f"warning: {message}\n"
sys.exit(main())

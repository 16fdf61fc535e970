"""`python -m paddle_ext check`, and the cases and references that tests and benchmark share."""

from paddle_ext.check.run import run_checks

__all__ = ["run_checks"]

"""`python -m paddle_ext check`, and the float64 references that it shares with the tests."""

from paddle_ext.check.run import run_checks

__all__ = ["run_checks"]

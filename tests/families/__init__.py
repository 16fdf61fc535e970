"""The table of op families. Every test that holds for all ops is driven by it.

A family is a subclass of `Family`, and an instance is one case: its sizes and options. The defaults
are a small typical case, without autograd. Hypothesis draws the others from the fields, of which
the first is the batch size.
"""

from families import linear, moe, norms, rank_attention, weight_only, wintx  # noqa: F401
from families.base import FEW_SMS, Family

__all__ = ["FAMILIES", "FEW_SMS", "TYPICAL", "VARIANTS"]

FAMILIES = Family.__subclasses__()
TYPICAL = [kind() for kind in FAMILIES]
VARIANTS = [case for kind in FAMILIES for case in (kind(), *kind.variants())]

"""The stream schedule: a product, a score made from it, and a sum of values weighted by that score."""

from kdsl.schedules.plan import Variant
from kdsl.schedules.rewriter import Equations, Rewriter


def stream_variants(equations: Equations, rewriter: Rewriter) -> list[Variant]:
    return []

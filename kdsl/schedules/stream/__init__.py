"""The stream schedule: a product, a score made from it, and a sum of values weighted by that score."""

from kdsl.schedules.plan import Variant
from kdsl.schedules.rewriter import Equations, Rewriter
from kdsl.schedules.stream.lowering import lower
from kdsl.schedules.stream.roles import find_roles
from kdsl.schedules.stream.space import hopper_variant, portable_variant


def stream_variants(equations: Equations, rewriter: Rewriter) -> list[Variant]:
    roles = find_roles(equations, rewriter)
    if roles is None:
        return []
    stream = lower(roles, rewriter)
    return [portable_variant(stream, rewriter), *filter(None, [hopper_variant(stream, rewriter)])]

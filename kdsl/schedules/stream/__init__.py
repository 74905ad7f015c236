"""The stream schedule: a product, a score made from it, and a sum of values weighted by that score."""

from kdsl.schedules.plan import Missed, Variant
from kdsl.schedules.rewriter import Equations, Rewriter
from kdsl.schedules.stream.deep import deep_variant
from kdsl.schedules.stream.hopper import hopper_variant
from kdsl.schedules.stream.lowering import lower
from kdsl.schedules.stream.portable import portable_variant
from kdsl.schedules.stream.roles import find_roles
from kdsl.semantics.expr import walk
from kdsl.semantics.kernel import expressions_of


def stream_variants(equations: Equations, rewriter: Rewriter) -> list[Variant]:
    try:
        roles = find_roles(equations, rewriter)
        if roles is None:
            return []
        stream = lower(roles, rewriter)
    except Missed as missed:
        # A reducer that `attend` or `argmax` was turned into has no line of its own.
        written = (node for node in walk(*expressions_of(equations)) if node in rewriter.origins)
        raise Missed(
            next((node for node in written if missed.node in walk(node)), missed.node), missed.reason
        ) from None
    others = (each(stream, rewriter) for each in (hopper_variant, deep_variant))
    return [portable_variant(stream, rewriter), *filter(None, others)]

"""The stream schedule, as in FlashAttention: a matmul, a score made from it, and values weighted by that score."""

from dataclasses import replace

from kdsl.schedules.plan import Missed, Variant
from kdsl.schedules.stream.body import Stream
from kdsl.schedules.stream.deep import deep_variant
from kdsl.schedules.stream.hopper import hopper_variant
from kdsl.schedules.stream.lowering import lower
from kdsl.schedules.stream.portable import portable_variant
from kdsl.schedules.stream.roles import Roles, find_roles
from kdsl.semantics import build
from kdsl.semantics.expr import TRUE, Expr, Select, conjuncts, walk
from kdsl.semantics.kernel import expressions_of
from kdsl.transforms.rewriter import Equations, Rewriter


def stream_variants(equations: Equations, rewriter: Rewriter) -> list[Variant]:
    try:
        roles = find_roles(equations, rewriter)
        return [] if roles is None else _with_and_without_a_mask(roles, rewriter)
    except Missed as missed:
        # A reducer that `attend` or `argmax` was turned into has no line of its own.
        written = (node for node in walk(*expressions_of(equations)) if node in rewriter.origins)
        node = next((node for node in written if missed.node in walk(node)), missed.node)
        raise Missed(node, missed.reason) from None


def _with_and_without_a_mask(roles: Roles, rewriter: Rewriter) -> list[Variant]:
    """An optional mask that leaves holes gets variants of its own, so that calls without it do not pay for them."""
    stream = lower(roles, rewriter)
    for mask in filter(_is_optional, conjuncts(roles.mask)) if stream.has_holes else ():
        plain = lower(
            replace(roles, mask=build.all_of(each for each in conjuncts(roles.mask) if each is not mask)), rewriter
        )
        if not plain.has_holes:
            is_masked = mask.children[0]
            return [replace(each, applies=~is_masked & each.applies) for each in _variants(plain, rewriter)] + [
                replace(each, name=f"{each.name}_masked", applies=is_masked & each.applies)
                for each in _variants(stream, rewriter)
            ]
    return _variants(stream, rewriter)


def _is_optional(condition: Expr) -> bool:
    return isinstance(condition, Select) and condition.condition.is_static and condition.otherwise is TRUE


def _variants(stream: Stream, rewriter: Rewriter) -> list[Variant]:
    others = (each(stream, rewriter) for each in (hopper_variant, deep_variant))
    return [portable_variant(stream, rewriter), *filter(None, others)]

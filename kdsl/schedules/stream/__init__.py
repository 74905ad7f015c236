"""The stream schedule, as in FlashAttention: a matmul, a score made from it, and values weighted by that score."""

from dataclasses import replace

from kdsl.schedules.plan import Missed, Variant
from kdsl.schedules.stream.body import Stream
from kdsl.schedules.stream.deep import deep_variant
from kdsl.schedules.stream.hopper import hopper_variant
from kdsl.schedules.stream.latent import latent_variant
from kdsl.schedules.stream.portable import portable_variant
from kdsl.schedules.stream.roles import Roles, find_roles
from kdsl.schedules.stream.tiling import Tiler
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
    stream, conditions = Tiler(roles, rewriter).stream(), conjuncts(roles.mask)
    for mask in conditions if stream.has_holes else ():
        if isinstance(mask, Select) and (is_masked := mask.condition).is_static and mask.otherwise is TRUE:
            others = build.all_of(each for each in conditions if each is not mask)
            if not (plain := Tiler(replace(roles, mask=others), rewriter).stream()).has_holes:
                return _variants(plain, rewriter, ~is_masked) + _variants(stream, rewriter, is_masked, "_masked")
    return _variants(stream, rewriter)


def _variants(stream: Stream, rewriter: Rewriter, when: Expr = TRUE, suffix: str = "") -> list[Variant]:
    offered = (make(stream, rewriter) for make in (portable_variant, hopper_variant, latent_variant, deep_variant))
    return [replace(each, name=each.name + suffix, applies=when & each.applies) for each in offered if each]

"""The transforms that every kernel goes through before a schedule sees it, by name and in order."""

import functools
from collections.abc import Callable, Iterator

from kdsl.semantics.expr import Expr, reducers_in
from kdsl.semantics.kernel import expressions_of
from kdsl.semantics.reducers import to_primitives
from kdsl.transforms import simplify
from kdsl.transforms.accumulation import lower_accumulation
from kdsl.transforms.canonical import arithmetic, binders, groups, limits, masks, names, order, sums
from kdsl.transforms.canonical.equation_domains import equation_domains
from kdsl.transforms.canonical.phases import polyphase
from kdsl.transforms.canonical.picks import picks_as_gathers
from kdsl.transforms.canonical.reducer_domains import reducer_domains
from kdsl.transforms.canonical.softmax_masks import softmax_masks
from kdsl.transforms.loaded_bounds import end_capped_ranges, guard_loaded_bounds
from kdsl.transforms.rewriter import Equations, Rewriter
from kdsl.transforms.segments import cover_tails
from kdsl.transforms.unrolling import without_scatter_taps, without_short_dots
from kdsl.transforms.widening import widen_integers
from kdsl.transforms.writes import store_zeros_inline

Transform = Callable[[Equations, Rewriter], Equations]


def _on_each_node(rule: Callable[[Expr], Expr]) -> Transform:
    return lambda equations, rewriter: rewriter.apply(equations, rule)


def _lower_reducers(equations: Equations, rewriter: Rewriter, fast_sums: bool = False) -> Equations:
    """Lowers the `fast_sum`s, or all the others. Those stay until the contract schedule has seen them."""
    found = {each for each in reducers_in(*expressions_of(equations)) if (each.kind == "fast_sum") == fast_sums}
    return rewriter.apply_to(found, equations, lambda node: to_primitives(node, rewriter.prover))


without_fast_sums: Transform = functools.partial(_lower_reducers, fast_sums=True)


_OF_VALUES: dict[str, Transform] = {
    "zero_divisors": simplify.guard_zero_divisors,
    "loaded_bounds": guard_loaded_bounds,
    "inline_zeros": store_zeros_inline,
    "neutral_operands": _on_each_node(simplify.skip_neutral_operand),
    "primitive_reducers": _lower_reducers,
    "counts": lambda equations, rewriter: rewriter.apply(equations, lambda node: limits.counted(node, rewriter.prover)),
    "pooling": sums.online_pooling,
    "logsumexp": _on_each_node(simplify.add_logarithm_last),
    "exact_division": simplify.divide_exactly_before_rounding,
    "rsqrt": _on_each_node(arithmetic.with_rsqrt),
    "index_width": widen_integers,
}
_OF_THE_KERNEL: dict[str, Transform] = {
    "capped_ranges": end_capped_ranges,
    "tags": binders.tag_namesakes,
    "arithmetic": arithmetic.canonical_arithmetic,
    "scatter_taps": without_scatter_taps,
    "equation_domains": equation_domains,
    "accumulation": lower_accumulation,
    "index_names": names.unify_indices,
    "softmax_masks": lambda equations, rewriter: rewriter.rewrite(equations, softmax_masks(equations, rewriter.prover)),
    "masks": masks.masks_as_predicates,
    "picks": picks_as_gathers,
    "nested_reducers": sums.canonical_nests,
    "polyphase": polyphase,
    "index_order": order.order_indices,
    "reducer_domains": reducer_domains,
    "groups": groups.canonical_groups,
    "shared_values": names.unify_indices,  # again, since more ranges are now equal
    "softmax": sums.canonical_softmax,
    "term_order": order.order_terms,
    "order": order.order_equations,
    **_OF_VALUES,
    "short_dots": without_short_dots,
}
_OF_A_STAGE: dict[str, Transform] = {"ragged_tails": cover_tails}  # these follow the planner's cuts
TRANSFORMS = _OF_THE_KERNEL | _OF_A_STAGE


def _in_turn(*transforms: Transform) -> Transform:
    return lambda equations, rewriter: functools.reduce(lambda done, each: each(done, rewriter), transforms, equations)


for_the_kernel, for_one_stage = _in_turn(*_OF_THE_KERNEL.values()), _in_turn(*_OF_A_STAGE.values())
# Does to bounds checks what was done to the equations' values, so that they share those.
normalise_checks = _in_turn(*_OF_VALUES.values(), without_fast_sums)


def equation_stages(equations: Equations, rewriter: Rewriter) -> Iterator[tuple[str, Equations]]:
    """As they were checked, and then after each transform."""
    yield "check", equations
    for stage, transform in TRANSFORMS.items():
        yield stage, (equations := transform(equations, rewriter))

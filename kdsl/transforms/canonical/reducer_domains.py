"""A reducer's canonical domain. Its range is as short as its limits allow, so that a loop does no more than it must.

Limits that differ within a dot's tile, or that pad a convolution, are a predicate.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace

from kdsl.analysis.contraction import is_matmul, scores_in, summand_of, widest
from kdsl.analysis.subscripts import as_division
from kdsl.analysis.tiny_matmul import MOST_POINTS
from kdsl.semantics.expr import Const, Expr, Index, Reduce, loads_in, reducers_in, reduces, rewrite, substitute
from kdsl.semantics.kernel import expressions_of
from kdsl.semantics.polynomial import polynomial
from kdsl.semantics.prover import Prover
from kdsl.transforms.canonical.arithmetic import without_cancelling_terms
from kdsl.transforms.canonical.binders import by_domain, subscripts_in
from kdsl.transforms.canonical.limits import (
    Limit,
    Range,
    length_of,
    limits_of,
    loosened,
    shifted,
    tightest,
    with_range,
)
from kdsl.transforms.canonical.offsets import likely_window, offsets_in, packed_offset, window_offset
from kdsl.transforms.rewriter import Equations, Rewriter
from kdsl.transforms.segments import segments_of

Step = Callable[[Reduce, Index], Reduce]


def reducer_domains(equations: Equations, rewriter: Rewriter) -> Equations:
    rank = max((len(each.indices) for each in reducers_in(*expressions_of(equations))), default=0)
    for at in range(rank):
        for step_for in (_to_packed_rows, _to_own_range, _to_window):
            groups = (each for each in by_domain(equations) if at < len(each[0].indices))
            found = ((each, step_for(each, each[0].indices[at], rewriter)) for each in groups if _is_plain(each[0]))
            steps: dict[Expr, Step] = {reducer: step for group, step in found if step for reducer in group}
            equations = _with_steps(equations, steps, at, rewriter)
    return equations


def _is_plain(reducer: Reduce) -> bool:
    return not any(map(reduces, reducer.indices))


def _with_steps(equations: Equations, steps: Mapping[Expr, Step], at: int, rewriter: Rewriter) -> Equations:
    def rule(old: Expr, new: Expr) -> Expr:
        return steps[old](new, new.indices[at]) if old in steps and isinstance(new, Reduce) else new

    return rewriter.rewrite(equations, rule) if steps else equations


def _to_packed_rows(group: list[Reduce], index: Index, rewriter: Rewriter) -> Step | None:
    offset = packed_offset(group, index, rewriter.prover)
    return None if offset is None else lambda reducer, own: shifted(reducer, own, -offset, rewriter)


def _to_window(group: list[Reduce], index: Index, rewriter: Rewriter) -> Step | None:
    offset = window_offset(index) if _may_slide(group, index, index.lo) else None
    return None if offset is None else lambda reducer, own: shifted(reducer, own, offset, rewriter)


def _to_own_range(group: list[Reduce], index: Index, rewriter: Rewriter) -> Step | None:
    limits = limits_of(group[0], index)
    if len(limits) == 2 and index.is_rectangular:
        return None
    bounds = likely_window(limits, rewriter.prover)
    if bounds is None or not _may_slide(group, index, bounds[0]):
        bounds = _shortest_range(group, index, limits, rewriter.prover)
    return None if bounds is None else lambda reducer, own: with_range(reducer, own, bounds, rewriter)


def _may_slide(group: list[Reduce], index: Index, start: Expr) -> bool:
    """Whether the dots stay dots if the index counts from `start`. A convolution does, and a banded matmul does not."""

    def slid(matmul: Reduce) -> Reduce:
        body = substitute(matmul.body, {index: index + start})
        return replace(matmul, body=rewrite(body, lambda _, new: without_cancelling_terms(new)))

    return not _has_scores(group) and all(is_matmul(slid(each)) for each in filter(is_matmul, group))


def _shortest_range(group: list[Reduce], index: Index, limits: list[Limit], prover: Prover) -> Range | None:
    """Of the limits that suit a range. A side that has none keeps those that it has."""
    unsuited = _unsuited_to_a_range(group, index, limits, prover)

    def suits(limit: Limit) -> bool:
        return limit.value.is_static or not unsuited(limit.value)

    kept = list(filter(suits, limits))
    for loose in filter(None, (loosened(each, suits) for each in limits if not suits(each))):
        rivals = [each for each in kept if each.is_low == loose.is_low]
        kept += [loose] if all(loose.implies(each, prover) for each in rivals) else []
    closed = {each.is_low for each in kept}
    return tightest([*kept, *(each for each in limits if each.is_low not in closed and each.written is None)], prover)


def _unsuited_to_a_range(
    group: list[Reduce], index: Index, limits: list[Limit], prover: Prover
) -> Callable[[Expr], bool]:
    constant = tightest((each for each in limits if isinstance(each.value, Const)), prover)
    if constant is not None and length_of(constant).offset <= MOST_POINTS:
        return lambda _: True  # it will be unrolled
    if (segments := segments_of(index)) and segments.batch in group[0].indices:
        return lambda _: True  # it runs over all the rows of the batch, which programs can then share out
    if index is not group[0].indices[0] and (_has_scores(group) or any(map(is_matmul, group))):
        return lambda _: True  # a dot runs one index through all of them
    if tiled := _tiled_by_dots(group):
        return lambda bound: not bound.axes.isdisjoint(tiled) and offsets_in(bound) != [bound]
    if not _has_scores(group) and any(index in each.row_reach for one in group for each in reducers_in(one.body)):
        return lambda _: True  # rows that have reducers of their own are shared out as an equation's are
    sliding = [polynomial(each).atoms for each in subscripts_in(*group) if index in polynomial(each).atoms]
    beside = {atom for atoms in sliding for atom in atoms if isinstance(atom, Index)}
    quotients = (atom for atoms in sliding for atom in atoms if as_division(atom) and not loads_in(atom))
    beside = beside.union(*(each.axes for each in quotients))  # as a strided convolution's gradient has
    return lambda bound: not beside.isdisjoint(polynomial(bound).atoms if loads_in(bound) else bound.axes)


def _has_scores(group: list[Reduce]) -> bool:
    return any(map(scores_in, group))


def _tiled_by_dots(group: list[Reduce]) -> set[Index]:
    """The rows of the scores that the reducers stream over, and the rows and columns of those that are matmuls."""
    tiled: set[Index] = set()
    for dot, (query, key) in (each for one in group for each in scores_in(one).items()):
        tiled |= {index for each in query for index in each.axes.difference(dot.indices, *(k.axes for k in key))}
    for matmul in filter(is_matmul, group):
        sides = widest(each.axes.difference(matmul.indices) for each in summand_of(matmul).factors)
        tiled |= frozenset.union(*sides) - frozenset.intersection(*sides)
    return tiled

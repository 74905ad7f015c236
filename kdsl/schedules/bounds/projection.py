"""Eliminates an index from conditions: what is left holds just where they hold for some value of it."""

import itertools

from kdsl.analysis.mask_solver import NEVER, Interval, solve_domain
from kdsl.analysis.subscripts import expression_from
from kdsl.semantics import build
from kdsl.semantics.expr import FALSE, TRUE, Expr, Index, Op, axes_in_order, conjuncts
from kdsl.semantics.guards import Conditions, search
from kdsl.semantics.polynomial import polynomial
from kdsl.semantics.prover import Prover
from kdsl.transforms.segments import may_be_junk


def projected(conditions: Conditions, indices: frozenset[Index], prover: Prover) -> Conditions:
    """Eliminates the indices, in closed form where possible and otherwise by a search."""
    conditions = conjuncts(build.all_of(conditions))
    for index in reversed(axes_in_order(*conditions, *sorted(indices, key=lambda each: (each.name, each.height)))):
        if index in indices:
            solved = eliminated(conditions, index, prover)
            conditions = _searched(conditions, index, prover) if solved is None else solved
    return conditions


def eliminated(conditions: Conditions, index: Index, prover: Prover) -> Conditions | None:
    """Fourier-Motzkin elimination. None unless the conditions bound the index linearly."""
    domain = solve_domain(index, build.all_of(each for each in conditions if index in each.axes), (), prover)
    if domain.left_over:
        return None
    has_points = build.any_of(_has_points(each, prover) for each in domain.intervals)
    return tuple(dict.fromkeys((*(each for each in conditions if index not in each.axes), *conjuncts(has_points))))


def apart_from(index: Index, condition: Expr) -> Expr:
    """A condition without the index, which holds wherever this one does."""
    match condition:
        case Op("and" | "or" as op, args) if index in condition.reach:
            return (build.all_of if op == "and" else build.any_of)(apart_from(index, each) for each in args)
    return TRUE if index in condition.reach else condition


def _has_points(interval: Interval, prover: Prover) -> Expr:
    def is_below(low: Expr, high: Expr) -> Expr:
        gap = polynomial(high) - polynomial(low)
        if high is NEVER or prover.nonnegative(-gap):
            return FALSE
        if prover.nonnegative(gap - 1):
            return TRUE
        # What the two share cancels, and may leave a condition that the next index can be solved from.
        cancels = gap.is_integral and gap.atoms != polynomial(high).atoms | polynomial(low).atoms
        return expression_from(gap) > 0 if cancels else low < high

    return build.all_of(
        build.negate(build.all_of((low.when, high.when))) | is_below(low.value, high.value)
        for low, high in itertools.product(interval.lows, interval.highs)
    )


def _searched(conditions: Conditions, index: Index, prover: Prover) -> Conditions:
    """Eliminates the index by a search, after tests of the linear conditions that spare most searches."""
    varying = tuple(each for each in conditions if index in each.axes)
    left_over = solve_domain(index, build.all_of(varying), (), prover).left_over
    needed = eliminated(tuple(each for each in conditions if each not in left_over), index, prover) or ()
    if may_be_junk(index):
        needed = tuple(dict.fromkeys((*needed, *conjuncts(apart_from(index, build.all_of(left_over))))))
    return (*needed, search(index, build.all_of((*needed, *varying) if may_be_junk(index) else varying)))

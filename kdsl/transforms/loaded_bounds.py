"""Keeps a loaded bound that no result uses, and so may be garbage, from starting a long loop.

Both sides of a condition are computed, and a reducer is worked out ahead of the ranges that it does not depend on.
So a reducer with such a bound gains, in its predicate, the conditions under which its result is used.
"""

import functools
import operator
from dataclasses import replace

from kdsl.analysis.contraction import is_matmul, streams_in
from kdsl.analysis.mask_solver import solve_domain
from kdsl.analysis.subscripts import load_along, whole_dimension
from kdsl.semantics import build, expr
from kdsl.semantics.expr import TRUE, ZERO, Expr, Index, Load, Op, Reduce, conjuncts, reducers_in, rewrite, walk
from kdsl.semantics.formula import minimum
from kdsl.semantics.guards import Conditions, either, search, when_used
from kdsl.semantics.kernel import Equation, expressions_of, map_equation
from kdsl.transforms.rewriter import Equations, Rewriter
from kdsl.transforms.segments import may_be_junk


def guard_loaded_bounds(equations: Equations, rewriter: Rewriter) -> Equations:
    written = reducers_in(*expressions_of(equations))
    groups: dict[tuple[Index, ...], list[Reduce]] = {}  # each must keep one domain, to share a loop
    for reducer in filter(_may_run_long, written):
        groups.setdefault(reducer.indices, []).append(reducer)
    if not groups:
        return equations
    used = when_used(equations, _may_run_long, _for_some, lambda index: conjuncts(_has_points(index)))
    known = launch_conditions(equations)
    dots = {*streams_in(equations), *filter(is_matmul, written)}
    guards: dict[Expr, Conditions] = {}
    clamped: set[Expr] = set()
    for indices, alike in groups.items():
        shared = frozenset.intersection(*(each.reach for each in alike))
        found = either(_for_some(used[each], each.reach - shared) for each in alike)
        later = set(filter(_may_run_long, written[written.index(alike[0]) :]))  # or two might guard each other
        found = conjuncts(_without(later, build.all_of(each for each in found if each.reach.isdisjoint(indices))))
        implied = {*known, *map(_has_points, (*shared, *indices))}  # a loop is masked by the ranges that it is in
        found = tuple(each for each in found if each not in implied and not _is_certain(each, rewriter))
        for place, index in enumerate(indices):  # an empty inner range leaves an earlier one's bounds unused
            earlier = indices[:place]
            may_be_empty = not _is_certain(_has_points(index), rewriter)
            if may_be_empty and index.reach.isdisjoint(earlier) and any(map(may_be_junk, earlier)):
                found += (_has_points(index),)
        searches = [each for each in found if not set(reducers_in(each)).issubset(written)]
        if searches and not dots.isdisjoint(alike):  # a search in its domain would cost it the tensor cores
            found = tuple(each for each in found if each not in searches)
            clamped.update(alike)
        guards |= dict.fromkeys(alike, found)

    def guard(old: Expr, new: Expr) -> Expr:
        if isinstance(new, Reduce) and old in guards:
            conditions = (rewrite(each, guard, done) for each in guards[old])
            new = replace(new, predicate=build.all_of((*conditions, *conjuncts(new.predicate))))
            new = _within_its_tensors(new, rewriter) if old in clamped else new
        return rewriter.moved(old, new)

    done: dict[Expr, Expr] = {}
    return tuple(map_equation(each, lambda part: rewrite(part, guard, done)) for each in equations)


def end_capped_ranges(equations: Equations, rewriter: Rewriter) -> Equations:
    """In `j < lens[b] if j < N`, the length may be the greatest integer. No loop may run to it, nor step past it."""

    def is_capped(index: Index, binder: Equation | Reduce) -> bool:
        domains = (solve_domain(index, each, (), rewriter.prover).intervals for each in (binder.predicate, TRUE))
        return may_be_junk(index) and operator.ne(*domains)

    def within_its_target(equation: Equation) -> Equation:
        for index in [each for each in reversed(equation.indices) if is_capped(each, equation)]:
            if index in equation.subscripts:
                equation = rewriter.rebind(equation, {index: _ended(index, equation.destination)})
        return equation

    reducers = set(filter(_may_run_long, reducers_in(*expressions_of(equations))))
    reducers -= set(streams_in(equations) if reducers else ())  # they solve their own domains
    capped = {each for each in reducers if any(is_capped(index, each) for index in each.indices)}
    equations = rewriter.apply_to(capped, equations, lambda node: _within_its_tensors(node, rewriter))
    return tuple(map(within_its_target, equations))


def launch_conditions(equations: Equations) -> Conditions:
    """Conditions without which there is no element to write. The host tests them, so that no loop has to."""
    if not any(isinstance(node, Index) and may_be_junk(node) for node in walk(*expressions_of(equations))):
        return ()
    sizes = (size for size in equations[0].target.shape if all(size in each.target.shape for each in equations))
    return conjuncts(build.all_of(build.op("<", ZERO, size) for size in sizes))


def _for_some(conditions: Conditions, indices: frozenset[Index]) -> Conditions:
    """That the conditions hold at some point of these indices. They must already say that the ranges have points."""
    for index in reversed(expr.axes_in_order(*conditions)):
        varying = tuple(each for each in conditions if index in each.reach)
        if index in indices and varying:
            rest = tuple(each for each in conditions if each not in varying)
            conditions = (*rest, search(index, build.all_of(conditions if may_be_junk(index) else varying)))
    return tuple(dict.fromkeys(conditions))


def _without(reducers: set[Reduce], condition: Expr) -> Expr:
    """A weaker condition, which uses none of the reducers."""

    @functools.cache
    def weakened(part: Expr) -> Expr:
        match part:
            case _ if reducers.isdisjoint(walk(part)):
                return part
            case Op("and" | "or" as op, args):
                return (build.all_of if op == "and" else build.any_of)(map(weakened, args))
            case Op(">", (Reduce(_, (index,), predicate) as found, _)) if part is search(index, predicate):
                if reducers.isdisjoint((found, *walk(index))):
                    return search(index, weakened(predicate))
        return TRUE

    return weakened(condition)


def _within_its_tensors(node: Reduce, rewriter: Rewriter) -> Reduce:
    """Ends a loaded range with a dimension that it runs along, which changes no result that is used."""
    for place in range(len(node.indices)):
        index = node.indices[place]
        load = load_along(node.body, index) or load_along(node.predicate, index)
        if load is not None and may_be_junk(index):
            node = rewriter.rebind(node, {index: _ended(index, load)})
    return node


def _ended(index: Index, along: Load) -> Index:
    lo = index.lo if index.lo.is_static else build.op("maximum", index.lo, ZERO)
    return replace(index, lo=lo, hi=minimum(index.hi, whole_dimension(index, along).hi))


def _is_certain(condition: Expr, rewriter: Rewriter) -> bool:
    is_less = isinstance(condition, Op) and condition.op == "<" and condition.is_static
    return is_less and all(each.is_integer for each in condition.children) and rewriter.prover.less(*condition.children)


def _has_points(index: Index) -> Expr:
    return index.lo < index.hi


def _may_run_long(node: Expr) -> bool:
    return isinstance(node, Reduce) and any(map(may_be_junk, node.indices))


def may_be_any(bound: Expr) -> bool:
    """Whether the caller's data can take the bound to the limits of its type."""
    found = walk(bound, skipping=bound.axes)
    return any(
        isinstance(each, expr.Scalar) or (isinstance(each, Load) and each.tensor.splits is None) for each in found
    )

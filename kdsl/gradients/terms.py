"""The terms of an adjoint, and how they are added up.

A term's value is evaluated only where its guard holds. That is what keeps a NaN out, which a factor of 0 would not.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from kdsl.gradients.algebra import NOTHING, factors_of, is_scale, plus, product
from kdsl.gradients.rewriting import Names
from kdsl.gradients.rounding import rounded_operands
from kdsl.semantics import build
from kdsl.semantics.dtypes import Element
from kdsl.semantics.expr import (
    ONE,
    TRUE,
    ZERO,
    Const,
    Expr,
    Index,
    Load,
    Op,
    Reduce,
    Select,
    Size,
    cached_on_node,
    conjuncts,
    loads_in,
    walk,
)
from kdsl.semantics.graph import descend
from kdsl.semantics.guards import Conditions, static_part
from kdsl.semantics.prover import Prover, facts_of

_Guarded = tuple[Conditions, Expr]


@dataclass(frozen=True)
class Term:
    """`value`, at each point of `indices` where `guard` holds. Each condition protects those after it."""

    indices: tuple[Index, ...]
    guard: Conditions
    value: Expr
    rounding: Element | None = None  # the type of the operands of the forward's dot that it has come through

    def where(self, condition: Expr) -> Term:
        return replace(self, guard=tuple(dict.fromkeys((*self.guard, *conjuncts(condition)))))

    def inside(self, reducer: Reduce) -> Term:
        outer = replace(self, guard=tuple(each for each in self.guard if each is not has_points(reducer)))
        return replace(outer.where(reducer.predicate), indices=self.indices + reducer.indices)

    def substituted(self, changes: dict[Expr, Expr], names: Names) -> Term:
        """An index that is replaced leaves the domain."""
        kept = (names.substituted(index, changes) for index in self.indices if index not in changes)
        guard = conjuncts(build.all_of(names.substituted(each, changes) for each in self.guard))
        indices = tuple(each for each in kept if isinstance(each, Index))
        return Term(indices, guard, names.substituted(self.value, changes), self.rounding)


def has_points(domain: Reduce) -> Expr:
    return Reduce("sum", domain.indices, domain.predicate, ONE) > 0


@cached_on_node
def is_safe_anywhere(node: Expr) -> bool:
    """Whether no guard is needed to keep its subscripts in range."""
    return all(map(_is_in_range, loads_in(node, skipping=node.axes)))


def _is_in_range(load: Load) -> bool:
    prover, pairs = Prover().assuming((), load.reach), zip(load.subscripts, load.tensor.shape, strict=True)
    return all(prover.nonnegative(at) and prover.less(at, size) for at, size in pairs)


def merged(terms: Iterable[Term]) -> list[Term]:
    """One term for each domain."""
    groups: dict[frozenset[Index], list[Term]] = {}
    for term in terms:
        groups.setdefault(frozenset(term.indices), []).append(term)
    results = []
    for first, *others in groups.values():
        guard, value = added([(each.guard, each.value) for each in (first, *others)])
        agrees = all(each.rounding == first.rounding for each in others)
        results.append(Term(first.indices, guard, value, first.rounding if agrees else None))
    return results


def added(parts: Sequence[_Guarded]) -> _Guarded:
    """The total of guarded values, with a guard that holds just where one of theirs does."""
    if len(parts) == 1:
        return parts[0]
    common = _shared_conditions([guard for guard, _ in parts])
    branches: dict[Expr, list[_Guarded]] = {}
    for guard, value in parts:
        condition, *rest = [each for each in guard if each not in common] or [TRUE]
        branches.setdefault(condition, []).append((tuple(rest), value))
    values = [value for _, value in branches.pop(TRUE, ())]
    while branches:
        condition = next(iter(branches))
        condition = ~condition if isinstance(condition, Op) and condition.op in ("not", "!=") else condition
        sides = (branches.pop(each, None) for each in (condition, ~condition))
        values.append(build.select(condition, *(guarded(*added(each)) if each else NOTHING for each in sides)))
    total = functools.reduce(plus, values)
    return tuple(dict.fromkeys((*common, *conjuncts(_is_live(total))))), total


def _shared_conditions(guards: list[Conditions]) -> list[Expr]:
    """Those that all have, and that can be tested first: some guard does, or they need no protection."""
    common: list[Expr] = []
    for condition in (each for each in guards[0] if all(each in guard for guard in guards)):
        leads = any(set(guard[: guard.index(condition)]).issubset(common) for guard in guards)
        common += [condition] * (leads or is_safe_anywhere(condition))
    return common


@cached_on_node
def _is_live(value: Expr) -> Expr:
    """Where the value's own conditions leave it anything but a literal 0."""
    match value:
        case Select(condition, then, otherwise):
            taken, other = _is_live(then), _is_live(otherwise)
            if TRUE in (taken, other):
                return condition | other if taken is TRUE else ~condition | taken
            return (condition & taken) | (~condition & other)
        case Op("+" | "-" | "neg", terms):
            return build.any_of(map(_is_live, terms))
        case Op("*", (Const(), other)) | Op("*", (other, Const())):
            return _is_live(other)
    return Const(value is not NOTHING)


def needed_for(value: Expr, guard: Conditions) -> Conditions:
    """The guard, without the test that a sum has points if the value is just that sum, scaled."""
    match [each for each in factors_of(value)[1] if not is_scale(each)]:
        case [Reduce("sum") as total]:
            return tuple(each for each in guard if each is not has_points(total))
    return guard


def guarded(guard: Conditions, value: Expr) -> Expr:
    """The value where the guard holds, and 0 elsewhere. What the options decide is decided at compile time."""
    guard, own = needed_for(value, guard), conjuncts(_is_live(value))
    guard = guard[: len(guard) - len(own)] if guard[len(guard) - len(own) :] == own else guard
    value = build.select(build.all_of(each for each in guard if not each.is_static), value, NOTHING)
    return build.select(static_part(guard), value, NOTHING)


def summed(term: Term, kept: Iterable[Index], prover: Prover, names: Names, must_know_if_empty: bool) -> Term:
    """The term added up over its other indices. Its guard can also say whether that sum has any points."""
    outer = tuple(index for index in term.indices if index in frozenset(kept))
    term = _without_implied(_at_picked_points(term, outer, names), prover)
    if not (inner := tuple(index for index in term.indices if index not in outer)):
        return term
    inside: list[Expr] = []
    for condition in term.guard:
        may_be_unprotected = inside or not all(index.is_rectangular for index in inner)
        if not condition.reach.isdisjoint(inner) or (may_be_unprotected and not is_safe_anywhere(condition)):
            inside.append(condition)
    own = with_safe_bounds(Term(inner, tuple(inside), term.value), names)
    domain = Reduce("sum", own.indices, build.all_of(own.guard), NOTHING)
    constant, factors = factors_of(own.value)
    scales = [each for each in factors if is_scale(each)]
    body = product(each for each in factors if each not in scales) if scales or constant != 1 else own.value
    total = replace(domain, body=rounded_operands(body, own.indices, term.rounding))
    result = Term(outer, tuple(each for each in term.guard if each not in inside), product((total, *scales), constant))
    return result.where(_is_not_empty(domain, prover)) if must_know_if_empty else result


def _without_implied(term: Term, prover: Prover) -> Term:
    """Without a test of the options, such as `0 < D`, that holds at every point of its ranges."""
    known = prover.assuming((), term.indices)
    return replace(term, guard=tuple(each for each in term.guard if not (each.is_static and is_proved(each, known))))


def _at_picked_points(term: Term, kept: tuple[Index, ...], names: Names) -> Term:
    """A sum over `k if k == argmax(k: ...)` has one term, which needs no loop."""
    for place, condition in enumerate(term.guard):
        match condition:
            case Op("==", (Index() as index, Reduce("argmax" | "argmin") as pick)) if pick.indices == (index,):
                if index in term.indices and index not in kept and _needs_no_loop(index, term, place):
                    guard = (*term.guard[:place], pick >= 0, *term.guard[place + 1 :])
                    return _at_picked_points(replace(term, guard=guard).substituted({index: pick}, names), kept, names)
    return term


def _needs_no_loop(index: Index, term: Term, place: int) -> bool:
    """Whether no range or reducer has the index, nor any condition before the one at `place`, which gives its value."""
    users = descend([term.value, *term.guard], lambda node: node.children if index in node.reach else ())
    loops = (*(each for each in term.indices if each is not index), *(e for e in users if isinstance(e, Reduce)))
    return not any(index in each.reach for each in (*loops, *term.guard[:place]))


def with_safe_bounds(term: Term, names: Names) -> Term:
    """A bound is evaluated whatever the predicate is, so one that the guard protected takes those conditions."""
    for place in range(len(term.indices)):
        index, later = term.indices[place], term.indices[place:]
        earlier = build.all_of(each for each in term.guard if each.reach.isdisjoint(later))
        if earlier is not TRUE and not all(map(is_safe_anywhere, index.children)):
            safe = replace(index, lo=build.select(earlier, index.lo, ZERO), hi=build.select(earlier, index.hi, ZERO))
            moved = term.substituted({index: safe}, names)
            term = replace(moved, indices=(*moved.indices[:place], safe, *moved.indices[place:]))
    return term


def _is_not_empty(domain: Reduce, prover: Prover) -> Expr:
    """In a call with no size of 0. It tries the first point and the last, which spares counting them."""
    if all(index.is_rectangular for index in domain.indices):
        known, indices = prover.assuming((), domain.indices), domain.indices
        for corner in ({index: index.lo for index in indices}, {index: index.hi - 1 for index in indices}):
            if all(is_proved(each, known) for each in conjuncts(build.refolded(domain.predicate, corner))):
                sized = prover.assuming(node >= 1 for node in walk(*indices) if isinstance(node, Size))
                return build.all_of(each.lo < each.hi for each in indices if not sized.less(each.lo, each.hi))
    return has_points(domain)


def is_proved(condition: Expr, prover: Prover) -> bool:
    match condition:
        case Op("or", alternatives):
            return any(is_proved(each, prover) for each in alternatives)
        case Op("<" | "<=" | ">" | ">=" | "==") if facts := facts_of(condition):
            return all(map(prover.nonnegative, facts))
    return condition is TRUE

"""Refuses subscripts that the sizes alone put out of range: now if they always do, else when called.

Each refusal rests on a corner of the domain at which the access happens and is out of range, so none is wrong.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from kdsl.diagnostics import Span, error
from kdsl.semantics import build
from kdsl.semantics.accesses import Access, accesses_in
from kdsl.semantics.body import Body
from kdsl.semantics.expr import FALSE, ONE, TRUE, ZERO, Const, Expr, Index, Op, Select, conjuncts, walk
from kdsl.semantics.kernel import Requirement
from kdsl.semantics.limits import MOST_WRITTEN_OUT
from kdsl.semantics.polynomial import polynomial
from kdsl.semantics.printing import show
from kdsl.semantics.prover import Prover, facts_of
from kdsl.semantics.states import extents_of

_MOST_CORNERS = 8
_OUTSIDE_A_STATE = ("is below the state's range", "is above the state's range")


class _Corner(NamedTuple):
    """The value of a subscript at one point, and what must hold for the access to happen there."""

    value: Expr
    conditions: tuple[Expr, ...]

    def at(self, index: Index, position: Expr) -> _Corner:
        parts = [build.refolded(part, {index: position}) for part in (self.value, *self.conditions)]
        return _Corner(parts[0], (index.lo < index.hi, *parts[1:]))


def range_requirements(body: Body, prover: Prover) -> tuple[Requirement, ...]:
    found: dict[Expr, Requirement] = {}
    for access in accesses_in(body.equations):
        for requirement in _requirements(access, body.locate(access.load, access.equation), prover):
            found.setdefault(requirement.condition, requirement)
    return tuple(found.values())


def _requirements(access: Access, span: Span, outer: Prover) -> Iterator[Requirement]:
    for written, (subscript, size) in zip(access.subscripts, extents_of(access.load), strict=True):
        is_whole = isinstance(subscript, Index) and (subscript.lo, subscript.hi) == (ZERO, size)
        if is_whole or not size.is_static or not _follows_from_sizes(subscript, *access.guards, *access.indices):
            continue
        inside = outer.assuming(access.guards, access.indices)
        where = f"in {show(access.load)}, the subscript {show(written)}"
        faults = "is negative", f"passes the end of a dimension of size {show(size)}"
        for upper, fault in zip((False, True), faults if subscript is written else _OUTSIDE_A_STATE, strict=True):
            may_wrap = upper and _may_divide_by_zero(subscript, inside)
            if inside.less(*_in_range(subscript, size, upper)) and not may_wrap:
                continue
            for corner in _corners(access, subscript, upper, inside):
                reached = build.all_of(corner.conditions)
                low, high = _in_range(corner.value, size, upper)
                if may_wrap and inside.less(low, high):
                    low, high = ZERO, size  # what was proved holds only if there is an element to wrap round to
                elif outer.assuming([reached]).less(low, high):
                    continue
                condition = ~reached | (low < high)
                if condition is FALSE or _always_fails(access, reached, low - high, outer):
                    raise error(f"{where} {fault}", span, _remedy(subscript, size))
                if condition is not TRUE and condition.length <= MOST_WRITTEN_OUT:
                    yield Requirement(condition, f"{where} {fault}", span)


def _remedy(subscript: Expr, size: Expr) -> str:
    if isinstance(subscript, Const) and (back := -int(subscript.value)) > 0:
        return f"negative subscripts do not wrap: write {show(size - back)}"
    if subscript is size:
        return f"{show(size)} is the dimension's size; for an index, use a name that the signature does not have"
    return "narrow the index's range, or guard the access: a if condition else b"


def _in_range(value: Expr, size: Expr, upper: bool) -> tuple[Expr, Expr]:
    """A pair `(a, b)` such that `a < b` keeps the value within one end of the dimension."""
    return (value, size) if upper else (-ONE, value)


def _follows_from_sizes(*roots: Expr) -> bool:
    return all(node.is_static or isinstance(node, Index | Op | Select) for node in walk(*roots))


def _may_divide_by_zero(subscript: Expr, prover: Prover) -> bool:
    divisors = (node.args[1] for node in walk(subscript) if isinstance(node, Op) and node.op == "%")
    return not all(prover.less(ZERO, divisor) for divisor in divisors)


def _always_fails(access: Access, reached: Expr, excess: Expr, outer: Prover) -> bool:
    """Whether every call that has anything to do would be refused."""
    busy = outer.assuming((), (index for index in access.indices if index.is_rectangular))
    is_reached = reached is not FALSE and all(_is_proved(each, busy) for each in conjuncts(reached))
    return is_reached and busy.nonnegative(excess)


def _is_proved(condition: Expr, prover: Prover) -> bool:
    facts = facts_of(condition) if isinstance(condition, Op) and condition.op in ("<", "<=", ">", ">=") else []
    return any(map(prover.nonnegative, facts))


def _corners(access: Access, subscript: Expr, upper: bool, prover: Prover) -> list[_Corner]:
    """The points at which the subscript is likeliest to be greatest, or least."""
    corners = [_Corner(subscript, access.guards)]
    # Inner indices first, because their bounds use outer ones. One that is bound twice is put in place twice.
    for index in reversed(access.outer + access.inner):
        ends = (index.hi - 1, index.lo)
        corners = [each for corner in corners for each in _worst(corner, index, ends, upper, prover)][:_MOST_CORNERS]
    return corners


def _worst(corner: _Corner, index: Index, ends: tuple[Expr, Expr], upper: bool, prover: Prover) -> list[_Corner]:
    last, first = (corner.at(index, end) for end in ends)
    if any(index in condition.reach for condition in corner.conditions):
        return [last, first] if upper else [first, last]
    rise = (polynomial(last.value) - polynomial(first.value)) * (1 if upper else -1)
    if prover.nonnegative(rise):
        return [last]
    return [first] if prover.nonnegative(-rise) else [last, first]

"""Subscripts that cut a dimension into slices, as `i` and `D + i` do, or `2 * i` and `2 * i + 1`."""

from collections.abc import Collection

from kdsl.semantics.expr import ZERO, Expr, Index
from kdsl.semantics.polynomial import Polynomial, polynomial

_Digit = tuple[Polynomial, Polynomial]  # a step, and how many times it is taken


def slice_indices(subscript: Polynomial) -> list[Index] | None:
    """Its indices, the outermost first, if each counts from 0 and moves it by a step that the host knows."""
    moving = [atom for atom in subscript.atoms if not atom.is_static]
    indices = [each for each in moving if isinstance(each, Index) and each.is_rectangular and each.lo is ZERO]
    if len(indices) < len(moving) or any(subscript.powers_of(each) != {1} for each in indices):
        return None
    steps = {index: subscript.split(index)[0] for index in indices}
    if not all(atom.is_static for step in steps.values() for atom in step.atoms):
        return None
    return sorted(indices, key=lambda each: (-len(steps[each].atoms), -steps[each].offset, each.name, each.tag))


def covers(slices: Collection[Polynomial], size: Expr) -> bool:
    """Whether slices that differ only in where they start reach each point of a dimension once."""
    first = next(iter(slices))
    if (indices := slice_indices(first)) is None:
        return False
    digits = [(first.split(index)[0], polynomial(index.hi)) for index in indices]
    moving = sum((step * polynomial(index) for (step, _), index in zip(digits, indices, strict=True)), Polynomial({}))
    starts, count = {each - moving for each in slices}, Polynomial.constant(len(slices))
    gaps = (gap for gap in starts if starts == {gap * at for at in range(len(slices))})
    return any(_reach([*digits, (gap, count)]) == polynomial(size) for gap in gaps)


def _reach(digits: list[_Digit]) -> Polynomial | None:
    """How far they count, if each step is as long as all the shorter ones together."""
    reached = one = Polynomial.constant(1)
    left = [(step, count) for step, count in digits if count != one]
    while left:
        if (digit := next((each for each in left if each[0] == reached), None)) is None:
            return None
        left.remove(digit)
        reached *= digit[1]
    return reached

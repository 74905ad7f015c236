"""Where an index is best counted from: a packed row from the start of the batch, and a window from its own."""

from collections.abc import Sequence

from kdsl.semantics.expr import ZERO, Expr, Index, Load, Option, walk
from kdsl.semantics.polynomial import Polynomial, polynomial, sort_key
from kdsl.semantics.prover import Prover
from kdsl.transforms.canonical.binders import Binder, subscripts_in
from kdsl.transforms.canonical.limits import (
    Limit,
    Range,
    length_of,
    limits_of,
    static_window,
    tightest,
)


def offsets_in(value: Expr) -> list[Load]:
    atoms = sorted(polynomial(value).atoms, key=sort_key)
    return [each for each in atoms if isinstance(each, Load) and each.tensor.splits is not None]


def packed_offset(binders: Sequence[Binder], index: Index, prover: Prover) -> Polynomial | None:
    """`cu[b]`, where an index counts from the start of a segment and is read at `cu[b] + i`."""
    highs = [each for each in limits_of(binders[0], index) if not each.is_low]
    moving = [each for each in highs if not each.value.is_static]
    if index.lo is not ZERO or not all(any(each.implies(high, prover) for each in moving) for high in highs):
        return None  # a fixed length is better kept
    found = (offset for each in subscripts_in(*binders) for offset in offsets_in(each) if _is_sum(each, index, offset))
    offset = next((each for each in found if any(each.axes <= high.value.reach for high in moving)), None)
    return None if offset is None else polynomial(offset)


def _is_sum(total: Expr, first: Expr, second: Expr) -> bool:
    return polynomial(total) == polynomial(first) + polynomial(second)


def likely_window(limits: list[Limit], prover: Prover) -> Range | None:
    """Two limits that move together, if they are likely to be closer than the others."""
    if (window := static_window(limits)) is None or len(limits) == 2:
        return window
    length = length_of(window)
    if any(isinstance(each, Option) for each in length.atoms):
        return None  # a vast window is the way to ask for none
    if (fixed := tightest((each for each in limits if each.value.is_static), prover)) is None:
        return window
    # Of a signal and a filter, the signal is the one that has a size in common with the index that slides.
    sliding = set(walk(*(each for each in polynomial(window[0]).atoms if isinstance(each, Index))))
    is_signal = [not sliding.isdisjoint(each.atoms) for each in (length, length_of(fixed))]
    return window if is_signal == [False, True] or prover.nonnegative(length_of(fixed) - length) else None


def window_offset(index: Index) -> Polynomial | None:
    is_window = static_window([Limit(index.lo, True), Limit(index.hi, False)]) is not None
    return polynomial(index.lo) if is_window else None

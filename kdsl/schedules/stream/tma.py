"""Attention's operands and results that TMA can move.

A tile must be 0 from the loop's end on, wherever that is, since 0 times NaN is NaN. So the view is one tile high, and
slides along the tensor until its last row is the last that is wanted. What lies past that is outside the view.

One dimension, in steps of 16 bytes, does the sliding. Near the tensor's start it has to go backwards, so it counts
from 2 ** 30, and a further dimension brings that to 2 ** 64, which is 0. The base itself stays inside the tensor: TMA
reads there in place of what is outside a view. `kl.clipped_rows` gives the coordinates.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from kdsl.analysis.operands import stored_operand
from kdsl.analysis.range_tests import range_tests
from kdsl.analysis.subscripts import linear_in
from kdsl.schedules.stream.body import RowView, Stream, TmaLoad
from kdsl.schedules.tma import View, fact, keeps_alignment, stride_of
from kdsl.semantics import build
from kdsl.semantics.expr import ONE, TRUE, ZERO, Const, Expr, Index, Load, Op, Tensor, conjuncts, rewrite
from kdsl.semantics.formula import Formula, equal, gpu, maximum
from kdsl.semantics.polynomial import Polynomial, polynomial
from kdsl.semantics.prover import Prover

_REACH = 2**34  # bytes
_MOST_ROWS = Const(256)  # in a tile
_STAND_INS = 131072  # after Hopper, the bytes from the base that TMA may read for what is outside a view


class _FirstFeature(NamedTuple):
    """Its subscript, as a sum. The `moving` part is a number of whole heads, as in `h * D + d`."""

    fixed: Formula
    moving: Expr


def find_tma_loads(stream: Stream, tiles: Mapping[Index, Formula], with_rest: bool) -> dict[Expr, TmaLoad]:
    """A TMA load for each of the keys and values, or else for none."""
    operands, key, prover = stream.keys_and_values(with_rest), stream.key, stream.rows.prover
    found = {node: load for node, feature in operands.items() if (load := tma_load(node, key, feature, prover, tiles))}
    return found if len(found) == len(operands) and stream.live is TRUE else {}


def tma_load(
    operand: Expr, key: Index, feature: Index, prover: Prover, tiles: Mapping[Index, Formula]
) -> TmaLoad | None:
    """For a tile whose rows run along `key`."""
    if (load := stored_operand(operand)) is None:
        return None
    tensor, outer = load.tensor, load.subscripts[:-1]
    along = [place for place, each in enumerate(outer) if key in each.axes]
    if len(along) != 1 or any(feature in each.axes for each in outer):
        return None
    (place,) = along
    shift, first = _shift(outer[place], key), _first_feature(load, feature, prover)
    if shift is None or first is None or key in first.moving.axes or not prover.nonnegative(outer[place]):
        return None
    others = {at: each for at, each in enumerate(outer) if at != place}
    rows = [(tiles[key], stride_of(tensor, place))]
    sliding, legal = _sliding_view(tensor, rows, others, feature, first, tiles[feature])
    is_inside: Expr = TRUE
    for at, each in others.items():
        is_inside &= TRUE if prover.nonnegative(each) else each >= 0
        is_inside &= TRUE if prover.less(each, tensor.shape[at]) else each < tensor.shape[at]
    subscripts = others if first.moving is ZERO else others | {len(outer): first.moving}
    return TmaLoad(sliding, legal, subscripts, build.all_of(conjuncts(is_inside)), place, shift)


def row_view(place: Load, feature: Index, width: Formula, stream: Stream, height: int) -> RowView | None:
    """For tiles of so many rows, each of which starts at a position's first head."""
    tensor, row, heads = place.tensor, stream.row, stream.rows_per_step
    prover = stream.rows.prover.assuming([], place.reach)
    if any(range_tests(*each, prover) for each in zip(place.subscripts, tensor.shape, strict=True)):
        return None
    position, head = replace(row, name="position"), replace(row, name="head")
    parts: dict[Expr, Expr] = {row: position} if heads is ONE else {row // heads: position, row % heads: head}
    outer = [rewrite(each, lambda old, new: parts.get(old, new)) for each in place.subscripts[:-1]]
    if stream.rows_alike is not heads or any(each.axes & {row, feature} for each in outer):
        return None
    first = _first_feature(place, feature, prover)
    by_position, by_head = _step_of(position, tensor, outer), _step_of(head, tensor, outer)
    if first is None or row in first.moving.axes or by_position is None or by_head is None:
        return None
    divisor = maximum(heads, 1)
    rows = [(maximum(height // divisor, 1), by_position), (heads, by_head)]
    view, legal = _sliding_view(tensor, rows, range(len(outer)), feature, first, width)
    legal &= (heads > 0) & equal(Const(height) % divisor, 0) & keeps_alignment(build.length(feature), tensor)
    return RowView(place, view, legal, by_position, first.moving)


def _first_feature(place: Load, feature: Index, prover: Prover) -> _FirstFeature | None:
    """None if TMA cannot move the tensor's type, or the features do not run along its last dimension."""
    tensor, last = place.tensor, place.subscripts[-1]
    if not {"i64", "bool"}.isdisjoint(tensor.element.choices) or (start := _shift(last, feature)) is None:
        return None
    if start.is_static:
        return _FirstFeature(start + feature.lo, ZERO)
    is_whole_head = feature.lo is ZERO and polynomial(start).is_multiple_of(polynomial(feature.hi))
    is_inside = not range_tests(last, tensor.shape[-1], prover.assuming([], last.reach))
    return _FirstFeature(ZERO, start) if is_whole_head and is_inside else None


def _step_of(index: Index, tensor: Tensor, subscripts: list[Expr]) -> Formula | None:
    """In elements, if each subscript has the index at most once, as a term."""
    moved = [at for at, each in enumerate(subscripts) if index in each.axes]
    forms = (linear_in(subscripts[at], index) for at in moved)
    if not all(form is not None and form[0] == Polynomial.constant(1) for form in forms):
        return None
    return build.total(stride_of(tensor, at) for at in moved)


def _sliding_view(
    tensor: Tensor,
    rows: Sequence[tuple[Formula, Formula]],
    fixed: Iterable[int],
    feature: Index,
    first: _FirstFeature,
    width: Formula,
) -> tuple[View, Formula]:
    """And when it is legal. `rows` are a tile's extents with their strides, and it slides along the first of them.

    A tile's place along the `fixed` dimensions goes into the sliding too.
    """
    size, span, length = fact("bytes", tensor), fact("span", tensor), build.length(feature)
    extents, steps = zip(*rows, strict=True)
    strides, block = (*steps, stride_of(tensor, len(tensor.shape) - 1)), (*extents, width)
    tile = View(tensor, (_MOST_ROWS, *extents[1:], length), strides, block, first.fixed)
    legal = [
        tile.legal,
        keeps_alignment(ZERO if first.moving is ZERO else length, tensor),
        *(keeps_alignment(stride_of(tensor, at), tensor) for at in fixed),
        (span + _MOST_ROWS * steps[0]) * size < _REACH,
        (span * size >= 2 * _STAND_INS) | (gpu.capability <= 90),
    ]
    shape, slides = (Const(2**30 + 1), Const(2**31 - 1), *extents, length), ((_REACH - 16) // size, 16 // size)
    return View(tensor, shape, (*slides, *strides), (ONE, ONE, *block), tile.offset), build.all_of(legal)


def _shift(subscript: Expr, index: Index) -> Expr | None:
    match subscript:
        case Op("+", (a, b)) if a is index and index not in b.axes:
            return b
        case Op("+", (a, b)) if b is index and index not in a.axes:
            return a
    return ZERO if subscript is index else None

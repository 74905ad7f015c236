"""From what each row sees to what a tile of rows loops over, and which of its tiles need no mask."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace

from kdsl.analysis.mask_solver import Bound, Domain, Interval, direction
from kdsl.analysis.subscripts import block_length
from kdsl.semantics import build
from kdsl.semantics.expr import FALSE, INT, TRUE, ZERO, Expr, Index, Op, Reduce, Scalar, conjuncts, substitute
from kdsl.semantics.prover import Prover

_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "==": "==", "!=": "!="}


class Local(Scalar):
    """A value that the kernel's own loop defines. It changes when `anchor` does."""

    anchor: Expr = ZERO


@dataclass(frozen=True)
class Span:
    lo: Expr
    hi: Expr

    @property
    def is_clamped(self) -> bool:
        return isinstance(self.lo, Op) and self.lo.op == "minimum" and self.lo.args[1] is self.hi


@dataclass(frozen=True)
class Prepass:
    """A pass along the columns ahead of the loop, for conditions that could not be solved. It needs no dot."""

    index: Index
    some_row_may_see: Expr
    every_row_sees: Expr


@dataclass(frozen=True)
class BlockMask:
    """Block sparsity: conditions that hold or fail for whole runs of columns, and so tell which tiles to visit."""

    row: Index  # a tile's rows, or one from each of their runs
    column: Index  # one column of each of many tiles
    height: Expr  # of a run of rows, in values of the first row index. It is 0 if each row is a run.
    length: Expr  # of a run of columns
    condition: Expr
    is_all: bool  # no other condition is left over, so a tile in which it holds throughout needs no mask for them


@dataclass(frozen=True)
class Spans:
    looped: tuple[Span, ...]  # in order, apart, and never of negative length
    unmasked: tuple[Span, ...]  # every row sees these, but for the conditions that are left over
    prepass: Prepass | None
    has_left_overs: bool
    certain: Span | None  # every row sees it, whatever is left over
    blocks: BlockMask | None

    @property
    def inner(self) -> tuple[Span, ...]:
        return (*self.unmasked, *filter(None, [self.certain]))

    @property
    def origins(self) -> tuple[Expr, ...]:
        """Where tiles are counted from, in the spans that are not empty. A prepass may move that anywhere."""
        starts = (each.lo.children[0] if each.is_clamped else each.lo for each in self.looped)
        return () if self.prepass else tuple(starts)


@dataclass(frozen=True)
class RowTile:
    """The rows of one program."""

    indices: tuple[Index, ...]
    first: Local  # the first index's value in the first row
    last: Local
    each: Index  # runs over the rows, for a bound that has to be worked out in all of them
    at_each: Callable[[Expr], Expr]
    prover: Prover

    def extreme(self, node: Expr, greatest: bool, among: Expr = TRUE) -> Expr:
        """The node's least or greatest value, over at least the tile's rows that meet a condition."""
        rise = direction(node, self.indices, self.prover)
        if rise is None:
            return Reduce("max" if greatest else "min", (self.each,), self.at_each(among), self.at_each(node))
        end = self.last if (rise > 0) == greatest else self.first
        return substitute(node, {self.indices[0]: end}) if rise else node


def tile_spans(domain: Domain, column: Index, ahead: Index, sampled: Index, tile: RowTile) -> Spans:
    """`ahead` and `sampled` are the copies of the column for a prepass, and for a block mask."""
    least, greatest = (functools.partial(tile.extreme, greatest=each) for each in (False, True))
    looped = _disjoint([_clamped(each, least, greatest) for each in domain.intervals])
    unmasked = tuple(
        Span(_limit("maximum", each.lows, greatest), _limit("minimum", each.highs, least)) for each in domain.intervals
    )
    if (blocks := _block_mask(domain, column, sampled, tile)) and blocks.is_all:
        return Spans(looped, unmasked, None, False, None, blocks)
    may, surely = _for_rows(build.all_of(domain.left_over), column, tile)
    prepass = None if may is TRUE else Prepass(ahead, *(substitute(each, {column: ahead}) for each in (may, surely)))
    certain = None if domain.certain is None else _clamped(domain.certain, greatest, least)
    return Spans(looped, unmasked, prepass, bool(domain.left_over), certain, blocks)


def _block_mask(domain: Domain, column: Index, sampled: Index, tile: RowTile) -> BlockMask | None:
    lengths = {each: block_length(each, column) for each in domain.left_over if domain.has_holes}
    if (length := next(filter(None, lengths.values()), None)) is None:
        return None
    conditions = [each for each in lengths if lengths[each] is length or column not in each.reach]
    condition = build.all_of(conditions)
    is_by_first = bool(tile.indices) and condition.axes.isdisjoint(tile.indices[1:])
    height = block_length(condition, tile.indices[0]) if is_by_first else None
    height = height if height is not None and height.is_static else ZERO
    row = replace(tile.each, name="row_sample", tag=sampled.tag)
    condition = substitute(tile.at_each(substitute(condition, {column: sampled})), {tile.each: row})
    return BlockMask(row, sampled, height, length, condition, len(conditions) == len(lengths))


def row_mask(domain: Domain, column: Index, rows: tuple[Index, ...], end: Local) -> Expr:
    """Which columns before `end` a row sees. However many bounds an interval has, an element is compared with two."""
    intervals = []
    for each in domain.intervals:
        span = _clamped(each, lambda bound: bound, lambda bound: bound)
        lo, hi = (Op("call_int", (bound,)) if bound.types != INT else bound for bound in (span.lo, span.hi))
        # No tile starts below the index's own low, unless that varies among the rows.
        is_bounded = build.any_of(bound.when for bound in each.lows[column.lo.axes.isdisjoint(rows) :])
        above = build.select(is_bounded if is_bounded.is_static else TRUE, column >= lo, TRUE)
        intervals.append(above & (column < build.op("minimum", hi, end)))
    return build.all_of((build.any_of(intervals), *domain.left_over))


def _clamped(interval: Interval, for_lows: Callable[[Expr], Expr], for_highs: Callable[[Expr], Expr]) -> Span:
    """The interval as a span inside the index's own range, so that it fits the index width."""
    first = for_lows(interval.lows[0].value)
    hi = build.op("maximum", _limit("minimum", interval.highs, for_highs), first)
    lo = _limit("maximum", interval.lows, for_lows)
    return Span(lo if lo is first else build.op("minimum", lo, hi), hi)


def _limit(kind: str, bounds: tuple[Bound, ...], over_rows: Callable[[Expr], Expr]) -> Expr:
    limit = over_rows(bounds[0].value)
    for bound in bounds[1:]:
        limit = build.select(bound.when, build.op(kind, limit, over_rows(bound.value)), limit)
    return limit


def _disjoint(spans: list[Span]) -> tuple[Span, ...]:
    """The spans in order and disjoint. Sorting the starts and the ends separately keeps their union."""
    starts, ends = [each.lo for each in spans], [each.hi for each in spans]
    for values, (a, b) in itertools.product((starts, ends), itertools.combinations(range(len(spans)), 2)):
        values[a], values[b] = build.op("minimum", values[a], values[b]), build.op("maximum", values[a], values[b])
    starts[1:] = [build.op("maximum", start, end) for start, end in zip(starts[1:], ends, strict=False)]
    return tuple(map(Span, starts, ends))


def _for_rows(condition: Expr, column: Index, tile: RowTile, among: Expr = TRUE, depth: int = 8) -> tuple[Expr, Expr]:
    """Whether some row may meet the condition at a column, and whether all surely do, from the rows' extremes.

    Rows that fail `among` do not count, since a condition around this one rules them out.
    """
    match condition:
        case _ if condition.axes.isdisjoint(tile.indices):
            return condition, condition
        case Op("and" | "or" as op, (a, b)) if depth:
            on_rows = (each for each in conjuncts(condition) if op == "and" and column not in each.axes)
            narrower = build.all_of((among, *on_rows))
            sides = ((each, column, tile, narrower if column in each.axes else among, depth - 1) for each in (a, b))
            (may_a, surely_a), (may_b, surely_b) = itertools.starmap(_for_rows, sides)
            return build.op(op, may_a, may_b), build.op(op, surely_a, surely_b)
        case Op(op, (a, b)) if op in _MIRRORED and a.is_integer and b.is_integer:
            if a.axes.isdisjoint(tile.indices):
                op, a, b = _MIRRORED[op], b, a
            if column not in a.axes and b.axes.isdisjoint(tile.indices):
                return _compared(op, tile.extreme(a, False, among), tile.extreme(a, True, among), b)
    return TRUE, FALSE


def _compared(op: str, least: Expr, greatest: Expr, other: Expr) -> tuple[Expr, Expr]:
    if op in ("==", "!="):
        may = (least <= other) & (greatest >= other)
        surely = build.op("==", least, other) & build.op("==", greatest, other)
        return (may, surely) if op == "==" else (build.negate(surely), build.negate(may))
    easiest, hardest = (least, greatest) if op in ("<", "<=") else (greatest, least)
    return build.op(op, easiest, other), build.op(op, hardest, other)

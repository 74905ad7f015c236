"""Where a sort keeps a selection's rows. Those whose lengths are loaded lie end to end, as in a packed batch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from kdsl.schedules.select.prefix_sums import prefix_sums
from kdsl.schedules.select.steps import Steps, Table
from kdsl.semantics import build
from kdsl.semantics.dtypes import INT_ELEMENT
from kdsl.semantics.expr import TRUE, ZERO, Cast, Expr, Index, Load, Op, Tensor, substitute
from kdsl.semantics.formula import Formula, equal, maximum, minimum
from kdsl.transforms.segments import Segments, segments_of


@dataclass(frozen=True)
class Batch:
    """A line of places for each point of `rows`. Each place is for one point of the selection."""

    rows: tuple[Index, ...]
    total: Formula  # places
    point_at: Callable[[Expr], Mapping[Index, Expr]]  # the selection's index and its other row indices, at a place
    bounds: Callable[[Expr], tuple[Expr, Expr]]  # of the row that a place is in
    first: Expr = ZERO  # the place of a row's first point
    fits: Expr = TRUE  # whether all of a row's points have places

    @property
    def has_segments(self) -> bool:
        return self.first is not ZERO

    def at(self, steps: Steps, place: Expr, *parts: Expr) -> list[Expr]:
        changes = self.point_at(place)
        return [steps.rewriter.substitute(each, changes) for each in parts]


def batch_of(steps: Steps, index: Index, rows: tuple[Index, ...], length: Expr) -> Batch:
    if index.is_rectangular:
        return Batch(rows, length, lambda place: {index: index.lo + place}, lambda _: (ZERO, length))
    if (segments := packed_rows(index)) is None:
        return _packing(steps, index, rows, length)
    segment = _segment_table(steps, segments.offsets, segments.count, segments.total)
    return Batch(
        tuple(each for each in rows if each is not segments.batch),
        segments.total,
        lambda place: {index: place, segments.batch: segment(place)},
        lambda place: _bounds(segments.offsets, segments.count, segment(place)),
        index.lo,
    )


def packed_rows(index: Index) -> Segments | None:
    """If each row is a whole segment. The batch may have been given one more, for the rows that follow the last."""
    match index.lo:
        case Load(offsets, (Index() as batch,)):
            own = substitute(index.hi, {batch: (real := replace(batch, hi=offsets.shape[0] - 1))})
            found = segments_of(index) or segments_of(replace(index, lo=Load(offsets, (real,)), hi=own))
            return found and replace(found, batch=batch, rows=index)
    return None


def _packing(steps: Steps, index: Index, rows: tuple[Index, ...], length: Expr) -> Batch:
    """For any ranges. There is a place for each element of the largest argument, which only overlaps can use up."""
    lengths = [steps.points(each) for each in rows]
    count, room = build.product(lengths), steps.largest_argument
    strides = [build.product(lengths[at + 1 :]) for at in range(len(rows))]

    def row_at(number: Expr) -> dict[Index, Expr]:
        parts = zip(rows, strides, lengths, strict=True)
        return {each: each.lo + number // maximum(stride, 1) % maximum(size, 1) for each, stride, size in parts}

    row, edge = steps.index("row", count), steps.index("edge", count + 1)
    wanted = Op("wide", (steps.rewriter.substitute(length, row_at(row)),))
    before = prefix_sums(steps, "lengths", (), row, build.select(wanted <= room, wanted, ZERO))
    starts = steps.table("row_starts", INT_ELEMENT, (), edge.hi)
    steps.launch(steps.store(starts(edge), Cast(INT_ELEMENT, minimum(before(edge), room)), [edge]))
    segment = _segment_table(steps, starts.tensor, count, room)

    def point_at(place: Expr) -> dict[Index, Expr]:
        own = row_at(segment(place))
        return own | {index: steps.rewriter.substitute(index.lo, own) + (place - starts(segment(place)))}

    number = build.total((each - each.lo) * stride for each, stride in zip(rows, strides, strict=True))
    fits = equal(starts(number + 1) - starts(number), length)
    return Batch((), room, point_at, lambda place: _bounds(starts.tensor, count, segment(place)), starts(number), fits)


def _segment_table(steps: Steps, offsets: Tensor, count: Expr, total: Formula) -> Table:
    token, segment = steps.index("token", total), steps.table("segment", INT_ELEMENT, (), total)
    steps.launch(steps.store(segment(token), Op("segment_of", (Load(offsets, (count,)), token)), [token]))
    return segment


def _bounds(offsets: Tensor, count: Expr, segment: Expr) -> tuple[Expr, Expr]:
    """The places past the last segment are in no row."""
    first, end = (Load(offsets, (segment + each,)) for each in (0, 1))
    return first, build.select(segment < count, end, first)

"""Ragged batches: `for b < B, t in cu[b]..cu[b + 1]`, where `cu` splits a dimension."""

from dataclasses import dataclass, replace

from kdsl.analysis.subscripts import is_dense
from kdsl.semantics import build
from kdsl.semantics.expr import ONE, TRUE, ZERO, Expr, Index, Load, Op, Reduce, Tensor, conjuncts, loads_in
from kdsl.semantics.kernel import Equation
from kdsl.semantics.polynomial import polynomial
from kdsl.transforms.rewriter import B, Equations, Rewriter


@dataclass(frozen=True)
class Segments:
    """Segment `b` owns the tiles from `cu[b] // BLOCK + b` on, so `total // BLOCK + batch.hi` tiles cover them all."""

    batch: Index
    rows: Index
    offsets: Tensor
    total: Expr
    count: Expr  # `batch` runs one further if the rows past the last segment are a segment too

    @property
    def has_tail(self) -> bool:
        return self.batch.hi is not self.count

    @property
    def all_rows(self) -> Index:
        return Index(self.rows.name, ZERO, self.total)

    def unbatched(self, binder: B) -> B:
        return replace(binder, indices=tuple(each for each in binder.indices if each is not self.batch))


def segments_of(rows: Index) -> Segments | None:
    match rows.lo:
        case Load(offsets, (Index() as batch,)) if offsets.splits is not None and batch.lo is ZERO:
            end, hi = Load(offsets, (batch + 1,)), rows.hi
            step = polynomial(hi.subscripts[0] - batch) if isinstance(hi, Load) and hi.tensor == offsets else None
            if step == polynomial(ONE) and polynomial(batch.hi) + 1 == polynomial(offsets.shape[0]):
                return Segments(batch, rows, offsets, offsets.splits, batch.hi)
            for count in batch.hi.children[:1]:
                if hi is build.select(batch < count, end, offsets.splits):
                    return Segments(batch, rows, offsets, offsets.splits, count)
    return None


def offsets_of(rows: Index) -> Tensor | None:
    """The offsets that split a dimension, if the index runs from one of them to an end that only its segment sets."""
    match rows.lo:
        case Load(offsets, (Index(),)) if offsets.splits is not None and rows.hi.reach == rows.lo.reach:
            return offsets
    return None


def may_be_junk(index: Index) -> bool:
    """Whether a bound is loaded, and so may be garbage where it is unused. Offsets that split a dimension may not."""
    return any(load.tensor.splits is None for load in loads_in(index))


def cover_tails(equations: Equations, rewriter: Rewriter) -> Equations:
    """Makes the rows past the last segment one more segment, of zeros, so that the outputs need no clearing."""
    for segments in filter(None, map(segments_of, dict.fromkeys(i for each in equations for i in each.indices))):
        users = [equation for equation in equations if segments.batch in equation.indices]
        if all(fills_segments(equation, segments, equations) for equation in users):
            equations = tuple(_with_tail(each, segments, rewriter) if each in users else each for each in equations)
    return equations


def is_only_store(equation: Equation, equations: Equations) -> bool:
    """Whether the equation is an `=` to an output that no other writes."""
    is_alone = sum(other.target == equation.target for other in equations) == 1
    return is_alone and equation.target.role == "output" and not equation.accumulates


def fills_segments(equation: Equation, segments: Segments, equations: Equations) -> bool:
    """Whether the equation alone writes an output, and all of it in the segments' rows."""
    whole = segments.all_rows
    return (
        is_only_store(equation, equations)
        and equation.predicate is TRUE
        and segments.rows in equation.subscripts
        and set(equation.indices) - {segments.batch} == set(equation.subscripts)
        and is_dense(tuple(whole if each is segments.rows else each for each in equation.subscripts), equation.target)
    )


def _with_tail(equation: Equation, segments: Segments, rewriter: Rewriter) -> Equation:
    batch = replace(segments.batch, hi=segments.count + 1)
    is_real = batch < segments.count
    end = build.select(is_real, Load(segments.offsets, (batch + 1,)), segments.total)
    rows = replace(segments.rows, lo=Load(segments.offsets, (batch,)), hi=end)
    moved = rewriter.rebind(equation, {segments.batch: batch, segments.rows: rows})

    def guarded(node: Expr) -> Expr:
        """A bound that is loaded for a row of the tail may be any number."""
        if isinstance(node, Reduce) and any(may_be_junk(each) and rows in each.reach for each in node.indices):
            return replace(node, predicate=build.all_of((is_real, *conjuncts(node.predicate))))
        return node

    (moved,) = rewriter.apply((moved,), guarded)
    return replace(moved, value=build.select(is_real, moved.value, ZERO))


def over_all_rows(binder: B, segments: Segments, rewriter: Rewriter) -> B:
    """The same equation or reducer on a rectangular domain, in which each row searches the offsets for its segment."""
    rows, end = segments.all_rows, Load(segments.offsets, (segments.count,))
    batch, is_real = Op("segment_of", (end, rows)), rows < end
    changes = {segments.batch: batch, segments.rows: rows, segments.batch < segments.count: is_real}
    moved = rewriter.rebind(segments.unbatched(binder), changes)
    is_inside = TRUE if segments.has_tail else is_real
    return replace(moved, predicate=is_inside & moved.predicate)

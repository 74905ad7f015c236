"""Work on each row of a ragged batch, as work on a rectangle of rows. Every program then has an equal share."""

from kdsl.schedules.nest.fusion import outermost_reducers
from kdsl.semantics.expr import Expr, Reduce, axes_in_order, reducers_in, walk
from kdsl.semantics.kernel import Equation
from kdsl.transforms.rewriter import Equations, Rewriter
from kdsl.transforms.scratch import Materialiser, scratch_element
from kdsl.transforms.segments import Segments, may_be_junk, over_all_rows, segments_of


def over_tokens(equations: Equations, shared: Materialiser, rewriter: Rewriter) -> Equations | None:
    """A reducer that has one result for a whole segment goes into `shared`. None if there is no such work."""
    found = {each: segments for each in equations if (segments := _segments_in(each)) is not None}
    per_segment = {each: _per_segment(each, segments) for each, segments in found.items()}
    if not found or not all(_can_be_stored(each) for reducers in per_segment.values() for each in reducers):
        return None

    def moved(equation: Equation) -> Equation:
        def stored(reducer: Reduce) -> Expr:
            name = f"{rewriter.let_name(reducer) or reducer.kind}_by_segment"
            return shared.store(reducer, name, axes_in_order(reducer), equation.span).destination

        (loading,) = rewriter.replace((equation,), {each: stored(each) for each in per_segment[equation]})
        return over_all_rows(loading, found[equation], rewriter)

    # The first launch settles the tiles that others share, so the work on tokens leads.
    return (*map(moved, found), *(each for each in equations if each not in found))


def _segments_in(equation: Equation) -> Segments | None:
    match [index for index in equation.indices if not index.is_rectangular]:
        case [rows] if (segments := segments_of(rows)) is not None and segments.batch in equation.indices:
            return segments
    return None


def _per_segment(equation: Equation, segments: Segments) -> list[Reduce]:
    """Those that the rows' own work uses, and not just another of them."""
    reducers = outermost_reducers(*equation.expressions)
    found = [each for each in reducers if segments.batch in each.reach and segments.rows not in each.reach]
    return [each for each in found if each in walk(*equation.expressions, skipping=set(found) - {each})]


def _can_be_stored(reducer: Reduce) -> bool:
    indices = (index for each in reducers_in(reducer) for index in each.indices)
    has_place = scratch_element(reducer) is not None and all(index.is_rectangular for index in reducer.reach)
    return has_place and not any(map(may_be_junk, indices))

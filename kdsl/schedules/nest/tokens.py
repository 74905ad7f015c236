"""Work on each row of a ragged batch, as work on a rectangle of rows. Every program then has an equal share."""

from kdsl.schedules.nest.fusion import outermost_reducers
from kdsl.semantics.expr import Expr, Reduce, axes_in_order, reducers_in, walk
from kdsl.semantics.kernel import Equation, expressions_of
from kdsl.transforms.canonical.binders import Binder
from kdsl.transforms.rewriter import Equations, Rewriter
from kdsl.transforms.scratch import Materialiser, scratch_element
from kdsl.transforms.segments import Segments, may_be_junk, over_all_rows, segments_of


def over_tokens(equations: Equations, shared: Materialiser, rewriter: Rewriter) -> Equations | None:
    """A reducer that has one result for a whole segment goes into `shared`. None if there is no such work.

    A sum over all the rows of all segments, such as a weight's gradient, runs over the rectangle too.
    """
    found = _ragged_work(equations)
    per_segment = dict.fromkeys(each for binder, segments in found.items() for each in _per_segment(binder, segments))
    if not found or not all(map(_can_be_stored, per_segment)):
        return None

    def stored(reducer: Reduce) -> Expr:
        name = f"{rewriter.let_name(reducer) or reducer.kind}_by_segment"
        return shared.store(reducer, name, axes_in_order(reducer), equations[0].span).destination

    equations = rewriter.replace(equations, {each: stored(each) for each in per_segment})
    found = _ragged_work(equations)
    # The first launch settles the tiles that others share, so the work on tokens leads.
    on_tokens = (over_all_rows(each, found[each], rewriter) for each in equations if each in found)
    sums = {each: over_all_rows(each, found[each], rewriter) for each in found if isinstance(each, Reduce)}
    return (*on_tokens, *rewriter.replace(tuple(each for each in equations if each not in found), sums))


def _ragged_work(equations: Equations) -> dict[Binder, Segments]:
    others = (each for each in equations if segments_in(each) is None)
    binders: list[Binder] = [*equations, *outermost_reducers(*expressions_of(others))]
    return {each: segments for each in binders if (segments := segments_in(each)) is not None}


def segments_in(binder: Binder) -> Segments | None:
    """The ragged batch whose segments and rows it runs over."""
    match [index for index in binder.indices if not index.is_rectangular]:
        case [rows] if (segments := segments_of(rows)) is not None and segments.batch in binder.indices:
            return segments if isinstance(binder, Equation) or binder.kind == "sum" else None
    return None


def _per_segment(binder: Binder, segments: Segments) -> list[Reduce]:
    """Those that the rows' own work uses, and not just another of them."""
    parts = binder.expressions if isinstance(binder, Equation) else binder.children
    found = [
        each for each in outermost_reducers(*parts) if segments.batch in each.reach and segments.rows not in each.reach
    ]
    return [each for each in found if each in walk(*parts, skipping=set(found) - {each})]


def _can_be_stored(reducer: Reduce) -> bool:
    indices = (index for each in reducers_in(reducer) for index in each.indices)
    has_place = scratch_element(reducer) is not None and all(index.is_rectangular for index in reducer.reach)
    return has_place and not any(map(may_be_junk, indices))

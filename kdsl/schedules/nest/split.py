"""Splits a reducer's loop over programs, which take its tiles in turn."""

from kdsl.schedules.nest.fusion import part_of, strided
from kdsl.semantics.expr import Expr, Index, Reduce, axes_in_order
from kdsl.transforms.rewriter import Equations, Rewriter
from kdsl.transforms.scratch import Materialiser
from kdsl.transforms.split_reduction import split_reducer

_MOST_SPLIT_INDICES = 2


def can_split(reducer: Reduce) -> bool:
    """Its partial results need a rectangular buffer of one type."""
    typed = all(len(each.types) == 1 for each in (reducer, reducer.body))
    return typed and all(index.is_rectangular for index in reducer.reach) and reducer.reach.isdisjoint(reducer.indices)


def split_indices(reducer: Reduce) -> tuple[Index, ...]:
    independent = [index for index in reducer.indices if index.reach.isdisjoint(set(reducer.indices) - {index})]
    return tuple({index.name: index for index in independent}.values())[:_MOST_SPLIT_INDICES]


def with_merges_of(reducers: set[Reduce], equations: Equations, scratch: Materialiser, rewriter: Rewriter) -> Equations:
    """The equations with a merge in place of each of these reducers."""

    def partial(reducer: Reduce) -> tuple[Expr, tuple[Index, ...]]:
        changes = {index: strided(index) for index in split_indices(reducer)}
        return rewriter.moved(reducer, rewriter.rebind(reducer, changes)), axes_in_order(reducer)

    def merge(reducer: Reduce) -> Reduce:
        return split_reducer(reducer, tuple(map(part_of, split_indices(reducer))), partial, scratch, equations[0].span)

    return rewriter.apply_to(reducers, equations, merge)

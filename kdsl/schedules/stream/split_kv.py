"""Split-KV: several programs share a row's keys, and a later launch merges their results in order."""

from dataclasses import dataclass

from kdsl.schedules.nest.fusion import part_of
from kdsl.schedules.stream.roles import Roles
from kdsl.semantics.expr import F32, Expr, Index, Reduce, walk
from kdsl.transforms.rewriter import Equations, Rewriter
from kdsl.transforms.scratch import Materialiser, has_layout
from kdsl.transforms.segments import Segments, over_all_rows
from kdsl.transforms.split_reduction import split_reducer


@dataclass(frozen=True)
class SplitKV:
    index: Index
    stores: Equations  # each part's results, into scratch
    merges: Equations


def split_keys(roles: Roles, segments: Segments | None, rewriter: Rewriter) -> SplitKV | None:
    """None where the partial results have no rectangular buffer, or a reducer needs the whole of another."""
    outer = tuple(index for index in roles.equations[0].indices if index not in roles.features)
    nested = any(node in roles.loops for each in roles.loops for node in walk(*each.children))
    if nested or not has_layout(outer) or any(each.types != F32 for each in roles.loops):
        return None
    part, scratch, span = part_of(roles.column), Materialiser(rewriter), roles.equations[0].span

    def partial(reducer: Reduce) -> tuple[Expr, tuple[Index, ...]]:
        """The launch's own loop keeps a program to its part of the keys."""
        return reducer, (*outer, *(index for index in roles.features if index in reducer.axes))

    merges = rewriter.apply_to(
        roles.loops, roles.equations, lambda r: split_reducer(r, (part,), partial, scratch, span)
    )
    if segments is not None:
        merges = tuple(over_all_rows(each, segments, rewriter) for each in merges)
    return SplitKV(part, tuple(scratch.stores.values()), merges)

"""Rows that start or end between two 16-byte boundaries, as those of 50257 elements do.

Their tiles start at the boundary before the row. Whole vectors then move at once, and only the ends one by one.
"""

import itertools

from kdsl.schedules.invariance import INVARIANCE
from kdsl.schedules.nest import alignment
from kdsl.schedules.plan import Launch, Peeling
from kdsl.schedules.tma import fact, stride_of
from kdsl.semantics import build
from kdsl.semantics.expr import ZERO, Const, Index, Load
from kdsl.semantics.formula import Formula, equal, minimum, type_bytes, where

_SHORTEST_TILE = 512  # in a shorter one, the ends cost as many instructions as the vectors save


def find_peeling(launch: Launch) -> Peeling | None:
    fusion, tiling = launch.fusion, launch.tiling
    if len(tiling.contiguous) != 1 or not alignment.row_accesses(launch):
        return None
    (index,) = tiling.contiguous
    if index in fusion.held:  # its one tile has both ends, and so all the instructions of an odd row as well
        return None
    along = [each for each in dict.fromkeys(fusion.accesses) if index in each.reach]
    lead = max(along, key=lambda each: len(each.reach))
    if index.lo is not ZERO or not index.hi.is_static or not all(_is_row(each, index) for each in along):
        return None
    rows = lead.reach - index.reach
    spans = [set(each.indices) for each in fusion.equations if index in each.indices]
    spans += [set(each.reach) for each in fusion.reducers if index in each.reach.union(each.indices)]
    # Each row has lanes of its own, so no result may combine several rows lane by lane.
    outer = itertools.takewhile(lambda each: each is not index, fusion.grid)
    if not rows.issubset(outer) or not all(rows <= span for span in spans):
        return None
    added_to = {each.destination for each in fusion.equations if each.accumulates}
    moved = tuple(each for each in along if each.subscripts == lead.subscripts and each not in added_to)
    if not moved or not all(isinstance(each, Index | Const) for each in lead.subscripts):
        return None
    return Peeling(index, moved, _vector(moved, index, launch))


def _is_row(access: Load, index: Index) -> bool:
    *others, last = access.subscripts
    is_plain = len(access.subscripts) > access.tensor.folded
    return is_plain and last is index and not any(index in each.reach for each in others)


def _vector(accesses: tuple[Load, ...], index: Index, launch: Launch) -> Formula:
    """The elements between boundaries, if a call's rows miss them, and all by the same amount. Otherwise 1."""
    first, last = accesses[0], len(accesses[0].subscripts) - 1
    vector = alignment.VECTOR_BYTES // minimum(*(type_bytes(each.tensor.element) for each in accesses))
    leading = alignment.row_strides(first, last)

    def keeps_step(access: Load) -> Formula:
        strides = zip(alignment.row_strides(access, last), leading, strict=True)
        alike = build.all_of((own >= 0) & equal(own % vector, other % vector) for own, other in strides)
        is_dense = equal(stride_of(access.tensor, last), 1) & (fact("aligned", access.tensor) > 0)
        return ~alignment.when_present(access.tensor) | (is_dense & alike)

    tile, multiple = launch.tiles[index], alignment.common_multiple((index.hi, *leading))
    suits = alignment.when_present(first.tensor) & (multiple < vector) & (tile >= _SHORTEST_TILE) & (index.hi > 0)
    if launch.fusion.reducers:  # a row's shift, and so the order of its sums, depends on its place in the batch
        suits &= equal(INVARIANCE.is_requested, 0)
    return where(suits & build.all_of(map(keeps_step, accesses)), vector, 1)

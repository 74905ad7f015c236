"""Exclusive prefix sums of any length. Programs sum within tiles, and then the tiles' totals likewise."""

from collections.abc import Callable
from dataclasses import replace

from kdsl.schedules.select.steps import Steps
from kdsl.semantics import build
from kdsl.semantics.expr import ONE, TRUE, ZERO, Const, Expr, Index, Op, Reduce
from kdsl.semantics.formula import Formula
from kdsl.transforms.scratch import scratch_element

_TILE_BITS, _LEVELS = 11, 3  # which cover 2³³ terms
_TILE = 2**_TILE_BITS

SumBefore = Callable[[Expr], Expr]  # of a place, which may be the count itself


def prefix_sums(steps: Steps, name: str, rows: tuple[Index, ...], index: Index, term: Expr) -> SumBefore:
    """The index counts from 0."""
    return _level(steps, name, rows, index, term, _LEVELS, TRUE)


def _level(
    steps: Steps, name: str, rows: tuple[Index, ...], index: Index, term: Expr, levels: int, when: Formula
) -> SumBefore:
    element, whole_tiles = scratch_element(term), _tile_of(index.hi)
    assert element is not None
    tile = steps.index(f"{name}_tile", whole_tiles + 1 if levels > 1 else ONE)
    lane = steps.index(f"{name}_lane", _TILE)
    place = tile * _TILE + lane
    own = build.select(place < index.hi, steps.rewriter.substitute(term, {index: place}), ZERO)
    within = steps.table(f"{name}_before", element, rows, tile.hi * _TILE)
    stores = [steps.store(within(place), Op("sum_before", (own, lane)), (*rows, tile, lane))]
    if levels > 1:
        totals = steps.table(f"{name}_totals", element, rows, tile.hi)
        stores.append(steps.store(totals(tile), Reduce("sum", (lane,), TRUE, own), (*rows, tile)))
    steps.by_program(*stores, held=[lane], warps=8, then=lambda one: [replace(one, when=when)])
    if levels == 1:
        return within
    earlier = steps.index(f"{name}_earlier", whole_tiles)
    tiles_before = _level(steps, name, rows, earlier, totals(earlier), levels - 1, whole_tiles > 0)

    def before(at: Expr) -> Expr:
        return within(at) + build.select(whole_tiles > 0, tiles_before(_tile_of(at)), ZERO)

    return before


def _tile_of(place: Expr) -> Expr:
    return build.op(">>", place, Const(_TILE_BITS))

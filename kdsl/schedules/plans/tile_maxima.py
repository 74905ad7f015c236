"""A few best of each row of a wide product, as a k-nearest-neighbour search wants, without storing the product.

The K best keys lie in the K tiles with the greatest maxima. So the GEMM's epilogue stores only those maxima, and the
chosen tiles' keys are worked out again. To take K maxima of every tile would cost more than storing it, from K = 4.
"""

from collections.abc import Iterator
from dataclasses import replace

from kdsl.schedules.plans.stages import Staging
from kdsl.schedules.select import dots_in
from kdsl.schedules.select.steps import rows_of
from kdsl.schedules.selection import offer_for
from kdsl.semantics import build
from kdsl.semantics.expr import F32, TRUE, ZERO, Const, Expr, Index, Reduce, Selection, walk
from kdsl.semantics.formula import cdiv, largest, maximum
from kdsl.semantics.kernel import expressions_of
from kdsl.transforms.rewriter import Equations, Rewriter
from kdsl.transforms.scratch import Materialiser
from kdsl.transforms.selection import NO_KEY, Packed, order_key, ranks_needed, selections_in, sorts_it_all

_TILE = Const(64)  # columns
_LEAST_TILES = 4  # for each that is chosen


def by_tile_maxima(equations: Equations, rewriter: Rewriter) -> Iterator[Staging]:
    selections = selections_in(equations)
    counts = [count for each in selections if (count := ranks_needed(each, rewriter.prover)) is not None]
    if not selections or len(counts) < len(selections) or not _has_one_product(selections, equations):
        return
    node, count = selections[0], maximum(largest(counts), 1)
    if sorts_it_all(node, count):
        return
    column, rows, scratch = node.index, rows_of(node), Materialiser(rewriter)

    def index(name: str, length: Expr) -> Index:
        return Index(rewriter.reserve(f"{column.name}_{name}"), ZERO, length)

    def at(offset: Expr, value: Expr) -> tuple[Expr, Expr]:
        predicate, moved = (rewriter.substitute(each, {column: column.lo + offset}) for each in (node.predicate, value))
        return (offset < build.length(column)) & predicate, moved

    def stored(name: str, value: Expr, *indices: Index) -> Expr:
        return scratch.store(value, rewriter.reserve(name), (*rows, *indices), equations[0].span).destination

    tile, lane, rank = index("tile", cdiv(build.length(column), _TILE)), index("in_tile", _TILE), index("best", count)
    key = node.body if node.predicate is TRUE else order_key(node.body)  # an empty tile must lose to one of -inf
    maxima = stored("tile_maxima", Reduce("max", (lane,), *at(tile * _TILE + lane, key)), tile)
    chosen = stored("best_tiles", Selection("argtop", (tile,), TRUE, maxima, None, rank), rank)
    keys = stored("candidates", build.select(*at(chosen * _TILE + lane, Packed(node).key), NO_KEY), rank, lane)

    place = index("candidate", count * _TILE)
    key = rewriter.substitute(keys, {rank: place // _TILE, lane: place % _TILE})
    best = Selection("top", (place,), TRUE, key)
    rest = rewriter.apply_to(selections, equations, lambda each: Packed(each).result(replace(best, rank=each.rank)))
    earlier = tuple(offer_for((each,), rewriter) for each in scratch.stores.values())
    assumes = count * _LEAST_TILES <= tile.hi
    staging = Staging("tile_maxima", earlier, offer_for(rest, rewriter), scratch.tensors, assumes)
    if earlier[0].fast and not staging.is_slow:
        yield staging


def _has_one_product(selections: list[Selection], equations: Equations) -> bool:
    """Whether all select from one plain row of it, and nothing else reads it: keys that are redone round otherwise."""
    first, dots = selections[0], set(dots_in(equations))
    are_alike = len({(each.index, each.predicate, each.body) for each in selections}) == 1
    is_plain = first.body.types == F32 and all(each.is_rectangular for each in (first.index, *first.row_reach))
    beside = walk(*expressions_of(equations), *(each.rank for each in selections), skipping=selections)
    return bool(dots) and are_alike and is_plain and dots.isdisjoint(beside)

"""How a loop nest works out a selection: the tiles that it needs, and the work that it takes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeGuard

from kdsl.cost.model import fitted
from kdsl.schedules.plan import Fusion, Launch
from kdsl.semantics import build
from kdsl.semantics.expr import INT, ONE, Const, Index, Reduce, Selection
from kdsl.semantics.formula import Formula, maximum, minimum, next_power_of_2, where
from kdsl.transforms.selection import Nth

MOST_EXTRACTED = 16  # ranks; a bitonic network has fewer steps than more would take
_MOST_ALWAYS_KEPT = 64
_LIKELY_PASSES = 12  # of a search
_BITS = 32


def suited(node: Nth, is_held: bool) -> Nth:
    """Keeps the best keys in order where that serves several ranks, or spares a loop its many passes."""
    is_few = isinstance(node.count, Const) and int(node.count.value) <= _MOST_ALWAYS_KEPT
    is_sorted = node.has_own_ranks if is_held else is_few
    return replace(node, kind="best") if is_sorted else node


def is_search(node: object) -> TypeGuard[Nth]:
    return isinstance(node, Nth) and node.kind == "nth"


def searches_by_bits(node: Nth) -> bool:
    """In a held row. A count is so cheap that one for each bit takes less than moving from key to key."""
    return node.value is None and node.types == INT


def shared_reach(node: Reduce) -> frozenset[Index]:
    """The indices that programs can divide up without repeating the reducer's work. All ranks share a sort."""
    return node.row_reach if isinstance(node, Selection) and node.has_own_ranks else node.reach


def ordered_indices(fusion: Fusion) -> set[Index]:
    """The rows and ranks of its selections. Each needs a tile, whose lanes it crosses many times."""
    selections = (each for each in fusion.reducers if isinstance(each, Selection))
    return {index for each in selections for index in (each.index, *each.rank.axes)}


def term_span(node: Reduce) -> frozenset[Index]:
    """The indices of the tile that is reduced."""
    return (node.row_reach if isinstance(node, Nth) and node.kind == "best" else node.reach).union(node.indices)


def kept_keys(node: Nth) -> Formula:
    length = build.length(node.index) if node.index.has_static_range else None
    return next_power_of_2(maximum(minimum(*filter(None, (node.count, length))), 1))


def extraction_steps(node: Nth) -> Formula | None:
    """How many maxima of a held row give all its ranks. It is 0 in a call in which they would be too many."""
    return None if node.count is None else where(node.count <= MOST_EXTRACTED, maximum(node.count, 1), 0)


def passes_of(reducers: Sequence[Reduce]) -> int:
    """How many times the loop that starts these reducers runs."""
    return _LIKELY_PASSES if any(map(is_search, reducers)) else 1


def crossings(node: Reduce, launch: Launch) -> Formula:
    """How many times a reducer's result takes its lanes through a reduction, or through as many shuffles."""
    if not isinstance(node, Nth):
        return ONE
    tile, is_held = launch.tiles[node.index], node.index in launch.fusion.held
    if not is_search(node):
        usual = fitted.select_exchange_crossings * _network_steps(node, tile) / _log2(maximum(tile, 2))
    elif is_held and searches_by_bits(node):
        usual = Const(_BITS)
    else:
        usual = fitted.select_pass_crossings * _LIKELY_PASSES
    steps = extraction_steps(node) if is_held else None
    return usual if steps is None else where(steps > 0, steps * _words(node), usual)


def term_instructions(node: Nth, launch: Launch) -> Formula:
    tile, is_held = launch.tiles[node.index], node.index in launch.fusion.held
    if not is_search(node):
        usual = fitted.select_exchange * _network_steps(node, tile)
    elif is_held and searches_by_bits(node):
        usual = fitted.select_count * _BITS
    else:
        usual = fitted.select_pass * (_LIKELY_PASSES if is_held else 1)
    steps = extraction_steps(node) if is_held else None
    return (usual if steps is None else where(steps > 0, fitted.select_extract * steps, usual)) * _words(node)


def _words(node: Nth) -> int:
    """Of 32 bits, in a key."""
    return 1 if node.types == INT else 2


def _network_steps(node: Nth, tile: Formula) -> Formula:
    """For each key of a tile: those that sort runs of the kept length, and then merge ever fewer of them."""
    depth, kept = _log2(kept_keys(node)), kept_keys(node)
    return (depth * (depth + 1) / 2 + where(tile > kept, depth + 1, 0)) * maximum(kept / tile, 1)


def _log2(count: Formula) -> Formula:
    return build.apply("log2", count)

"""One rank or cutoff of a long row, after Floyd and Rivest.

A sample gives two keys that the wanted one very likely lies between. One pass adds up the weight above that window and
lists the keys in it, and one program searches the list. Should the sample have misled, it searches the whole row.
"""

from dataclasses import replace
from typing import NamedTuple

from kdsl.cost.model import fitted
from kdsl.schedules.select.compaction import Candidates, Sieve
from kdsl.schedules.select.steps import I64, Steps, Table, in_caches
from kdsl.semantics import build
from kdsl.semantics.dtypes import INT_ELEMENT, Element
from kdsl.semantics.expr import F32, INT, ONE, TRUE, ZERO, Bitcast, Cast, Const, Expr, Index, Load, Op, Reduce, walk
from kdsl.semantics.formula import Formula, cdiv, fit, maximum, minimum
from kdsl.transforms.scratch import aligned_length
from kdsl.transforms.selection import NO_KEY, Nth, as_own_type, sorts_it_all

_LARGEST_SAMPLE, _SHORTEST_STRIDE = 1024, 4
_DEVIATIONS = 4.0  # on each side, so a window misses in about one of 10,000 rows
_SPARE = 3  # keys of the sample, for where they are too few to be normally distributed
_STEP, _WARPS = 2048, 8  # of the search, which every further warp makes slower
_WEIGHT_BITS = Const(31)  # of a float that is not negative
_KEY_OF_INFINITY = 0x7F800000
_F32, _I32 = Element.fixed("f32"), Element.fixed("i32")


class _Sample(NamedTuple):
    """Its keys in order, and which of them are all but surely on each side of the wanted one."""

    place: Index
    key: Expr
    is_below: Expr
    is_above: Expr


class _Window(NamedTuple):
    low: Load
    high: Load
    above: Load  # the weight of the keys that are greater


def sampled_select(steps: Steps, node: Nth) -> Expr:
    is_narrow = node.types == INT
    row = steps.prepared(node if is_narrow else replace(node, body=Op("wide", (node.body,))))
    sieve = Sieve.of(steps, row)
    candidates = Candidates(sieve, _likely_in_window(steps, row))
    window = _find_window(steps, row, sieve, candidates)
    found = _search(steps, row, candidates, window, *_list_window(steps, row, sieve, candidates, window))
    return found if is_narrow else as_own_type(found, node)


def _find_window(steps: Steps, node: Nth, sieve: Sieve, candidates: Candidates) -> _Window:
    """Its launch also clears the sums that the next adds to."""
    rows, element = sieve.rows, INT_ELEMENT if node.types == INT else I64
    low, high = (steps.table(name, element, rows)() for name in ("window_low", "window_high"))
    above = steps.table("above_window", I64, rows)()
    drawn = steps.index("drawn", steps.size("sample", fit(_LARGEST_SAMPLE, steps.length(node) // _SHORTEST_STRIDE)))
    sample = _by_rank(steps, node, drawn) if node.value is None else _by_weight(steps, node, drawn, sieve)
    steps.merge(
        steps.store(low, Reduce("max", (sample.place,), sample.is_below, sample.key), rows),
        steps.store(high, Reduce("min", (sample.place,), sample.is_above, sample.key), rows),
        steps.store(candidates.count, ZERO, rows),
        steps.store(above, ZERO, rows),
        held=(drawn, sample.place),
        step=drawn.hi,
    )
    return _Window(low, high, above)


def _list_window(steps: Steps, node: Nth, sieve: Sieve, candidates: Candidates, window: _Window) -> list[Table]:
    """Its keys, and their weights if they have any."""
    compared, least, greatest = _comparable(node.body, window.low, window.high)
    inside, compared, weight = sieve.at(compared, node.value or ONE)
    is_over = ~(compared <= greatest)
    adding = steps.store(window.above, sieve.total(inside & is_over, weight), (*sieve.rows, sieve.tile), adds=True)
    parts = {"keys": node.body} if node.value is None else {"keys": node.body, "weights": node.value}
    return candidates.gather(inside & ~is_over & (compared >= least) & (weight > 0), parts, adding)


def _search(
    steps: Steps, node: Nth, candidates: Candidates, window: _Window, keys: Table, weights: Table | None = None
) -> Load:
    listed = steps.index("candidate", aligned_length(candidates.count))  # so that loads are of whole vectors
    is_listed, rank = listed < candidates.count, node.rank - window.above
    in_window = Nth("nth", (listed,), is_listed, keys(listed), weights(listed) if weights else None, rank)

    has_missed = (node.rank >= 0) & ((rank < 0) | (in_window < window.low))
    again = steps.index("again", build.select(has_missed, steps.length(node), ZERO))
    inside, key, weight = steps.at(node, again, node.body, node.value or ONE)
    in_row = Nth("nth", (again,), inside, key, weight if weights else None, node.rank)

    found = steps.table("selected", window.low.tensor.element, keys.rows)()
    cycles = candidates.likely * (2 if weights or node.types != INT else 1) * fitted.select_search_key
    if _is_misleading(node):
        cycles += steps.length(node) * 3 * fitted.select_search_key
    estimate = in_caches(keys.rows, fitted.select_search_cycles + cycles, cycles / 2)
    storing = steps.store(found, build.select(has_missed, in_row, in_window), keys.rows)
    steps.merge(storing, step=_STEP, warps=_WARPS, estimate=estimate)
    return found


def _is_misleading(node: Nth) -> bool:
    """Whether a few heavy weights may lie at any keys, as a softmax's do in the order of typical sampling."""
    key, weight = (set(walk(each)) for each in (node.body, node.value or ONE))
    value = node.body
    while isinstance(value, Op) and value.op in ("wide", "order_key", "log", "log2"):
        value = value.args[0]
    along = (each for each in weight if node.index in each.reach)
    is_uneven = any(
        each in key if isinstance(each, Load) else isinstance(each, Op) and each.op == "exp" for each in along
    )
    return is_uneven and value not in weight


def _likely_in_window(steps: Steps, node: Nth) -> Formula:
    """Fewest for a rank near the top, which a loaded one is taken to be."""
    is_central = node.value is not None or (node.count is not None and sorts_it_all(node, node.count))
    return steps.length(node) // (12 if is_central else 128)


def _comparable(key: Expr, low: Expr, high: Expr) -> tuple[Expr, ...]:
    """A float is compared as it is, which spares working out its key. NaN is then above any window."""
    match key:
        case Op("order_key", (value,)) if value.types == F32:
            return value, *(Op("from_order_key", (minimum(each, _KEY_OF_INFINITY),)) for each in (low, high))
    return key, low, high


def _stride(steps: Steps, node: Nth, drawn: Index) -> Formula:
    return maximum(cdiv(steps.length(node), drawn.hi), 1)


def _draw(steps: Steps, node: Nth, drawn: Index) -> list[Expr]:
    """One point from each stretch of the row, at a place that no period in the data is likely to follow."""
    stride, scrambled = _stride(steps, node, drawn), (drawn * 499 + 40503) * drawn // 8
    return steps.at(node, drawn * stride + scrambled % stride, node.body, node.value or ONE)


def _by_rank(steps: Steps, node: Nth, drawn: Index) -> _Sample:
    (inside, key, _), place = _draw(steps, node, drawn), steps.index("place", drawn.hi)
    expected = build.as_float(node.rank) / _stride(steps, node, drawn)
    margin = _DEVIATIONS * build.apply("sqrt", maximum(expected * (1 - expected / drawn.hi), 0)) + _SPARE
    in_order = Nth("best", (drawn,), inside, key, None, place, place.hi)
    return _Sample(place, in_order, place >= expected + margin, place < expected - margin)


def _by_weight(steps: Steps, node: Nth, drawn: Index, sieve: Sieve) -> _Sample:
    """A sample misses the few heavy keys, which are usually the greatest. So it counts up from the row's least."""
    (inside, key, weight), place = _draw(steps, node, drawn), steps.index("place", drawn.hi)
    bits = Bitcast(_I32, _F32, build.as_float(weight))
    packed = build.op("|", build.op("<<", Op("wide", (build.op("~", key),)), _WEIGHT_BITS), bits)
    rising = Nth("best", (drawn,), inside & (weight > 0), packed, None, place, place.hi)
    exists = rising > NO_KEY
    key = Cast(INT_ELEMENT, build.op("~", build.op(">>", rising, _WEIGHT_BITS)))
    weight = Bitcast(_F32, _I32, Cast(_I32, build.op("&", rising, Const(2**31 - 1))))

    before, squares = (Op("sum_before", (each, place)) for each in (weight, weight * weight))
    margin = _DEVIATIONS * build.apply("sqrt", maximum(squares, 0)) + _SPARE * weight
    expected = Cast(_F32, _total(steps, node, sieve) - node.rank - 1) / _stride(steps, node, drawn)
    return _Sample(place, key, exists & (before + margin <= expected), exists & (before - margin > expected))


def _total(steps: Steps, node: Nth, sieve: Sieve) -> Expr:
    """Of the row's weights."""
    totals = steps.table("tile_weights", I64, sieve.rows, sieve.tile.hi)(sieve.tile)
    sieve.launch(steps.store(totals, sieve.total(*sieve.at(node.value or ONE)), (*sieve.rows, sieve.tile)))
    return Reduce("sum", (sieve.tile,), TRUE, totals)

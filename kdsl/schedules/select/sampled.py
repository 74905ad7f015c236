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
from kdsl.semantics.kernel import Equation
from kdsl.transforms.scratch import aligned_length
from kdsl.transforms.selection import NO_KEY, Nth, as_own_type, sorts_it_all

_LARGEST_SAMPLE, _SHORTEST_STRIDE = 1024, 4
_DEVIATIONS = 4.0  # on each side, so a window misses in about one of 10,000 rows
_SPARE = 3  # keys of the sample, for where they are too few to be normally distributed
_WARPS, _KEYS_FOR_A_WARP, _STEP_OF_A_WARP = 8, 1024, 256  # of a search, whose passes every further warp makes longer
_PIVOTS, _PIECE = 16, 256  # one warp takes a piece of the list, so that nothing waits at a barrier
_WEIGHT_BITS = Const(31)  # of a float that is not negative
_KEY_OF_INFINITY = 0x7F800000
_F32, _I32 = Element.fixed("f32"), Element.fixed("i32")


class _Sample(NamedTuple):
    """Its keys in order, and which of them are all but surely on each side of the wanted one."""

    drawn: Index
    place: Index
    key: Expr
    is_below: Expr
    is_above: Expr


class _Window(NamedTuple):
    rows: tuple[Index, ...]
    low: Load
    high: Load
    above: Load  # the weight of the keys that are greater


class _List(NamedTuple):
    length: Load
    likely: Formula  # length
    rank: Expr  # of the wanted key, among those that are listed
    held: tuple[Index, ...]  # to work out the rank
    keys: Table
    weights: Table | None = None


class _Pivots(NamedTuple):
    """Keys of the sample that cut its window into even parts."""

    pivot: Index
    key: Expr
    weight: Load  # of the listed keys at or above each
    length: Load  # of the list of the keys in the part that has the wanted one


def sampled_select(steps: Steps, node: Nth) -> Expr:
    is_narrow = node.types == INT
    row = steps.prepared(node if is_narrow else replace(node, body=Op("wide", (node.body,))))
    sieve = Sieve.of(steps, row)
    candidates = Candidates(sieve, steps.length(row) // (12 if _is_central(row) else 128))
    sample = _sample(steps, row, sieve)
    window, stores = _find_window(steps, row, sample, candidates)
    pivots = _pivots(steps, sample, window, stores) if _is_central(row) else None
    steps.merge(*stores, held=(sample.drawn, sample.place), step=sample.drawn.hi)
    listed = _list_window(steps, row, sieve, candidates, window)
    found = _search(steps, row, window, _narrowed(steps, candidates, listed, pivots) if pivots else listed)
    return found if is_narrow else as_own_type(found, node)


def _sample(steps: Steps, node: Nth, sieve: Sieve) -> _Sample:
    size = maximum(fit(_LARGEST_SAMPLE, steps.length(node) // _SHORTEST_STRIDE), _PIVOTS)
    drawn = steps.index("drawn", steps.size("sample", size))
    return _by_rank(steps, node, drawn) if node.value is None else _by_weight(steps, node, drawn, sieve)


def _find_window(steps: Steps, node: Nth, sample: _Sample, candidates: Candidates) -> tuple[_Window, list[Equation]]:
    """Its stores also clear the sums that the next launches add to."""
    rows, element = candidates.rows, INT_ELEMENT if node.types == INT else I64
    low, high = (steps.table(name, element, rows)() for name in ("window_low", "window_high"))
    above = steps.table("above_window", I64, rows)()
    return _Window(rows, low, high, above), [
        steps.store(low, Reduce("max", (sample.place,), sample.is_below, sample.key), rows),
        steps.store(high, Reduce("min", (sample.place,), sample.is_above, sample.key), rows),
        steps.store(candidates.count, ZERO, rows),
        steps.store(above, ZERO, rows),
    ]


def _list_window(steps: Steps, node: Nth, sieve: Sieve, candidates: Candidates, window: _Window) -> _List:
    compared, least, greatest = _comparable(node.body, window.low, window.high)
    inside, compared, weight = sieve.at(compared, node.value or ONE)
    is_over = ~(compared <= greatest)
    adding = steps.store(window.above, sieve.total(inside & is_over, weight), (*sieve.rows, sieve.tile), adds=True)
    parts = {"keys": node.body} if node.value is None else {"keys": node.body, "weights": node.value}
    tables = candidates.gather(inside & ~is_over & (compared >= least) & (weight > 0), parts, adding)
    return _List(candidates.count, candidates.likely, node.rank - window.above, (), *tables)


def _pivots(steps: Steps, sample: _Sample, window: _Window, stores: list[Equation]) -> _Pivots:
    """Adds to the stores of the sample's launch."""
    rows, place, pivot = window.rows, sample.place, steps.index("pivot", _PIVOTS)
    keys, first, size, count = (
        steps.table("sample_keys", window.low.tensor.element, rows, place.hi),
        *(steps.table(name, INT_ELEMENT, rows)() for name in ("window_first", "window_size", "narrowed")),
    )
    reached, is_within = steps.table("at_pivots", I64, rows, pivot.hi), ~sample.is_below & ~sample.is_above
    stores += [
        steps.store(keys(place), sample.key, (*rows, place)),
        steps.store(first, Reduce("min", (place,), is_within, place), rows),
        steps.store(size, Reduce("sum", (place,), is_within, ONE), rows),
        steps.store(reached(place), ZERO, (*rows, place), place < _PIVOTS),
        steps.store(count, ZERO, rows),
    ]
    return _Pivots(pivot, keys(first + (pivot + 1) * size // (_PIVOTS + 1)), reached(pivot), count)


def _narrowed(steps: Steps, candidates: Candidates, listed: _List, pivots: _Pivots) -> _List:
    """One launch adds up the weight at or above each pivot, and the next lists the keys between the right two."""
    (pieces, start), lane, pivot = candidates.pieces(_PIECE), steps.index("in_piece", _PIECE), pivots.pivot
    is_listed, key = start + lane < listed.length, listed.keys(start + lane)
    weight = listed.weights(start + lane) if listed.weights else ONE
    estimate = in_caches(candidates.rows, fitted.select_narrow_cycles, listed.likely * fitted.select_narrow_key)
    total = Reduce("sum", (lane,), is_listed & (key >= pivots.key), weight)
    adding = steps.store(pivots.weight, total, (*pieces, pivot), adds=True)
    steps.by_program(adding, held=(lane, pivot), warps=1, estimate=estimate)

    is_reached = pivots.weight > listed.rank
    low, high = Reduce("max", (pivot,), is_reached, pivots.key), Reduce("min", (pivot,), ~is_reached, pivots.key)
    is_wanted = is_listed & (key >= low) & ((key < high) | (Reduce("sum", (pivot,), ~is_reached, ONE) < 1))
    slot = Op("claim_slots", (pivots.length, build.as_number(is_wanted)))
    sources = filter(None, (listed.keys, listed.weights))
    lists = {steps.table("narrowed", each.tensor.element, each.rows, candidates.room): each for each in sources}
    stores = (steps.store(new(slot), old(start + lane), (*pieces, lane), is_wanted) for new, old in lists.items())
    steps.by_program(*stores, held=(lane, pivot), warps=1, estimate=estimate)
    above = Reduce("max", (pivot,), TRUE, build.select(is_reached, ZERO, pivots.weight))
    return _List(pivots.length, listed.likely // _PIVOTS, listed.rank - above, (pivot,), *lists)


def _search(steps: Steps, node: Nth, window: _Window, listed: _List) -> Load:
    at = steps.index("candidate", aligned_length(listed.length))  # so that loads are of whole vectors
    weights = listed.weights(at) if listed.weights else None
    in_window = Nth("nth", (at,), at < listed.length, listed.keys(at), weights, listed.rank)

    found = steps.table("selected", window.low.tensor.element, window.rows)()
    cycles = listed.likely * (2 if listed.weights or node.types != INT else 1) * fitted.select_search_key
    estimate = in_caches(window.rows, fitted.select_search_cycles + cycles, cycles / 2)
    warps = fit(_WARPS, listed.likely // _KEYS_FOR_A_WARP)
    storing = steps.store(found, in_window, window.rows)
    steps.merge(storing, held=listed.held, step=warps * _STEP_OF_A_WARP, warps=warps, estimate=estimate)

    # A launch of its own can give the rare search of the whole row more warps.
    has_missed = (node.rank >= 0) & ((node.rank < window.above) | (found < window.low))
    again = steps.index("again", build.select(has_missed, steps.length(node), ZERO))
    inside, key, weight = steps.at(node, again, node.body, node.value or ONE)
    in_row = Nth("nth", (again,), inside, key, node.value and weight, node.rank)
    checked = steps.table("checked", found.tensor.element, window.rows)()
    storing = steps.store(checked, build.select(has_missed, in_row, found), window.rows)
    cycles = steps.length(node) * 3 * fitted.select_search_key if _is_misleading(node) else ZERO
    estimate = in_caches(window.rows, cycles, cycles / 2)
    steps.merge(storing, step=_WARPS * _STEP_OF_A_WARP, warps=_WARPS, estimate=estimate)
    return checked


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


def _is_central(node: Nth) -> bool:
    """Whether its window is wide. That of a rank near the top is not, and a loaded rank is taken to be one."""
    return node.value is not None or (node.count is not None and sorts_it_all(node, node.count))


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
    return _Sample(drawn, place, in_order, place >= expected + margin, place < expected - margin)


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
    return _Sample(drawn, place, key, exists & (before + margin <= expected), exists & (before - margin > expected))


def _total(steps: Steps, node: Nth, sieve: Sieve) -> Expr:
    """Of the row's weights."""
    totals = steps.table("tile_weights", I64, sieve.rows, sieve.tile.hi)(sieve.tile)
    sieve.launch(steps.store(totals, sieve.total(*sieve.at(node.value or ONE)), (*sieve.rows, sieve.tile)))
    return Reduce("sum", (sieve.tile,), TRUE, totals)

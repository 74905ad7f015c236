"""A merge sort of any length. Programs sort runs, and then each launch merges pairs of runs by their merge paths.

A packed batch is sorted as one row whose keys stay in their segments, so uneven segments cost no more than even ones.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

from kdsl.cost.model import fitted
from kdsl.schedules.plan import Launch
from kdsl.schedules.select.batches import Batch
from kdsl.schedules.select.steps import I64, Steps, Table, Tiles, in_caches
from kdsl.semantics import build
from kdsl.semantics.dtypes import INT_ELEMENT
from kdsl.semantics.expr import INT, ONE, TRUE, ZERO, Cast, Const, Expr, Knob, Op, Selection
from kdsl.semantics.formula import cdiv, equal, maximum
from kdsl.transforms.selection import NO_KEY, Nth, as_own_type, order_key

Sorted = Callable[[Expr], Expr]  # gives the key at a rank within the row

_RUN_BITS = 9  # one warp holds a run, since keys take several times as long to cross between warps as between lanes
_RUN = 2**_RUN_BITS
_KEY_BITS = 34  # hold any key that has 33, and none
_BITS = Knob("run_bits")  # no knob of the variant: each launch of the one function sets it


def merge_sort(steps: Steps, batch: Batch, written: Selection, node: Nth) -> Sorted:
    """The keys of `node` are in the order of those that were `written`, which have at most 33 bits in a segment."""
    steps.applies.append(batch.total <= 2**31 - _RUN)
    runs = Tiles(steps.index("run", cdiv(batch.total, _RUN)), steps.index("in_run", _RUN))
    ranks = replace(runs, lane=steps.index("rank_in_run", _RUN))
    even = steps.table("runs", INT_ELEMENT if node.types == INT else I64, batch.rows, runs.tile.hi * _RUN)
    if batch.has_segments:
        place, order = steps.index("place", batch.total), _order_in_runs(steps, batch, written, runs, ranks)
        inside, key = batch.at(steps, order(place), node.predicate, node.body)
        value = key if inside is TRUE else as_own_type(build.select(inside, Op("wide", (key,)), NO_KEY), node)
        steps.launch(steps.store(even(place), value, (*batch.rows, place)))
    else:
        inside, key = batch.at(steps, runs.offset, node.predicate, node.body)
        inside &= runs.offset < batch.total
        best = Nth("best", (runs.lane,), inside, key, None, ranks.lane, ranks.lane.hi, node.has_distinct_keys)
        _store_runs(steps, even, ranks, runs, best)
    in_batch = _merged(steps, batch, even)
    return lambda rank: in_batch(batch.first + rank)


def _order_in_runs(steps: Steps, batch: Batch, node: Selection, runs: Tiles, ranks: Tiles) -> Table:
    """The places of each run by segment, then by key and then by lane, with the first of each as the greatest."""
    last, origin = Const(_RUN - 1), runs.tile * _RUN
    inside, key = batch.at(steps, runs.offset, node.predicate, order_key(node.body))
    start, _ = batch.bounds(runs.offset)
    fields = last - maximum(start - origin, 0), build.select(inside, Op("wide", (key,)) + 2**32, ZERO)
    joined = _joined(_joined(*fields, _KEY_BITS), last - runs.lane, _RUN_BITS)
    best = Nth("best", (runs.lane,), runs.offset < batch.total, joined, None, ranks.lane, ranks.lane.hi, True)
    order = steps.table("run_order", INT_ELEMENT, batch.rows, runs.tile.hi * _RUN)
    _store_runs(steps, order, ranks, runs, origin + Cast(INT_ELEMENT, build.op("&", build.op("~", best), last)))
    return order


def _store_runs(steps: Steps, table: Table, ranks: Tiles, runs: Tiles, value: Expr) -> None:
    storing = steps.store(table(ranks.offset), value, (*table.rows, runs.tile, ranks.lane))
    steps.by_program(storing, held=(runs.lane, ranks.lane), warps=1)


def _joined(high: Expr, low: Expr, bits: int) -> Expr:
    return build.op("|", build.op("<<", Op("wide", (high,)), Const(bits)), low)


def _merged(steps: Steps, batch: Batch, even: Table) -> Sorted:
    """Merges the runs in one buffer into another, and back. Only the row that spans two runs has keys to merge."""
    odd, levels = steps.table("merged", even.tensor.element, batch.rows, even.tensor.shape[-1]), range(_RUN_BITS, 31)

    def each_level(launch: Launch) -> Iterator[Launch]:
        swapped = {even.tensor.name: odd.tensor.name, odd.tensor.name: even.tensor.name}
        for level, bits in enumerate(levels):
            passed = swapped if level % 2 else {}
            yield replace(launch, when=batch.total > 2**bits, renames={_BITS: Const(bits)}, passed=passed)

    tiles = Tiles(steps.index("piece", cdiv(batch.total, _RUN)), steps.index("in_piece", _RUN))
    start, run = tiles.tile * _RUN, build.op("<<", ONE, _BITS)
    middle = build.op("&", build.op("|", start, run), -run)
    key = Op(
        "merged_key",
        (even(start), tiles.lane, middle, run, *(Cast(INT_ELEMENT, each) for each in batch.bounds(middle))),
    )
    storing = steps.store(odd(tiles.offset), key, (*batch.rows, tiles.tile, tiles.lane), tiles.offset < batch.total)
    estimate = in_caches(batch.rows, fitted.select_merge_cycles, batch.total * fitted.select_merge_key)
    steps.by_program(storing, held=[tiles.lane], warps=1, estimate=estimate, then=each_level)
    launches = steps.size("merges", build.total(build.as_number(batch.total > 2**bits) for bits in levels))
    return lambda wanted: build.select(equal(build.op("&", launches, ONE), ZERO), even(wanted), odd(wanted))

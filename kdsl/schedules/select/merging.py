"""A merge sort of any length. Programs sort runs, and then each key finds its place in the neighbouring run.

A packed batch is sorted as one row whose keys stay in their segments, so uneven segments cost no more than even ones.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

from kdsl.cost.model import fitted
from kdsl.schedules.plan import Launch
from kdsl.schedules.select.steps import I64, Steps, Table, in_caches, rows_of
from kdsl.semantics import build
from kdsl.semantics.dtypes import INT_ELEMENT
from kdsl.semantics.expr import INT, ONE, TRUE, ZERO, Cast, Const, Expr, Index, Knob, Load, Op, Selection, substitute
from kdsl.semantics.formula import Formula, equal, fit, maximum, minimum
from kdsl.transforms.segments import Segments, segments_of
from kdsl.transforms.selection import NO_KEY, Nth, as_own_type, order_key

Sorted = Callable[[Expr], Expr]  # gives the key at a rank within the row
_Bounds = Callable[[Expr], tuple[Expr, Expr]]  # of the row that a place is in

_RUN_BITS = 10  # a longer run costs more to sort than the merges that it saves
_RUN = 2**_RUN_BITS
_KEY_BITS = 34  # hold any key that has 33, and none
_BITS = Knob("run_bits")  # no knob of the variant: each launch of the one function sets it


def merge_sort(steps: Steps, node: Nth) -> Sorted:
    rows, length, runs = rows_of(node), steps.length(node), steps.tiles(node, "run", _RUN)
    even = _buffer(steps, node, rows, length)
    inside, key = steps.at(node, runs.offset, node.body)
    rank = steps.index("rank_in_run", _RUN)
    best = Nth("best", (runs.lane,), inside, key, None, rank, rank.hi, node.has_distinct_keys)
    place = replace(runs, lane=rank).offset
    storing = steps.store(even(place), best, (*rows, runs.tile, rank), place < length)
    steps.by_program(storing, held=(runs.lane, rank))
    return _merged(steps, even, length, lambda _: (ZERO, length))


def packed_rows(node: Selection) -> Segments | None:
    """If each row is a whole segment. The batch may have been given one more, for the rows that follow the last."""
    match node.index.lo:
        case Load(offsets, (Index() as batch,)):
            own = substitute(node.index.hi, {batch: (real := replace(batch, hi=offsets.shape[0] - 1))})
            found = segments_of(node.index) or segments_of(replace(node.index, lo=Load(offsets, (real,)), hi=own))
            return found and replace(found, batch=batch, rows=node.index)
    return None


def merge_sort_segments(steps: Steps, written: Selection, node: Nth) -> Sorted:
    """The keys of `node` are in the order of those that were `written`, which have at most 33 bits."""
    segments = packed_rows(node)
    assert segments is not None
    rows, total = tuple(each for each in rows_of(node) if each is not segments.batch), segments.total
    run = steps.index("run", build.op("cdiv", total, size := Const(_RUN)))
    lane, rank = (steps.index(name, size) for name in ("in_run", "rank_in_run"))

    token, segment = steps.index("token", total), steps.table("segment", INT_ELEMENT, (), total)
    found = Op("segment_of", (Load(segments.offsets, (segments.count,)), token))
    steps.launch(steps.store(segment(token), found, [token]))

    def at(offset: Expr, *parts: Expr) -> list[Expr]:
        changes = {node.index: offset, segments.batch: segment(offset)}
        return [steps.rewriter.substitute(each, changes) for each in parts]

    # A run is sorted by segment, then by key and then by lane, with the first of each as the greatest.
    start, inside, key = at(run * size + lane, node.index.lo, written.predicate, order_key(written.body))
    fields = size - 1 - maximum(start - run * size, 0), build.select(inside, Op("wide", (key,)) + 2**32, ZERO)
    joined = _joined(_joined(*fields, _KEY_BITS), size - 1 - lane, _RUN_BITS)
    best = Nth("best", (lane,), run * size + lane < total, joined, None, rank, size, has_distinct_keys=True)
    order, place = steps.table("run_order", INT_ELEMENT, rows, total), run * size + rank
    source = run * size + Cast(INT_ELEMENT, build.op("&", build.op("~", best), size - 1))
    storing = steps.store(order(place), source, (*rows, run, rank), place < total)
    steps.by_program(storing, held=(lane, rank))

    even, (inside, key) = _buffer(steps, node, rows, total), at(order(token), node.predicate, node.body)
    value = key if inside is TRUE else as_own_type(build.select(inside, Op("wide", (key,)), NO_KEY), node)
    steps.launch(steps.store(even(token), value, (*rows, token)))

    def bounds(offset: Expr) -> tuple[Expr, Expr]:
        first, end = (Load(segments.offsets, (segment(offset) + each,)) for each in (0, 1))
        return first, build.select(segment(offset) < segments.count, end, first)

    in_batch = _merged(steps, even, total // maximum(segments.count, 1), bounds)
    return lambda wanted: in_batch(node.index.lo + wanted)


def _joined(high: Expr, low: Expr, bits: int) -> Expr:
    return build.op("|", build.op("<<", Op("wide", (high,)), Const(bits)), low)


def _buffer(steps: Steps, node: Nth, rows: tuple[Index, ...], length: Formula) -> Table:
    return steps.table("runs", INT_ELEMENT if node.types == INT else I64, rows, length)


def _merged(steps: Steps, even: Table, typical: Formula, bounds: _Bounds) -> Sorted:
    """Merges the runs in one buffer into another, and back. A key stays within a row, which is of `typical` length."""
    length, levels = even.tensor.shape[-1], range(_RUN_BITS, 31)
    probes = _BITS * minimum(build.as_float(typical) / build.op("<<", ONE, _BITS), 1)
    cycles = length * (fitted.select_merge_key + probes * fitted.select_merge_probe)
    estimate = in_caches(even.rows, fitted.select_merge_cycles, cycles)
    odd, at = steps.table("merged", even.tensor.element, even.rows, length), steps.index("sorted", length)

    def each_level(launch: Launch) -> Iterator[Launch]:
        swapped = {even.tensor.name: odd.tensor.name, odd.tensor.name: even.tensor.name}
        launch = replace(launch, warps=fit(8, launch.tiles[at] // 128), estimate=estimate)  # few searches in a thread
        for level, bits in enumerate(levels):
            passed = swapped if level % 2 else {}
            yield replace(launch, when=length > 2**bits, renames={_BITS: Const(bits)}, passed=passed)

    merged = Op("merged_place", (even(at), *bounds(at), _BITS))
    steps.launch(steps.store(odd(merged), even(at), (*even.rows, at)), then=each_level)
    launches = steps.size("merges", build.total(build.as_number(length > 2**bits) for bits in levels))
    return lambda wanted: build.select(equal(build.op("&", launches, ONE), ZERO), even(wanted), odd(wanted))

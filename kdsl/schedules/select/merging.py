"""A merge sort of any length. Programs sort runs, and then each key finds its place among neighbouring runs."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from kdsl.schedules.plan import Launch
from kdsl.schedules.select.steps import I64, LONGEST_SORTED, Steps, rows_of
from kdsl.semantics import build
from kdsl.semantics.dtypes import INT_ELEMENT
from kdsl.semantics.expr import INT, ONE, ZERO, Const, Expr, Knob, Op
from kdsl.semantics.formula import Formula, equal
from kdsl.transforms.selection import Nth

_WAYS_BITS = 3  # a launch merges eight runs into one
_RUN_BITS = range(LONGEST_SORTED.bit_length() - 1, 31, _WAYS_BITS)  # before each of them
_BITS = Knob("run_bits")  # no knob of the variant: each launch of the one function sets it


def merge_sort(steps: Steps, node: Nth) -> Callable[[Expr], Expr]:
    """Gives the key at a rank within the row."""
    rows, length, runs = rows_of(node), steps.length(node), steps.tiles(node, "run", LONGEST_SORTED)
    element = INT_ELEMENT if node.types == INT else I64
    even, odd = (steps.table(name, element, rows, length) for name in ("runs", "merged"))
    inside, key = steps.at(node, runs.offset, node.body)
    rank = steps.index("rank_in_run", LONGEST_SORTED)
    best = Nth("best", (runs.lane,), inside, key, None, rank, rank.hi, node.has_distinct_keys)
    place = replace(runs, lane=rank).offset
    steps.launch(steps.store(even(place), best, (*rows, runs.tile, rank), place < length), held=(runs.lane, rank))

    def levels(launch: Launch) -> Iterator[Launch]:
        swapped = {even.tensor.name: odd.tensor.name, odd.tensor.name: even.tensor.name}
        for level, bits in enumerate(_RUN_BITS):
            passed = swapped if level % 2 else {}
            yield replace(launch, when=length > 2**bits, renames={_BITS: Const(bits)}, passed=passed)

    at = steps.index("sorted", length)
    merged = Op("merged_place", (even(at), length, _BITS, Const(_WAYS_BITS)))
    steps.launch(steps.store(odd(merged), even(at), (*rows, at)), then=levels)
    return lambda wanted: build.select(_ends_in_first_buffer(length), even(wanted), odd(wanted))


def _ends_in_first_buffer(length: Formula) -> Formula:
    levels = build.total(build.as_number(length > 2**bits) for bits in _RUN_BITS)
    return equal(build.op("&", levels, ONE), ZERO)

"""Radix selection of one rank. For each digit, a launch adds up a histogram and another finds the rank's bin."""

from dataclasses import replace

from kdsl.cost.model import fitted
from kdsl.schedules.select.steps import I64, Steps, Table, Tiles, costing_as, in_caches, rows_of
from kdsl.semantics import build
from kdsl.semantics.dtypes import INT_ELEMENT
from kdsl.semantics.expr import INT, ONE, TRUE, ZERO, Const, Expr, Load, Op, Reduce
from kdsl.semantics.kernel import Equation
from kdsl.transforms.selection import NO_KEY, Nth, as_own_type, fits_33_bits

_DIGITS = {32: (11, 11, 10), 64: (11, 11, 10, 11, 11, 10)}
_FIRST_BITS = 11
_BINS = Const(2**_FIRST_BITS)
# Most floats of a row fall in a few neighbouring bins of the first histogram, and atomics on one cache line wait for
# each other. So that one has several copies, in which neighbours are a line apart.
_COPIES, _LINE_BITS = 8, 4
_BINS_OF_A_PROGRAM = 128


def radix_select(steps: Steps, node: Nth) -> Expr:
    """Its atomics add integers, so their order does not matter."""
    node, rows = steps.prepared(node), rows_of(node, with_ranks=True)
    is_narrow = node.types == INT and fits_33_bits(node.body)
    key, bits = (node.body, 32) if is_narrow else (Op("wide", (node.body,)), 64)
    digits, counted = _DIGITS[bits], INT_ELEMENT if node.value is None else I64
    histograms = steps.table("histograms", counted, rows, Const(_COPIES + len(digits) - 1), _BINS, zeroed=True)
    is_counted = node.predicate if node.value is None else node.predicate & (node.value > 0)
    adding = steps.store(histograms(ZERO, ZERO), node.value or ONE, (*rows, node.index), is_counted, adds=True)
    prefix: Expr | None = None  # the digits that are known
    rank, shift = node.rank, bits
    for number, width in enumerate(digits):
        # Bins are in descending order. The first digit is signed, and the others are not.
        first_bin = Const(2 ** (width - 1) - 1) if prefix is None else _shifted("<<", prefix, width) + (2**width - 1)
        matches = TRUE if prefix is None else build.op("==", _shifted(">>", key, shift), prefix)
        shift -= width
        own_bin = build.op("&", first_bin - _shifted(">>", key, shift), Const(2**width - 1))
        each_bin = steps.index("bin", 2**width)
        if prefix is None:
            total = _first_histogram(steps, adding, histograms, own_bin)(each_bin)
        else:  # few keys are added
            few, own = replace(adding, predicate=is_counted & matches), Const(_COPIES + number - 1)
            steps.launch(replace(few, subscripts=histograms(own, own_bin).subscripts), then=costing_as(few))
            total = histograms(own, each_bin)

        # Past the row's end every pass takes its last bin, which leads to the lowest key.
        is_passed = (Op("sum_before", (total, each_bin)) + total <= rank) & (each_bin < 2**width - 1)
        bins, weight = (Reduce("sum", (each_bin,), is_passed, each) for each in (ONE, total))
        known: Load = steps.table("prefix", INT_ELEMENT if is_narrow else I64, rows)()
        stores = [steps.store(known, first_bin - bins, rows)]
        if shift:
            stores.append(steps.store(left := steps.table("rank_left", I64, rows)(), rank - weight, rows))
            rank = left
        steps.merge(*stores, held=[each_bin], warps=8)
        prefix = known
    assert prefix is not None
    found = build.select(node.rank >= 0, prefix, Const(-(2**31)) if is_narrow else NO_KEY)
    return found if is_narrow else as_own_type(found, node)


def _first_histogram(steps: Steps, adding: Equation, copies: Table, own_bin: Expr) -> Table:
    """One launch adds every key to one of the copies, and another adds those up."""
    *rows, index = adding.indices
    place = copies(build.op("&", index, Const(_COPIES - 1)), _rotated(own_bin, _LINE_BITS))
    estimate = in_caches(rows, ZERO, build.length(index) * fitted.select_atomic)
    steps.launch(replace(adding, subscripts=place.subscripts), then=lambda one: [replace(one, estimate=estimate)])

    histogram, copy = steps.table("histogram", copies.tensor.element, copies.rows, _BINS), steps.index("copy", _COPIES)
    bins = Tiles(steps.index("bins", _BINS // _BINS_OF_A_PROGRAM), steps.index("in_bins", _BINS_OF_A_PROGRAM))
    total = Reduce("sum", (copy,), TRUE, copies(copy, bins.offset))
    place = histogram(_rotated(bins.offset, _FIRST_BITS - _LINE_BITS))
    steps.by_program(steps.store(place, total, (*rows, bins.tile, bins.lane)), held=(bins.lane, copy))
    return histogram


def _rotated(first_digit: Expr, bits: int) -> Expr:
    """To the left."""
    left, right = _shifted("<<", first_digit, bits), _shifted(">>", first_digit, _FIRST_BITS - bits)
    return build.op("&", build.op("|", left, right), _BINS - 1)


def _shifted(direction: str, value: Expr, bits: int) -> Expr:
    return build.op(direction, value, Const(bits)) if bits else value

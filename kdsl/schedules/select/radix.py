"""Radix selection of one rank. For each digit, a launch adds up a histogram and another finds the rank's bin."""

from dataclasses import replace

from kdsl.cost.model import fitted
from kdsl.schedules.select.steps import I64, Steps, Table, costing_as, in_caches, rows_of
from kdsl.semantics import build
from kdsl.semantics.dtypes import INT_ELEMENT
from kdsl.semantics.expr import INT, ONE, TRUE, ZERO, Const, Expr, Load, Op, Reduce
from kdsl.semantics.kernel import Equation
from kdsl.transforms.selection import NO_KEY, Nth, as_own_type, fits_33_bits

_DIGITS = {32: (11, 11, 10), 64: (11, 11, 10, 11, 11, 10)}
_BINS = Const(2**11)
# Of the first histogram. Most floats of a row fall in a few bins, and atomics on one address wait for each other.
_COPIES = 8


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
        each_bin, copy = steps.index("bin", 2**width), steps.index("copy", _COPIES)
        if prefix is None:
            _add_every_key(steps, adding, histograms, own_bin)
            total: Expr = Reduce("sum", (copy,), TRUE, histograms(copy, each_bin))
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
        steps.merge(*stores, held=(each_bin, copy), warps=8)
        prefix = known
    assert prefix is not None
    found = build.select(node.rank >= 0, prefix, Const(-(2**31)) if is_narrow else NO_KEY)
    return found if is_narrow else as_own_type(found, node)


def _add_every_key(steps: Steps, adding: Equation, copies: Table, own_bin: Expr) -> None:
    *rows, index = adding.indices
    place, keys = copies(build.op("&", index, Const(_COPIES - 1)), own_bin), build.length(index)
    estimate = in_caches(rows, keys * fitted.select_contention, keys * fitted.select_atomic)
    steps.launch(replace(adding, subscripts=place.subscripts), then=lambda one: [replace(one, estimate=estimate)])


def _shifted(direction: str, value: Expr, bits: int) -> Expr:
    return build.op(direction, value, Const(bits)) if bits else value

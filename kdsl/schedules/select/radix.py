"""Radix selection of one rank. For each digit, a launch adds up a histogram and another finds the rank's bin."""

from dataclasses import replace

from kdsl.schedules.select.steps import I64, Steps, costing_as, rows_of
from kdsl.semantics import build
from kdsl.semantics.dtypes import INT_ELEMENT
from kdsl.semantics.expr import INT, ONE, TRUE, ZERO, Const, Expr, Load, Op, Reduce
from kdsl.semantics.formula import minimum
from kdsl.transforms.selection import NO_KEY, Nth, as_own_type, fits_33_bits, sorts_it_all

_DIGITS = {32: (11, 11, 10), 64: (11, 11, 10, 11, 11, 10)}
_BINS = Const(2**11)
# Of the first histogram. Most floats of a row fall in a few bins, and atomics on one cache line wait for each other.
_COPIES = 8
_SAMPLE = 4096  # keys
_TILES_FOR_A_RANK, _TILES_FOR_A_MASS = 8, 64  # a sample's weights must reach the mass by themselves


def radix_select(steps: Steps, node: Nth) -> Expr:
    """Its atomics add integers, so their order does not matter."""
    node, rows = steps.prepared(node), rows_of(node, with_ranks=True)
    is_narrow = node.types == INT and fits_33_bits(node.body)
    key, bits = (node.body, 32) if is_narrow else (Op("wide", (node.body,)), 64)
    digits, counted = _DIGITS[bits], INT_ELEMENT if node.value is None else I64
    histograms = steps.table("histograms", counted, rows, Const(_COPIES + len(digits) - 1), _BINS, zeroed=True)
    is_counted = node.predicate if node.value is None else node.predicate & (node.value > 0)
    # A domain that a predicate has cut down is likely to be small already.
    is_bounded = not sorts_it_all(node, node.count or ONE) if node.value is None else node.predicate is TRUE
    if is_bounded:
        is_counted &= node.body >= _lower_bound(steps, node)
    prefix: Expr | None = None  # the digits that are known
    rank, shift = node.rank, bits
    for number, width in enumerate(digits):
        # Bins are in descending order. The first digit is signed, and the others are not.
        first_bin = Const(2 ** (width - 1) - 1) if prefix is None else _shifted("<<", prefix, width) + (2**width - 1)
        matches = TRUE if prefix is None else build.op("==", _shifted(">>", key, shift), prefix)
        shift -= width
        own_bin = build.op("&", first_bin - _shifted(">>", key, shift), Const(2**width - 1))
        own_copy = build.op("&", node.index, Const(_COPIES - 1)) if prefix is None else Const(_COPIES + number - 1)
        place, points = histograms(own_copy, own_bin), (*rows, node.index)
        adding = steps.store(place, node.value or ONE, points, is_counted & matches, adds=True)
        if prefix is None and not is_bounded:
            steps.launch(adding)
        else:  # few keys are added
            steps.launch(adding, then=costing_as(replace(adding, subscripts=histograms(ZERO, ZERO).subscripts)))

        each_bin, copy = steps.index("bin", 2**width), steps.index("copy", _COPIES)
        total = histograms(own_copy, each_bin) if number else Reduce("sum", (copy,), TRUE, histograms(copy, each_bin))
        # Past the row's end every pass takes its last bin, which leads to the lowest key.
        is_passed = (Op("sum_before", (total, each_bin)) + total <= rank) & (each_bin < 2**width - 1)
        bins, weight = (Reduce("sum", (each_bin,), is_passed, each) for each in (ONE, total))
        known: Load = steps.table("prefix", INT_ELEMENT if is_narrow else I64, rows)()
        stores = [steps.store(known, first_bin - bins, rows)]
        if shift:
            stores.append(steps.store(left := steps.table("rank_left", I64, rows)(), rank - weight, rows))
            rank = left
        steps.merge(*stores, held=(each_bin, copy))
        prefix = known
    assert prefix is not None
    found = build.select(node.rank >= 0, prefix, Const(-(2**31)) if is_narrow else NO_KEY)
    return found if is_narrow else as_own_type(found, node)


def _lower_bound(steps: Steps, node: Nth) -> Expr:
    """The same selection from a sample, which cannot be greater. It spares the atomics of all keys below it.

    The sample has the maximum of each lane of the row's first tiles.
    """
    rows, tiles = rows_of(node), steps.tiles(node, "sample", _SAMPLE)
    most = _TILES_FOR_A_RANK if node.value is None else _TILES_FOR_A_MASS
    tiles = replace(tiles, tile=replace(tiles.tile, hi=minimum(tiles.tile.hi, most)))
    element, points = INT_ELEMENT if node.types == INT else I64, (*rows, tiles.lane)
    inside, key, weight = steps.at(node, tiles.offset, node.body, node.value or ONE)
    greatest = Reduce("max", (tiles.tile,), inside, key)
    keys, weights = steps.table("sample", element, rows, tiles.lane.hi)(tiles.lane), None
    stores = [steps.store(keys, greatest, points)]
    if node.value is not None:
        weights = steps.table("sample_weights", I64, rows, tiles.lane.hi)(tiles.lane)
        of_greatest = Reduce("max", (tiles.tile,), inside & build.op("==", key, greatest), weight)
        stores.append(steps.store(weights, of_greatest, points))
    steps.launch(*stores, held=[tiles.tile])

    rows = rows_of(node, with_ranks=True)
    found = Nth("nth", (tiles.lane,), TRUE, keys, weights, node.rank)
    bound = steps.table("bound", element, rows)()
    steps.merge(steps.store(bound, found, rows), held=[tiles.lane])
    return bound


def _shifted(direction: str, value: Expr, bits: int) -> Expr:
    return build.op(direction, value, Const(bits)) if bits else value

"""A cutoff's rank in a sorted row, from prefix sums of the weights of blocks of its keys.

A weight is rounded by the leading bit of the mass. So where a row has several masses, there are sums for each place
that this bit can have, and the result is that of the other methods.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from kdsl.schedules.select.batches import Batch
from kdsl.schedules.select.merging import Sorted
from kdsl.schedules.select.prefix_sums import prefix_sums
from kdsl.schedules.select.steps import I64, Steps
from kdsl.semantics import build
from kdsl.semantics.dtypes import Element
from kdsl.semantics.expr import ONE, TRUE, ZERO, Bitcast, Cast, Const, Expr, Index, Op, Reduce, Selection
from kdsl.semantics.formula import cdiv, maximum, minimum
from kdsl.transforms.selection import Nth, counts_exactly, fixed_weight, rank_axes, rank_of_mass

_BLOCK = 64  # keys
_FAN_BITS, _SEARCH_STEPS = 5, 5  # which cover the blocks of 2³¹ keys
_FRACTION_BITS, _BIAS, _INFINITY = 23, 127, 0x7F800000
_F32, _I32 = Element.fixed("f32"), Element.fixed("i32")


class _Scales(NamedTuple):
    """Classes of masses that round weights alike."""

    number: int
    of_mass: Callable[[Expr], Expr]
    greatest_mass: Callable[[Expr], Expr]


def rank_of_cutoff(steps: Steps, batch: Batch, node: Selection, order: Sorted) -> Expr:
    """`order` gives the offsets of the row's points by rank. The rank is past the row's end if there is none."""
    assert node.value is not None
    index, mass, is_exact = node.index, node.rank, counts_exactly(node.value, node.rank)
    has_masses = bool(rank_axes(node))
    weight = Op("wide", (node.value,)) if is_exact else build.as_float(node.value)
    if not has_masses:
        weight = fixed_weight(weight, mass)
    weights = steps.table("weights", _F32 if has_masses and not is_exact else I64, batch.rows, batch.total)
    place = steps.index("place", batch.total)
    (in_order,) = batch.at(steps, place, steps.at(node, order(index - index.lo), weight)[1])
    steps.launch(steps.store(weights(place), in_order, (*batch.rows, place)))

    scales = _INTEGER_SCALES if is_exact else _FLOAT_SCALES
    scale = steps.index("scale", scales.number)
    rows, lane = (*batch.rows, *[scale] * has_masses), steps.index("in_block", _BLOCK)

    def weight_at(block: Expr) -> Expr:
        loaded = weights(block * _BLOCK + lane)
        return fixed_weight(loaded, scales.greatest_mass(scale)) if has_masses else loaded

    block = steps.index("block", cdiv(batch.total, _BLOCK))
    totals = steps.table("block_weights", I64, rows, block.hi)(block)
    steps.launch(steps.store(totals, Reduce("sum", (lane,), TRUE, weight_at(block)), (*rows, block)))
    rank = _search(steps, batch, node, prefix_sums(steps, "weight", rows, block, totals), lane, weight_at)
    rank = steps.rewriter.substitute(rank, {scale: scales.of_mass(mass)})
    return rank if is_exact else build.select(mass >= -math.inf, rank, steps.length(node))  # none reaches NaN


def _search(steps: Steps, batch: Batch, node: Selection, before: Sorted, lane: Index, weight_at: Sorted) -> Expr:
    """For the block, and then in it. Sums may wrap around, so only their differences are compared."""
    first, last = batch.first // _BLOCK, (batch.first + steps.length(node)) // _BLOCK
    others = Reduce("sum", (lane,), lane < batch.first % _BLOCK, weight_at(first)) if batch.has_segments else ZERO
    base, wanted = before(first) + others, rank_of_mass(node)
    probe, block = steps.index("probe", 2**_FAN_BITS), first
    for step in reversed(range(_SEARCH_STEPS)):
        stride = 2 ** (step * _FAN_BITS)
        later = block + (probe + 1) * stride
        block += Reduce("sum", (probe,), (later <= last) & (before(later) - base <= wanted), ONE) * stride
    found = Nth("nth", (lane,), TRUE, -lane, weight_at(block), wanted - (before(block) - base))
    return block * _BLOCK - maximum(found, -_BLOCK) - batch.first


def _bit_length(count: Expr) -> Expr:
    """Or one more, where it rounds up to a power of two as a float."""
    return build.op(">>", Bitcast(_I32, _F32, Cast(_F32, count)), Const(_FRACTION_BITS)) - (_BIAS - 1)


def _float_scale(mass: Expr) -> Expr:
    """0 for a mass that any point reaches, then one for each length of a denormal, and one for each exponent."""
    bits = Bitcast(_I32, _F32, Cast(_F32, mass))
    exponent = build.op(">>", bits, Const(_FRACTION_BITS))
    return build.select(bits > 0, build.select(exponent > 0, exponent + _FRACTION_BITS, _bit_length(bits)), ZERO)


def _greatest_float(scale: Expr) -> Expr:
    fraction = build.op("<<", ONE, minimum(scale, _FRACTION_BITS)) - 1
    exponent = build.op("<<", maximum(scale - _FRACTION_BITS, 0), Const(_FRACTION_BITS))
    return Bitcast(_F32, _I32, Cast(_I32, minimum(build.op("|", exponent, fraction), _INFINITY)))


def _integer_scale(mass: Expr) -> Expr:
    return build.select(mass > 0, minimum(_bit_length(mass), 63), ZERO)


def _greatest_integer(scale: Expr) -> Expr:
    return build.op(">>", Const(2**63 - 1), 63 - scale)


_FLOAT_SCALES = _Scales(_FRACTION_BITS + 256, _float_scale, _greatest_float)
_INTEGER_SCALES = _Scales(64, _integer_scale, _greatest_integer)

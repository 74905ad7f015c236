"""Keys and values that TMA can load.

A tile must be 0 from the loop's end on, wherever that is, since 0 times NaN is NaN. So the view is one tile high, and
slides along the tensor until its last row is the last that is wanted. What lies past that is outside the view.

One dimension, in steps of 16 bytes, does the sliding. Near the tensor's start it has to go backwards, so it counts
from 2 ** 30, and a further dimension brings that to 2 ** 64, which is 0. The base itself stays inside the tensor: TMA
reads there in place of what is outside a view. `kl.clipped_rows` gives the coordinates.
"""

from collections.abc import Mapping

from kdsl.analysis.operands import stored_operand
from kdsl.schedules.stream.body import Stream, TmaLoad
from kdsl.schedules.tma import View, fact, keeps_alignment, stride_of
from kdsl.semantics import build
from kdsl.semantics.expr import ONE, TRUE, ZERO, Const, Expr, Index, Op, conjuncts
from kdsl.semantics.formula import Formula, gpu
from kdsl.semantics.prover import Prover

_REACH = 2**34  # bytes
_MOST_ROWS = Const(256)  # in a tile
_STAND_INS = 131072  # after Hopper, the bytes from the base that TMA may read for what is outside a view


def find_tma_loads(stream: Stream, tiles: Mapping[Index, Formula], with_rest: bool) -> dict[Expr, TmaLoad]:
    """A TMA load for each of the keys and values, or else for none."""
    operands, key, prover = stream.keys_and_values(with_rest), stream.key, stream.rows.prover
    found = {node: load for node, feature in operands.items() if (load := tma_load(node, key, feature, prover, tiles))}
    return found if len(found) == len(operands) and stream.live is TRUE else {}


def tma_load(
    operand: Expr, key: Index, feature: Index, prover: Prover, tiles: Mapping[Index, Formula]
) -> TmaLoad | None:
    """For a tile whose rows run along `key`."""
    if (load := stored_operand(operand)) is None:
        return None
    tensor, (*outer, last) = load.tensor, load.subscripts
    along = [place for place, each in enumerate(outer) if key in each.axes]
    if len(along) != 1 or any(feature in each.axes for each in outer):
        return None
    (place,) = along
    shift, start = _shift(outer[place], key), _shift(last, feature)
    if shift is None or start is None or not start.is_static or not prover.nonnegative(outer[place]):
        return None
    if "i64" in tensor.element.choices or "bool" in tensor.element.choices:
        return None
    size, span, stride = fact("bytes", tensor), fact("span", tensor), stride_of(tensor, place)
    others = {at: each for at, each in enumerate(outer) if at != place}
    length, strides = build.length(feature), (stride, stride_of(tensor, len(outer)))
    tile = View(tensor, (_MOST_ROWS, length), strides, (tiles[key], tiles[feature]), start + feature.lo)
    legal = [
        tile.legal,
        *(keeps_alignment(stride_of(tensor, at), tensor) for at in others),
        (span + _MOST_ROWS * stride) * size < _REACH,
        (span * size >= 2 * _STAND_INS) | (gpu.capability <= 90),
    ]
    shape = (Const(2**30 + 1), Const(2**31 - 1), tiles[key], length)
    sliding = View(tensor, shape, ((_REACH - 16) // size, 16 // size, *strides), (ONE, ONE, *tile.block), tile.offset)
    is_inside: Expr = TRUE
    for at, each in others.items():
        is_inside &= TRUE if prover.nonnegative(each) else each >= 0
        is_inside &= TRUE if prover.less(each, tensor.shape[at]) else each < tensor.shape[at]
    return TmaLoad(sliding, build.all_of(legal), others, build.all_of(conjuncts(is_inside)), place, shift)


def _shift(subscript: Expr, index: Index) -> Expr | None:
    match subscript:
        case Op("+", (a, b)) if a is index and index not in b.axes:
            return b
        case Op("+", (a, b)) if b is index and index not in a.axes:
            return a
    return ZERO if subscript is index else None

"""Keys and values that the copy engine (TMA) can fetch.

A tile must be 0 from the loop's end on, wherever that is, since 0 times NaN is NaN. So the view has a dimension for
that end, with the same stride as the columns, and starts a whole dimension early. Coordinates `end` and
`size - end + column` then add up to the column's own address, and the second leaves the view just where the loop ends.
"""

from collections.abc import Mapping

from kdsl.schedules.formulas import extent, formula, operand
from kdsl.schedules.operands import stored_operand
from kdsl.schedules.plan import Formula
from kdsl.schedules.stream.body import Copy, Stream
from kdsl.schedules.views import MOST_DIMENSIONS, View, stride_of
from kdsl.semantics import build
from kdsl.semantics.expr import TRUE, ZERO, Expr, Index, Load, Op
from kdsl.semantics.prover import Prover


def streamed_operands(stream: Stream, with_rest: bool) -> dict[Expr, Index]:
    """Each with its feature."""
    pieces = [piece for dot in stream.dots for piece in (dot.main, dot.rest)[: 1 + with_rest]]
    values = {each.value: each.feature for each in stream.products if each.value and each.feature}
    return {piece.key: piece.feature for piece in pieces} | values


def find_copies(
    stream: Stream, operands: dict[Expr, Index], tiles: Mapping[Index, Formula], prover: Prover
) -> dict[Expr, Copy]:
    """For all of the operands, or else for none."""
    if stream.has_holes or stream.live is not TRUE:
        return {}
    found = {}
    for node, feature in operands.items():
        load = stored_operand(node)
        copy = load and _copy(load, stream.key, feature, tiles, prover)
        if copy is None:
            return {}
        found[node] = copy
    return found


def _copy(load: Load, key: Index, feature: Index, tiles: Mapping[Index, Formula], prover: Prover) -> Copy | None:
    tensor, subscripts = load.tensor, load.subscripts
    along = [place for place, each in enumerate(subscripts[:-1]) if key in each.axes]
    if len(along) != 1 or len(subscripts) >= MOST_DIMENSIONS or any(feature in each.axes for each in subscripts[:-1]):
        return None
    (place,) = along
    shift, start = _shift(subscripts[place], key), _shift(subscripts[-1], feature)
    if shift is None or start is None or not start.is_static or not prover.nonnegative(subscripts[place]):
        return None
    others = [each for each in range(len(subscripts) - 1) if each != place]
    size, stride = tensor.shape[place], stride_of(tensor, place)
    first = formula(build.op("+", start, feature.lo))
    view = View(
        tensor,
        (f"{operand(size)} + 1", *(formula(tensor.shape[each]) for each in others), formula(size), extent(feature)),
        (stride, *(stride_of(tensor, each) for each in others), stride, stride_of(tensor, len(subscripts) - 1)),
        (*["1"] * (1 + len(others)), tiles[key], tiles[feature]),
        f"{'' if first == '0' else f'({first})'} - {operand(size)} * {stride}".strip(),
    )
    return Copy(view, tuple(subscripts[each] for each in others), shift, size)


def _shift(subscript: Expr, index: Index) -> Expr | None:
    match subscript:
        case Op("+", (a, b)) if a is index and index not in b.axes:
            return b
        case Op("+", (a, b)) if b is index and index not in a.axes:
            return a
    return ZERO if subscript is index else None

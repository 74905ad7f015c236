"""Binds the indices of Hopper attention's tiles: those that are copied to shared memory, and those of scores."""

from collections.abc import Callable

from kdsl.analysis.operands import stored_operand
from kdsl.ir import ops
from kdsl.ir.printing import name_of
from kdsl.ir.values import F32, ONE, TRUE, ZERO, Type, Value
from kdsl.lowering.attention import rows
from kdsl.lowering.attention.hopper.shared import copy_layout, width_of
from kdsl.lowering.memory import access
from kdsl.lowering.parameters import INT, constant
from kdsl.lowering.scope import Scope
from kdsl.schedules.stream.body import Piece, Stream
from kdsl.semantics.expr import Expr, Index


def first_feature(piece: Piece) -> Value:
    return width_of(Piece(piece.operand, piece.feature, piece.start)) if piece.is_rest else ZERO


def gather(
    outer: Scope,
    tile: Value,
    piece: Piece,
    index: Index,
    start: Value,
    end: Value,
    live: Expr,
    is_wanted: Callable[[Scope], Value] = lambda _: TRUE,
) -> None:
    """Starts to copy the piece's features, if it has any, of the rows or keys from `start`. The rest becomes 0."""
    scope, width, feature = outer.inner(), width_of(piece), piece.feature
    exists = width if piece.is_rest else TRUE
    with scope.builder.only_if(exists):
        layout = copy_layout(width)
        rows.bind(scope, index, start, end, layout)
        lanes = first_feature(piece) + ops.guarded(ops.lanes(width, INT, 1, 2, layout), exists)
        is_even = constant(f"EVEN_{name_of(width)}", piece.start + piece.width <= feature.hi)
        scope.bind_lanes(feature, lanes, scope(feature.hi), is_even)
        load = stored_operand(piece.operand)
        assert load is not None
        pointers, mask = access(scope, load, (index, feature), live)
        scope.builder.call("hopper.gather", tile, pointers, mask & is_wanted(scope))


def bind_columns(scope: Scope, stream: Stream, start: Value, end: Value, layout: Value) -> None:
    """Of a tile of scores that is an accumulator with this layout."""
    columns = scope.block(stream.column)
    type = Type(INT, (ONE, columns), layout)
    base = ops.named(stream.base.name, ops.call(type, "hopper.column_base", start, columns, layout))
    offset = ops.call(type, "hopper.column_offset", columns, layout)
    scope.bind_lanes(stream.column, base + offset, end)
    scope.values |= {stream.end: end, stream.base: base, stream.offset: ops.named(stream.offset.name, offset.to(F32))}
    scope.tile_origins[stream.column] = stream.spans.origins

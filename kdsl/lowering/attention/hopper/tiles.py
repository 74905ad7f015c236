"""Binds the indices of Hopper attention's tiles: those that are copied to shared memory, and those of scores."""

from collections.abc import Callable

from kdsl.analysis.operands import stored_alternatives
from kdsl.ir import ops
from kdsl.ir.printing import name_of
from kdsl.ir.values import F32, ONE, TRUE, ZERO, Type, Value
from kdsl.lowering.attention import rows
from kdsl.lowering.attention.hopper.shared import copy_layout, width_of
from kdsl.lowering.memory import access, access_either, row_offset
from kdsl.lowering.parameters import INT, constant, part_descriptor, size
from kdsl.lowering.scope import Scope
from kdsl.schedules.stream.body import Piece, RowView, Stream
from kdsl.schedules.stream.operand_types import loads_of
from kdsl.schedules.tma import View
from kdsl.semantics.expr import Expr, Index
from kdsl.semantics.formula import Formula


def first_feature(piece: Piece) -> Value:
    return width_of(Piece(piece.operand, piece.feature, piece.start)) if piece.is_rest else ZERO


def descriptor_of(piece: Piece, view: View, when: Formula, guard: Value) -> Value:
    """It is None if the piece has no features."""
    found = part_descriptor(view, (*view.block[:-1], piece.width), piece.width, when, "_rest" * piece.is_rest, guard)
    return ops.guarded(found, width_of(piece)) if piece.is_rest else found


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
        if (alternatives := stored_alternatives(piece.operand)) is not None:
            pointers, mask = access_either(scope, *alternatives, {index, feature}, live)
        else:
            pointers, mask = access(scope, loads_of(piece.operand)[0], (index, feature), live)
        scope.builder.call("hopper.gather", tile, pointers, mask & is_wanted(scope))


def bind_columns(
    scope: Scope, stream: Stream, start: Value, end: Value, layout: Value, count: Value | None = None
) -> None:
    """Of a tile of scores that is an accumulator with this layout. `count` is for one with only some of a step's."""
    columns = count or scope.block(stream.column)
    type = Type(INT, (ONE, columns), layout)
    base = ops.named(stream.base.name, ops.call(type, "hopper.column_base", start, columns, layout))
    offset = ops.call(type, "hopper.column_offset", columns, layout)
    scope.bind_lanes(stream.column, base + offset, end)
    scope.values |= {stream.end: end, stream.base: base, stream.offset: ops.named(stream.offset.name, offset.to(F32))}
    scope.tile_origins[stream.column] = stream.column_origins


def bind_rows(scope: Scope, stream: Stream, start: Value, end: Value, layout: Value) -> None:
    """And the features, of a tile with this layout."""
    rows.bind(scope, stream.row, start, end, layout)
    rows.bind_features(scope, stream, layout)


def tma_positions(
    outer: Scope, stream: Stream, tile: RowView, view: Value, start: Value, end: Value, feature: Value
) -> Value:
    """The coordinates of the rows from `start`, which are outside the view from `end` on."""
    scope, tensor = outer.inner(), tile.place.tensor
    scope.bind(stream.row, start)
    offset = ops.hinted(f"{tensor.name}_offset", row_offset(scope, tile.place) + scope(tile.first_feature))
    step = size(f"{tensor.name}_position_stride", tile.stride)
    at = ops.call(Type(), "hopper.clipped_positions", view, offset, step, start, end, feature)
    return ops.hinted(f"{tensor.name}_at", at)

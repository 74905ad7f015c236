"""Finds a program's tile of rows, and binds the indices of its tiles."""

from kdsl.ir import ops
from kdsl.ir.statements import Multiples
from kdsl.ir.values import FALSE, ONE, Type, Value, Variable, symbol
from kdsl.lowering import reducers
from kdsl.lowering.parameters import INT, constant, count, pointer, stride
from kdsl.lowering.scope import Scope
from kdsl.lowering.values import lower_value
from kdsl.schedules.stream.alignment import HEAD_MULTIPLE
from kdsl.schedules.stream.body import GluonStream, PortableStream, Stream
from kdsl.schedules.stream.geometry import DECODES, batch_count, tile_count, unsegmented_batch
from kdsl.semantics import build
from kdsl.semantics.expr import Expr, Index, Reduce
from kdsl.semantics.formula import config, num_tiles


def lower_bounds(scope: Scope, node: Expr) -> Value:
    """A bound's least or greatest over a tile's rows is a scalar."""
    assert isinstance(scope.launch.body, PortableStream | GluonStream)
    if not isinstance(node, Reduce) or node.indices != (scope.launch.body.stream.rows.each,):
        return lower_value(scope, node)
    function, name = ("tl.max", "greatest") if node.kind == "max" else ("tl.min", "least")
    return ops.named(name, ops.reduce(function, ops.reduce(function, reducers.masked_body(scope, node), 1), 0))


def bind(scope: Scope, index: Index, start: Value, end: Value, layout: Value | None = None) -> None:
    """In Gluon, a tile that no dot meets needs no layout of its own."""
    layout = layout or (symbol("hopper.ROW_LAYOUT") if isinstance(scope.launch.body, GluonStream) else None)
    scope.bind_lanes(index, start + scope.lanes(index, layout), end)


def show_alignment(scope: Scope, stream: Stream) -> None:
    """Triton knows of multiples of 16 by itself. Head sizes such as 72 get 16-byte loads only if it knows of 8."""
    if not (accesses := stream.along_features):
        return
    multiple, tensors = constant("HEAD_MULTIPLE", HEAD_MULTIPLE), dict.fromkeys(each.tensor for each in accesses)
    if strides := tuple(stride(tensor, at) for tensor in tensors for at in range(len(tensor.shape) - 1)):
        with scope.builder.only_if(multiple > 1):
            scope.builder.add(Multiples(strides, multiple))
    for length in dict.fromkeys(feature.hi for feature in accesses.values()):
        if not scope(length).is_constexpr:
            scope.define(length, scope(length) // multiple * multiple)


def bind_features(scope: Scope, stream: Stream, layout: Value | None = None) -> None:
    for index in (*stream.features, *stream.held, *(dot.main.feature for dot in stream.dots)):
        even = constant(f"EVEN_{index.name.upper()}", scope.launch.tiles[index] <= build.length(index))
        scope.bind_lanes(index, scope.from_start(index, scope.lanes(index, layout)), scope(index.hi), even)


def tile_counts(scope: Scope, stream: Stream, may_decode: bool = False) -> tuple[Value, Value]:
    """The tiles of rows in each batch element, and the elements."""
    tiles = tile_count(stream, scope.launch.tiles[stream.rows.each], may_decode)
    return count("row_tiles", tiles), count("batch_count", batch_count(stream))


def locate(scope: Scope, stream: Stream, work: Value, split: Index | None, may_decode: bool) -> list[Variable]:
    """Binds the batch indices of a piece of work. Returns its first row, and how many its batch element has."""
    builder, (tiles, batches) = scope.builder, tile_counts(scope, stream, may_decode)
    block, per_step = scope.block(stream.rows.each), scope(stream.rows_per_step)
    splits, decodes = scope(split.hi) if split else ONE, constant("DECODES", DECODES) if may_decode else FALSE
    order = ops.call(Type(), "kl.longest_first", work, tiles * splits, batches, count("group", config.group))
    tile, element = builder.variables(("tile", "batch"), order, Type(INT))
    if stream.first_rows_see_most:
        builder.assign(tile, tiles * splits - 1 - tile)
    if split:
        scope.bind(split, builder.variable(split.name, tile % splits))
        builder.assign(tile, tile // splits)
    counts = {i: count(f"{i.name}_count", num_tiles(build.length(i), 1)) for i in unsegmented_batch(stream)}
    for index, position in ops.unravel(element.value, counts).items():
        scope.bind(index, builder.variable(index.name, scope.from_start(index, position)))
    if (segments := stream.segments) is not None:
        offsets = pointer(segments.offsets), stride(segments.offsets, 0), scope(segments.batch.hi)
        found = ops.read(Type(), "kl.find_segment", *offsets, scope(segments.total), tile, per_step, block, decodes)
        builder.assign((segment := builder.declare(segments.batch.name, Type(INT)), tile), found)
        scope.bind(segments.batch, segment)
    start = builder.variable("row_start", tile * ops.choose(decodes, per_step, block))
    end = builder.variable("row_count", ops.cast(scope(stream.row.hi), INT))
    if may_decode:
        builder.assign(end, ops.choose(decodes, ops.minimum(end, start + per_step), end))
    return [start, end]


def tile_end(scope: Scope, index: Index, start: Value, end: Value) -> Value:
    return ops.hinted("row_end", ops.minimum(start + scope.block(index), end))


def bind_extremes(scope: Scope, stream: Stream, start: Value, end: Value) -> None:
    """What the bounds of a tile's loop over keys are worked out from."""
    rows, per_step = stream.rows, scope(stream.rows_per_step)
    bind(scope, rows.each, start, end)
    if rows.indices:
        for node, row in ((rows.first, start), (rows.last, tile_end(scope, rows.each, start, end) - 1)):
            scope.define(node, ops.named(node.name, scope.from_start(rows.indices[0], row // per_step)))

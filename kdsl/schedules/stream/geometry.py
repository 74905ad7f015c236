"""What the stream variants share: their grid, their tiles' sizes, and the terms that their knobs are judged by."""

from dataclasses import replace

from kdsl.analysis.operands import element_in_attention
from kdsl.schedules.nest.estimate import with_estimate
from kdsl.schedules.plan import Fusion, KnobRange, Launch, Tiling, is_part, knob_for
from kdsl.schedules.stream.alignment import HEAD_MULTIPLE, head_multiple
from kdsl.schedules.stream.body import GluonStream, LatentStream, PortableStream, Stream, TmaLoad
from kdsl.semantics import build, formula
from kdsl.semantics.dtypes import ValueType
from kdsl.semantics.expr import FALSE, ONE, TRUE, ZERO, Const, Expr, Index, Knob, Operand, Term, substitute
from kdsl.semantics.formula import Formula, cdiv, config, equal, gpu, maximum, minimum, num_tiles, type_bytes, where

Tiles = dict[Index, Formula]

ROWS, COLUMNS = Term("stream.rows"), Term("stream.columns")  # in a typical batch element
WIDTH = Term("stream.width")  # of all the accumulators
QUERY_BYTES = Term("stream.query_bytes")  # of shared memory, for one row
KEY_BYTES = Term("stream.key_bytes")  # for one column with its value
STAGED_BYTES = Term("stream.staged_bytes")  # the same, for a dot that converts them on their way from there
ALLOWS_TMA = Term("stream.allows_tma")
WORKS = Term("stream.works")  # tiles of rows, times their splits
REDO_LAUNCH = Term("stream.redo_launch", ValueType.BOOL)  # whether a second launch redoes the tiles that have a NaN
DECODES = Term("stream.decodes")
TILES = (16, 32, 64, 128, 256)
SPLITS = (*range(1, 16), *range(16, 32, 2), *range(32, 64, 4), *range(64, 129, 8))  # four significant bits

_MOST_KEY_FEATURES, _MOST_VALUE_FEATURES = 1024, 512
_MOST_MERGED = 16384  # partial results in a tile
PREPASS_TILE = 2048  # columns of a mask that are searched at once for the loop's bounds
_BLOCK_MASK_TILES = 64  # that are tested at once, one for each bit of an integer


def tile_count(stream: Stream, block: Formula, may_decode: bool = False) -> Formula:
    """The tiles of rows for each element of `unsegmented_batch`."""
    if stream.segments is None:
        return num_tiles(stream.most_rows, block)
    return where(DECODES & may_decode, stream.segments.total, stream.most_rows // block + stream.segments.batch.hi)


def when_decoding(stream: Stream, block: Formula) -> Formula:
    """With no more tokens than segments, each token gets a tile. Its rows then share a mask, and nothing is redone."""
    segments, rows = stream.segments, stream.rows_per_step
    if segments is None or stream.may_leak is FALSE or stream.has_holes or stream.rows_alike is not rows:
        return FALSE
    return (segments.total <= segments.count) & (rows > 0) & (rows <= block)


def unsegmented_batch(stream: Stream) -> list[Index]:
    return [index for index in stream.batch if stream.segments is None or index is not stream.segments.batch]


def batch_count(stream: Stream) -> Formula:
    return build.product(num_tiles(build.length(index), 1) for index in unsegmented_batch(stream))


def _segment_count(stream: Stream) -> Formula:
    return ONE if stream.segments is None else stream.segments.count


def element_count(stream: Stream) -> Formula:
    return batch_count(stream) * _segment_count(stream)


def busy_programs(stream: Stream, rows: Formula) -> Formula:
    """About how many programs have rows, before split-KV."""
    return maximum(element_count(stream) * num_tiles(ROWS, rows), 1)


def row_knob(stream: Stream) -> Knob:
    return knob_for("tile", stream.rows.indices[0].name.removesuffix("_member") if stream.rows.indices else "row")


def column_knob(stream: Stream) -> Knob:
    return knob_for("tile", stream.column.name)


def group_knob(stream: Stream, default: Operand) -> tuple[KnobRange, Formula]:
    """How many batch elements run side by side, longest rows first, and which values differ from a smaller one."""
    knob = KnobRange(config.group, (1, 8, 64, 512), where(batch_count(stream) > 1, default, 1))
    return knob, equal(config.group, 1) | (config.group < 8 * batch_count(stream))


def split_knob(split: Knob, busy: Formula, most: Formula, waves: tuple[int, ...], least: Formula = ONE) -> KnobRange:
    """Splits that give each SM so many programs, with none left over for another wave."""
    wanted = (minimum(each * gpu.sms // busy, most) for each in waves)
    counts = [maximum(_rounded_down(each), least) for each in wanted]
    return KnobRange(split, SPLITS, counts[0], alternatives=tuple(counts[1:]))


def _rounded_down(split: Formula) -> Formula:
    """To one of `SPLITS`. The nearest may be above it, and spill into another wave."""
    unit = formula.fit(SPLITS[-1], split // 8)
    return split // unit * unit


def empty_knob(stream: Stream) -> list[KnobRange]:
    return [KnobRange(config.empty, ("skip", "compute"), Const("compute"))] if stream.may_skip else []


def uses_tma(tma_loads: dict[Expr, TmaLoad]) -> Formula:
    return equal(config.loads, "tma") if tma_loads else FALSE


def loads_knob(tma_loads: dict[Expr, TmaLoad], rows: Formula) -> tuple[list[KnobRange], Formula]:
    """The knob, if TMA can load the operands, and what makes a setting legal. A few rows gain nothing by TMA."""
    knob = KnobRange(config.loads, ("pointers", "tma"), where(ALLOWS_TMA & (rows >= 64), "tma", "pointers"))
    return ([knob], equal(config.loads, "pointers") | ALLOWS_TMA) if tma_loads else ([], TRUE)


def tile_sizes(stream: Stream, rows: Formula, with_rest: bool) -> Tiles:
    tiles = {stream.row: rows, stream.rows.each: rows} | dict.fromkeys((stream.column, stream.key), column_knob(stream))
    for index in (*stream.features, *stream.held):
        tiles[index] = maximum(formula.next_power_of_2(build.length(index)), 16)
    if stream.spans.prepass is not None:
        tiles[stream.spans.prepass.index] = Const(PREPASS_TILE)
    if (blocks := stream.spans.blocks) is not None:
        tiles[blocks.row] = minimum(formula.next_power_of_2(cdiv(rows - 1, row_run(stream, rows)) + 1), rows)
        tiles[blocks.column] = Const(_BLOCK_MASK_TILES)
    for dot in stream.dots:
        length = build.length(dot.main.feature)
        least = maximum(32 // type_bytes(element_in_attention(dot.main.query)), 16)  # a dot takes 32 bytes at a time
        main = formula.host_call("main_tile", length, least) if with_rest else formula.next_power_of_2(length)
        tiles[dot.main.feature] = main
        tiles[dot.rest.feature] = formula.host_call("rest_tile", length, least) if with_rest else ZERO
    return tiles


def row_run(stream: Stream, rows: Formula) -> Formula:
    """How many consecutive rows of a tile a block-sparse mask treats alike."""
    assert stream.spans.blocks is not None
    return maximum(minimum(stream.spans.blocks.height * stream.rows_per_step, rows), 1)


def tiles_fit_blocks(stream: Stream, rows: Formula) -> Formula:
    """When each tile lies in one block of a mask, so that a tile which is visited needs no mask for that."""
    blocks, (first, *others) = stream.spans.blocks, stream.spans.looped
    if blocks is None or not blocks.is_all or blocks.height is ZERO or others:
        return FALSE
    if first.lo is not ZERO or stream.rows.indices[0].lo is not ZERO or not blocks.length.is_static:
        return FALSE
    return equal(blocks.height * stream.rows_per_step % rows, 0) & equal(blocks.length % column_knob(stream), 0)


def shared_keys(stream: Stream, tiles: Tiles) -> dict[Expr, tuple[Expr, Formula]]:
    """The values that are a key's first features, as in MLA, each with that key and when their tiles are the same."""
    found = {}
    for product, dot in ((product, dot) for each in stream.passes for product in each.products for dot in each.dots):
        feature, other = product.feature, dot.main.feature
        assert feature is not None and product.value is not None
        if feature.lo is other.lo and substitute(product.value, {feature: other}) is dot.main.key:
            is_filled_alike = equal(build.length(feature), minimum(build.length(other), tiles[other]))
            found[product.value] = dot.main.key, equal(tiles[feature], tiles[other]) & is_filled_alike
    return found


def likely_shape(stream: Stream) -> dict[Term, Formula]:
    rows = cdiv(stream.most_rows, maximum(_segment_count(stream), 1))
    return {ROWS: maximum(rows, 1), COLUMNS: stream.likely_columns, HEAD_MULTIPLE: head_multiple(stream)}


def terms(stream: Stream, tiles: Tiles, tma_loads: dict[Expr, TmaLoad], with_rest: bool) -> dict[Term, Formula]:
    pieces = stream.feature_tiles(with_rest)
    partners = {each.query: each.key for each in pieces} | {each.key: each.query for each in pieces}

    def element_bytes(node: Expr) -> Formula:
        """An f32 that is split for the tensor cores takes twice its size. 8 bits are widened, unless they meet 8."""
        size = type_bytes(element_in_attention(node))
        other = type_bytes(element_in_attention(partners[node])) if node in partners else Const(2)
        return where(equal(size, 4), 8, where(equal(size, 1) & equal(other, 1), 1, 2))

    def row_bytes(operands: dict[Expr, Index]) -> Formula:
        return build.total(tiles[feature] * element_bytes(node) for node, feature in operands.items())

    streamed, shared = stream.keys_and_values(with_rest), shared_keys(stream, tiles) if with_rest else {}
    saved = build.total(where(is_same, row_bytes({node: streamed[node]}), 0) for node, (_, is_same) in shared.items())
    widths = [tiles[each.feature] for each in stream.products if each.feature]
    return {
        **likely_shape(stream),
        WIDTH: build.total(widths) if widths else Const(16),
        QUERY_BYTES: row_bytes({piece.query: piece.feature for piece in pieces}),
        KEY_BYTES: row_bytes(streamed) - saved,
        **({ALLOWS_TMA: gpu.tma & build.all_of(each.legal for each in tma_loads.values())} if tma_loads else {}),
    }


def fits_in_a_tile(stream: Stream) -> Formula:
    keys = formula.largest(map(build.length, (*(dot.main.feature for dot in stream.dots), *stream.held)))
    values = formula.largest(map(build.length, stream.features))
    # The gradient of wide keys' queries has values that are as wide, for which only some shared memories have room.
    sizes = (type_bytes(element_in_attention(each)) for each in stream.keys_and_values(with_rest=False))
    is_roomy = (gpu.shared_bytes > 200000) & (formula.largest(sizes) <= 2) & (len(stream.products) == 1)
    most_values = where(is_roomy, _MOST_KEY_FEATURES, _MOST_VALUE_FEATURES)
    return (keys <= _MOST_KEY_FEATURES) & (values <= most_values) & stream.assumptions


def launch_of(body: PortableStream | GluonStream, tiles: Tiles, warps: Formula, programs: Formula) -> Launch:
    stream = body.stream
    spans, prepass = stream.spans, stream.spans.prepass
    derived: list[Expr] = [stream.row, stream.rows.each, stream.column, stream.key, stream.mask, stream.live]
    derived += [stream.within_bounds] if spans.blocks else []
    derived += [bound for span in (*spans.looped, *spans.inner) for bound in (span.lo, span.hi)]
    derived += [prepass.some_row_may_see, prepass.every_row_sees, prepass.index] if prepass else []
    derived += [spans.blocks.condition, spans.blocks.row, spans.blocks.column] if spans.blocks else []
    derived += [part for piece in stream.feature_tiles(with_rest=True) for part in (piece.query, piece.key)]
    for weights in stream.weights:
        derived += [weights.rest, weights.scale]
        derived += [part for each in weights.sums for part in (each.value, each.scale, each.kept) if part]
    equations = () if isinstance(body, PortableStream) and body.is_deep else stream.equations
    equations += stream.split_kv.stores if stream.split_kv and isinstance(body, PortableStream | LatentStream) else ()
    dimensions = dict.fromkeys(tiles, 1) | {stream.row: 0, stream.key: 0} | stream.held
    dimensions |= {spans.blocks.row: 0} if spans.blocks else {}
    fusion = Fusion("", equations, stream.batch, frozenset(dimensions), tuple(derived))
    return Launch(fusion, Tiling(dimensions), tiles, warps, body=body, programs=programs)


def merge_by_rows(merge: Launch, split: Formula) -> Launch:
    """A merge is all latency, so each row has a program, and one warp if that can hold it."""
    # Each tile of parts is a compile, so there are only three as the keys grow.
    parts, grid = where(split <= 8, 8, where(split <= 32, 32, SPLITS[-1])), merge.fusion.grid
    tiles = {index: parts if is_part(index) else tile for index, tile in merge.tiles.items()}
    for index in (index for index in tiles if not is_part(index)):
        if index in merge.tiling.contiguous and index in grid:
            tiles[index] = formula.fit(build.length(index), minimum(config.merge, _MOST_MERGED // parts))
        else:
            tiles[index] = Const(1 if index in grid else 128)
    across = build.product(tiles[index] for index in grid if index in tiles)
    return with_estimate(replace(merge, tiles=tiles, warps=formula.fit(8, parts * across // 1024)))

"""What the stream variants share: their grid, their tiles' sizes, and the terms that their knobs are judged by."""

from __future__ import annotations

from dataclasses import replace

from kdsl.analysis.operands import element_of, type_bytes
from kdsl.schedules.formulas import extent, formula, knob_name, largest, operand, times
from kdsl.schedules.plan import Formula, Fusion, KnobRange, Launch, Tiling, is_part
from kdsl.schedules.stream.body import HopperStream, PortableStream, Stream, TmaLoad
from kdsl.schedules.stream.tma import streamed_operands
from kdsl.semantics.expr import FALSE, ZERO, Expr, Index, substitute

Tiles = dict[Index, Formula]

ROWS, COLUMNS = "stream.rows", "stream.columns"  # in a typical batch element
WIDTH = "stream.width"  # of all the accumulators
QUERY_BYTES, KEY_BYTES = "stream.query_bytes", "stream.key_bytes"  # for one row, and for one column with its value

WORKS = "stream.works"  # tiles of rows, with their parts
REDO_LAUNCH = "stream.redo_launch"  # whether a second launch redoes the tiles whose sums have a NaN
DECODES = "stream.decodes"
TILES = (16, 32, 64, 128, 256)
SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128)
THREADS = "config.warps * gpu.warp_size"

_MOST_KEY_FEATURES, _MOST_VALUE_FEATURES = 1024, 512
_SCANNED_AT_ONCE = 2048
_LISTED_AT_ONCE = 64  # tiles, one for each bit of an integer


def tile_count(stream: Stream, block: Formula, may_decode: bool = False) -> Formula:
    """Of rows, for each element of `unsegmented_batch`."""
    if stream.segments is None:
        return f"tiles({formula(stream.most_rows)}, {block})"
    count = f"{operand(stream.most_rows)} // {block} + {formula(stream.segments.batch.hi)}"
    return f"({operand(stream.segments.total)} if {DECODES} else {count})" if may_decode else f"({count})"


def when_decoding(stream: Stream, block: Formula) -> Formula | None:
    """With no more tokens than segments, each token gets a tile. Its rows then share a mask, and nothing is redone."""
    segments, rows = stream.segments, operand(stream.rows_per_step)
    if (
        segments is None
        or stream.may_leak is FALSE
        or stream.has_holes
        or stream.rows_alike is not stream.rows_per_step
    ):
        return None
    return f"{operand(segments.total)} <= {operand(segments.count)} and 0 < {rows} and {rows} <= {block}"


def unsegmented_batch(stream: Stream) -> list[Index]:
    return [index for index in stream.batch if stream.segments is None or index is not stream.segments.batch]


def batch_count(stream: Stream) -> Formula:
    return times(f"tiles({extent(index)}, 1)" for index in unsegmented_batch(stream))


def _segment_count(stream: Stream) -> Formula:
    return "1" if stream.segments is None else operand(stream.segments.count)


def row_knob(stream: Stream) -> str:
    name = stream.rows.indices[0].name.removesuffix("_member") if stream.rows.indices else "row"
    return knob_name(f"tile.{name}")


def typical_rows(stream: Stream) -> Formula:
    return f"max(cdiv({formula(stream.most_rows)}, max({_segment_count(stream)}, 1)), 1)"


def busy_programs(stream: Stream, rows: Formula) -> Formula:
    """About how many have rows, before the keys are split."""
    return f"max({times((batch_count(stream), f'tiles({ROWS}, {rows})', _segment_count(stream)))}, 1)"


def column_knob(stream: Stream) -> str:
    return knob_name(f"tile.{stream.column.name}")


def group_knob(stream: Stream, default: int) -> tuple[KnobRange, Formula]:
    """How many batch elements run side by side, longest rows first, and which settings differ from the last."""
    knob = KnobRange("group", (1, 8, 64, 512), f"{default} if {batch_count(stream)} > 1 else 1")
    return knob, f"config.group == 1 or config.group < 8 * {batch_count(stream)}"


def empty_knob(stream: Stream) -> list[KnobRange]:
    return [KnobRange("empty", ("skip", "compute"), "'compute'")] if stream.may_skip else []


def loads_knob(copies: dict[Expr, TmaLoad]) -> tuple[list[KnobRange], list[Formula]]:
    """With what makes a setting legal."""
    if not copies:
        return [], []
    knob = KnobRange("loads", ("pointers", "tma"), "'tma' if stream.allows_tma else 'pointers'")
    return [knob], ["config.loads == 'pointers' or stream.allows_tma"]


def tile_sizes(stream: Stream, rows: Formula, with_rest: bool) -> Tiles:
    tiles = {stream.row: rows, stream.rows.each: rows} | dict.fromkeys((stream.column, stream.key), column_knob(stream))
    tiles |= {index: f"max(next_power_of_2({extent(index)}), 16)" for index in (*stream.features, *stream.held)}
    if stream.spans.prepass is not None:
        tiles[stream.spans.prepass.index] = str(_SCANNED_AT_ONCE)
    if (blocks := stream.spans.blocks) is not None:
        tiles[blocks.row] = f"min(next_power_of_2(cdiv({rows} - 1, {row_run(stream, rows)}) + 1), {rows})"
        tiles[blocks.column] = str(_LISTED_AT_ONCE)
    for dot in stream.dots:
        length, size = extent(dot.main.feature), type_bytes(element_of(dot.main.query))
        least = "16" if size in ("2", "4") else f"max(32 // {size}, 16)"  # a dot takes 32 bytes at a time
        tiles[dot.main.feature] = f"main_tile({length}, {least})" if with_rest else f"next_power_of_2({length})"
        tiles[dot.rest.feature] = f"rest_tile({length}, {least})" if with_rest else "0"
    return tiles


def row_run(stream: Stream, rows: Formula) -> Formula:
    """How many of a tile's rows in a row a mask by blocks treats alike."""
    assert stream.spans.blocks is not None
    return f"max(min({operand(stream.spans.blocks.height)} * {operand(stream.rows_per_step)}, {rows}), 1)"


def tiles_fit_blocks(stream: Stream, rows: Formula) -> Formula:
    """When each tile lies in one block of a mask, so that a tile which is visited needs no mask for that."""
    blocks, (first, *others) = stream.spans.blocks, stream.spans.looped
    if blocks is None or not blocks.is_all or blocks.height is ZERO or others:
        return "False"
    if first.lo is not ZERO or stream.rows.indices[0].lo is not ZERO or not blocks.length.is_static:
        return "False"
    height = f"{operand(blocks.height)} * {operand(stream.rows_per_step)}"
    return f"{height} % {rows} == 0 and {operand(blocks.length)} % {column_knob(stream)} == 0"


def shared_keys(stream: Stream, tiles: Tiles) -> dict[Expr, tuple[Expr, Formula]]:
    """The values that are a key's first features, each with that key and when their tiles are the same."""
    found = {}
    for product, dot in ((product, dot) for each in stream.passes for product in each.products for dot in each.dots):
        feature, other = product.feature, dot.main.feature
        assert feature is not None and product.value is not None
        if feature.lo is other.lo and substitute(product.value, {feature: other}) is dot.main.key:
            is_filled_alike = f"{extent(feature)} == min({extent(other)}, {tiles[other]})"
            found[product.value] = dot.main.key, f"{tiles[feature]} == {tiles[other]} and {is_filled_alike}"
    return found


def terms(stream: Stream, tiles: Tiles, copies: dict[Expr, TmaLoad], with_rest: bool) -> dict[str, Formula]:
    def row_bytes(operands: dict[Expr, Index]) -> Formula:
        return " + ".join(f"{tiles[feature]} * {_shared_bytes(node)}" for node, feature in operands.items())

    pieces = [piece for dot in stream.dots for piece in (dot.main, dot.rest)[: 1 + with_rest]]
    streamed = streamed_operands(stream, with_rest)
    shared = shared_keys(stream, tiles) if with_rest else {}
    saved = "".join(f" - ({row_bytes({node: streamed[node]})} if {same} else 0)" for node, (_, same) in shared.items())
    found = {
        ROWS: typical_rows(stream),
        COLUMNS: stream.likely_columns,
        WIDTH: " + ".join(tiles[each.feature] for each in stream.products if each.feature) or "16",
        QUERY_BYTES: row_bytes({piece.query: piece.feature for piece in pieces}),
        KEY_BYTES: row_bytes(streamed) + saved,
    }
    legal = dict.fromkeys(copy.legal for copy in copies.values())
    return found | ({"stream.allows_tma": " and ".join(("gpu.tma", *legal))} if copies else {})


def _shared_bytes(node: Expr) -> Formula:
    """Of an element in shared memory, where an f32 that is split for the tensor cores takes twice its size."""
    size = type_bytes(element_of(node))
    return {"1": "2", "2": "2", "4": "8"}.get(size, f"(8 if {size} == 4 else 2)")


def fits_in_a_tile(stream: Stream) -> Formula:
    keys = largest(extent(index) for index in (*(dot.main.feature for dot in stream.dots), *stream.held))
    conditions = [f"{keys} <= {_MOST_KEY_FEATURES}"]
    conditions += [f"{largest(map(extent, stream.features))} <= {_MOST_VALUE_FEATURES}"] if stream.features else []
    return " and ".join(conditions + assumptions(stream))


def assumptions(stream: Stream) -> list[Formula]:
    return [f"{operand(each)} > 0" for each in dict.fromkeys(stream.positive)]


def launch_of(body: PortableStream | HopperStream, tiles: Tiles, warps: Formula, programs: Formula) -> Launch:
    stream = body.stream
    spans, scan = stream.spans, stream.spans.prepass
    derived: list[Expr] = [stream.row, stream.rows.each, stream.column, stream.key, stream.mask, stream.live]
    derived += [stream.within_bounds] if spans.blocks else []
    derived += [bound for span in (*spans.looped, *spans.inner) for bound in (span.lo, span.hi)]
    derived += [scan.some_row_may_see, scan.every_row_sees, scan.index] if scan else []
    derived += [spans.blocks.condition, spans.blocks.row, spans.blocks.column] if spans.blocks else []
    derived += [part for dot in stream.dots for piece in (dot.main, dot.rest) for part in (piece.query, piece.key)]
    for weights in (weights for each in stream.passes for weights in each.weights):
        derived += [
            weights.rest,
            weights.scale,
            *(part for each in weights.sums for part in (each.value, each.scale) if part),
        ]
    equations = () if isinstance(body, PortableStream) and body.is_deep else stream.equations
    equations += stream.split_kv.stores if stream.split_kv and isinstance(body, PortableStream) else ()
    dimensions = dict.fromkeys(tiles, 1) | {stream.row: 0, stream.key: 0} | stream.held
    dimensions |= {spans.blocks.row: 0} if spans.blocks else {}
    fusion = Fusion("", equations, stream.batch, frozenset(dimensions), tuple(derived))
    return Launch(fusion, Tiling(dimensions, (), frozenset()), tiles, warps, frozenset(), body=body, programs=programs)


def by_rows(merge: Launch, split: Formula) -> Launch:
    """A merge is all latency, so each row has a program, and one warp if that can hold it."""
    tiles = dict(merge.tiles)
    for index in (index for index in tiles if not is_part(index)):
        is_across = index in merge.tiling.contiguous and index in merge.fusion.grid
        tiles[index] = (
            f"fit({extent(index)}, config.merge)" if is_across else "1" if index in merge.fusion.grid else "128"
        )
    across = times(tiles[index] for index in merge.fusion.grid if index in tiles)
    return replace(merge, tiles=tiles, warps=f"fit(8, {split} * {across} // 1024)")

"""How long a stream's launches take.

A step through the keys needs the tensor cores, the other lanes and loads from L2. One program does the first two in
turn, so an SM is busy only if several share it. The keys and values must also come from memory once.
"""

from dataclasses import dataclass

from kdsl.analysis.operands import element_in_attention
from kdsl.cost.model import Estimate, Limit, fitted, in_microseconds, overlapped, rate
from kdsl.schedules.nest.traffic import if_present
from kdsl.schedules.plan import THREADS
from kdsl.schedules.stream import geometry
from kdsl.schedules.stream.body import HopperStream, Stream
from kdsl.schedules.stream.geometry import COLUMNS, KEY_BYTES, QUERY_BYTES, ROWS, WIDTH, Tiles
from kdsl.schedules.stream.work import Traffic, columns_seen, instructions_for, traffic
from kdsl.semantics import build
from kdsl.semantics.expr import ONE, TRUE, ZERO, Const, Expr, Index
from kdsl.semantics.formula import Formula, cdiv, config, equal, gpu, maximum, minimum, type_bytes, where

_SCHEDULERS = 4  # of an SM, each with a quarter of its lanes and tensor cores
_MOST_REGISTERS = 255
_SPARE_REGISTERS = 40  # of a thread, for addresses, bounds and each row's statistics
_SPLIT_F32 = 6  # an f32 dot is three of tf32, at half the rate

_MMA = "its dots keep the tensor cores busy, padding and masked scores included"
_MEMORY = "it reads its keys and values from memory"
_L2 = "each tile of rows loads the keys and values again"
_LATENCY = "too few programs share an SM to hide the latency of each step"


@dataclass(frozen=True)
class _Grid:
    """The tiles of rows, and their steps through the keys."""

    programs: Formula
    steps: Formula  # of an average program
    longest: Formula
    is_uneven: Formula

    def turns(self, at_once: Formula | int) -> Formula:
        """How many programs in turn take each of an SM's places. Uneven ones fill the gaps that the others leave."""
        places = at_once * gpu.sms
        return where(self.is_uneven, maximum(self.programs / places, 1.0), cdiv(self.programs, places))


def _grid(stream: Stream, rows: Formula, split: Formula = ONE) -> _Grid:
    (seen, most), columns = columns_seen(stream), geometry.column_knob(stream)
    # The tile's later rows see further than its first, and in a sliding window they also start later.
    height = minimum(rows, ROWS) // maximum(stream.rows_per_step, 1)
    slide = where(most < COLUMNS, height, 0)
    longest = cdiv(minimum(most + slide, COLUMNS), columns)
    is_uneven = (seen + columns < most) | (stream.segments is not None and stream.rows_per_step < ROWS)
    steps = minimum((seen + (maximum(height, columns) + slide) / 2) / columns, longest)
    if stream.spans.prepass or stream.spans.blocks:
        steps, is_uneven = maximum(steps * fitted.stream_density, 1.0), TRUE
    longest = cdiv(longest, split)
    return _Grid(
        geometry.busy_programs(stream, rows) * split, where(is_uneven, steps / split, longest), longest, is_uneven
    )


def _terms_of(operands: dict[Expr, Index], tiles: Tiles) -> Formula:
    """The 16-bit terms that the tensor cores spend on one row by one column."""
    sizes = ((tiles[feature], type_bytes(element_in_attention(node))) for node, feature in operands.items())
    return build.total(lanes * where(equal(size, 4), _SPLIT_F32, 1) for lanes, size in sizes)


def _mma_cycles(stream: Stream, tiles: Tiles, rows: Formula, with_rest: bool) -> Formula:
    """Of one step. Under 64 columns, the queries' way from shared memory is what takes the time."""
    columns = geometry.column_knob(stream)
    keys = _terms_of({piece.key: piece.feature for piece in stream.feature_tiles(with_rest)}, tiles)
    values = _terms_of({each.value: each.feature for each in stream.products if each.value and each.feature}, tiles)
    return 2 * rows * (maximum(columns, 32 + columns // 2) * keys + columns * values) / rate.mma


def _score_instructions(stream: Stream, grid: _Grid) -> Formula:
    """For one score: its own arithmetic, its weight's, and the mask's in the steps that need one."""
    tile, done = (stream.row, stream.column), [dot.node for dot in stream.dots]
    softmaxes = sum(each.row_max is not None for each in stream.weights)
    is_always_masked = stream.spans.has_left_overs and not stream.spans.prepass and not stream.spans.certain
    masked = 1.0 if is_always_masked else 1 / maximum(grid.steps, 1.0)
    own = instructions_for(tile, *stream.scores, done=done) * fitted.stream_score
    mask = (instructions_for(tile, stream.mask) + 1) * fitted.stream_mask * masked
    return own + mask + len(stream.weights) + softmaxes * fitted.stream_softmax


def _key_traffic(stream: Stream, tiles: Tiles, with_rest: bool) -> Traffic:
    """A value that is a key's first features is loaded once."""
    shared = geometry.shared_keys(stream, tiles) if with_rest else {}
    operands = {node: feature for node, feature in stream.keys_and_values(with_rest).items() if node not in shared}
    return traffic(operands, stream.key, tiles)


def _query_traffic(stream: Stream, tiles: Tiles, with_rest: bool) -> Traffic:
    return traffic({piece.query: piece.feature for piece in stream.feature_tiles(with_rest)}, stream.row, tiles)


def _score_bytes(stream: Stream) -> Formula:
    """What a bias or a mask has for each score."""
    loads = stream.whole_tiles(*stream.scores, stream.mask)
    return build.total(if_present(each.tensor, type_bytes(each.tensor.element)) for each in loads)


def _l2_cycles(size: Formula) -> Formula:
    """For one SM to load so many bytes."""
    return size * fitted.stream_l2 * gpu.sms * rate.clock / rate.l2


def _from_memory(stream: Stream, queries: Traffic, keys: Traffic, split: Formula = ONE) -> Formula:
    """Microseconds for what each batch element reads and writes once. Partial results are f32."""
    results = WIDTH * where(split > 1, 4 * split, 2)
    size = ROWS * (queries.bytes + results) + minimum(columns_seen(stream)[1] + ROWS, COLUMNS) * keys.bytes
    return geometry.element_count(stream) * size * fitted.stream_memory / rate.memory


def _estimate(stream: Stream, fixed: Formula, shared: list[Limit], others: list[Limit]) -> Estimate:
    """The limits in `shared` are for one resource, and so add up."""
    times = (build.total(each.microseconds for each in shared), *(each.microseconds for each in others))
    return Estimate(in_microseconds(fixed) + overlapped(*times), (*shared, *others))


def _first_operand(stream: Stream) -> Expr:
    return stream.dots[0].node


def portable_estimate(stream: Stream, tiles: Tiles, split: Formula, by_tma: Formula) -> Estimate:
    rows, columns = tiles[stream.row], tiles[stream.column]
    grid, queries, keys = (
        _grid(stream, rows, split),
        _query_traffic(stream, tiles, True),
        _key_traffic(stream, tiles, True),
    )
    is_wgmma = (gpu.capability >= 90) & (rows >= 16 * config.warps) & (config.warps >= 4)

    # A thread's registers. Without wgmma the queries stay there too, in every warp that shares their rows.
    sharing = maximum(16 * config.warps // rows, 1)
    words = rows * (WIDTH + columns * 3 // 2 + where(is_wgmma, 0, QUERY_BYTES * sharing // 4))
    words += columns * (keys.held * 2 + where(by_tma, 0, KEY_BYTES // 8))
    needed, allowed = words // THREADS + _SPARE_REGISTERS, minimum(config.registers, rate.registers // THREADS)
    spilled = maximum(needed - allowed, 0) * THREADS

    # Triton keeps a stage less for mma.sync, whose operands leave shared memory before the next are loaded.
    buffers = maximum(config.stages - where(is_wgmma, 0, 1), 1)
    shared_bytes = rows * QUERY_BYTES + buffers * columns * (KEY_BYTES + rows * _score_bytes(stream)) + 1024
    by_registers = rate.registers // (THREADS * minimum(needed, allowed))
    room = minimum((gpu.shared_bytes + 1024) // shared_bytes, by_registers, rate.threads // THREADS)
    at_once = maximum(minimum(room, cdiv(grid.programs, gpu.sms)), 1)

    # One step, in cycles of a whole SM.
    mma = _mma_cycles(stream, tiles, rows, True) * where(is_wgmma, fitted.stream_wgmma, fitted.stream_mma_sync)
    loaded = columns * (keys.bytes + rows * _score_bytes(stream))
    plain = rows * (columns * _score_instructions(stream, grid) + WIDTH) + THREADS * fitted.stream_step
    plain += where(by_tma, 0.0, loaded * fitted.stream_pointers)
    lanes = {
        "working out its scores and weights takes many instructions": plain,
        "its keys or values are loaded one element at a time": columns * keys.narrow_loads * fitted.stream_narrow,
        "its keys or values are worked out again for each tile of rows": columns * keys.instructions,
        "its tiles spill registers": spilled * fitted.stream_spill,
    }
    busy = mma + build.total(lanes.values()) / rate.lanes
    in_flight = where(keys.held > 0, 1, maximum(config.stages - 1, 1))
    alone = overlapped(
        busy * _SCHEDULERS / minimum(config.warps, _SCHEDULERS) * fitted.stream_alone + fitted.stream_step_latency,
        fitted.stream_load_latency / in_flight + _l2_cycles(loaded) * fitted.stream_load_alone,
    )

    start = rows * (queries.narrow_loads * fitted.stream_narrow + queries.instructions + WIDTH * fitted.stream_store)
    ends = fitted.stream_program + start / rate.lanes + _search_cycles(stream)
    in_turn = maximum(grid.turns(at_once) * (ends + grid.steps * alone), ends + grid.longest * alone)
    steps = grid.turns(1) * grid.steps
    node = _first_operand(stream)
    return _estimate(
        stream,
        fitted.stream_launch,
        [
            Limit(_MMA, in_microseconds(steps * mma * fitted.stream_mma_share), node),
            *(Limit(cause, in_microseconds(steps * each / rate.lanes), node) for cause, each in lanes.items()),
        ],
        [
            Limit(_LATENCY, in_microseconds(in_turn), node),
            Limit(_L2, in_microseconds(steps * _l2_cycles(loaded)), node),
            Limit(_MEMORY, _from_memory(stream, queries, keys, split), node),
        ],
    )


def _search_cycles(stream: Stream) -> Formula:
    """What a program spends on finding its segment, and on the prepass over a mask."""
    loads = ZERO if stream.segments is None else Const(3)
    loads += cdiv(COLUMNS, 2048) if stream.spans.prepass or stream.spans.blocks else ZERO
    return loads * fitted.stream_search


def redo_estimate() -> Estimate:
    """It seldom finds a flag."""
    return Estimate(in_microseconds(fitted.stream_launch / 2), ())


def hopper_estimate(body: HopperStream, tiles: Tiles, by_tma: Formula) -> Estimate:
    """Each consumer's softmax runs beside the others' wgmmas."""
    stream = body.stream
    rows, columns = tiles[stream.rows.each], tiles[stream.column]
    tiles = tiles | {rest.feature: rest.start + rest.width for rest in (*body.keys, *body.values) if rest.is_rest}
    grid, queries, keys = _grid(stream, rows), _query_traffic(stream, tiles, False), _key_traffic(stream, tiles, False)
    mma = _mma_cycles(stream, tiles, rows, False)
    lanes = rows * (columns * _score_instructions(stream, grid) + WIDTH) / rate.lanes * fitted.stream_hopper_lanes
    consumer = (mma + lanes) * 64 / rows * fitted.stream_hopper_alone + fitted.stream_hopper_step
    loads = _l2_cycles(columns * keys.bytes) * where(by_tma, 1.0, fitted.stream_hopper_pointers)
    ends = fitted.stream_hopper_tile + rows * WIDTH * fitted.stream_hopper_store / rate.lanes
    steps = maximum(grid.turns(1) * grid.steps, grid.longest)
    node = _first_operand(stream)
    return _estimate(
        stream,
        fitted.stream_hopper_launch + grid.turns(1) * ends + _search_cycles(stream),
        [Limit(_MMA, in_microseconds(steps * mma * fitted.stream_hopper_wgmma), node)],
        [
            Limit("working out its scores and weights takes many instructions", in_microseconds(steps * lanes), node),
            Limit(_LATENCY, in_microseconds(steps * consumer), node),
            Limit(_L2, in_microseconds(steps * loads), node),
            Limit(_MEMORY, _from_memory(stream, queries, keys), node),
        ],
    )


def deep_estimate(stream: Stream, tiles: Tiles, split: Formula) -> Estimate:
    """A step is a GEMM's loop over K, which loads the rows' operand too, and then the reductions of its tile."""
    rows, columns, depth = tiles[stream.row], tiles[stream.column], tiles[stream.dots[0].main.feature]
    whole = tiles | {dot.main.feature: cdiv(build.length(dot.main.feature), depth) * depth for dot in stream.dots}
    grid, queries, keys = (
        _grid(stream, rows, split),
        _query_traffic(stream, whole, False),
        _key_traffic(stream, whole, False),
    )
    is_wgmma = (gpu.capability >= 90) & (rows >= 64) & (config.warps >= 4)
    mma = _mma_cycles(stream, whole, rows, False) * where(is_wgmma, fitted.stream_wgmma, fitted.stream_mma_sync)
    narrow = (rows * queries.narrow_loads + columns * keys.narrow_loads) * fitted.stream_narrow / rate.lanes
    computed = (rows * queries.instructions + columns * keys.instructions) / rate.lanes
    scores = rows * columns * _score_instructions(stream, grid) / rate.lanes + fitted.stream_program
    steps, node = grid.turns(1) * grid.steps, _first_operand(stream)
    loaded = _l2_cycles(rows * queries.bytes + columns * keys.bytes) * fitted.stream_deep_l2
    return _estimate(
        stream,
        fitted.stream_launch,
        [
            Limit(_MMA, in_microseconds(steps * mma), node),
            Limit("its operands are loaded one element at a time", in_microseconds(steps * narrow), node),
            Limit("its operands are worked out again for each tile", in_microseconds(steps * computed), node),
            Limit("its reductions take many instructions", in_microseconds(steps * scores), node),
        ],
        [
            Limit("each tile loads both operands again", in_microseconds(steps * loaded), node),
            Limit(_MEMORY, _from_memory(stream, queries, keys, split), node),
        ],
    )

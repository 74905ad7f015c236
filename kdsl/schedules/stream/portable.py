"""The portable stream variant: its launches, knobs and defaults."""

from dataclasses import replace

from kdsl.analysis.operands import element_in_attention, stored_operand
from kdsl.analysis.subscripts import steps_by_one
from kdsl.cost.model import rate
from kdsl.schedules.nest.knobs import OVERLAP_IS_LEGAL, with_merges
from kdsl.schedules.nest.traffic import if_present
from kdsl.schedules.plan import THREADS, KnobRange, Scratch, Variant
from kdsl.schedules.stream import geometry, work
from kdsl.schedules.stream.alignment import FEWEST_UNPACKED_TERMS, is_wide, quotient_in
from kdsl.schedules.stream.body import PortableStream, Stream, Sum
from kdsl.schedules.stream.estimates import portable_estimate, redo_estimate
from kdsl.schedules.stream.geometry import (
    COLUMNS,
    DECODES,
    KEY_BYTES,
    QUERY_BYTES,
    REDO_LAUNCH,
    ROWS,
    STAGED_BYTES,
    WIDTH,
    WORKS,
)
from kdsl.schedules.stream.tma import find_tma_loads
from kdsl.schedules.tma import stride_of
from kdsl.semantics import build, formula
from kdsl.semantics.dtypes import Element
from kdsl.semantics.expr import FALSE, ONE, Knob, Operand, Tensor, loads_in
from kdsl.semantics.formula import (
    Formula,
    cdiv,
    config,
    equal,
    fit,
    gpu,
    maximum,
    minimum,
    next_power_of_2,
    type_bytes,
    where,
)
from kdsl.transforms.rewriter import Rewriter

_MERGE_WIDTH, _MANY_ROWS = 128, 512
_MOST_HELD_BYTES, _LIGHT_BYTES = 65536, 32768
_BYTES = frozenset(("e4m3", "e5m2", "i8", "u8"))
_ALL_REGISTERS = 255
_IS_UNCAPPED = equal(config.registers, _ALL_REGISTERS)


def portable_variant(stream: Stream, rewriter: Rewriter) -> Variant:
    rows, columns, parts = geometry.row_knob(stream), geometry.column_knob(stream), stream.split_kv
    tiles = geometry.tile_sizes(stream, rows, with_rest=True)
    if stream.spans.prepass is not None:  # each of its lanes takes three registers
        tiles[stream.spans.prepass.index] = minimum(tiles[stream.spans.prepass.index], 16 * THREADS)
    by_tma = find_tma_loads(stream, tiles, with_rest=True)
    split, busy = ONE if parts is None else parts.index.hi, geometry.busy_programs(stream, rows)
    may_decode = (decodes := geometry.when_decoding(stream, rows)) is not FALSE
    programs = geometry.tile_count(stream, rows, may_decode) * geometry.batch_count(stream) * split
    flags = None
    if stream.needs_exact_loop is not FALSE and stream.can_store_twice:
        name = rewriter.fresh_name("redo_flags")
        flags = Tensor(name, Element.fixed("i32"), (WORKS,), "scratch", condition=REDO_LAUNCH)
    by_pairs = _values_by_pairs(stream, tiles, geometry.uses_tma(by_tma))
    body = PortableStream(stream, by_tma, redo_flags=flags, may_decode=may_decode, by_pairs=by_pairs)
    options = (("maxnreg", where(config.registers < _ALL_REGISTERS, config.registers, formula.NONE)),)
    estimate = portable_estimate(body, tiles, split)
    main = replace(geometry.launch_of(body, tiles, config.warps, programs), options=options, estimate=estimate)
    (main, *merges), last_knobs = with_merges(main, parts.merges if parts else (), rewriter, _MERGE_WIDTH)
    # With no merge between them, the next call's few long programs would crowd onto the first SMs to have room.
    may_crowd = equal(split, 1) & (rows < 64) & (busy > gpu.sms)
    main = replace(main, overlap=where(may_crowd & equal(config.overlap, "late"), "late", main.overlap))
    group, distinct_groups = geometry.group_knob(stream, _usual_group(stream))
    loads, loads_are_legal = geometry.loads_knob(by_tma, rows)
    knobs = [*_tile_knobs(stream, rows, columns), group, *loads, *geometry.empty_knob(stream)]
    sensible = [*_sensible_tiles(stream, rows, columns), distinct_groups]
    if loads and stream.may_skip:
        sensible.append(equal(config.empty, "compute") | equal(config.loads, "pointers"))
    scratch = [Scratch(replace(each.target, condition=split > 1)) for each in parts.stores] if parts else []
    if isinstance(split, Knob):
        # A prompt that sees only itself gains little from a split, and each choice is a compile.
        is_long = COLUMNS * stream.rows_per_step >= 2 * ROWS
        knobs.append(geometry.split_knob(split, busy, where(is_long, cdiv(COLUMNS, columns), 1), (2, 0, 1, 4, 6, 8)))
        has_no_width = all(each.knob is not config.merge for each in last_knobs)
        sensible += [
            equal(split, 1) | ((split * busy <= 16 * gpu.sms) & (split * columns <= COLUMNS)),
            (split > 1) | (~equal(config.overlap, "within") & (equal(config.merge, _MERGE_WIDTH) | has_no_width)),
        ]
    terms, redo = geometry.terms(stream, tiles, by_tma, with_rest=True) | ({DECODES: decodes} if may_decode else {}), []
    loaded = work.operand_traffic(stream.keys_and_values(with_rest=True), stream.key, tiles).bytes
    terms[STAGED_BYTES] = where(build.any_of(by_pairs.values()), loaded, KEY_BYTES)
    if flags is not None:
        # The loop that redoes a tile takes every register, which only a grid of one wave can spare.
        is_large = (busy * split * config.warps > 8 * gpu.sms) & ~(DECODES & may_decode)
        terms |= {WORKS: programs, REDO_LAUNCH: stream.needs_exact_loop & is_large}
        scratch.append(Scratch(flags))
        body, fusion = PortableStream(stream, {}, redo_flags=flags, is_redo=True), replace(main.fusion, purpose="redo")
        redo_launch = replace(main, body=body, fusion=fusion, when=REDO_LAUNCH, options=(), estimate=redo_estimate())
        redo = [replace(redo_launch, programs=minimum(WORKS, gpu.sms))]
    return Variant(
        "stream",
        "each program takes a tile of rows through its keys",
        (main, *redo, *(replace(geometry.merge_by_rows(each, split), when=split > 1) for each in merges)),
        tuple(scratch),
        (*knobs, *last_knobs),
        {**terms, **work.terms(stream)},
        (
            rows * maximum(WIDTH, columns) <= 65536,
            columns >= _fewest_columns(stream),
            THREADS <= 1024,
            _IS_UNCAPPED | ((gpu.capability > 0) & (config.registers * THREADS <= 65536)),
            OVERLAP_IS_LEGAL,
            loads_are_legal,
        ),
        tuple(sensible),
        applies=geometry.fits_in_a_tile(stream),
    )


def _usual_group(stream: Stream) -> Formula:
    """The last group's long tiles start late, and end last. So groups are as large as L2 has room for."""
    elements = minimum(geometry.element_count(stream), 64)
    size = elements * (COLUMNS * KEY_BYTES + ROWS * (QUERY_BYTES + 2 * WIDTH))
    return where(work.is_uneven(stream) & (geometry.batch_count(stream) > 8) & (size <= rate.l2_bytes), 64, 8)


def _values_by_pairs(stream: Stream, tiles: geometry.Tiles, by_tma: Formula) -> dict[Sum, Formula]:
    """Only `mma.sync` takes its right operand from registers. A value that is also a key is loaded as that."""
    found, shared = {}, geometry.shared_keys(stream, tiles)
    for each in stream.products:
        assert each.value is not None and each.feature is not None
        load = None if each.value in shared else stored_operand(each.value)
        if load is not None and not _BYTES.isdisjoint(load.tensor.element.choices):
            is_narrow = equal(type_bytes(load.tensor.element), 1) & is_wide(load, each.feature)
            suits = equal(each.feature.hi % 16, 0) & (tiles[each.feature] >= 32) & (tiles[stream.row] < 64)
            found[each] = (gpu.capability > 0) & is_narrow & suits & ~by_tma
    return found


def _fewest_columns(stream: Stream) -> int:
    """Weights that reach the tensor cores in 8 bits go 32 at a time, and so do values that are unpacked."""
    values = {each.value: each.feature for each in stream.products if each.value and each.feature}
    if any(each.is_integer and quotient_in(each, values[value]) for value in values for each in loads_in(value)):
        return FEWEST_UNPACKED_TERMS
    plain = (weights.rest for weights in stream.weights if weights.row_max is None)
    return 32 if any({"e4m3", "e5m2", "i8"}.intersection(element_in_attention(each).choices) for each in plain) else 16


def _tile_knobs(stream: Stream, rows: Knob, columns: Knob) -> list[KnobRange]:
    """Every candidate fits in shared memory. Each is a compile, so few are offered where a length may keep growing."""
    room = gpu.shared_bytes * 7 // 8 - rows * QUERY_BYTES
    column_bytes = KEY_BYTES + rows * work.score_traffic(stream).bytes
    busy = geometry.busy_programs(stream, rows)
    is_crowded = 4 * busy > gpu.sms

    def fitting(most: Operand) -> Formula:
        """The operands of fewer rows than a wgmma has pass through registers."""
        tile_bytes = where(rows < 64, minimum(room // 2, _MOST_HELD_BYTES), room // 2)
        return maximum(fit(most, tile_bytes // column_bytes), _fewest_columns(stream))

    usual = fitting(where((rows > 32) | is_crowded | (KEY_BYTES > 256), 64, 128))
    may_vary = (rows > 16) & is_crowded | (not stream.column.is_rectangular)
    # With wgmma a narrow tile pays only if it follows a mask more closely, or a short row.
    is_narrow = (work.MOST_SEEN < COLUMNS) | work.is_sparse(stream)
    may_narrow = (rows < 64) | (KEY_BYTES > 512) | (COLUMNS <= 32) | (is_narrow & (usual < COLUMNS))
    may_narrow |= stream.extra_dots > 0
    # After a prepass a tile may start at any column, so its mask is loaded as one with odd rows is.
    may_widen = may_vary & ~((rows >= 64) & (_has_odd_rows(stream) | (stream.spans.prepass is not None)))
    widths = where(may_vary & may_narrow, fitting(32), usual), where(may_widen, fitting(128), usual)

    two, three = (maximum(minimum(each, room // (columns * column_bytes)), 1) for each in (2, 3))
    # A program that has an SM to itself needs two tiles on their way.
    deepest = where((rows < 64) & (two > 1) & (busy <= gpu.sms), 1 + 2 * work.round_trips(stream), three)
    # A few rows wait on memory, which an occupancy of four programs hides.
    in_flight = work.steps_ahead(stream, config.stages) * columns * STAGED_BYTES
    is_few = gpu.capability & equal(rows, 16) & is_crowded & _loads_plain_rows(stream)
    is_light = is_few & (in_flight <= _LIGHT_BYTES) & equal(config.warps, 4)
    # Two warp groups would share the 64 rows of one wgmma, which costs more than filling one group's registers.
    warps = where(rows * (WIDTH + columns) > where(equal(rows, 64) & equal(gpu.capability, 90), 20480, 16384), 8, 4)
    # Programs of two warps reach that occupancy with no cap on their registers, but are too slow at conversions.
    may_halve = is_few & may_vary & equal(columns * KEY_BYTES, _LIGHT_BYTES) & equal(STAGED_BYTES, KEY_BYTES)
    stages = (where(may_vary & (columns > 32), two, three), deepest)
    cap = where(is_light, 128, _ALL_REGISTERS)
    # A mask or a bias makes each step wait, and takes the few registers that would cost an SM its third program.
    program_bytes = rows * QUERY_BYTES + columns * (KEY_BYTES + (config.stages - 1) * column_bytes)
    is_one_group = equal(rows, 64) & equal(THREADS, 128) & (gpu.capability > 0)
    fits_three = (column_bytes > KEY_BYTES) & is_one_group & (3 * program_bytes < gpu.shared_bytes)
    return [
        _row_knob(stream, rows),
        KnobRange(columns, geometry.TILES, usual, alternatives=widths),
        KnobRange(config.warps, (1, 2, 4, 8, 16), warps, alternatives=(where(may_halve, 2, warps),)),
        KnobRange(config.stages, (1, 2, 3, 4, 5), three, alternatives=stages),
        KnobRange(config.registers, (128, 168, _ALL_REGISTERS), cap, alternatives=(where(fits_three, 168, cap),)),
    ]


def _row_knob(stream: Stream, rows: Knob) -> KnobRange:
    most = minimum(32768 // WIDTH, gpu.shared_bytes // (3 * QUERY_BYTES))
    usual = fit(where(ROWS <= 16, 16, 64), most)
    is_short = (ROWS <= 32) & (geometry.element_count(stream) > gpu.sms)
    # With wgmma, 64 rows reach the full rate, unless wide heads leave room for only one program.
    is_tall = (ROWS >= _MANY_ROWS) & ((WIDTH > 128) | ~equal(gpu.capability, 90))
    # Wide results make a split's merge dear, so few rows fill the SMs better in short tiles.
    short = where((WIDTH > 256) & (geometry.element_count(stream) * ROWS <= 2 * gpu.sms), 16, 32)
    other = where(is_short | (WIDTH > 256), minimum(usual, short), where(is_tall, fit(128, most), usual))
    return KnobRange(rows, geometry.TILES, usual, alternatives=(other,))


def _has_odd_rows(stream: Stream) -> Formula:
    """A mask or a bias whose rows are not aligned is loaded an element at a time, and takes a register for each."""
    tensors = (each.tensor for each in stream.whole_tiles(*stream.scores, stream.mask) if len(each.subscripts) > 1)
    return build.any_of(if_present(each, stride_of(each, len(each.shape) - 2) % 16) > 0 for each in tensors)


def _loads_plain_rows(stream: Stream) -> bool:
    """Keys and values that are computed, or gathered feature by feature, need registers of their own."""
    loads = {stored_operand(node): feature for node, feature in stream.keys_and_values(with_rest=False).items()}
    return not stream.value_scales and all(
        load is not None and steps_by_one(load.subscripts[-1], feature) for load, feature in loads.items()
    )


def _sensible_tiles(stream: Stream, rows: Knob, columns: Knob) -> list[Formula]:
    # Segments that average more than one step may include some that are much longer.
    spread = 1 if stream.segments is None else where(stream.rows_per_step < ROWS, 4, 1)
    registers = rows * (WIDTH + columns)
    return [
        rows <= maximum(16, next_power_of_2(ROWS) * spread),
        rows >= minimum(64, ROWS // 4, 8192 // WIDTH),
        columns <= maximum(32, next_power_of_2(COLUMNS)),
        columns >= minimum(32, 32768 // KEY_BYTES),
        registers <= minimum(208 * THREADS, 53248),
        _IS_UNCAPPED | (registers <= (config.registers - 64) * THREADS),
        maximum(rows * 2, 128, rows * WIDTH // 32) >= THREADS,
        (rows < 64) | (config.warps >= 4),
        rows * QUERY_BYTES + maximum(config.stages - 2, 1) * columns * KEY_BYTES <= gpu.shared_bytes,
    ]

"""The portable stream variant: its launches, knobs and defaults."""

from dataclasses import replace

from kdsl.analysis.operands import element_in_attention, stored_operand
from kdsl.analysis.subscripts import steps_by_one
from kdsl.schedules.nest.knobs import OVERLAP_IS_LEGAL, with_merges
from kdsl.schedules.plan import THREADS, KnobRange, Scratch, Variant
from kdsl.schedules.stream import geometry
from kdsl.schedules.stream.body import PortableStream, Stream
from kdsl.schedules.stream.estimates import portable_estimate, redo_estimate
from kdsl.schedules.stream.geometry import COLUMNS, DECODES, KEY_BYTES, QUERY_BYTES, REDO_LAUNCH, ROWS, WIDTH, WORKS
from kdsl.schedules.stream.tma import find_tma_loads
from kdsl.semantics import build, formula
from kdsl.semantics.dtypes import Element
from kdsl.semantics.expr import FALSE, ONE, Const, Knob, Tensor
from kdsl.semantics.formula import Formula, config, equal, fit, gpu, maximum, minimum, next_power_of_2, where
from kdsl.transforms.rewriter import Rewriter

_MERGE_WIDTH = 128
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
    body = PortableStream(stream, by_tma, redo_flags=flags, may_decode=may_decode)
    options = (("maxnreg", where(config.registers < _ALL_REGISTERS, config.registers, formula.NONE)),)
    estimate = portable_estimate(stream, tiles, split, geometry.uses_tma(by_tma))
    main = replace(geometry.launch_of(body, tiles, config.warps, programs), options=options, estimate=estimate)
    (main, *merges), last_knobs = with_merges(main, parts.merges if parts else (), rewriter, _MERGE_WIDTH)
    group, distinct_groups = geometry.group_knob(stream, 8)
    loads, loads_are_legal = geometry.loads_knob(by_tma)
    knobs = [*_tile_knobs(stream, rows, columns, bool(by_tma)), group, *loads, *geometry.empty_knob(stream)]
    sensible = [*_sensible_tiles(stream, rows, columns), distinct_groups]
    if loads and stream.may_skip:
        sensible.append(equal(config.empty, "compute") | equal(config.loads, "pointers"))
    scratch = [Scratch(replace(each.target, condition=split > 1)) for each in parts.stores] if parts else []
    if isinstance(split, Knob):
        wanted = where(busy < gpu.sms, fit(128, minimum(2 * gpu.sms // busy, COLUMNS // (2 * columns))), 1)
        knobs.append(KnobRange(split, geometry.SPLITS, wanted))
        has_no_width = all(each.knob is not config.merge for each in last_knobs)
        sensible += [
            equal(split, 1) | ((split * busy <= 16 * gpu.sms) & (split * columns <= COLUMNS)),
            (split > 1) | (~equal(config.overlap, "within") & (equal(config.merge, _MERGE_WIDTH) | has_no_width)),
        ]
    terms, redo = geometry.terms(stream, tiles, by_tma, with_rest=True) | ({DECODES: decodes} if may_decode else {}), []
    if flags is not None:
        # The loop that redoes a tile takes every register, which only a grid of one wave can spare.
        is_large = (busy * split * config.warps > 8 * gpu.sms) & ~(DECODES & may_decode)
        terms |= {WORKS: programs, REDO_LAUNCH: stream.needs_exact_loop & is_large}
        scratch.append(Scratch(flags))
        body, fusion = PortableStream(stream, {}, redo_flags=flags, is_redo=True), replace(main.fusion, purpose="redo")
        redo = [replace(main, body=body, fusion=fusion, programs=minimum(WORKS, gpu.sms), when=REDO_LAUNCH, options=())]
        redo = [replace(each, estimate=redo_estimate()) for each in redo]
    return Variant(
        "stream",
        "each program takes a tile of rows through its keys",
        (main, *redo, *(replace(geometry.merge_by_rows(each, split), when=split > 1) for each in merges)),
        tuple(scratch),
        (*knobs, *last_knobs),
        terms,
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


def _fewest_columns(stream: Stream) -> int:
    """Weights that reach the tensor cores in 8 bits go 32 at a time."""
    plain = (weights.rest for weights in stream.weights if weights.row_max is None)
    return 32 if any({"e4m3", "e5m2", "i8"}.intersection(element_in_attention(each).choices) for each in plain) else 16


def _tile_knobs(stream: Stream, rows: Knob, columns: Knob, has_tma: bool) -> list[KnobRange]:
    """Two programs of 64 rows share an SM where they fit. Wider heads leave room for one, of 128."""
    room = gpu.shared_bytes * 7 // 8 - rows * QUERY_BYTES
    most_rows = minimum(where(equal(WIDTH, 256), 128, 64), 32768 // WIDTH, gpu.shared_bytes // (3 * QUERY_BYTES))
    # Scales come by addresses of their own, which a few rows can afford only once in many columns.
    usual = where(equal(rows, 16), 128, 64) if stream.value_scales else 64
    most_columns = minimum(where(WIDTH <= 256, usual, 32), room // (2 * KEY_BYTES))
    stages = minimum(_most_stages(stream, rows, columns, has_tma), room // (columns * KEY_BYTES))
    # A few rows wait on memory, which an occupancy of four programs hides.
    is_light = gpu.capability & equal(rows, 16) & (KEY_BYTES <= 512) & _loads_plain_rows(stream)
    return [
        KnobRange(rows, geometry.TILES, fit(ROWS, most_rows)),
        KnobRange(columns, geometry.TILES, maximum(fit(COLUMNS, most_columns), _fewest_columns(stream))),
        KnobRange(config.warps, (1, 2, 4, 8, 16), where(rows * WIDTH > 16384, 8, 4)),
        KnobRange(config.stages, (1, 2, 3, 4, 5), maximum(stages, 1)),
        KnobRange(config.registers, (128, 168, _ALL_REGISTERS), where(is_light, 128, _ALL_REGISTERS)),
    ]


def _loads_plain_rows(stream: Stream) -> bool:
    """Keys and values that are computed, or gathered feature by feature, need registers of their own."""
    loads = {stored_operand(node): feature for node, feature in stream.keys_and_values(with_rest=False).items()}
    return not stream.value_scales and all(
        load is not None and steps_by_one(load.subscripts[-1], feature) for load, feature in loads.items()
    )


def _most_stages(stream: Stream, rows: Knob, columns: Knob, has_tma: bool) -> Formula:
    """A third stage, or tiles of a bias or a mask that are loaded ahead too, must not crowd out a second program."""

    def two_programs_fit(column_bytes: Formula) -> Formula:
        return 2 * (rows * QUERY_BYTES + columns * column_bytes + 1024) <= gpu.shared_bytes  # the GPU keeps 1024

    if not (loads := stream.whole_tiles(*stream.scores, *[stream.mask] * (stream.spans.certain is None))):
        only_two_fit = two_programs_fit(2 * KEY_BYTES) & ~two_programs_fit(3 * KEY_BYTES)
        return where(geometry.ALLOWS_TMA & equal(rows, 64) & only_two_fit, 2, 3) if has_tma else Const(3)
    loaded_bytes = rows * build.total(formula.type_bytes(load.tensor.element) for load in loads)
    loads_none = FALSE if stream.whole_tiles(*stream.scores) else geometry.tiles_fit_blocks(stream, rows)
    return where(loads_none | two_programs_fit(3 * KEY_BYTES + 2 * loaded_bytes), 3, 2)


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

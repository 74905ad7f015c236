"""The portable stream variant: its launches, knobs and defaults."""

from dataclasses import replace

from kdsl.analysis.operands import element_of, stored_operand, type_bytes
from kdsl.analysis.subscripts import steps_by_one
from kdsl.schedules.formulas import formula, operand, times
from kdsl.schedules.nest.knobs import OVERLAP_IS_LEGAL, with_merges
from kdsl.schedules.plan import Formula, KnobRange, Scratch, Variant
from kdsl.schedules.stream import geometry
from kdsl.schedules.stream.body import PortableStream, Stream
from kdsl.schedules.stream.geometry import (
    COLUMNS,
    DECODES,
    KEY_BYTES,
    QUERY_BYTES,
    REDO_LAUNCH,
    ROWS,
    SPLITS,
    THREADS,
    TILES,
    WIDTH,
    WORKS,
)
from kdsl.schedules.stream.tma import find_copies, streamed_operands
from kdsl.semantics import build
from kdsl.semantics.dtypes import Element, ValueType
from kdsl.semantics.expr import FALSE, ONE, Knob, Tensor
from kdsl.transforms.rewriter import Rewriter

_MERGE_WIDTH = 128
_NO_LIMIT = 255


def portable_variant(stream: Stream, rewriter: Rewriter) -> Variant:
    rows, columns, parts = geometry.row_knob(stream), geometry.column_knob(stream), stream.split_kv
    tiles = geometry.tile_sizes(stream, rows, with_rest=True)
    if stream.spans.prepass is not None:  # each of its lanes takes three registers
        tiles[stream.spans.prepass.index] = f"min({tiles[stream.spans.prepass.index]}, 16 * {THREADS})"
    copies = find_copies(stream, streamed_operands(stream, with_rest=True), tiles)
    split = "1" if parts is None else formula(parts.index.hi)
    decodes = geometry.when_decoding(stream, rows)
    programs = times((geometry.tile_count(stream, rows, bool(decodes)), geometry.batch_count(stream), split))
    marks = None
    if stream.needs_exact_loop is not FALSE and stream.can_store_twice:
        condition = Knob(REDO_LAUNCH, ValueType.BOOL)
        marks = Tensor(
            rewriter.fresh_name("marks"), Element.fixed("i32"), (Knob(WORKS),), "scratch", condition=condition
        )
    main = geometry.launch_of(
        PortableStream(stream, copies, redo_flags=marks, may_decode=bool(decodes)), tiles, "config.warps", programs
    )
    main = replace(main, options=(("maxnreg", f"config.registers if config.registers < {_NO_LIMIT} else None"),))
    (main, *merges), last_knobs = with_merges(main, parts.merges if parts else (), rewriter, _MERGE_WIDTH)
    group, distinct_groups = geometry.group_knob(stream, 8)
    loads, loads_are_legal = geometry.loads_knob(copies)
    knobs = [*_tile_knobs(stream, rows, bool(copies)), group, *loads, *geometry.empty_knob(stream)]
    sensible = [*_sensible_tiles(stream, rows), distinct_groups]
    sensible += ["config.empty == 'compute' or config.loads == 'pointers'"] if loads and stream.may_skip else []
    scratch = []
    if parts is not None:
        busy = geometry.busy_programs(stream, rows)
        wanted = f"fit(128, min(2 * gpu.sms // {busy}, {COLUMNS} // (2 * {columns}))) if {busy} < gpu.sms else 1"
        knobs.append(KnobRange(split, SPLITS, wanted))
        unused = "".join(f" and config.merge == {_MERGE_WIDTH}" for knob in last_knobs if knob.name == "merge")
        sensible += [
            f"{split} == 1 or ({split} * {busy} <= 16 * gpu.sms and {split} * {columns} <= {COLUMNS})",
            f"{split} > 1 or (config.overlap != 'within'{unused})",
        ]
        scratch = [Scratch(replace(each.target, condition=build.op(">", parts.index.hi, ONE))) for each in parts.stores]
    terms, redo = geometry.terms(stream, tiles, copies, with_rest=True), []
    terms |= {DECODES: decodes} if decodes else {}
    if marks is not None:
        # The loop that redoes a tile takes every register, which only a grid of one wave can spare.
        is_large = f"{geometry.busy_programs(stream, rows)} * {split} * config.warps > 8 * gpu.sms"
        is_large += f" and not {DECODES}" * bool(decodes)
        terms |= {WORKS: programs, REDO_LAUNCH: f"{operand(stream.needs_exact_loop)} and {is_large}"}
        scratch.append(Scratch(marks))
        body, fusion = PortableStream(stream, {}, redo_flags=marks, is_redo=True), replace(main.fusion, purpose="redo")
        redo = [
            replace(main, body=body, fusion=fusion, programs=f"min({WORKS}, gpu.sms)", when=REDO_LAUNCH, options=())
        ]
    return Variant(
        "stream",
        "each program takes a tile of rows through its keys",
        (main, *redo, *(replace(geometry.by_rows(each, split), when=f"{split} > 1") for each in merges)),
        tuple(scratch),
        (*knobs, *last_knobs),
        terms,
        (
            f"{rows} * max({WIDTH}, {columns}) <= 65536",
            f"{columns} >= {_fewest_columns(stream)}",
            f"{THREADS} <= 1024",
            f"config.registers == {_NO_LIMIT} or (gpu.capability > 0 and config.registers * {THREADS} <= 65536)",
            OVERLAP_IS_LEGAL,
            *loads_are_legal,
        ),
        tuple(sensible),
        "True",
        geometry.fits_in_a_tile(stream),
    )


def _fewest_columns(stream: Stream) -> int:
    """Weights that reach the tensor cores in 8 bits go 32 at a time."""
    plain = (weights.rest for each in stream.passes for weights in each.weights if weights.row_max is None)
    return 32 if any({"e4m3", "e5m2", "i8"}.intersection(element_of(each).choices) for each in plain) else 16


def _tile_knobs(stream: Stream, rows: str, has_copies: bool) -> list[KnobRange]:
    """Two programs of 64 rows share a multiprocessor where they fit. Wider heads leave room for one, of 128."""
    columns = geometry.column_knob(stream)
    room = f"(gpu.shared_bytes * 7 // 8 - {rows} * {QUERY_BYTES})"
    most_rows = f"min(128 if {WIDTH} == 256 else 64, 32768 // {WIDTH}, gpu.shared_bytes // (3 * {QUERY_BYTES}))"
    # Scales come by addresses of their own, which a few rows can afford only once in many columns.
    usual = f"(128 if {rows} == 16 else 64)" if stream.value_scales else "64"
    most_columns = f"min({usual} if {WIDTH} <= 256 else 32, {room} // (2 * {KEY_BYTES}))"
    stages = _most_stages(stream, rows, has_copies)
    is_light = f"gpu.capability and {rows} == 16 and {KEY_BYTES} <= 512"
    return [
        KnobRange(rows, TILES, f"fit({ROWS}, {most_rows})"),
        KnobRange(columns, TILES, f"max(fit({COLUMNS}, {most_columns}), {_fewest_columns(stream)})"),
        KnobRange("warps", (1, 2, 4, 8, 16), f"8 if {rows} * {WIDTH} > 16384 else 4"),
        KnobRange("stages", (1, 2, 3, 4, 5), f"max(min({stages}, {room} // ({columns} * {KEY_BYTES})), 1)"),
        # A few rows wait on memory, which a fourth program on each multiprocessor hides.
        KnobRange(
            "registers",
            (128, 168, _NO_LIMIT),
            f"128 if {is_light} else {_NO_LIMIT}" if _loads_plain_rows(stream) else str(_NO_LIMIT),
        ),
    ]


def _loads_plain_rows(stream: Stream) -> bool:
    """Keys and values that are worked out, or gathered feature by feature, need registers of their own."""
    loads = {stored_operand(node): feature for node, feature in streamed_operands(stream, with_rest=False).items()}
    return not stream.value_scales and all(
        load is not None and steps_by_one(load.subscripts[-1], feature) for load, feature in loads.items()
    )


def _most_stages(stream: Stream, rows: str, has_copies: bool) -> Formula:
    """A third stage, or tiles of a bias or a mask that are loaded ahead too, must not crowd out a second program."""
    columns, is_always_masked = geometry.column_knob(stream), stream.spans.certain is None
    if not (loads := stream.whole_tiles(*stream.scores, *[stream.mask] * is_always_masked)):
        two, three = (_for_two_programs(rows, f"{n} * {columns} * {KEY_BYTES}") for n in (2, 3))
        is_crowded = f"stream.allows_tma and {rows} == 64 and {two} <= gpu.shared_bytes and gpu.shared_bytes < {three}"
        return f"2 if {is_crowded} else 3" if has_copies else "3"
    tiles = f"{rows} * ({' + '.join(type_bytes(load.tensor.element) for load in loads)})"
    has_room = _for_two_programs(rows, f"{columns} * (3 * {KEY_BYTES} + 2 * {tiles})") + " <= gpu.shared_bytes"
    if (fits := geometry.tiles_fit_blocks(stream, rows)) != "False" and not stream.whole_tiles(*stream.scores):
        has_room = f"{fits} or {has_room}"
    return f"3 if {has_room} else 2"


def _for_two_programs(rows: str, staged: Formula) -> Formula:
    """The shared memory that they take, with their queries and what the GPU keeps for each."""
    return f"2 * ({rows} * {QUERY_BYTES} + {staged} + 1024)"


def _sensible_tiles(stream: Stream, rows: str) -> list[Formula]:
    columns = geometry.column_knob(stream)
    # Segments that average more than one step may include some that are much longer.
    spread = "" if stream.segments is None else f" * (4 if {ROWS} > {operand(stream.rows_per_step)} else 1)"
    return [
        f"{rows} <= max(16, next_power_of_2({ROWS}){spread})",
        f"{rows} >= min(64, {ROWS} // 4, 8192 // {WIDTH})",
        f"{columns} <= max(32, next_power_of_2({COLUMNS}))",
        f"{columns} >= min(32, 32768 // {KEY_BYTES})",
        f"{rows} * ({WIDTH} + {columns}) <= min(208 * {THREADS}, 53248)",  # registers
        f"config.registers == {_NO_LIMIT} or {rows} * ({WIDTH} + {columns}) <= (config.registers - 64) * {THREADS}",
        f"{THREADS} <= max({rows} * 2, 128, {rows} * {WIDTH} // 32)",
        f"{rows} < 64 or config.warps >= 4",
        f"{rows} * {QUERY_BYTES} + max(config.stages - 2, 1) * {columns} * {KEY_BYTES} <= gpu.shared_bytes",
    ]

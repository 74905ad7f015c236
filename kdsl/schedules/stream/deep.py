"""The deep stream variant, for statistics of a product too long to hold, such as a vocabulary's logits."""

from kdsl.analysis.operands import element_of, type_bytes
from kdsl.schedules.formulas import formula, knob_name, times
from kdsl.schedules.nest.knobs import OVERLAP_IS_LEGAL, with_merges
from kdsl.schedules.plan import KnobRange, Scratch, Variant
from kdsl.schedules.stream import geometry
from kdsl.schedules.stream.body import PortableStream, Stream
from kdsl.schedules.stream.geometry import COLUMNS, ROWS, SPLITS, THREADS, TILES
from kdsl.semantics.expr import walk
from kdsl.transforms.rewriter import Rewriter


def deep_variant(stream: Stream, rewriter: Rewriter) -> Variant | None:
    elements = [element_of(side) for dot in stream.dots for side in (dot.main.query, dot.main.key)]
    if stream.products or stream.split_kv is None or any("i8" in each.choices for each in elements):
        return None
    rows, columns = geometry.row_knob(stream), geometry.column_knob(stream)
    depth, split = knob_name(f"tile.{stream.dots[0].main.feature.name}"), formula(stream.split_kv.index.hi)
    tiles = geometry.tile_sizes(stream, rows, with_rest=False) | {dot.main.feature: depth for dot in stream.dots}
    programs = times((geometry.tile_count(stream, rows), geometry.batch_count(stream), split))
    main = geometry.launch_of(PortableStream(stream, {}, is_deep=True), tiles, "config.warps", programs)
    if depth in (rows, columns) or not stream.held.keys().isdisjoint(walk(*main.fusion.derived)):
        return None
    (main, *merges), last_knobs = with_merges(main, stream.split_kv.merges, rewriter)
    group, distinct_groups = geometry.group_knob(stream, 1)
    busy = geometry.busy_programs(stream, rows)
    size = f"max({', '.join(dict.fromkeys(('2', *map(type_bytes, elements))))}, 2)"
    keeps_scores = any(total.value for each in stream.passes for w in each.weights for total in w.sums)
    widest = "128" if keeps_scores else f"256 if gpu.shared_bytes > 200000 and {rows} == 128 else 128"
    step_bytes = f"({rows} + {columns}) * {depth} * {size}"
    return Variant(
        "deep",
        "each program takes a tile of rows through its share of the columns, with a loop for each product",
        (main, *(geometry.by_rows(each, split) for each in merges)),
        tuple(Scratch(each.target) for each in stream.split_kv.stores),
        (
            KnobRange(rows, TILES, f"fit({ROWS}, 128)"),
            KnobRange(columns, TILES, f"fit({COLUMNS}, {widest})"),
            KnobRange(depth, (32, 64, 128, 256), f"128 // {size}"),
            KnobRange("warps", (2, 4, 8), f"8 if {rows} * {columns} > {8192 if keeps_scores else 16384} else 4"),
            KnobRange(
                "stages", (1, 2, 3, 4, 5), f"max(min(4, gpu.shared_bytes * 7 // 8 // ({step_bytes} * {size} // 2)), 1)"
            ),
            group,
            *geometry.empty_knob(stream),
            # Programs that run together then share their rows, which each step reads again.
            KnobRange(split, SPLITS, f"min(max(8, 8 * gpu.sms // {busy}), cdiv({COLUMNS}, {columns}))"),
            *last_knobs,
        ),
        {ROWS: geometry.typical_rows(stream), COLUMNS: stream.likely_columns},
        (f"{rows} * {columns} <= 65536", f"{THREADS} <= 1024", OVERLAP_IS_LEGAL),
        (
            f"{rows} <= max(16, next_power_of_2({ROWS}))",
            f"{rows} >= min(64, {ROWS})",
            f"{columns} >= min(64, {COLUMNS})",
            f"{rows} * {columns} <= 128 * {THREADS}",
            f"config.stages * {step_bytes} <= gpu.shared_bytes",
            f"{split} <= cdiv({COLUMNS}, {columns})",
            distinct_groups,
        ),
        "True",
        " and ".join(geometry.assumptions(stream)) or "True",
    )

"""The deep stream variant, for reductions over a matmul whose K is too long to hold, such as a vocabulary's logits."""

from dataclasses import replace

from kdsl.analysis.operands import element_in_attention
from kdsl.schedules.nest.knobs import OVERLAP_IS_LEGAL, with_merges
from kdsl.schedules.plan import THREADS, KnobRange, Scratch, Variant, knob_for
from kdsl.schedules.stream import geometry, work
from kdsl.schedules.stream.body import PortableStream, Stream
from kdsl.schedules.stream.estimates import deep_estimate
from kdsl.schedules.stream.geometry import COLUMNS, ROWS, TILES, WIDTH
from kdsl.semantics.expr import ONE, Knob, walk
from kdsl.semantics.formula import cdiv, config, equal, fit, gpu, maximum, minimum, next_power_of_2, type_bytes, where
from kdsl.transforms.rewriter import Rewriter


def deep_variant(stream: Stream, rewriter: Rewriter) -> Variant | None:
    elements = [element_in_attention(side) for dot in stream.dots for side in (dot.main.query, dot.main.key)]
    if stream.products or stream.split_kv is None or any("i8" in each.choices for each in elements):
        return None
    rows, columns = geometry.row_knob(stream), geometry.column_knob(stream)
    depth, split = knob_for("tile", stream.dots[0].main.feature.name), stream.split_kv.index.hi
    assert isinstance(split, Knob)
    tiles = geometry.tile_sizes(stream, rows, with_rest=False) | {dot.main.feature: depth for dot in stream.dots}
    programs = geometry.tile_count(stream, rows) * geometry.batch_count(stream) * split
    main = geometry.launch_of(PortableStream(stream, {}, is_deep=True), tiles, config.warps, programs)
    if depth in (rows, columns) or not stream.held.keys().isdisjoint(walk(*main.fusion.derived)):
        return None
    main = replace(main, estimate=deep_estimate(stream, tiles, split))
    (main, *merges), last_knobs = with_merges(main, stream.split_kv.merges, rewriter)
    group, distinct_groups = geometry.group_knob(stream, 1)
    size, column_tiles = maximum(2, *map(type_bytes, elements)), cdiv(COLUMNS, columns)
    keeps_scores = any(total.value for weights in stream.weights for total in weights.sums)
    accumulated = rows * columns * len(stream.dots)
    is_roomy = (gpu.shared_bytes > 200000) & equal(rows, 128) & (not keeps_scores and len(stream.dots) == 1)
    stage_bytes = (rows + columns) * depth * size
    stages = gpu.shared_bytes * 7 // 8 // (stage_bytes * size // 2)
    # Programs that run together then share their rows, which each step reads again.
    busy = geometry.busy_programs(stream, rows)
    splits = geometry.split_knob(split, busy, column_tiles, (4, 1, 2), least=minimum(8, column_tiles))
    return Variant(
        "deep",
        "each program takes a tile of rows through its share of the columns, with a loop for each product",
        (main, *(geometry.merge_by_rows(each, split) for each in merges)),
        tuple(Scratch(each.target) for each in stream.split_kv.stores),
        (
            KnobRange(rows, TILES, fit(ROWS, 128)),
            KnobRange(columns, TILES, fit(COLUMNS, 128), alternatives=(fit(COLUMNS, where(is_roomy, 256, 128)),)),
            KnobRange(depth, (32, 64, 128, 256), 128 // size),
            KnobRange(config.warps, (2, 4, 8), where(accumulated > (8192 if keeps_scores else 16384), 8, 4)),
            KnobRange(config.stages, (1, 2, 3, 4, 5), maximum(minimum(4, stages), 1)),
            group,
            *geometry.empty_knob(stream),
            splits,
            *last_knobs,
        ),
        {**geometry.likely_shape(stream), **work.terms(stream), WIDTH: ONE},
        (rows * columns <= 65536, THREADS <= 1024, OVERLAP_IS_LEGAL),
        (
            rows <= maximum(16, next_power_of_2(ROWS)),
            rows >= minimum(64, ROWS),
            columns >= minimum(64, COLUMNS),
            accumulated <= 128 * THREADS,
            config.stages * stage_bytes <= gpu.shared_bytes,
            split <= column_tiles,
            distinct_groups,
        ),
        applies=stream.assumptions,
    )

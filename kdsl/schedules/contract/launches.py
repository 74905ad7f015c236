"""A contraction as launches: one for its tiles, and one that merges their parts if the sums are split."""

from dataclasses import replace

from kdsl.schedules.contract import footprint
from kdsl.schedules.contract.model import BlockLoop, Contraction, SplitKMerge, points
from kdsl.schedules.contract.packing import LaneGroup
from kdsl.schedules.formulas import formula, operand, times
from kdsl.schedules.plan import Formula, Fusion, Launch, Tiling
from kdsl.semantics import build
from kdsl.semantics.dtypes import Element
from kdsl.semantics.expr import F32, ONE, ZERO, Const, Expr, Index, Knob, Load, Tensor
from kdsl.transforms.rewriter import Rewriter
from kdsl.transforms.segments import segments_of

_MERGE_COLUMNS = 128
_PIPELINED_BYTES = 4  # Triton loads ahead only what gives each thread this much


def with_partials(body: Contraction, name: str, rewriter: Rewriter) -> Contraction:
    """Gives each sum a place for its parts, if a buffer can hold them."""
    rows, segments = body.rows.members[0], segments_of(body.rows.members[0])
    has_integer_blocks = any(
        total.types != F32 for loop in body.loops if isinstance(loop, BlockLoop) for total in loop.totals
    )
    if (body.rows.is_ragged and segments is None) or has_integer_blocks or body.tile_reductions:
        return body
    parts = Knob(body.settings.split)
    places: dict[Expr, Expr] = {Index("part", ZERO, parts): parts}
    for index in (*body.outer, *body.rows.members, *body.columns.members):
        is_segment = index is rows and segments is not None
        places[index if is_segment else build.op("-", index, index.lo)] = (
            segments.total if is_segment and segments else points(index)
        )
    shape = (Const(len(body.totals)), *places.values())
    tensor = Tensor(
        rewriter.fresh_name(name), Element.fixed("f32"), shape, "scratch", condition=build.op(">", parts, ONE)
    )
    return replace(body, partials=tuple(Load(tensor, (Const(at), *places)) for at in range(len(body.totals))))


def launches_of(body: Contraction, fusion: Fusion, prefix: str) -> list[Launch]:
    settings = body.settings
    tiling, tiles = _tiling(body, settings.rows, f"{settings.columns} // {settings.pieces}")
    count = times([settings.split, footprint.strip_count(body, settings.rows), settings.column_tiles])
    main = Launch(
        replace(fusion, derived=_derived(body)),
        tiling,
        tiles,
        settings.warps,
        frozenset(),
        body=body,
        programs=f"min({count}, {settings.resident} * gpu.sms if {settings.resident} else {count})",
        options=(("num_stages", settings.stages),),
    )
    if not body.partials:
        return [main]
    rows = f"fit({prefix}.height, 4 if {prefix}.height <= 64 else 16)"
    columns = settings.columns if body.has_whole_rows else f"fit({prefix}.width, {_MERGE_COLUMNS})"
    merge = Launch(
        replace(fusion, purpose="merge", derived=body.partials),
        *_tiling(body, rows, columns),
        "4",
        frozenset(),
        body=SplitKMerge(body),
        programs=footprint.tile_count(body, rows, columns),
        when=f"{settings.split} > 1",
    )
    return [main, merge]


def _derived(body: Contraction) -> tuple[Expr, ...]:
    found: list[Expr] = [*body.partials, *body.inits.values()]
    for dot in body.dots:
        found += [part for each in (dot.left, dot.right) for part in (each.value, each.live, each.kept)]
        found += dot.columns.members
    return (*found, *(term for loop in body.loops if isinstance(loop, BlockLoop) for _, term in loop.terms))


def _tiling(body: Contraction, rows: Formula, columns: Formula) -> tuple[Tiling, dict[Index, Formula]]:
    """A result has its rows first and its columns second. A factor has its own axis first and the summed one second."""
    placed: dict[Index, tuple[int, Formula]] = dict.fromkeys(body.rows.members, (0, rows))
    placed |= dict.fromkeys(body.columns.members, (1, columns))
    for k_loop in body.k_loops:
        placed |= dict.fromkeys(k_loop.axis.members, (1, k_loop.tile))
        for dot in k_loop.dots:
            width = f"2 * {body.settings.columns}" if len(dot.matmuls) == 2 else body.settings.columns
            placed |= dict.fromkeys((*dot.columns.members, *filter(None, [dot.selector])), (0, width))
            for group in dot.lane_groups:
                dimension, tile = placed[group.fine]
                threads = f"{body.settings.warps} * gpu.warp_size"
                fewest = f"{_PIPELINED_BYTES // group.narrowest} * {threads} // ({width})" if dimension else "0"
                placed[group.coarse] = (dimension, _lanes(group, tile, fewest))
    for group in (group for loop in body.loops if isinstance(loop, BlockLoop) for group in loop.lane_groups):
        placed[group.coarse] = (1, _lanes(group, body.settings.columns, "0"))
    tiling = Tiling({index: dimension for index, (dimension, _) in placed.items()}, (), frozenset())
    return tiling, {index: tile for index, (_, tile) in placed.items()}


def _lanes(group: LaneGroup, tile: Formula, fewest: Formula) -> Formula:
    """One for each stretch of a tile that surely lies within a run: the lowest bit of all that can move its ends."""
    if group.whole:
        return f"{tile} // {formula(build.op('//', group.run, Const(group.inner)))}"
    ends = " | ".join([tile, *map(operand, (group.run, *group.steps))])
    return f"max({tile} // (({ends}) & -({ends})), min({fewest}, {tile} // 16))"

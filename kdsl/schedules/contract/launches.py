"""A GEMM as launches: one for its tiles, and one that merges the partials of split-K."""

import functools
from dataclasses import replace

from kdsl.schedules.contract import footprint
from kdsl.schedules.contract.coalescing import hinted_indices
from kdsl.schedules.contract.estimate import GemmCost
from kdsl.schedules.contract.model import Contraction, SplitKMerge, points
from kdsl.schedules.contract.packing import LaneGroup
from kdsl.schedules.plan import Fusion, Launch, Tiling
from kdsl.semantics import build
from kdsl.semantics.dtypes import Element
from kdsl.semantics.expr import F32, ZERO, Const, Expr, Index, Load, Tensor
from kdsl.semantics.formula import Formula, Terms, config, equal, fit, gpu, maximum, minimum, where
from kdsl.transforms.rewriter import Rewriter
from kdsl.transforms.scratch import has_layout, layout

_MERGE_ROWS, _MERGE_COLUMNS = 4, 128
_PIPELINED_BYTES = 4  # Triton loads ahead only what gives each thread this much


def with_partials(body: Contraction, name: str, rewriter: Rewriter) -> Contraction:
    """Gives each sum a place for its split-K partials, if a buffer can hold them."""
    has_integer_blocks = any(total.types != F32 for loop in body.block_loops for total in loop.totals)
    if not has_layout(body.rows.members) or has_integer_blocks or body.tile_reductions:
        return body
    part = Index("part", ZERO, body.settings.split)
    places = layout((part, *body.batch, *body.rows.members, *body.columns.members), rewriter.prover)
    shape = (Const(len(body.totals)), *places.values())
    tensor = Tensor(rewriter.fresh_name(name), Element.fixed("f32"), shape, "scratch", condition=part.hi > 1)
    partials = tuple(Load(tensor, (Const(at), *places)) for at in range(len(body.totals)))
    return replace(body, part=part, partials=partials)


def launches_of(body: Contraction, fusion: Fusion, terms: Terms, cost: GemmCost, ahead: bool = True) -> list[Launch]:
    """`ahead` says that it is Triton that loads scales ahead."""
    s = body.settings
    count = s.split * (build.product(map(points, body.outer)) * footprint.row_tiles(body, s.rows)) * s.column_tiles
    derived: list[Expr] = [*body.partials, *body.inits.values()]
    for dot in body.dots:
        derived += [part for each in (dot.left, dot.right) for part in (each.value, each.live, each.kept)]
        derived += dot.columns.members
    derived += [term for loop in body.block_loops for _, term in loop.terms]
    main = Launch(
        replace(fusion, derived=tuple(derived)),
        *_tiling(body, s.rows, s.columns // s.pieces, ahead),
        s.warps,
        body=body,
        programs=where(s.resident, minimum(count, s.resident * gpu.sms), count),
        options=(("num_stages", s.stages),),
        estimate=cost.main(),
    )
    if not body.partials:
        return [main]
    # The merge is too short to be hurt by where its programs land, so they may wait there from the start.
    overlap = where(equal(config.overlap, "late") & (s.split > 1), "early", config.overlap)
    rows = Const(_MERGE_ROWS)
    columns = s.columns if body.has_whole_rows else fit(terms.width, _MERGE_COLUMNS)
    merge = Launch(
        replace(fusion, purpose="merge", derived=body.partials),
        *_tiling(body, rows, columns),
        Const(4),
        body=SplitKMerge(body),
        programs=footprint.tile_count(body, rows, columns),
        when=s.split > 1,
        estimate=cost.merge(),
    )
    return [replace(main, overlap=overlap), merge]


def _tiling(
    body: Contraction, rows: Formula, columns: Formula, ahead: bool = True
) -> tuple[Tiling, dict[Index, Formula]]:
    """A result has its rows first and its columns second. A factor has its own axis first and the summed one second."""
    placed: dict[Index, tuple[int, Formula]] = dict.fromkeys(body.rows.members, (0, rows))
    placed |= dict.fromkeys(body.columns.members, (1, columns))
    for k_loop in body.k_loops:
        placed |= dict.fromkeys(k_loop.axis.members, (1, k_loop.tile))
        for dot in k_loop.dots:
            width = len(dot.matmuls) * body.settings.columns
            placed |= dict.fromkeys((*dot.columns.members, *filter(None, [dot.selector])), (0, width))
            for group in dot.lane_groups:
                dimension, tile = placed[group.fine]
                fewest = _PIPELINED_BYTES // group.narrowest * body.settings.warps * gpu.warp_size // width
                placed[group.coarse] = (dimension, _lanes(group, tile, fewest if dimension and ahead else ZERO))
    for group in (group for loop in body.block_loops for group in loop.lane_groups):
        placed[group.coarse] = (1, _lanes(group, body.settings.columns, ZERO))
    tiling = Tiling({index: dimension for index, (dimension, _) in placed.items()}, contiguous=hinted_indices(body))
    return tiling, {index: tile for index, (_, tile) in placed.items()}


def _lanes(group: LaneGroup, tile: Formula, fewest: Formula) -> Formula:
    """How many values a tile loads for a lane group: one for each stretch of lanes that surely lies within a run.

    The stretch is the lowest set bit of all the numbers that can move a run's ends.
    """
    if group.whole:
        return tile // (group.run // group.inner)
    ends = functools.reduce(functools.partial(build.op, "|"), (group.run, *group.steps), tile)
    return maximum(tile // build.op("&", ends, -ends), minimum(fewest, tile // 16))

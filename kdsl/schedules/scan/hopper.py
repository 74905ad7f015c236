"""A matrix state's chunks on Hopper. One warp group loads by TMA, and each other keeps 64 of the state's columns."""

from collections.abc import Mapping
from dataclasses import replace

from kdsl.schedules.nest.knobs import OVERLAP_IS_LEGAL, overlap_knob
from kdsl.schedules.plan import KnobRange, Launch, Scratch, Variant, knob_for
from kdsl.schedules.scan import estimates, fetching, geometry
from kdsl.schedules.scan.bodies import CONSUMER_COLUMNS, Chunked, ChunkRedo, HopperChunks, Preparation
from kdsl.schedules.scan.factors import unprepared_vectors
from kdsl.schedules.stream.body import TmaLoad
from kdsl.schedules.tma import View
from kdsl.semantics import build
from kdsl.semantics.dtypes import Element
from kdsl.semantics.expr import F32, ONE, TRUE, ZERO, Const, Expr, Index, Load, Reduce, Tensor, walk
from kdsl.semantics.formula import Formula, cdiv, config, equal, gpu, maximum, minimum, type_bytes, where
from kdsl.semantics.kernel import expressions_of
from kdsl.transforms.rewriter import Rewriter
from kdsl.transforms.scratch import layout

_MOST_VECTORS = 1024  # floats, which TMA moves as four rows
_SPARE_BYTES = 2048  # for barriers and reductions
_STAGES = (1, 2, 3, 4)
_ROWS_FOR_A_WARP, _BYTES_FOR_A_WARP = 8, 12288  # of a block with a decay for each row, and of the blocks in flight


def hopper_variant(staged: Variant, rewriter: Rewriter) -> Variant | None:
    """From the variant with the factors in scratch. None if its loop has anything that needs other layouts."""
    ahead, launch = staged.launches
    chunked = launch.body
    assert isinstance(chunked, Chunked)
    sweep, matrix = chunked.sweep, chunked.matrix
    values = (*(each.value for each in matrix.writes), *expressions_of(matrix.stores))
    outer = expressions_of((*sweep.starts, *sweep.before, *sweep.after))
    nodes = list(walk(*values, *outer, *(matrix.correction or ())[:1], skipping=[*matrix.readouts, *matrix.scalars]))
    is_plain = all(each.target.role != "check" for each in sweep.stores) and not any(
        isinstance(e, Reduce) for e in nodes
    )
    if not is_plain or {"f16", "bf16"}.isdisjoint(matrix.element.choices):
        return None
    own = {**launch.tiles, matrix.columns: Const(CONSUMER_COLUMNS)}

    def views(accesses: list[Load], feature: Index, tiles: Mapping[Index, Formula]) -> dict[Load, TmaLoad]:
        return fetching.tma_views(accesses, sweep.time, feature, tiles, rewriter.prover)

    keys = unprepared_vectors(sweep, matrix)
    tiles = [each for each in nodes if isinstance(each, Load) and each.tensor.role != "state" and not each.optionals]
    loads = views(keys, matrix.rows, launch.tiles) | views(tiles, matrix.columns, launch.tiles)
    if not all(each in loads for each in keys):
        return None
    whole = (each for each in matrix.stores if each.predicate is TRUE and each.target.element.value_types == F32)
    stores = views([each.destination for each in whole], matrix.columns, own)
    factors = {place: _factor_view(place, place is chunked.vectors) for place in chunked.prepared.values()}
    places = layout(launch.fusion.grid[:-1], rewriter.prover)
    part = Index("part", ZERO, cdiv(build.length(matrix.columns), CONSUMER_COLUMNS))
    flags = Tensor(rewriter.reserve("is_redone"), Element.fixed("i32"), (*places.values(), part.hi), "scratch")
    saved = (fetching.checkpoint_view(each.destination, own[matrix.columns], own[matrix.rows]) for each in sweep.saving)
    body = HopperChunks(chunked, loads, factors, stores, next(saved, None), Load(flags, tuple(places)))
    fusion = replace(launch.fusion, purpose="chunks", derived=(*launch.fusion.derived, body.flags))
    main = replace(launch, fusion=fusion, warps=Const(4), body=body, programs=None, options=(("maxnreg", Const(168)),))
    redo = Launch(replace(fusion, purpose="redo"), launch.tiling, own, Const(4), body=ChunkRedo(chunked, body.flags))
    redo = estimates.with_idle_estimate(replace(redo, programs=geometry.program_count(sweep, redo)))
    width, slot_bytes, room = knob_for("tile", matrix.columns.name), _slot_bytes(body), _room(body, launch)
    two = where(build.length(matrix.columns) > CONSUMER_COLUMNS, 2 * CONSUMER_COLUMNS, CONSUMER_COLUMNS)
    preparations, their_knobs, loads_are_legal = _preparations(ahead, rewriter)
    knobs = (
        KnobRange(width, (CONSUMER_COLUMNS, 2 * CONSUMER_COLUMNS), Const(CONSUMER_COLUMNS), alternatives=(two,)),
        *(each for each in staged.knobs if each.knob is launch.tiles[sweep.time]),
        KnobRange(config.stages, _STAGES, maximum(minimum(room // slot_bytes, 3), 1)),
        *their_knobs,
        overlap_knob(),
    )
    return replace(
        staged,
        name="chunked_hopper",
        summary="with each chunk's factors in scratch, one warp group loads, and each other keeps a tile of the state",
        launches=(*preparations, estimates.with_hopper_estimate(main, body), redo),
        scratch=(*staged.scratch, Scratch(flags)),
        knobs=knobs,
        legal=(
            config.stages * slot_bytes <= room,
            chunked.vectors.tensor.shape[-2] <= _MOST_VECTORS,
            OVERLAP_IS_LEGAL,
            loads_are_legal,
        ),
        sensible=(width <= two, equal(launch.tiles[sweep.time], 64) | (launch.tiles[sweep.time] <= 32)),
        applies=staged.applies & _suits_the_call(body),
        is_portable=False,
    )


def _preparations(launch: Launch, rewriter: Rewriter) -> tuple[tuple[Launch, ...], tuple[KnobRange, ...], Formula]:
    """The launches that may work out the factors, their knobs, and the condition on those."""
    body = launch.body
    assert isinstance(body, Preparation)
    matrix = body.chunked.matrix
    if matrix.has_row_decays:
        block, room = _ROWS_FOR_A_WARP * config.warps, _BYTES_FOR_A_WARP * config.warps
    else:
        block, room = launch.tiles[matrix.rows], gpu.shared_bytes // 2  # for two programs on an SM
    nodes = *matrix.vectors, *matrix.scalars, matrix.log_decay
    fetched = replace(fetching.fetched_by(launch, matrix, nodes, block, room, rewriter.prover), values={})
    own = replace(body, block=block, fetched=fetched)
    by_tma = estimates.with_preparation_estimate(replace(launch, warps=config.warps, body=own), own)
    loads, are_legal = fetching.loads_knob(launch, fetched)
    warps = KnobRange(config.warps, (4, 8), Const(8 if matrix.has_row_decays and len(matrix.pairs) > 2 else 4))
    return fetching.either_way(launch, by_tma), (warps, loads), are_legal


def _factor_view(place: Load, are_vectors: bool) -> View:
    """With each tile below the one before."""
    *outer, rows, width = place.tensor.shape
    block = (Const(4), rows // 4) if are_vectors else (rows, width)
    return View(place.tensor, (build.product(outer) * block[0], block[1]), (block[1], ONE), block)


def _slot_bytes(body: HopperChunks) -> Formula:
    return fetching.bytes_in((*(each.view for each in body.loads.values()), *body.factors.values()))


def _room(body: HopperChunks, launch: Launch) -> Formula:
    """For the ring, beside the tiles that each consumer's stores pass through."""
    staged = (*(each.view for each in body.stores.values()), *filter(None, [body.checkpoints]))
    consumers = launch.tiles[body.chunked.matrix.columns] // CONSUMER_COLUMNS
    return gpu.shared_bytes - _SPARE_BYTES - consumers * fetching.bytes_in(staged)


def _suits_the_call(body: HopperChunks) -> Formula:
    sweep, matrix = body.chunked.sweep, body.chunked.matrix
    sizes: list[Expr] = [build.length(matrix.rows), build.length(matrix.columns), geometry.step_count(sweep)]
    moved = fetching.are_movable({**body.loads, **body.stores})
    is_aligned = TRUE if body.checkpoints is None else equal(sizes[0] % 8, 0)
    is_narrow = equal(type_bytes(matrix.element), 2)
    return build.all_of((equal(gpu.capability, 90), is_narrow, *(each > 0 for each in sizes), is_aligned, moved))

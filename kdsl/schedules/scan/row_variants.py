"""The variant that works out the sums along a matrix's rows, for all the chunks at once."""

from dataclasses import replace

from kdsl.schedules.nest.knobs import OVERLAP_IS_LEGAL, overlap_knob
from kdsl.schedules.plan import THREADS, Fusion, KnobRange, Launch, Scratch, Variant, knob_for
from kdsl.schedules.scan import estimates, fetching, geometry
from kdsl.schedules.scan.bodies import RowRedo, RowSums
from kdsl.schedules.scan.chunks import CHUNKS, FEWEST_STEPS, MOST_ROWS, SHORTEST_DOT
from kdsl.schedules.scan.rows import Rows, rows_of
from kdsl.schedules.scan.slots import slots_of
from kdsl.schedules.scan.sweep import Sweep
from kdsl.semantics import build
from kdsl.semantics.dtypes import Element
from kdsl.semantics.expr import Const, Index, Load, Tensor, loads_in
from kdsl.semantics.formula import Formula, config, fit, gpu, maximum, minimum, type_bytes, where
from kdsl.transforms.rewriter import Rewriter

_BLOCKS = (16, 32, 64, 128)
_MOST_COLUMNS = 512
_PASSING_BYTES = 32768  # of shared memory, for the operands that are worked out
_STATE_FOR_A_WARP = 2048  # elements, in the launch that redoes chunks


def row_variant(sweep: Sweep, rewriter: Rewriter) -> Variant:
    assert sweep.chunking is not None
    found, (chunk, rows, columns, element) = rows_of(sweep, rewriter), sweep.chunking
    length, block = knob_for("tile", sweep.time.name), knob_for("tile", rows.name)
    slots = slots_of(sweep, geometry.grid_of(sweep, sweep.grid), length)
    places = slots.places(chunk, rewriter.prover)
    flags = Tensor(rewriter.reserve("is_redone"), Element.fixed("i32"), tuple(places.values()), "scratch")
    body = RowSums(sweep, found, slots, block, Load(flags, tuple(places)))
    held = {index: maximum(each, SHORTEST_DOT) for index, each in geometry.held_tiles(sweep.inner).items()}
    tiles, steps = held | {sweep.time: length}, geometry.step_count(sweep)
    fusion = Fusion(
        "chunks", sweep.equations, (slots.index, *slots.outer), frozenset(held), (*found.expressions, body.flag)
    )
    tiling = geometry.tiling_of(sweep, {sweep.time: 0, **dict.fromkeys(held, 1)}, ())
    main = Launch(fusion, tiling, tiles, config.warps, body=body, when=slots.exist)
    step_bytes = _elements_of_a_step(found, tiles[rows], tiles[columns]) * type_bytes(element)
    knobs = (
        KnobRange(length, CHUNKS, maximum(fit(fit(steps, 64), gpu.shared_bytes // (2 * step_bytes)), SHORTEST_DOT)),
        KnobRange(block, _BLOCKS, fit(tiles[rows], where(tiles[columns] * type_bytes(element) > 512, 16, 32))),
        KnobRange(config.warps, (4, 8), Const(4)),
        KnobRange(config.stages, (1, 2, 3), Const(1)),
        overlap_knob(),
    )
    by_tma, fetched = _on_hopper(main, body, rewriter)
    loads, loads_are_legal = fetching.loads_knob(main, fetched)
    fits = tiles[rows] <= MOST_ROWS, tiles[rows] * tiles[columns] <= geometry.LARGEST_TILE
    return Variant(
        "chunks",
        "with the state saved as each chunk starts, each program sums one chunk along the rows, on the tensor cores",
        (*fetching.either_way(estimates.with_row_sums_estimate(main, body), by_tma), _redo_launch(body, tiles)),
        (Scratch(flags),),
        (*knobs, loads),
        {},
        (block <= tiles[rows], THREADS <= 1024, OVERLAP_IS_LEGAL, loads_are_legal),
        (length <= maximum(2 * fit(steps, CHUNKS[-1]), SHORTEST_DOT), length * step_bytes <= gpu.shared_bytes),
        preferred=steps >= FEWEST_STEPS,
        applies=build.all_of((*fits, *(each <= _MOST_COLUMNS for each in held.values()))),
    )


def _on_hopper(launch: Launch, body: RowSums, rewriter: Rewriter) -> tuple[Launch, fetching.Fetched]:
    """Two warp groups share each tile, which halves the registers. With one decay, they take all the rows at once."""
    found, matrix, tiles = body.rows, body.rows.matrices[0], launch.tiles
    block = minimum(tiles[matrix.rows], 64) if found.has_row_decays else tiles[matrix.rows]
    room = gpu.shared_bytes - _PASSING_BYTES
    fetched = fetching.fetched_by(launch, matrix, found.expressions, block, room, rewriter.prover)
    starts = loads_in(*(each.value for each in body.sweep.starts))
    saved = (each for each in starts if matrix.rows in each.axes)
    fetched = replace(
        fetched, checkpoints={e: fetching.checkpoint_view(e, tiles[matrix.columns], block) for e in saved}
    )
    body = replace(body, block=block, fetched=fetched)
    return estimates.with_row_sums_estimate(replace(launch, warps=Const(8), body=body), body), fetched


def _elements_of_a_step(found: Rows, rows: Formula, columns: Formula) -> Formula:
    """Of the keys and the vectors that wait in shared memory."""
    return len({each.key for own in found.writes for each in own}) * rows + len(found.vectors) * columns


def _redo_launch(body: RowSums, tiles: dict[Index, Formula]) -> Launch:
    sweep, matrix = body.sweep, body.rows.matrices[0]
    order = geometry.in_memory_order(sweep.inner, sweep)
    tiling = geometry.tiling_of(sweep, {index: at for at, index in enumerate(order)}, sweep.nodes)
    fusion = Fusion("redo", sweep.equations, geometry.grid_of(sweep, sweep.grid), frozenset(order), (body.flag,))
    warps = fit(16, maximum(tiles[matrix.rows] * tiles[matrix.columns] // _STATE_FOR_A_WARP, 1))
    launch = Launch(fusion, tiling, tiles, warps, body=RowRedo(sweep, body.flag))
    return estimates.with_idle_estimate(replace(launch, programs=geometry.program_count(sweep, launch)))

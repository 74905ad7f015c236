"""The variants that run a matrix state in chunks on the tensor cores."""

from collections.abc import Iterator
from dataclasses import replace

from kdsl.schedules.nest.knobs import OVERLAP_IS_LEGAL, overlap_knob
from kdsl.schedules.plan import THREADS, Fusion, KnobRange, Launch, Scratch, Variant, knob_for
from kdsl.schedules.scan import estimates, geometry
from kdsl.schedules.scan.bodies import Chunked, Preparation
from kdsl.schedules.scan.factors import Factor, factors_worth_keeping
from kdsl.schedules.scan.history import offsets_of
from kdsl.schedules.scan.matrix import Matrix
from kdsl.schedules.scan.sweep import Sweep
from kdsl.semantics import build
from kdsl.semantics.dtypes import Element
from kdsl.semantics.expr import ONE, TRUE, ZERO, Const, Expr, Index, Load, Tensor
from kdsl.semantics.formula import Formula, cdiv, config, fit, gpu, maximum, minimum, next_power_of_2, type_bytes, where
from kdsl.semantics.kernel import expressions_of
from kdsl.transforms.rewriter import Rewriter
from kdsl.transforms.scratch import layout

_SHORTEST_DOT, _MOST_ROWS = 16, 256
_ROWS_AT_A_TIME = 32
_FEWEST_STEPS = 8  # below which a chunk is mostly padding
_CHUNKS, _COLUMNS = (16, 32, 64, 128), (16, 32, 64, 128, 256)


def chunked_variants(sweep: Sweep, matrix: Matrix, rewriter: Rewriter) -> Iterator[Variant]:
    """One launch, and two where a chunk's factors are costly: each tile of columns would repeat them, in its loop."""
    launch, body = _launch(sweep, matrix)
    summary = "each program keeps a tile of the state on chip, and takes a chunk of steps at a time on the tensor cores"
    yield _variant("chunked", summary, launch, body)
    offsets, is_costly = offsets_of(sweep.time), matrix.has_row_decays or matrix.correction is not None
    if not is_costly or (offsets is None and not sweep.time.has_static_range):
        return
    length, outer = launch.tiles[sweep.time], launch.fusion.grid[:-1]
    first: Expr = ZERO
    exists: Formula = TRUE
    count = cdiv(geometry.step_count(sweep), length)
    if offsets is not None and offsets.tensor.splits is not None:  # as `kl.find_segment` numbers them
        (batch,), segments = offsets.subscripts, offsets.tensor.shape[0] - 1
        first, count, exists = offsets // length + batch, offsets.tensor.splits // length + segments, segments > 0
        outer = tuple(each for each in outer if each is not batch)
    places = {first: count, **layout(outer, rewriter.prover)}
    prepared = {each: _place(each, places, launch, body, rewriter) for each in factors_worth_keeping(sweep, matrix)}
    body, slot = replace(body, prepared=prepared), Index("slot", ZERO, count)
    staged = _variant("chunked_staged", f"with each chunk's factors in scratch, {summary}", launch, body)
    fusion = replace(launch.fusion, purpose="factors", grid=(slot, *outer))
    block = minimum(launch.tiles[matrix.rows], _ROWS_AT_A_TIME)
    ahead = Launch(
        fusion, body.chunk, launch.tiles, Const(4), body=Preparation(body, slot, offsets, block), when=exists
    )
    scratch = tuple(Scratch(each.tensor) for each in prepared.values())
    yield replace(
        staged, launches=(estimates.with_preparation_estimate(ahead, body), *staged.launches), scratch=scratch
    )


def _launch(sweep: Sweep, matrix: Matrix) -> tuple[Launch, Chunked]:
    time, rows, columns = sweep.time, matrix.rows, matrix.columns
    held = tuple(dict.fromkeys((*sweep.inner, rows)))
    tiles = geometry.held_tiles(held) | {each: knob_for("tile", each.name) for each in (columns, time)}
    tiles[rows] = maximum(tiles[rows], _SHORTEST_DOT)
    state = geometry.tiling_of(sweep, {**dict.fromkeys(held, 0), columns: 1}, sweep.nodes)
    body = Chunked(sweep, matrix, replace(state, dimensions={time: 0, **dict.fromkeys((*held, columns), 1)}), {})
    grid = geometry.grid_of(sweep, (each for each in sweep.grid if each not in (rows, columns)))
    derived = (*matrix.expressions, *expressions_of(matrix.stores))
    launch = Launch(Fusion("", sweep.equations, (*grid, columns), frozenset(held), derived), state, tiles, config.warps)
    return replace(launch, programs=geometry.program_count(sweep, launch)), body


def _variant(name: str, summary: str, launch: Launch, body: Chunked) -> Variant:
    sweep, matrix = body.sweep, body.matrix
    length, width = knob_for("tile", sweep.time.name), knob_for("tile", matrix.columns.name)
    depth, size, steps = launch.tiles[matrix.rows], type_bytes(matrix.element), geometry.step_count(sweep)
    # A chunk's keys, queries and values wait in shared memory, beside the state as the operand of a dot.
    has_inner_loop = matrix.has_row_decays and not body.prepared
    row_bytes = (depth * len(set(matrix.vectors)) + width + 64 * len(matrix.readers) * bool(body.prepared)) * size
    room = gpu.shared_bytes - depth * width * size
    widest = gpu.shared_bytes // (4 * depth * size)
    usual, narrow = (
        maximum(fit(build.length(matrix.columns), minimum(each, widest)), _SHORTEST_DOT) for each in (64, 32)
    )
    knobs = (
        KnobRange(width, _COLUMNS, usual, alternatives=(narrow,)),
        KnobRange(length, _CHUNKS, maximum(fit(fit(steps, 64), room // row_bytes), _SHORTEST_DOT)),
        KnobRange(config.warps, (2, 4, 8, 16), where(depth * width > 8192, 8, 4)),
        KnobRange(config.stages, (1, 2, 3), ONE if has_inner_loop else where(3 * length * row_bytes <= room, 2, 1)),
        overlap_knob(),
    )
    sensible = (
        width <= maximum(next_power_of_2(build.length(matrix.columns)), _SHORTEST_DOT),
        length <= maximum(2 * next_power_of_2(steps), _SHORTEST_DOT),
        depth * width + length * (length + width) <= 160 * THREADS,
        (config.stages - 1) * length * row_bytes <= room,
    )
    return Variant(
        name,
        summary,
        (estimates.with_chunked_estimate(replace(launch, body=body), body),),
        (),
        knobs,
        {},
        (depth * maximum(width, length) <= geometry.LARGEST_TILE, THREADS <= 1024, OVERLAP_IS_LEGAL),
        sensible,
        preferred=steps >= _FEWEST_STEPS,
        applies=build.all_of(launch.tiles[each] <= _MOST_ROWS for each in (*sweep.inner, matrix.rows)),
    )


def _place(factor: Factor, places: dict[Expr, Formula], launch: Launch, body: Chunked, rewriter: Rewriter) -> Load:
    """Of a factor's tile, for a sequence's first chunk."""
    rows, columns = factor.sides(body.sweep, body.matrix)
    shape = (*places.values(), *(ONE if each is None else launch.tiles[each] for each in (rows, columns)))
    element = Element.fixed("f32") if columns is None else body.matrix.element
    return Load(Tensor(rewriter.reserve(f"chunk_{factor.kind}"), element, shape, "scratch"), tuple(places))

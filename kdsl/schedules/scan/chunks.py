"""The variants that run a matrix state in chunks on the tensor cores."""

from collections.abc import Iterator
from dataclasses import replace

from kdsl.schedules.nest.knobs import OVERLAP_IS_LEGAL, overlap_knob
from kdsl.schedules.plan import THREADS, Fusion, KnobRange, Launch, Scratch, Variant, knob_for
from kdsl.schedules.scan import estimates, geometry
from kdsl.schedules.scan.bodies import Chunked, Preparation
from kdsl.schedules.scan.factors import factors_worth_keeping
from kdsl.schedules.scan.history import Places
from kdsl.schedules.scan.hopper import hopper_variant
from kdsl.schedules.scan.matrix import F32_ELEMENT, Matrix
from kdsl.schedules.scan.slots import has_slots, slots_of
from kdsl.schedules.scan.sweep import Sweep
from kdsl.semantics import build
from kdsl.semantics.dtypes import Element
from kdsl.semantics.expr import ONE, ZERO, Const, Load, Tensor
from kdsl.semantics.formula import Formula, config, fit, gpu, maximum, minimum, next_power_of_2, type_bytes, where
from kdsl.semantics.kernel import expressions_of
from kdsl.transforms.rewriter import Rewriter

SHORTEST_DOT, MOST_ROWS = 16, 256
_ROWS_AT_A_TIME = 32
FEWEST_STEPS = 8  # below which a chunk is mostly padding
CHUNKS, _COLUMNS = (16, 32, 64, 128), (16, 32, 64, 128, 256)


def chunked_variants(sweep: Sweep, matrix: Matrix, rewriter: Rewriter) -> Iterator[Variant]:
    """One launch, whose loop works out each chunk's factors for each tile of columns, or with those in scratch."""
    launch, body = _launch(sweep, matrix)
    summary = "each program keeps a tile of the state on chip, and takes a chunk of steps at a time on the tensor cores"
    yield _variant("chunked", summary, launch, body)
    if not has_slots(sweep.time, sweep.steps):
        return
    slots = slots_of(sweep, launch.fusion.grid[:-1], launch.tiles[sweep.time])
    places = slots.places(ZERO, rewriter.prover)
    body = _with_places(body, places, launch, rewriter)
    staged = _variant("chunked_staged", f"with each chunk's factors in scratch, {summary}", launch, body)
    fusion = replace(launch.fusion, purpose="factors", grid=(slots.index, *slots.outer))
    preparation = Preparation(body, slots, minimum(launch.tiles[matrix.rows], _ROWS_AT_A_TIME))
    ahead = Launch(fusion, body.keys, launch.tiles, Const(4), body=preparation, when=slots.exist)
    scratch = tuple(Scratch(each.tensor) for each in dict.fromkeys(body.prepared.values()))
    launches = estimates.with_preparation_estimate(ahead, preparation), *staged.launches
    yield (staged := replace(staged, launches=launches, scratch=scratch))
    yield from filter(None, [hopper_variant(staged, rewriter)])


def _launch(sweep: Sweep, matrix: Matrix) -> tuple[Launch, Chunked]:
    time, rows, columns = sweep.time, matrix.rows, matrix.columns
    held = tuple(dict.fromkeys((*sweep.inner, rows)))
    tiles = geometry.held_tiles(held) | {each: knob_for("tile", each.name) for each in (columns, time)}
    tiles[rows] = maximum(tiles[rows], SHORTEST_DOT)
    state = geometry.tiling_of(sweep, {columns: 0, **dict.fromkeys(held, 1)}, sweep.nodes)
    keys = replace(state, dimensions={time: 0, **dict.fromkeys(held, 1)})
    body = Chunked(
        sweep, matrix, keys, replace(state, dimensions={**dict.fromkeys((*held, columns), 0), time: 1}), {}, {}
    )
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
    usual = maximum(fit(build.length(matrix.columns), minimum(64, widest)), SHORTEST_DOT)  # the rows of a wgmma
    chunk = KnobRange(length, CHUNKS, maximum(fit(fit(steps, 64), room // row_bytes), SHORTEST_DOT))
    most_for_four_warps = where(gpu.capability >= 100, 4096, 8192)  # of a state's tile; Blackwell spills sooner
    knobs = (
        KnobRange(width, _COLUMNS, usual),
        *([] if sweep.saving else [chunk]),  # the launch that reads the checkpoints sets their spacing
        KnobRange(config.warps, (2, 4, 8, 16), where(depth * width > most_for_four_warps, 8, 4)),
        KnobRange(config.stages, (1, 2, 3, 4), ONE if has_inner_loop else where(3 * length * row_bytes <= room, 2, 1)),
        overlap_knob(),
    )
    sensible = (
        width <= maximum(next_power_of_2(build.length(matrix.columns)), SHORTEST_DOT),
        length <= maximum(2 * next_power_of_2(steps), SHORTEST_DOT),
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
        preferred=steps >= FEWEST_STEPS,
        applies=build.all_of(launch.tiles[each] <= MOST_ROWS for each in (*sweep.inner, matrix.rows)),
    )


def _with_places(body: Chunked, places: Places, launch: Launch, rewriter: Rewriter) -> Chunked:
    """Each vector starts at a multiple of its length, since the first is the only one that may be longer."""
    sweep, matrix, steps = body.sweep, body.matrix, launch.tiles[body.sweep.time]

    def place(name: str, element: Element, *shape: Formula) -> Load:
        tensor = Tensor(rewriter.reserve(f"chunk_{name}"), element, (*places.values(), *shape), "scratch")
        return Load(tensor, tuple(places))

    sides = {each: each.sides(sweep, matrix) for each in factors_worth_keeping(sweep, matrix)}
    decay, *others = (each for each, (_, columns) in sides.items() if columns is None)
    first = maximum(launch.tiles[matrix.rows], steps) if matrix.has_row_decays else steps
    offsets = {decay: ZERO, **{each: first + at * steps for at, each in enumerate(others)}}
    vectors = place("vectors", F32_ELEMENT, maximum(next_power_of_2(first + len(others) * steps), 64), ONE)
    prepared = {
        each: place(each.kind, matrix.element, steps, launch.tiles[columns]) if columns else vectors
        for each, (_, columns) in sides.items()
    }
    return replace(body, prepared=prepared, offsets=offsets)

"""The time of a sweep's launch. Each kind of launch has fitted ratios for its instructions and for its latencies."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from kdsl.cost.instructions import instructions, instructions_over
from kdsl.cost.model import Estimate, Limit, fitted, in_microseconds, overlapped, rate
from kdsl.schedules.nest.extents import longest_to_typical
from kdsl.schedules.nest.traffic import if_present
from kdsl.schedules.plan import RESERVED_BYTES, Launch
from kdsl.schedules.scan import geometry
from kdsl.schedules.scan.bodies import Chunked, HopperChunks, HopperLoop, Preparation, RowSums, Scan
from kdsl.schedules.scan.matrix import Matrix
from kdsl.schedules.scan.sweep import Carried, Sweep
from kdsl.semantics import build
from kdsl.semantics.expr import ONE, ZERO, Const, Expr, Load, Op, Operand, Reduce, reducers_in, walk
from kdsl.semantics.formula import Formula, cdiv, config, gpu, maximum, minimum, type_bytes, where
from kdsl.semantics.kernel import expressions_of

# In cycles.
_MEMORY_LATENCY, _REDUCTION_LATENCY, _SCAN_LATENCY, _DOT_LATENCY = 600, 80, 200, 150
_SHUFFLE_LATENCY = 10  # with other steps' shuffles in flight
_SECTOR_BYTES = 32
_MOST_PROGRAMS, _SCHEDULERS = 32, 4  # of an SM
_BASE_REGISTERS, _MOST_REGISTERS = 32, 255  # of a thread
_F32_PASSES = 6  # three products of tf32, each at half the rate


class _Bytes(NamedTuple):
    """That all the programs move."""

    dram: Formula
    l2: Formula  # in whole sectors


class _Iteration(NamedTuple):
    """Of one program's loop."""

    trips: Formula
    instructions: Formula  # of all its threads
    latency: Formula  # in cycles that nothing of its own hides
    live: Formula  # registers, of all its threads
    matmuls: Formula = ZERO  # operations on the tensor cores

    def fitted_as(self, kind: str) -> "_Iteration":
        issue, latency = (getattr(fitted, f"scan_{kind}_{each}") for each in ("issue", "latency"))
        return self._replace(instructions=self.instructions * issue, latency=self.latency * latency)


def with_loop_estimate(launch: Launch, sweep: Sweep) -> Launch:
    latency = _MEMORY_LATENCY / config.stages + _REDUCTION_LATENCY * len(_reducers(sweep))
    live = 3 * geometry.elements_in(launch.tiling, launch.tiles)
    each = _Iteration(geometry.step_count(sweep), _work(launch, sweep), latency, live)
    return _estimated(launch, sweep, each.fitted_as("loop" if sweep.replay is None else "replay"))


def with_hopper_loop_estimate(launch: Launch, body: HopperLoop) -> Launch:
    """A step's vectors cost each thread a read of shared memory, and each of its sums some shuffles."""
    sweep, threads, steps = body.sweep, launch.warps * gpu.warp_size, launch.tiles[body.sweep.time]
    width, depth = launch.tiles[body.across], launch.tiles[body.held]
    vectors = [each for own in body.vectors.values() for each in own]
    tiles = {index: tile for index, tile in launch.tiles.items() if index is not sweep.time}
    ahead = build.total(tiles[index] * instructions_over({sweep.time}, *own) for index, own in body.vectors.items())
    lines = maximum(width * body.sharers, threads)
    reads = build.total(
        len(own) * (lines if index is body.across else threads * cdiv(depth, 4 * body.sharers))
        for index, own in body.vectors.items()
    )
    shuffles = build.apply("log2", body.sharers) * len(_reducers(sweep, vectors))
    work = _work(replace(launch, tiles=tiles), sweep, vectors) + ahead + reads + 2 * shuffles * lines
    ops = (each for each in _each_step(sweep, vectors) if isinstance(each, Op) and body.held in each.axes)
    work -= width * depth * sum(instructions(each) - 1 for each in ops if each.op == "exp")  # on a unit of their own
    latency = (_MEMORY_LATENCY + _REDUCTION_LATENCY) / steps + _SHUFFLE_LATENCY * shuffles
    each = _Iteration(geometry.step_count(sweep), work, latency, 1.5 * width * depth * len(sweep.steps))
    moved = _moved(launch, sweep, (each for each in geometry.accesses_of(sweep) if each not in sweep.recalled))
    most = gpu.shared_bytes // (body.shared_bytes(launch.tiles) + RESERVED_BYTES)
    return _estimated(launch, sweep, each.fitted_as("hopper_loop"), moved, minimum(most, _MOST_PROGRAMS))


def with_stepwise_estimate(launch: Launch, sweep: Sweep, tile: int) -> Launch:
    """Its loop nests take so many elements at a time."""
    lengths = {each: build.length(each) if each.is_rectangular else Const(tile) for each in sweep.inner}
    work = _work(replace(launch, tiles=lengths), sweep)
    latency = _MEMORY_LATENCY * (len(sweep.steps) + len(sweep.during) + work / tile)
    return _estimated(
        launch, sweep, _Iteration(geometry.step_count(sweep), 2 * work, latency, Const(3 * tile)).fitted_as("loop")
    )


def with_scan_estimate(launch: Launch, body: Scan) -> Launch:
    sweep, parts = body.sweep, ONE if body.part is None else body.part.hi
    elements = geometry.elements_in(launch.tiling, launch.tiles)
    scanned = sum(6 if each.decay is None else 14 for each in body.combines)
    scanned *= 1 if sweep.time in launch.tiling.contiguous else 4  # each step is then in a thread of its own
    latency = _MEMORY_LATENCY / config.stages + _SCAN_LATENCY * len(body.combines)
    latency += _REDUCTION_LATENCY * len(_reducers(sweep))
    count = cdiv(cdiv(geometry.step_count(sweep), launch.tiles[sweep.time]), parts)
    work = _work(launch, sweep) + scanned * elements
    stores = [] if body.totalled is None else [each.destination for each in sweep.stores]
    moved = _moved(launch, sweep, (each for each in geometry.accesses_of(sweep) if each not in stores))
    return _estimated(launch, sweep, _Iteration(count, work, latency, 4 * elements).fitted_as("tiles"), moved)


def with_chunked_estimate(launch: Launch, body: Chunked) -> Launch:
    sweep, matrix = body.sweep, body.matrix
    steps, rows, columns = (launch.tiles[each] for each in (sweep.time, matrix.rows, matrix.columns))
    with_state, with_values = len(matrix.readers) + len(matrix.writes), len(matrix.pairs)
    own = _Iteration(
        cdiv(geometry.step_count(sweep), steps),
        steps * columns * (12 + 6 * with_state) + 3 * rows * columns + 2 * steps * rows * with_state,
        _MEMORY_LATENCY / config.stages + _DOT_LATENCY * (with_state + with_values),
        rows * columns + 2 * steps * columns,
        _passes(matrix) * steps * columns * (with_state * rows + with_values * steps),
    ).fitted_as("chunks")
    if body.prepared:
        return _estimated(launch, sweep, own, _moved_with_factors(launch, body, is_preparing=False))
    factors = _factors(launch, body).fitted_as("inline")
    both = _Iteration(own.trips, *(a + b for a, b in zip(own[1:], factors[1:], strict=True)))
    return _estimated(launch, sweep, both)


def with_hopper_estimate(launch: Launch, body: HopperChunks) -> Launch:
    """Its ring leaves an SM no room for a second program."""
    chunked, matrix = body.chunked, body.chunked.matrix
    steps, rows, columns = (launch.tiles[each] for each in (matrix.time, matrix.rows, matrix.columns))
    with_state, with_values = len(matrix.readers) + len(matrix.writes), len(matrix.pairs)
    each = _Iteration(
        cdiv(geometry.step_count(chunked.sweep), steps),
        steps * columns * (2 + with_state + len(matrix.scalars)) + (2 + len(chunked.sweep.saving)) * rows * columns,
        Const(_DOT_LATENCY * (with_state + with_values)),
        ZERO,
        _passes(matrix) * steps * columns * (with_state * rows + with_values * steps),
    ).fitted_as("hopper")
    return _estimated(launch, chunked.sweep, each, _moved_with_factors(launch, chunked, is_preparing=False), 1)


def with_preparation_estimate(launch: Launch, body: Preparation) -> Launch:
    chunked, each = body.chunked, _factors(launch, body.chunked)
    each = each._replace(trips=ONE, latency=each.latency + _MEMORY_LATENCY)
    each = each.fitted_as("factors" if body.fetched is None else "fetched_factors")
    return _estimated(launch, chunked.sweep, each, _moved_with_factors(launch, chunked, is_preparing=True))


def with_row_sums_estimate(launch: Launch, body: RowSums) -> Launch:
    found, matrix = body.rows, body.rows.matrices[0]
    steps, rows, columns = (launch.tiles[each] for each in (body.sweep.time, matrix.rows, matrix.columns))
    reads, pairs = len(found.all_reads), sum(len(found.writes[each.state]) for each in found.all_reads)
    each = _Iteration(
        ONE,
        steps * rows * (12 * reads + 30 * pairs * found.has_row_decays) + 12 * steps * steps * pairs,
        _MEMORY_LATENCY + rows / body.block * (_MEMORY_LATENCY + _DOT_LATENCY * (reads + pairs)),
        steps * (steps * (2 + pairs / 2) + body.block * reads),
        _passes(matrix) * steps * (reads * rows * columns + pairs * steps * (rows + columns)),
    )
    if body.fetched is None:
        return _estimated(launch, body.sweep, each.fitted_as("rows"))
    return _estimated(launch, body.sweep, each.fitted_as("fetched_rows"), None, 1)


def with_idle_estimate(launch: Launch) -> Launch:
    """For a launch whose programs seldom have anything to do."""
    return replace(launch, estimate=Estimate(in_microseconds(fitted.nest_launch + _MEMORY_LATENCY), ()))


def _factors(launch: Launch, body: Chunked) -> _Iteration:
    """With decays that are mild, as the estimate cannot know."""
    matrix, steps, rows = body.matrix, launch.tiles[body.sweep.time], launch.tiles[body.matrix.rows]
    scores = len(matrix.pairs)
    inverse = 2 * (build.apply("log2", steps) - 1) if matrix.correction else ZERO  # dots
    scaled = (len(matrix.vectors) + 2 * scores) * matrix.has_row_decays  # vectors, each with two dots for its decays
    return _Iteration(
        cdiv(geometry.step_count(body.sweep), steps),
        steps * steps * (16 * scores + 4 * inverse)
        + steps * rows * (3 * len(reducers_in(*matrix.scalars)) + 12 * scaled),
        _SCAN_LATENCY + _DOT_LATENCY * (scores + inverse + scaled),
        3 * steps * steps + 3 * steps * rows * (matrix.has_row_decays and not body.prepared),
        _passes(matrix) * steps * steps * (scores * rows + inverse * steps) + 4 * scaled * steps * steps * rows,
    )


def _passes(matrix: Matrix) -> Formula:
    """Operations of 16 bits for each term of a dot."""
    return 2 * where(type_bytes(matrix.element) > 2, _F32_PASSES, 1)


def _moved_with_factors(launch: Launch, body: Chunked, is_preparing: bool) -> list[_Bytes]:
    """The first launch reads what has no columns. The second reads the rest, and the vectors that are not prepared."""
    sweep, matrix, has_vectors = body.sweep, body.matrix, any(each.kind == "key" for each in body.prepared)
    accesses = geometry.accesses_of(sweep)
    if is_preparing:
        accesses = [each for each in accesses if matrix.columns not in each.axes]
    elif has_vectors:
        accesses = [each for each in accesses if matrix.columns in each.axes or matrix.rows not in each.axes]
    places = dict.fromkeys(body.prepared.values())
    scratch = build.total(type_bytes(e.tensor.element) * build.product(e.tensor.shape) for e in places)
    sharers = ONE if is_preparing else launch.tile_count(matrix.columns)
    return [*_moved(launch, sweep, accesses), _Bytes(scratch, scratch * sharers)]


def _each_step(sweep: Sweep, given: Iterable[Expr]) -> list[Expr]:
    nodes = walk(*expressions_of(sweep.each_step), skipping=given)
    return [each for each in nodes if sweep.time in each.reach]


def _reducers(sweep: Sweep, given: Iterable[Expr] = ()) -> list[Reduce]:
    return [each for each in _each_step(sweep, given) if isinstance(each, Reduce)]


def _work(launch: Launch, sweep: Sweep, given: Iterable[Expr] = ()) -> Formula:
    """The instructions of one iteration. Even a scalar takes one in every thread."""
    counts: dict[Formula, int] = {}
    for node in _each_step(sweep, given):
        span = node.axes.union(node.indices) if isinstance(node, Reduce) else node.axes
        lanes = build.product(launch.tiles[each] for each in launch.tiles if each in span)
        counts[lanes] = counts.get(lanes, 0) + _instructions(node)
    return build.total(count * maximum(lanes, launch.warps * gpu.warp_size) for lanes, count in counts.items())


def _instructions(node: Expr) -> int:
    """A state is in registers already, and an addition fuses with a multiplication."""
    products = (each for each in node.children if isinstance(each, Op) and each.op == "*" and each.axes >= node.axes)
    is_sum = isinstance(node, Reduce) or (isinstance(node, Op) and node.op in ("+", "-"))
    return 0 if isinstance(node, Carried) or (is_sum and any(products)) else instructions(node)


def _moved(launch: Launch, sweep: Sweep, accesses: Iterable[Load]) -> list[_Bytes]:
    lengths = {each: build.length(each) for each in (*sweep.grid, *sweep.inner) if each.is_rectangular}
    lengths[sweep.time] = geometry.step_count(sweep)
    if sweep.chunking is not None:
        lengths[sweep.chunking.chunk] = cdiv(lengths[sweep.time], launch.tiles[sweep.time])
    found = []
    for access in accesses:
        size, last = type_bytes(access.tensor.element), access.subscripts[-1].axes if access.subscripts else frozenset()
        points = build.product(length for each, length in lengths.items() if each in access.reach)
        distinct = if_present(access.tensor, size * minimum(points, build.product(access.tensor.shape)))
        run = size * build.product(tile for each, tile in launch.tiles.items() if each in last)
        others = (each for each in launch.fusion.grid if each in sweep.grid and each not in access.reach)
        sharers = build.product(map(launch.tile_count, others))
        found.append(_Bytes(distinct, distinct * sharers * maximum(_SECTOR_BYTES / run, 1)))
    return found


def _estimated(
    launch: Launch, sweep: Sweep, each: _Iteration, moved: list[_Bytes] | None = None, most: Operand = _MOST_PROGRAMS
) -> Launch:
    moved = _moved(launch, sweep, geometry.accesses_of(sweep)) if moved is None else moved
    threads, programs = launch.warps * gpu.warp_size, build.product(map(launch.tile_count, launch.fusion.grid))
    registers = _BASE_REGISTERS + each.live / threads
    spilled = 4 * maximum(registers - _MOST_REGISTERS, 0) * threads
    by_registers = rate.registers / (minimum(registers, _MOST_REGISTERS) * threads)
    resident = maximum(minimum(by_registers, rate.threads / threads, most), 1)
    per_sm, issue = cdiv(programs, gpu.sms), (each.instructions + spilled) / rate.lanes
    matmuls = each.matmuls / rate.mma
    alone = each.latency + matmuls + issue * maximum(_SCHEDULERS / launch.warps, 1)
    waves = maximum(per_sm / resident, ONE if each.trips is ONE else longest_to_typical(sweep.time))
    step = sweep.steps[0].value
    limits = (
        Limit(
            "it moves more bytes than its arguments have",
            fitted.scan_dram * build.total(one.dram for one in moved) / rate.memory,
            step,
        ),
        Limit(
            "its tiles read memory in short runs, or many times", build.total(one.l2 for one in moved) / rate.l2, step
        ),
        Limit("its steps need many instructions", in_microseconds(per_sm * each.trips * (issue + matmuls)), step),
        Limit("its steps wait for one another", in_microseconds(waves * (each.trips * alone + _MEMORY_LATENCY)), step),
    )
    total = in_microseconds(fitted.nest_launch) + overlapped(*(one.microseconds for one in limits))
    return replace(launch, estimate=Estimate(total, limits))

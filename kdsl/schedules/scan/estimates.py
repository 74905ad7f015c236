"""The time of a sweep's launch. Its counts of cycles come from the hardware's nominal latencies, and are not fitted."""

from dataclasses import dataclass, replace

from kdsl.cost.instructions import instructions
from kdsl.cost.model import Estimate, Limit, fitted, in_microseconds, overlapped, rate
from kdsl.schedules.nest.extents import longest_to_typical
from kdsl.schedules.nest.traffic import if_present
from kdsl.schedules.plan import Launch
from kdsl.schedules.scan import geometry
from kdsl.schedules.scan.bodies import Chunked, Scan
from kdsl.schedules.scan.sweep import Sweep
from kdsl.semantics import build
from kdsl.semantics.expr import ONE, ZERO, Const, Expr, Index, Load, Reduce, walk
from kdsl.semantics.formula import Formula, cdiv, config, gpu, maximum, minimum, type_bytes, where
from kdsl.semantics.kernel import expressions_of

# In cycles.
_MEMORY_LATENCY, _REDUCTION_LATENCY, _SCAN_LATENCY, _DOT_LATENCY = 600, 80, 200, 150
_SECTOR_BYTES = 32
_MOST_PROGRAMS, _SCHEDULERS = 32, 4  # of an SM
_BASE_REGISTERS, _MOST_REGISTERS = 32, 255  # of a thread
_F32_PASSES = 6  # three products of tf32, each at half the rate


@dataclass(frozen=True)
class _Iteration:
    """Of one program's loop."""

    count: Formula
    instructions: Formula  # of all its threads
    latency: Formula  # in cycles that nothing of its own hides
    live: Formula  # registers, of all its threads
    matmuls: Formula = ZERO  # operations on the tensor cores


def with_loop_estimate(launch: Launch, sweep: Sweep) -> Launch:
    latency = _MEMORY_LATENCY / config.stages + _REDUCTION_LATENCY * len(_reducers(sweep))
    live = 3 * geometry.elements_in(launch.tiling, launch.tiles)
    return _estimated(launch, sweep, _Iteration(geometry.step_count(sweep), _work(launch, sweep), latency, live))


def with_stepwise_estimate(launch: Launch, sweep: Sweep, tile: int) -> Launch:
    """Its loop nests take so many elements at a time."""
    lengths = {each: build.length(each) if each.is_rectangular else Const(tile) for each in sweep.inner}
    work = _work(replace(launch, tiles=lengths), sweep)
    latency = _MEMORY_LATENCY * (len(sweep.steps) + len(sweep.during) + work / tile)
    return _estimated(launch, sweep, _Iteration(geometry.step_count(sweep), 2 * work, latency, Const(3 * tile)))


def with_scan_estimate(launch: Launch, body: Scan) -> Launch:
    sweep, parts = body.sweep, ONE if body.part is None else body.part.hi
    elements = geometry.elements_in(launch.tiling, launch.tiles)
    scanned = sum(6 if each.decay is None else 14 for each in body.combines)
    latency = _MEMORY_LATENCY / config.stages + _SCAN_LATENCY * len(body.combines)
    latency += _REDUCTION_LATENCY * len(_reducers(sweep))
    count = cdiv(cdiv(geometry.step_count(sweep), launch.tiles[sweep.time]), parts)
    work = _work(launch, sweep) + scanned * elements
    return _estimated(launch, sweep, _Iteration(count, work, latency, 4 * elements), body.totalled is None)


def with_chunked_estimate(launch: Launch, body: Chunked) -> Launch:
    sweep, matrix = body.sweep, body.matrix
    steps, rows, columns = (launch.tiles[each] for each in (sweep.time, matrix.rows, matrix.columns))
    readers, writes = len(matrix.readers), len(matrix.writes)
    scores = readers * writes
    inverse = 2 * (build.apply("log2", steps) - 1) if matrix.correction else ZERO
    spans = 4 * (readers + writes + scores) * matrix.has_row_decays  # the dots that add up the decays
    terms = (readers + writes) * rows * columns + scores * steps * (rows + columns)
    terms += inverse * steps * steps + spans * steps * rows
    passes = where(type_bytes(matrix.element) > 2, _F32_PASSES, 1)
    work = steps * steps * (10 * scores + 4 * inverse) + 8 * steps * columns * (readers + writes) + 3 * rows * columns
    work += steps * rows * (2 + 4 * spans)
    latency = _MEMORY_LATENCY / config.stages + _DOT_LATENCY * (readers + writes + 2 * scores + inverse + spans)
    live = rows * columns + 2 * steps * (steps + columns) + steps * rows * (3 if matrix.has_row_decays else 0)
    count = cdiv(geometry.step_count(sweep), steps)
    return _estimated(launch, sweep, _Iteration(count, work, latency, live, 2 * steps * terms * passes))


def _each_step(sweep: Sweep) -> list[Expr]:
    return [each for each in walk(*expressions_of((*sweep.steps, *sweep.during))) if sweep.time in each.reach]


def _reducers(sweep: Sweep) -> list[Reduce]:
    return [each for each in _each_step(sweep) if isinstance(each, Reduce)]


def _work(launch: Launch, sweep: Sweep) -> Formula:
    """The instructions of one iteration. Even a scalar takes one in every thread."""
    counts: dict[Formula, int] = {}
    for node in _each_step(sweep):
        span = node.axes.union(node.indices) if isinstance(node, Reduce) else node.axes
        lanes = build.product(launch.tiles[each] for each in launch.tiles if each in span)
        counts[lanes] = counts.get(lanes, 0) + (2 if isinstance(node, Load | Reduce) else instructions(node))
    return build.total(count * maximum(lanes, launch.warps * gpu.warp_size) for lanes, count in counts.items())


def _bytes(launch: Launch, sweep: Sweep, access: Load) -> tuple[Formula, Formula]:
    """That an access moves in all: through DRAM, and in whole sectors through L2."""

    def length(index: Index) -> Formula:
        return (
            geometry.step_count(sweep) if index is sweep.time else build.length(index) if index.is_rectangular else ONE
        )

    size, order = type_bytes(access.tensor.element), (*sweep.grid, sweep.time, *sweep.inner)
    distinct = size * minimum(
        build.product(length(each) for each in order if each in access.reach), build.product(access.tensor.shape)
    )
    last = access.subscripts[-1].axes if access.subscripts else frozenset()
    run = size * build.product(launch.tiles[each] for each in launch.tiles if each in last)
    sharers = build.product(launch.tile_count(each) for each in sweep.grid if each not in access.reach)
    through_l2 = distinct * sharers * maximum(_SECTOR_BYTES / run, 1)
    return if_present(access.tensor, distinct), if_present(access.tensor, through_l2)


def _estimated(launch: Launch, sweep: Sweep, each: _Iteration, writes: bool = True) -> Launch:
    accesses = [one for one in geometry.accesses_of(sweep) if writes or one.tensor.role not in ("output", "scratch")]
    moved = [_bytes(launch, sweep, one) for one in accesses]
    threads, programs = launch.warps * gpu.warp_size, build.product(map(launch.tile_count, launch.fusion.grid))
    registers = _BASE_REGISTERS + each.live / threads
    spilled = 4 * maximum(registers - _MOST_REGISTERS, 0) * threads
    by_registers = rate.registers / (minimum(registers, _MOST_REGISTERS) * threads)
    resident = maximum(minimum(by_registers, rate.threads / threads, _MOST_PROGRAMS), 1)
    per_sm, issue = cdiv(programs, gpu.sms), (each.instructions + spilled) / rate.lanes
    matmuls = each.matmuls / rate.mma
    alone = each.latency + matmuls + issue * maximum(_SCHEDULERS / launch.warps, 1)
    waves = maximum(per_sm / resident, longest_to_typical(sweep.time))
    step = sweep.steps[0].value
    limits = (
        Limit("it moves more bytes than its arguments have", build.total(one for one, _ in moved) / rate.memory, step),
        Limit(
            "its tiles read memory in short runs, or many times", build.total(one for _, one in moved) / rate.l2, step
        ),
        Limit("its steps need many instructions", in_microseconds(per_sm * each.count * (issue + matmuls)), step),
        Limit("its steps wait for one another", in_microseconds(waves * (each.count * alone + _MEMORY_LATENCY)), step),
    )
    total = in_microseconds(fitted.nest_launch) + overlapped(*(one.microseconds for one in limits))
    return replace(launch, estimate=Estimate(total, limits))

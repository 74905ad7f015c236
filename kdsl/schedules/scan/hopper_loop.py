"""A loop on Hopper, for a state that is larger than its inputs or is summed along one index.

Triton lays such a state out as it does a vector of the step, and its sums then cross the warps. Gluon takes a layout.
"""

from collections.abc import Iterator
from dataclasses import replace

from kdsl.schedules.nest.knobs import OVERLAP_IS_LEGAL, overlap_knob
from kdsl.schedules.plan import THREADS, Fusion, KnobRange, Launch, Variant, knob_for
from kdsl.schedules.scan import estimates, geometry
from kdsl.schedules.scan.bodies import HopperLoop
from kdsl.schedules.scan.sweep import Carried, Sweep, carried_in, moved_subscripts
from kdsl.semantics import build
from kdsl.semantics.expr import (
    F32,
    I64,
    ONE,
    TRUE,
    Bitcast,
    Cast,
    Const,
    Expr,
    Index,
    Load,
    Op,
    Reduce,
    reducers_in,
    walk,
)
from kdsl.semantics.formula import config, equal, fit, gpu, maximum, minimum, next_power_of_2, where
from kdsl.semantics.kernel import expressions_of

_POWERS = (1, 2, 4, 8, 16, 32)
_FEW_STEPS = 8  # up to which loading and storing the state takes most of the time
_WARPS = 4  # that keep an SM busy
_GRADIENT_WORK = 4  # times that of a step forwards
# In elements.
_LONGEST_LINE = 2048
_MOST_UNROLLED = 256  # of a thread's states, times the steps
_RUN = 4  # of a thread's widest access
_SHORT_SHARE, _LONG_SHARE, _REPLAYED_SHARE = 64, 32, 8  # of the states, in a thread at most
_MOST_AHEAD = 16  # that a thread loads of each vector, for the next tile of steps
_SMALLEST_NORMAL = 2.0**-126
_PLAIN_REDUCERS = "sum", "prod", "max", "min"


def hopper_loop_variant(sweep: Sweep) -> Variant | None:
    sweep = _with_a_held_index(sweep)
    across = next((each for each in reversed(geometry.tiled_grid(sweep)) if _suits(sweep, each)), None)
    if across is None:
        return None
    launch, body = _launch(sweep, across)
    tiles, room = launch.tiles, gpu.shared_bytes // 2
    width, length, depth = tiles[across], tiles[sweep.time], tiles[body.held]
    smallest = {**tiles, across: ONE, sweep.time: length if sweep.replay else ONE}
    fits = body.shared_bytes(smallest) <= room, *(tiles[each] <= _LONGEST_LINE for each in sweep.inner)
    return Variant(
        "loop_hopper",
        "each warp keeps whole lines of the state in registers, and reads each step's vectors from shared memory",
        (estimates.with_hopper_loop_estimate(launch, body),),
        (),
        (*_knobs(launch, body), overlap_knob()),
        {},
        (width * depth <= geometry.LARGEST_TILE, body.shared_bytes(tiles) <= room, OVERLAP_IS_LEGAL),
        (
            width <= next_power_of_2(build.length(across)),
            TRUE if sweep.replay else length <= next_power_of_2(maximum(geometry.step_count(sweep), 1)),
            body.sharers <= depth,
            equal(config.warps, 1) | (width * body.sharers >= THREADS),
            width * depth * len(sweep.steps) <= 2 * _SHORT_SHARE * THREADS,
        ),
        applies=build.all_of((equal(gpu.capability, 90), *fits)),
        is_portable=False,
    )


def _launch(sweep: Sweep, across: Index) -> tuple[Launch, HopperLoop]:
    """Where chunks are run again, each is a tile of steps."""
    held = next(each for each in sweep.elements(sweep.steps[0]) if each in sweep.inner)
    is_held_last = any(each.accumulates for each in sweep.stores) or _is_later_in_memory(held, across, sweep)
    dimensions = dict.fromkeys(sweep.inner, int(is_held_last)) | {across: int(not is_held_last)}
    length = build.op("<<", ONE, sweep.replay.bits) if sweep.replay else knob_for("tile", sweep.time.name)
    tiles = geometry.held_tiles(sweep.inner) | {across: knob_for("tile", across.name), sweep.time: length}
    most = _MOST_UNROLLED // (_GRADIENT_WORK if sweep.replay else 1)
    unrolled = fit(length, maximum(most * THREADS // (tiles[across] * tiles[held] * len(sweep.steps)), 1))
    body = HopperLoop(sweep, across, held, knob_for("lanes", held.name), unrolled, _vectors(sweep, across))
    grid = (*geometry.grid_of(sweep, (each for each in sweep.grid if each is not across)), across)
    fusion = Fusion("", sweep.equations, grid, frozenset(sweep.inner))
    launch = Launch(fusion, geometry.tiling_of(sweep, dimensions, sweep.nodes), tiles, config.warps, body=body)
    return replace(launch, programs=geometry.program_count(sweep, launch)), body


def _with_a_held_index(sweep: Sweep) -> Sweep:
    """Where nothing sums a state whose steps are outer products, its last index is held all the same."""
    tiled = geometry.tiled_grid(sweep)
    loads = (each for each in sweep.nodes if isinstance(each, Load) and not isinstance(each, Carried))
    if sweep.inner or not tiled[1:] or any(each.axes >= {sweep.time, *tiled} for each in loads):
        return sweep
    last = next(each for each in reversed(sweep.steps[0].subscripts) if each in tiled)
    return replace(sweep, grid=tuple(each for each in sweep.grid if each is not last))


def _suits(sweep: Sweep, across: Index) -> bool:
    """Whether every value is a tile of that index and one that is held, made by ops that Gluon has."""
    inner = set(sweep.inner)
    spans = geometry.tiling_of(sweep, dict.fromkeys(inner, 0), sweep.nodes).footprints
    return (
        all(len(each) == 1 for each in spans)
        and all(not inner.isdisjoint(each.indices) for each in sweep.steps)
        and all(across in each.indices and each.target.role != "check" for each in sweep.equations)
        and all(_is_plain(sweep, each) for each in sweep.nodes)
        and all(each.value.is_integer or each.target.element.value_types == F32 for each in sweep.equations)
        and not (sweep.replay and sweep.replay.sweep.is_reversed)  # its chunks would not be the tiles
    )


def _is_plain(sweep: Sweep, node: Expr) -> bool:
    if isinstance(node, Carried):
        return not moved_subscripts(sweep.step_of(node).subscripts, node)
    if isinstance(node, Load):
        return all(node is each or node.tensor != each.tensor for each in sweep.recalled)
    if isinstance(node, Reduce):
        return node.kind in _PLAIN_REDUCERS and set(node.indices) <= set(sweep.inner)
    if isinstance(node, Const):  # Gluon has no `full` without a layout, which these two take
        return node.types != I64 and not (isinstance(node.value, float) and 0 < abs(node.value) < _SMALLEST_NORMAL)
    if isinstance(node, Cast) and node.types != F32:
        return node.value.is_integer
    return not isinstance(node, Bitcast) and not (isinstance(node, Op) and node.op == "uniform")


def _is_later_in_memory(held: Index, across: Index, sweep: Sweep) -> bool:
    """Where the state is loaded or stored, or else as it is declared."""
    whole = (each for each in geometry.accesses_of(sweep) if each.axes >= {held, across})
    subscripts = next(whole, sweep.steps[0].destination).subscripts
    return next(held in each.axes for each in reversed(subscripts) if each.axes & {held, across})


def _vectors(sweep: Sweep, across: Index) -> dict[Index, tuple[Expr, ...]]:
    """The largest parts of a step that need no state and lie along one index, by that. Scalars go with `across`."""

    def along(node: Expr) -> set[Index]:
        indices = node.axes.union(*(each.indices for each in reducers_in(node)))
        return {each for each in (across, *sweep.inner) if each in indices}

    def is_vector(node: Expr) -> bool:
        return node.types == F32 and sweep.time in node.axes and not carried_in(node) and len(along(node)) <= 1

    roots = expressions_of(sweep.each_step)
    candidates = list(filter(is_vector, walk(*roots)))
    used = {*roots, *(child for each in walk(*roots, skipping=candidates) for child in each.children)}
    found: dict[Index, tuple[Expr, ...]] = {}
    for node in (each for each in candidates if each in used):
        index = next(iter(along(node)), across)
        found[index] = (*found.get(index, ()), node)
    return found


def _knobs(launch: Launch, body: HopperLoop) -> Iterator[KnobRange]:
    """A thread has as much of the state as leaves work for all the SMs. Warps share the vectors of long lines."""
    sweep, width, depth = body.sweep, launch.tiles[body.across], launch.tiles[body.held]
    steps, lines = geometry.step_count(sweep), build.product(map(build.length, launch.fusion.grid))
    is_short = steps <= _FEW_STEPS
    most = _REPLAYED_SHARE if sweep.replay else where(is_short, _SHORT_SHARE, _LONG_SHARE) // len(sweep.steps)
    for_a_warp = gpu.warp_size * fit(most, maximum(lines * depth // (gpu.sms * _WARPS * gpu.warp_size), _RUN))
    warps = ONE if sweep.replay else where(depth > gpu.warp_size, _WARPS, 1)
    usual = fit(build.length(body.across), warps * maximum(for_a_warp // depth, 1))
    yield KnobRange(knob_for("tile", body.across.name), geometry.TILES, usual)
    yield KnobRange(config.warps, _POWERS[:4], fit(minimum(width, warps), maximum(width * depth // for_a_warp, 1)))
    fewest, is_held_last = maximum(THREADS // width, 1), launch.tiling.dimensions[body.held]
    coalesced = maximum(minimum(depth // _RUN, 8) if is_held_last else 2 * THREADS // width, fewest)
    wanted = coalesced if sweep.replay else where(is_short, coalesced, fewest)
    yield KnobRange(body.sharers, _POWERS, fit(minimum(depth, gpu.warp_size), wanted))
    if sweep.replay is None:  # it follows no other knob, since a scan's follow it
        ahead = maximum(_MOST_AHEAD * warps * gpu.warp_size // maximum(usual, depth), 1)
        yield KnobRange(knob_for("tile", sweep.time.name), _POWERS, fit(steps, minimum(ahead, _POWERS[-1])))

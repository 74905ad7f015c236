"""How a sweep's indices lie in tiles and among programs."""

from collections.abc import Iterable, Mapping

from kdsl.analysis.contraction import widest
from kdsl.analysis.subscripts import steps_by_one
from kdsl.schedules.nest.extents import typical_length
from kdsl.schedules.plan import Fusion, Launch, Tiling
from kdsl.schedules.scan.sweep import Carried, Sweep, suits_registers
from kdsl.semantics import build
from kdsl.semantics.expr import Expr, Index, Load, Reduce
from kdsl.semantics.formula import Formula, cdiv, largest, maximum, next_power_of_2
from kdsl.transforms.segments import segments_of

TILES = tuple(2**power for power in range(14))
LARGEST_TILE = 65536  # elements, beyond which a compile takes minutes
_MOST_TILED = 2
_ABSENT = 99


def fits_registers(sweep: Sweep) -> bool:
    """Whether every value of a step is a tile, whatever its size."""
    reads = (each for each in sweep.nodes if isinstance(each, Carried))
    outer = (*sweep.grid, sweep.time)
    is_held = all(suits_registers(sweep.step_of(each).subscripts, each, outer) for each in reads)
    return is_held and all(each.is_rectangular for each in sweep.inner)


def accesses_of(sweep: Sweep) -> list[Load]:
    """Those that touch memory."""
    loads = (each for each in sweep.nodes if isinstance(each, Load) and not isinstance(each, Carried))
    stores = (*sweep.stores, *sweep.saving)
    return [*loads, *(each.destination for each in stores if each.target.role != "check")]


def depth_of(index: Index, sweep: Sweep) -> tuple[int, int]:
    """How far it is from the last dimension: in the accesses, of each step if any has it, and then in the states."""

    def among(accesses: Iterable[Load]) -> int:
        places = ((at, each) for access in accesses for at, each in enumerate(reversed(access.subscripts)))
        return min((at + (not steps_by_one(each, index)) for at, each in places if index in each.axes), default=_ABSENT)

    accesses = accesses_of(sweep)
    widest_axes = widest(each.axes for each in accesses if sweep.time in each.axes)
    streamed = among(each for each in accesses if each.axes in widest_axes)
    return among(accesses) if streamed == _ABSENT else streamed, among(each.destination for each in sweep.steps)


def in_memory_order(indices: Iterable[Index], sweep: Sweep) -> list[Index]:
    return sorted(indices, key=lambda each: depth_of(each, sweep), reverse=True)


def tiled_grid(sweep: Sweep) -> list[Index]:
    """The innermost of the grid's indices. One that sets the range of the time is a scalar."""
    return in_memory_order((each for each in sweep.grid if each not in sweep.time.reach), sweep)[-_MOST_TILED:]


def grid_of(sweep: Sweep, indices: Iterable[Index]) -> tuple[Index, ...]:
    """A ragged batch is outermost, so that its one program more for the rows past the end changes no other's place."""
    batch = sweep.segments and sweep.segments.batch
    return tuple(sorted(in_memory_order(indices, sweep), key=lambda each: each is not batch))


def tiling_of(sweep: Sweep, dimensions: Mapping[Index, int], nodes: Iterable[Expr]) -> Tiling:
    spans = [each.axes.union(each.indices) if isinstance(each, Reduce) else each.axes for each in nodes]
    spans += [frozenset(each.indices) for each in sweep.equations]
    tiles = widest(each.intersection(dimensions) for each in spans)
    footprints = tuple(tuple(index for index in dimensions if index in each) for each in tiles)
    return Tiling(dimensions, footprints, frozenset(each for each in dimensions if depth_of(each, sweep)[0] == 0))


def held_tiles(indices: Iterable[Index]) -> dict[Index, Formula]:
    return {each: next_power_of_2(build.length(each)) for each in indices}


def elements_in(tiling: Tiling, tiles: Mapping[Index, Formula]) -> Formula:
    """Of the largest tile, along the indices that `tiles` has."""
    return largest(build.product(tiles[index] for index in each if index in tiles) for each in tiling.footprints)


def program_count(sweep: Sweep, launch: Launch) -> Formula:
    batch = sweep.segments.batch if sweep.segments and sweep.tailed else None
    return build.product(launch.tile_count(each) + int(each is batch) for each in launch.fusion.grid)


def step_count(sweep: Sweep) -> Formula:
    """Of a typical sequence."""
    time = sweep.time
    offsets = [each.tensor for each in accesses_of(sweep) if each.tensor.splits is not None and each.axes <= time.reach]
    if offsets and not time.has_static_range and segments_of(time) is None:
        assert offsets[0].splits is not None
        return cdiv(offsets[0].splits, maximum(offsets[0].shape[0] - 1, 1))
    return maximum(typical_length(time, Fusion("", sweep.stores, (), derived=tuple(accesses_of(sweep)))), 0)

"""How a loop nest's accesses lie in memory: the bytes that they move, and how wide their instructions are."""

from collections.abc import Iterable, Iterator

from kdsl.schedules.nest import alignment
from kdsl.schedules.nest.extents import likely_points, tile_fill
from kdsl.schedules.plan import Fusion, Launch
from kdsl.schedules.tma import stride_of
from kdsl.semantics import build
from kdsl.semantics.expr import ONE, Index, Load, Tensor, loads_in
from kdsl.semantics.formula import Formula, equal, largest, maximum, minimum, type_bytes, where
from kdsl.transforms.scratch import scratch_strides

VECTOR_BYTES, SECTOR_BYTES = 16, 32


def if_present(tensor: Tensor, amount: Formula) -> Formula:
    return where(alignment.when_present(tensor), amount, 0)


def stride(tensor: Tensor, dimension: int) -> Formula:
    is_packed = tensor.role in ("scratch", "output")
    return scratch_strides(tensor)[dimension] if is_packed else stride_of(tensor, dimension)


def distinct_bytes(tensor: Tensor, accesses: Iterable[Load], fusion: Fusion) -> Formula:
    """What the accesses touch, with each element counted once."""
    touched = (likely_points((each for each in fusion.indices if each in access.axes), fusion) for access in accesses)
    return minimum(build.total(touched), build.product(tensor.shape)) * type_bytes(tensor.element)


def vector_length(access: Load, launch: Launch) -> Formula:
    """The elements that one instruction moves. Triton must see that every row starts and ends on their boundary."""
    tensor, lengths = access.tensor, []
    for dimension, index in _unit_steps(access, launch):
        seen = alignment.common_multiple((*alignment.row_strides(access, dimension), *alignment.row_bounds([index])))
        hinted = alignment.hinted_multiple(launch) if access in alignment.row_accesses(launch) else ONE
        starts = alignment.common_multiple(alignment.row_starts(access.subscripts[dimension], index))
        multiple = minimum(where(seen < alignment.SEEN_BY_TRITON, hinted, seen), starts)
        widest = where(
            equal(stride_of(tensor, dimension), 1), minimum(multiple, VECTOR_BYTES // type_bytes(tensor.element)), 1
        )
        lengths.append(minimum(widest, launch.tiles[index]))
    return largest(lengths)


def sector_waste(access: Load, launch: Launch) -> Formula:
    """Caches move whole sectors, so a tile's short runs of neighbouring elements cost this many times their bytes."""
    tensor, steps, runs = access.tensor, dict(_unit_steps(access, launch)), []
    for dimension, index in steps.items():
        run = tile_fill(index, launch)
        if (outer := steps.get(dimension - 1)) is not None:  # whole rows run on into the next
            run *= where(run >= stride_of(tensor, dimension - 1), tile_fill(outer, launch), 1)
        runs.append(where(equal(stride_of(tensor, dimension), 1), run, 1))
    return maximum(SECTOR_BYTES / (largest(runs) * type_bytes(tensor.element)), 1)


def dependent_loads(load: Load) -> int:
    """The round trips to memory that it takes, those for its subscripts included."""
    return 1 + max(map(dependent_loads, loads_in(*load.subscripts)), default=0)


def _unit_steps(access: Load, launch: Launch) -> Iterator[tuple[int, Index]]:
    """Each dimension along which the lanes of a tile are neighbours, with the index of those lanes."""
    for dimension, subscript in enumerate(access.subscripts):
        if (index := alignment.lanes_along(subscript, launch)) is not None:
            yield dimension, index

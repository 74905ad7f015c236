"""How a loop nest's accesses lie in memory: the bytes that they move, and how wide their instructions are."""

from collections.abc import Iterable, Iterator

from kdsl.analysis.subscripts import linear_in
from kdsl.schedules.nest import alignment
from kdsl.schedules.nest.alignment import VECTOR_BYTES
from kdsl.schedules.nest.extents import likely_points, tile_fill
from kdsl.schedules.nest.taps import clamped_loads, taps_of
from kdsl.schedules.plan import Fusion, Launch
from kdsl.schedules.tma import stride_of
from kdsl.semantics import build
from kdsl.semantics.dtypes import ValueType
from kdsl.semantics.expr import ONE, Const, Expr, Index, Load, Tensor, cached_on_node, loads_in
from kdsl.semantics.formula import Formula, equal, host_call, largest, maximum, minimum, type_bytes, where
from kdsl.semantics.polynomial import polynomial

_NEARBY = 4  # lanes such as `i // 2` or `2 * i` count as a run of this fraction of their tile
_SHORT_ROWS, _TINY_TABLE = tuple(map(Const, range(2, 9))), 32  # in elements


def if_present(tensor: Tensor, amount: Formula) -> Formula:
    return where(alignment.when_present(tensor), amount, 0)


def distinct_bytes(tensor: Tensor, accesses: Iterable[Load], fusion: Fusion) -> Formula:
    """What the accesses touch, with each element counted once."""
    touched = (likely_points((each for each in fusion.indices if each in access.axes), fusion) for access in accesses)
    elements = minimum(build.total(touched), build.product(tensor.shape))
    return host_call("float", elements * type_bytes(tensor.element), type=ValueType.F32)


def vector_length(access: Load, launch: Launch) -> Formula:
    """The elements that one instruction moves. Triton must see that every row starts and ends on their boundary."""
    tensor, lengths = access.tensor, []
    for dimension, index in _unit_steps(access, launch):
        seen = alignment.common_multiple((*alignment.row_strides(access, dimension), *alignment.row_bounds([index])))
        hinted = maximum(alignment.hinted_multiple(launch), 1) if access in alignment.row_accesses(launch) else ONE
        starts = alignment.common_multiple(alignment.row_starts(access.subscripts[dimension], index))
        multiple = minimum(where(seen < alignment.SEEN_BY_TRITON, hinted, seen), starts)
        widest = where(
            equal(stride_of(tensor, dimension), 1),
            minimum(multiple, VECTOR_BYTES // type_bytes(tensor.element)),
            1,
        )
        lengths.append(minimum(widest, launch.tiles[index]))
    if launch.peeling and access in launch.peeling.accesses:
        lengths.append(minimum(launch.peeling.vector, VECTOR_BYTES // type_bytes(tensor.element)))
    return largest(lengths)


def tile_elements(access: Load, launch: Launch) -> Formula:
    return build.product(launch.tiles[index] for index in launch.tiling.dimensions if index in access.reach)


def tile_bytes(access: Load, launch: Launch) -> Formula:
    """Of the lanes that are in range."""
    fills = (tile_fill(index, launch) for index in launch.tiling.dimensions if index in access.reach)
    return build.product(fills) * type_bytes(access.tensor.element)


def run_bytes(access: Load, launch: Launch) -> Formula:
    """The length of the runs of neighbouring elements in a tile."""
    tensor, steps, runs = access.tensor, dict(_unit_steps(access, launch)), []
    for dimension, index in steps.items():
        run = tile_fill(index, launch)
        subscript, length = access.subscripts[dimension], build.length(index)
        for group in (each for each in launch.tiling.dimensions if each in subscript.axes - {index}):
            if (linear := linear_in(subscript, group)) and linear[0] == polynomial(length):  # as in `8 * g + i`
                run *= where(run >= length, tile_fill(group, launch), 1) if length.is_static else ONE
        if (outer := steps.get(dimension - 1)) is not None:  # whole rows run on into the next
            run *= where(run >= stride_of(tensor, dimension - 1), tile_fill(outer, launch), 1)
        runs.append(where(equal(stride_of(tensor, dimension), 1), run, 1))
    for last in (
        each for each in access.subscripts[-1:] if len(access.subscripts) - 1 not in steps and not loads_in(each)
    ):
        runs += [tile_fill(index, launch) / _NEARBY for index in launch.tiling.dimensions if index in last.axes]
    runs += _nearby_runs(access, steps, launch)
    if access in clamped_loads(launch.fusion, launch.tiling):  # its lanes are near enough to share their sectors
        runs += [tile_fill(index, launch) for index in launch.tiling.contiguous if index in access.reach]
    return maximum(1, *runs) * type_bytes(tensor.element)


def _nearby_runs(access: Load, steps: dict[int, Index], launch: Launch) -> Iterator[Formula]:
    """Lanes that share their sectors though they are no neighbours: a component of short rows, or a tiny table."""
    *_, last = (ONE, *access.subscripts)
    rank, tensor = len(access.subscripts), access.tensor
    if isinstance(last, Const) and rank > 1 and tensor.shape[-1] in _SHORT_ROWS and rank - 2 in steps:
        yield tile_fill(steps[rank - 2], launch) / tensor.shape[-1]
    elif rank == 1 and loads_in(last) and isinstance(size := tensor.shape[0], Const) and int(size.value) <= _TINY_TABLE:
        yield tile_elements(access, launch)


def runs_along_last(access: Load, launch: Launch) -> bool:
    """Whether the access runs along the tile's last dimension, if the tensor's own last is contiguous."""
    index = alignment.lanes_along(access.subscripts[-1], launch) if access.subscripts else None
    return index is not None and launch.tiling.dimensions[index] == launch.tiling.rank - 1


def overlaps_others(load: Load, fusion: Fusion) -> bool:
    """Whether it is a window that the next tap reads most of again, in a loop or written out."""
    taps = set(taps_of(fusion))
    slides = any(each.axes & taps and each.axes - taps and not loads_in(each) for each in load.subscripts)
    return slides or is_shifted(load, fusion)


def is_shifted(load: Load, fusion: Fusion) -> bool:
    """Whether its subscripts are those of an earlier load, plus numbers."""
    first = next(each for each in fusion.loads if each.tensor == load.tensor and each.reach == load.reach)
    shifts = (polynomial(own) - polynomial(other) for own, other in zip(load.subscripts, first.subscripts, strict=True))
    return first is not load and not any(each.atoms for each in shifts)


@cached_on_node
def dependent_loads(load: Expr) -> int:
    """The round trips to memory that it takes, those for its subscripts included."""
    return 1 + max(map(dependent_loads, loads_in(*load.children)), default=0)


def _unit_steps(access: Load, launch: Launch) -> Iterator[tuple[int, Index]]:
    """Each dimension along which the lanes of a tile are neighbours, with the index of those lanes."""
    for dimension, subscript in enumerate(access.subscripts):
        if (index := alignment.lanes_along(subscript, launch)) is not None:
            yield dimension, index

"""Taps: the indices of a reducer that slide a window or pick rows to gather. They often have few points."""

from collections.abc import Iterator

from kdsl.analysis.subscripts import linear_in, steps_by_one
from kdsl.analysis.tiny_matmul import MOST_POINTS
from kdsl.schedules.nest.extents import largest_loads
from kdsl.schedules.nest.selection import ordered_indices
from kdsl.schedules.plan import Fusion, Launch, Tiling, is_part
from kdsl.semantics import build
from kdsl.semantics.expr import F32, ZERO, Expr, Index, Load, Reduce, loads_in
from kdsl.semantics.formula import Formula, equal, where
from kdsl.semantics.polynomial import polynomial

_MOST_UNROLLED = 16  # steps, of a loop and those inside it


def taps_of(fusion: Fusion) -> list[Index]:
    reduced = dict.fromkeys(index for reducer in fusion.reducers for index in reducer.indices)
    selected = ordered_indices(fusion)
    subscripts = [each for load in largest_loads(fusion) for each in load.subscripts]
    subscripts = [ZERO if _is_taken_whole(each, fusion) else each for each in subscripts]
    return [
        index
        for index in reduced
        if index.is_rectangular and not is_part(index) and index not in fusion.grid and index not in selected
        if (own := [each for each in subscripts if index in each.axes]) and all(_slides(each, index) for each in own)
    ]


def _is_taken_whole(subscript: Expr, fusion: Fusion) -> bool:
    """Whether a reducer runs over its groups and their members too, as in a norm of all heads together."""
    is_reduced = len(subscript.axes) > 1 and any(subscript.axes.issubset(each.indices) for each in fusion.reducers)
    return is_reduced and any(not _slides(subscript, index) for index in subscript.axes)


def _slides(subscript: Expr, index: Index) -> bool:
    """Not so for a whole dimension, or for a group such as `g * size + i`, whose points lie together."""
    others, own = subscript.axes - {index}, linear_in(subscript, index)
    steps = (linear[0] for other in others if (linear := linear_in(subscript, other)))
    return bool(others) and (own is None or own[0] * polynomial(build.length(index)) not in steps)


def sums_windows(node: Expr) -> bool:
    """Whether it is a convolution, whose neighbouring results read the same elements."""
    return isinstance(node, Reduce) and node.kind == "sum" and slides_a_window(node)


def slides_a_window(node: Reduce) -> bool:
    subscripts = (each for load in loads_in(node.body) for each in load.subscripts if not loads_in(each))
    sliding = (each for each in subscripts if not each.axes.isdisjoint(node.axes))
    return any(_slides(each, index) for each in sliding for index in node.indices if index in each.axes)


def gathers_windows(fusion: Fusion) -> bool:
    """Whether several taps move one loaded subscript, as in bilinear sampling. Each then has addresses of its own."""
    taps = taps_of(fusion)
    subscripts = (each for load in largest_loads(fusion) for each in load.subscripts)
    return any(loads_in(each) and len(each.axes.intersection(taps)) > 1 for each in subscripts)


def resamples_rows(fusion: Fusion) -> bool:
    """Whether all its largest loads go along their rows an element at a time: by windows, a stride or arithmetic."""
    taps, loads = set(taps_of(fusion)), largest_loads(fusion)

    def is_resampled(load: Load) -> bool:
        last = load.subscripts[-1] if load.subscripts else ZERO
        if not _goes_with_floats(load, fusion) or last.axes.isdisjoint(fusion.grid):
            return False
        if any(steps_by_one(last, index) for index in last.axes):
            return any(steps_by_one(each, tap) for tap in taps & last.axes for each in (last, -last))
        is_alone = sum(each.tensor == load.tensor for each in loads) == 1  # or it may be one of a pair
        return is_alone or not any(linear_in(last, index) for index in last.axes)

    return bool(loads) and all(map(is_resampled, loads))


def _goes_with_floats(load: Load, fusion: Fusion) -> bool:
    """Whether it is of floats, or is read beside some as a pooling's picks are. Other integers may be packed words."""
    is_beside = any(each.types == F32 and each.subscripts == load.subscripts for each in fusion.loads)
    return load.types == F32 or (is_beside and load.is_integer and not load.tensor.optional)


def clamped_loads(fusion: Fusion, tiling: Tiling) -> list[Load]:
    """Of a fusion that resamples rows: the loads of floats that have no vectors to lose, and no writer to race with."""
    loads = (each for each in fusion.loads if each.subscripts and each.tensor.role == "input")
    loads = (each for each in loads if _goes_with_floats(each, fusion))
    return [each for each in loads if each.subscripts[-1] not in tiling.contiguous] if resamples_rows(fusion) else []


def is_short(index: Index) -> Formula:
    return build.length(index) <= MOST_POINTS


def unrolled_steps(index: Index, launch: Launch) -> Formula | None:
    """The steps of a loop over a tap, if they are few enough to unroll, or else 1. None for another loop."""
    if index not in (taps := taps_of(launch.fusion)):
        return None
    steps = build.product(build.length(each) for each in dict.fromkeys(_inside(index, launch.fusion)) if each in taps)
    is_unrolled = equal(launch.tiles[index], 1) & (build.length(index) > 0) & (steps <= _MOST_UNROLLED)
    return where(is_unrolled & is_short(index), build.length(index), 1)


def _inside(index: Index, fusion: Fusion) -> Iterator[Index]:
    """The index, and those whose loops run in each of its steps."""
    for reducer in fusion.reducers:
        if index in reducer.indices:
            yield from reducer.indices[reducer.indices.index(index) :]
        elif index in reducer.reach:
            yield from reducer.indices

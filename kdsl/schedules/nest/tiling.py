"""Gives a fusion's indices their tile dimensions, in the order that memory has them."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from kdsl.analysis.contraction import widest
from kdsl.analysis.subscripts import steps_by_one
from kdsl.schedules.nest.selection import term_span
from kdsl.schedules.nest.taps import resamples_rows, taps_of
from kdsl.schedules.plan import Fusion, Tiling, is_part
from kdsl.semantics.expr import Index, Load, loads_in
from kdsl.transforms.segments import offsets_of

_MOST_TILED_GRID_INDICES, _MOST_TILED_PATCH_INDICES = 3, 5


def tile_fusion(fusion: Fusion) -> tuple[Fusion, Tiling]:
    """Also sorts the grid, so that neighbouring programs touch neighbouring memory."""
    whole = [each for each in fusion.accesses if not any(map(is_part, each.axes))]  # partial results matter less
    depths = _depths(fusion.accesses) | _depths(whole) | {index: -1 for index in fusion.grid if is_part(index)}
    if resamples_rows(fusion):  # the lanes go along the rows that are written, wherever those that are read lie
        scatters = any(each.accumulates for each in fusion.equations)  # then along those that are read as they lie
        direct = [each for each in fusion.loads if scatters and all(isinstance(at, Index) for at in each.subscripts)]
        depths |= _depths([*(each.destination for each in fusion.equations), *direct])
    depths |= {index: depths[index] + 0.25 for index in taps_of(fusion) if index in depths}
    order = sorted(fusion.indices, key=lambda index: -depths.get(index, len(depths) + 1))
    fusion = replace(fusion, grid=tuple(index for index in order if index in fusion.grid))
    scalars = scalar_indices(fusion)
    spans = [frozenset(equation.indices) for equation in fusion.equations]
    spans += [span for reducer in fusion.reducers for span in (term_span(reducer), reducer.reach)]
    spans = widest(span - scalars for span in spans)
    # Indices that never meet in one value share a dimension. They are counted from the innermost.
    from_end: dict[Index, int] = {}
    for index in (index for index in reversed(order) if index not in scalars):
        taken = {from_end.get(other) for span in spans if index in span for other in span}
        from_end[index] = next(free for free in itertools.count() if free not in taken)
    last = max(from_end.values(), default=0)
    dimensions = {index: last - position for index, position in from_end.items()}
    footprints = tuple(tuple(index for index in order if index in span) for span in spans if span)
    return fusion, Tiling(dimensions, footprints, frozenset(index for index in dimensions if depths.get(index) == 0))


def _depths(accesses: Sequence[Load]) -> dict[Index, float]:
    """How far each index is from the last dimension of the largest accesses. 0 is unit stride."""
    depths: dict[Index, float] = {}
    for access in accesses:
        if any(access.axes < other.axes for other in accesses):
            continue
        for distance, subscript in enumerate(reversed(access.subscripts)):
            for index in subscript.axes:
                depth = distance + (0 if steps_by_one(subscript, index) else 0.5)
                depths[index] = min(depth, depths.get(index, depth))
    return depths


def scalar_indices(fusion: Fusion) -> frozenset[Index]:
    """Grid indices that a program takes one value of: parts, those that pick a ragged range, and the outermost."""
    reduced = {index for reducer in fusion.reducers for index in reducer.indices}
    ranges = (index for index in fusion.indices if not (fusion.purpose == "segments" and offsets_of(index)))
    bounds = (bound for index in ranges for bound in index.children)
    ragged = {index for load in loads_in(*bounds) for index in load.reach}
    tiled = [index for index in fusion.grid if index not in ragged and not is_part(index)]
    return frozenset(fusion.grid).difference(tiled[-_MOST_TILED_GRID_INDICES:], _of_patches(fusion, tiled), reduced)


def _of_patches(fusion: Fusion, tiled: list[Index]) -> list[Index]:
    """Where several indices share the last dimension of an access, as in `w * P + j`, each may be short."""
    lasts = (each.subscripts[-1] for each in fusion.accesses if each.subscripts and each.axes.issuperset(tiled))
    shared = {index for last in lasts if len(last.axes) > 1 and not loads_in(last) for index in last.axes}
    return [index for index in tiled if index in shared][-_MOST_TILED_PATCH_INDICES:]

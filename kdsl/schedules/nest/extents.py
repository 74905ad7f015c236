"""How large a fusion's indices and tiles are, as formulas."""

from __future__ import annotations

from collections.abc import Mapping

from kdsl.schedules.formulas import extent, formula, times
from kdsl.schedules.plan import Formula, Fusion, Launch, Strided, Tiling, is_part
from kdsl.semantics.expr import Index, Load, loads_in

ELEMENTS = "launch.elements"  # the term for a variant's largest tile
_UNKNOWN_EXTENT = "128"


def grid_rows(fusion: Fusion) -> list[Index]:
    """The grid without its parts."""
    return [index for index in fusion.grid if not is_part(index)]


def shared_out(fusion: Fusion) -> list[Index]:
    return [index for index in fusion.indices if isinstance(index, Strided)]


def likely_extent(index: Index, fusion: Fusion) -> Formula:
    """For a range that is not known on the host, the size of a dimension that the index addresses."""
    if index.lo.is_static and index.hi.is_static:
        return extent(index)
    for access in fusion.accesses:
        if index in access.subscripts:
            return formula(access.tensor.shape[access.subscripts.index(index)])
    return _UNKNOWN_EXTENT


def tile_count(index: Index, fusion: Fusion, tiles: dict[Index, Formula]) -> Formula:
    length = likely_extent(index, fusion)
    return f"cdiv({length}, {tiles[index]})" if index in tiles else f"({length})"


def footprints(tiling: Tiling, tiles: Mapping[Index, Formula]) -> list[Formula]:
    return [times(tiles[index] for index in footprint) for footprint in tiling.footprints]


def held_elements(launch: Launch, with_parts: bool = True) -> list[Formula]:
    held = {index for index in launch.fusion.held if with_parts or not is_part(index)}
    spans = ([index for index in footprint if index in held] for footprint in launch.tiling.footprints)
    return [times(launch.tiles[index] for index in span) for span in spans]


def column_length(fusion: Fusion, tiling: Tiling) -> Formula | None:
    """How many points are reduced, if that is done across rows whose elements the grid divides up."""
    reduced = dict.fromkeys(index for reducer in fusion.reducers for index in reducer.indices if not is_part(index))
    if not reduced or not tiling.contiguous.isdisjoint(reduced) or tiling.contiguous.isdisjoint(fusion.grid):
        return None
    return times(f"({likely_extent(index, fusion)})" for index in reduced)


def largest_loads(fusion: Fusion) -> list[Load]:
    loads = loads_in(*fusion.expressions)
    return [load for load in loads if not any(load.reach < other.reach for other in loads)]

"""What an untuned call of the map and reduce schedules gets: its variant, tiles and warps."""

from __future__ import annotations

from kdsl.analysis.tiny_matmul import MOST_POINTS
from kdsl.schedules.formulas import extent, largest, times
from kdsl.schedules.nest.extents import (
    ELEMENTS,
    column_length,
    grid_rows,
    held_elements,
    largest_loads,
    likely_extent,
    shared_out,
    tile_count,
)
from kdsl.schedules.nest.variants import Arrangement
from kdsl.schedules.plan import Formula, Fusion, Launch, Tiling
from kdsl.semantics.expr import Index, loads_in

# In elements.
_LONGEST_HELD_ROW = 16384
_SMALL_TILE, _USUAL_TILE, _LOOPED_TILE = 512, "gpu.tile", "2 * gpu.tile"
_LONGEST_UNSPLIT_COLUMN = 128
_TRANSPOSE_EDGE = 64
MERGE_TILE, MERGE_WIDTH = 4096, 32
_SHORT_COLUMN, _LONGEST_HELD_COLUMN = 16, 512
_THREADS_COLUMN = 8  # the longest that one thread holds whole


def tile_room(index: Index, fusion: Fusion, tiling: Tiling, tiles: dict[Index, Formula]) -> Formula:
    """How large a default tile of the index may be, beside the tiles of the indices inside it."""
    if fusion.purpose == "merge" or fusion.has_loops:
        budget = str(MERGE_TILE if fusion.purpose == "merge" else _LOOPED_TILE)
    else:  # a small problem takes small tiles, to reach more multiprocessors
        work = times(f"({extent(each)})" for each in dict.fromkeys((*fusion.grid, *tiling.footprints[0])))
        budget = f"min({_USUAL_TILE}, max({_SMALL_TILE}, {work} // (2 * gpu.sms)))"
    beside = [[other for other in each if other is not index] for each in tiling.footprints if index in each]
    reserved = {each: _whole_if_short(each, fusion) for each in _reusing(fusion)}
    taken = reserved | tiles
    used = largest(times(taken.get(other, "1") for other in others) for others in beside)
    room = budget if used == "1" else f"{budget} // ({used})"
    if fusion.purpose == "merge":
        return f"min({room}, config.merge)" if index in tiling.contiguous else room
    if any(other in tiling.contiguous and other not in tiles for others in beside for other in others):
        share = f"min({room}, {_TRANSPOSE_EDGE})"
    else:
        share = _share(room, index, fusion, tiling, tiles)
    if index not in fusion.grid and reserved:  # each thread adds up a short product alone
        return f"1 if {likely_extent(index, fusion)} <= {MOST_POINTS} else {share}"
    return share


def _share(room: Formula, index: Index, fusion: Fusion, tiling: Tiling, tiles: dict[Index, Formula]) -> Formula:
    """How much of the room the index should take, given where it lies in memory."""
    if fusion.has_loops and index in fusion.grid and index not in tiling.contiguous:
        others = (tile_count(each, fusion, tiles) for each in grid_rows(fusion) if each is not index)
        return f"min({room}, {times([f'({extent(index)})', *others])} // (2 * gpu.sms))"
    if not fusion.has_loops and index in tiling.contiguous and (column := column_length(fusion, tiling)) is not None:
        return f"max({room}, gpu.tile // 2 if {column} <= {_THREADS_COLUMN} else {MERGE_WIDTH})"
    if fusion.has_loops and (column := column_length(fusion, tiling)) is not None:
        # Each thread adds up a short column alone. A long one is cut among the warps, in narrower tiles.
        if index not in fusion.grid:
            return f"{room} if {column} > {_SHORT_COLUMN} else 1"
        return f"min({room}, {4 * _TRANSPOSE_EDGE} if {column} > {_SHORT_COLUMN} else gpu.tile // 2)"
    return room


def _reusing(fusion: Fusion) -> list[Index]:
    """The rows that share one of the largest loads. A tile that leaves room for a few of them makes it only once."""
    reduced = {index for reducer in fusion.reducers for index in reducer.indices}
    if len(reduced) > 1 or not all(index.is_rectangular for index in fusion.indices):
        return []
    return [index for index in grid_rows(fusion) if any(index not in load.reach for load in largest_loads(fusion))]


def _whole_if_short(index: Index, fusion: Fusion) -> Formula:
    length = likely_extent(index, fusion)
    return f"(next_power_of_2({length}) if {length} <= {MOST_POINTS} else 1)"


def default_warps(launch: Launch) -> Formula:
    usual = f"fit(16, max({ELEMENTS} // 512, min({ELEMENTS} // 128, 4)))"
    if launch.fusion.has_loops:
        return usual
    shared = _shared_vector(launch.fusion)
    if (column := column_length(launch.fusion, launch.tiling)) is not None:
        most = "16" if shared is None else f"max({column} // 32, 4)"
        return f"min({usual}, 4 if {column} <= {_THREADS_COLUMN} else {most})"
    if shared is None:
        return usual
    # Triton would lay the tile out as it does the vector, thinly across the warps, and reduce it through them all.
    is_thin = f"128 <= {launch.tiles[shared]} and {launch.tiles[shared]} <= 512 and {ELEMENTS} == 2048"
    return f"1 if gpu.warp_size == 32 and {is_thin} else {usual}"


def _shared_vector(fusion: Fusion) -> Index | None:
    """The index of a reducer over one matrix and a vector that its rows share."""
    matrices = set(largest_loads(fusion))
    for reducer in fusion.reducers if len(matrices) == 1 else ():
        loads = {load for load in loads_in(reducer.body) if load.reach.issuperset(reducer.indices)}
        if len(reducer.indices) == 1 and matrices < loads:
            return reducer.indices[0]
    return None


def when_preferred(arrangement: Arrangement, launches: list[Launch]) -> Formula:
    """When an untuned call should take the variant, if it has taken none of those before it."""
    match arrangement.name, arrangement.has_looped_rival:
        case "row", True:
            return _when_to_hold_columns(launches) or _rows_fit(launches)
        case "columns", True if grid_rows(launches[0].fusion):
            # Where programs can divide up the columns, a short one is not worth a merge.
            length = times(f"({extent(index)})" for index in shared_out(launches[0].fusion))
            return f"{_rows_fit(launches)} and {length} > {_SHORT_COLUMN}"
        case "row" | "columns", _:
            return _rows_fit(launches)
        case "split", True:
            return _when_to_split(launches)
    return "True"


def _rows_fit(launches: list[Launch]) -> Formula:
    """No knob is set yet, so the parts of a split sum cannot count."""
    held = (each for launch in launches for each in held_elements(launch, with_parts=False))
    return f"{largest(held)} <= {_LONGEST_HELD_ROW}"


def _when_to_hold_columns(launches: list[Launch]) -> Formula | None:
    """None unless every launch reduces down columns."""
    columns = [column_length(launch.fusion, launch.tiling) for launch in launches]
    if not all(columns):
        return None
    # A loop down the columns is as quick, unless it would have to read them again to write them.
    is_rewritten = any(not each.fusion.held.isdisjoint(e.indices) for each in launches for e in each.fusion.equations)
    return f"{largest(filter(None, columns))} <= {_LONGEST_HELD_COLUMN}" if is_rewritten else "False"


def _when_to_split(launches: list[Launch]) -> Formula:
    fusion, contiguous = launches[0].fusion, launches[0].tiling.contiguous
    rows, long = grid_rows(fusion), shared_out(fusion)
    if not long:  # equations that would otherwise share a launch over their common indices
        rows = [index for index in rows if all(index in launch.fusion.grid for launch in launches)]
        long = [index for index in grid_rows(fusion) if index not in rows]
    # One program takes one row of a contiguous reduction, but many columns of a strided one.
    programs = times(f"cdiv({extent(i)}, {MERGE_WIDTH})" if i in contiguous else f"({extent(i)})" for i in rows)
    length = times(f"({likely_extent(index, fusion)})" for index in long)
    limit = _LONGEST_HELD_ROW if contiguous.intersection(long) else _LONGEST_UNSPLIT_COLUMN
    return f"{programs} < 4 * gpu.sms and {length} > {limit}"

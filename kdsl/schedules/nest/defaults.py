"""What an untuned call of the map and reduce schedules gets: its variant, tiles and warps."""

from kdsl.analysis.tiny_matmul import MOST_POINTS
from kdsl.schedules.nest import extents
from kdsl.schedules.nest.extents import ELEMENTS, Tiles, column_length, grid_rows, largest_loads, likely_points
from kdsl.schedules.nest.variants import Arrangement
from kdsl.schedules.plan import Fusion, Launch, Tiling
from kdsl.semantics import build, formula
from kdsl.semantics.expr import FALSE, ONE, TRUE, Const, Index, loads_in
from kdsl.semantics.formula import Formula, config, equal, fit, gpu, largest, maximum, minimum, where

# In elements.
_LONGEST_HELD_ROW = 16384
_SMALL_TILE = 512
_LONGEST_UNSPLIT_COLUMN = 128
_TRANSPOSE_EDGE = 64
MERGE_TILE, MERGE_WIDTH = 4096, 32
_SHORT_COLUMN, _LONGEST_HELD_COLUMN = 16, 512
_THREADS_COLUMN = 8  # the longest that one thread holds whole


def tile_limit(index: Index, fusion: Fusion, tiling: Tiling, tiles: Tiles) -> Formula:
    """How large a default tile of the index may be, beside the tiles of the indices inside it."""
    if fusion.is_merge or fusion.has_loops:
        budget = Const(MERGE_TILE) if fusion.is_merge else 2 * gpu.tile
    else:  # a small problem takes small tiles, to reach more SMs
        work = build.product(map(build.length, dict.fromkeys((*fusion.grid, *tiling.footprints[0]))))
        budget = minimum(gpu.tile, maximum(_SMALL_TILE, work // (2 * gpu.sms)))
    beside = [[other for other in each if other is not index] for each in tiling.footprints if index in each]
    lengths = {each: likely_points([each], fusion) for each in _rows_that_share_a_load(fusion)}
    taken = {**{each: where(n <= MOST_POINTS, formula.next_power_of_2(n), 1) for each, n in lengths.items()}, **tiles}
    room = budget // largest(build.product(taken.get(other, ONE) for other in others) for others in beside)
    if fusion.is_merge:
        return minimum(room, config.merge) if index in tiling.contiguous else room
    if any(other in tiling.contiguous and other not in tiles for others in beside for other in others):
        share = minimum(room, _TRANSPOSE_EDGE)
    else:
        share = _share(room, index, fusion, tiling, tiles)
    if index not in fusion.grid and lengths:  # each thread adds up a tiny matmul alone
        return where(likely_points([index], fusion) <= MOST_POINTS, 1, share)
    return share


def _share(room: Formula, index: Index, fusion: Fusion, tiling: Tiling, tiles: Tiles) -> Formula:
    """How much of the room the index should take, given where it lies in memory."""
    if fusion.has_loops and index in fusion.grid and index not in tiling.contiguous:
        others = extents.likely_tiles((each for each in grid_rows(fusion) if each is not index), fusion, tiles)
        return minimum(room, build.length(index) * others // (2 * gpu.sms))
    if (column := column_length(fusion, tiling)) is None:
        return room
    if not fusion.has_loops:
        least = where(column <= _THREADS_COLUMN, gpu.tile // 2, MERGE_WIDTH)
        return maximum(room, least) if index in tiling.contiguous else room
    # Each thread adds up a short column alone. A long one is cut among the warps, in narrower tiles.
    if index not in fusion.grid:
        return where(column > _SHORT_COLUMN, room, 1)
    return minimum(room, where(column > _SHORT_COLUMN, 4 * _TRANSPOSE_EDGE, gpu.tile // 2))


def _rows_that_share_a_load(fusion: Fusion) -> list[Index]:
    """The grid's indices that one of the largest loads lacks. A tile that has them whole makes that load only once."""
    reduced = {index for reducer in fusion.reducers for index in reducer.indices}
    if len(reduced) > 1 or not all(index.is_rectangular for index in fusion.indices):
        return []
    return [index for index in grid_rows(fusion) if any(index not in load.reach for load in largest_loads(fusion))]


def default_warps(launch: Launch) -> Formula:
    usual = fit(16, maximum(ELEMENTS // 512, minimum(ELEMENTS // 128, 4)))
    if launch.fusion.has_loops:
        return usual
    vector = _gemv_index(launch.fusion)
    if (column := column_length(launch.fusion, launch.tiling)) is not None:
        return minimum(usual, where(column <= _THREADS_COLUMN, 4, 16 if vector is None else maximum(column // 32, 4)))
    if vector is None:
        return usual
    # Triton would lay the tile out as it does the vector, thinly across the warps, and reduce it through them all.
    is_thin = (launch.tiles[vector] >= 128) & (launch.tiles[vector] <= 512) & equal(ELEMENTS, 2048)
    return where(equal(gpu.warp_size, 32) & is_thin, 1, usual)


def _gemv_index(fusion: Fusion) -> Index | None:
    """The index of a reducer over one matrix and a vector that its rows share."""
    matrices = set(largest_loads(fusion))
    for reducer in fusion.reducers if len(matrices) == 1 else ():
        loads = {load for load in loads_in(reducer.body) if load.reach.issuperset(reducer.indices)}
        if len(reducer.indices) == 1 and matrices < loads:
            return reducer.indices[0]
    return None


def when_preferred(arrangement: Arrangement, launches: list[Launch]) -> Formula:
    """When an untuned call should take the variant, if it has taken none of those before it."""
    first = launches[0].fusion
    columns = [length for each in launches if (length := column_length(each.fusion, each.tiling)) is not None]
    rows_fit = extents.held_elements(launches, with_parts=False) <= _LONGEST_HELD_ROW  # no knob is set yet
    match arrangement.name, arrangement.has_looped_rival:
        case "row", True if len(columns) == len(launches):
            # A loop down the columns is as quick, unless it would have to read them again to write them.
            fusions = (launch.fusion for launch in launches)
            rereads = any(fusion.held.intersection(each.indices) for fusion in fusions for each in fusion.equations)
            return largest(columns) <= _LONGEST_HELD_COLUMN if rereads else FALSE
        case "columns", True if grid_rows(first):
            # Where programs can divide up the columns, a short one is not worth a merge.
            return rows_fit & (build.product(map(build.length, extents.split_loops(first))) > _SHORT_COLUMN)
        case "row" | "columns", _:
            return rows_fit
        case "split", True:
            return _when_to_split(launches)
    return TRUE


def _when_to_split(launches: list[Launch]) -> Formula:
    fusion, contiguous = launches[0].fusion, launches[0].tiling.contiguous
    rows, long = grid_rows(fusion), extents.split_loops(fusion)
    if not long:  # equations that would otherwise share a launch over their common indices
        rows = [index for index in rows if all(index in launch.fusion.grid for launch in launches)]
        long = [index for index in grid_rows(fusion) if index not in rows]
    # One program takes one row of a contiguous reduction, but many columns of a strided one.
    programs = extents.likely_tiles(rows, fusion, dict.fromkeys(contiguous, Const(MERGE_WIDTH)))
    limit = _LONGEST_HELD_ROW if contiguous.intersection(long) else _LONGEST_UNSPLIT_COLUMN
    return (programs < 4 * gpu.sms) & (likely_points(long, fusion) > limit)

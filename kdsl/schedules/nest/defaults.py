"""The variants that the estimate weighs, and the few settings of each knob, of which the first is the default."""

from kdsl.analysis.tiny_matmul import MOST_POINTS
from kdsl.cost.instructions import instructions, instructions_over
from kdsl.schedules.nest import extents
from kdsl.schedules.nest.extents import ELEMENTS, Tiles, column_length, grid_rows, largest_loads, likely_points
from kdsl.schedules.nest.fusion import outermost_reducers
from kdsl.schedules.nest.loops import rereads
from kdsl.schedules.nest.selection import ordered_indices
from kdsl.schedules.nest.taps import gathers_windows, is_short, resamples_rows, taps_of
from kdsl.schedules.nest.threads import gemv_vectors
from kdsl.schedules.nest.tiling import tile_fusion
from kdsl.schedules.nest.traffic import dependent_loads
from kdsl.schedules.nest.variants import Arrangement
from kdsl.schedules.plan import Fusion, Launch, Tiling, is_part
from kdsl.schedules.tma import stride_of
from kdsl.semantics import build, formula
from kdsl.semantics.expr import F32, FALSE, ONE, TRUE, Const, Given, Index, Load, Option, Selection, axes_in_order, walk
from kdsl.semantics.formula import Formula, cdiv, config, divides, fit, gpu, largest, maximum, minimum, where
from kdsl.semantics.guards import when_used

# In elements.
MERGE_TILE, MERGE_WIDTH = 4096, 32
_SMALL_TILE = 512
_NARROW, _MEDIUM = 64, 256  # along a contiguous index, of which the first is a cache line or two
_SHARING_ROWS, _FEW_RANKS, _LONG_SORT = 16, 64, 1024
_PLACES = 128  # one for each thread of four warps
_LONG_TILES, _LONG_HEAVY_TILES = (8192, 16384, 32768), (4096, 8192)
_EASY_ROW, _LONGEST_HELD_ROW, _LARGEST_HELD_PLANE = 8192, 16384, 32768
_SHORT_COLUMN, _LONGEST_UNSPLIT_COLUMN, _LONGEST_HELD_COLUMN = 16, 128, 512
_FEWEST_STEPS = 3  # of a loop whose loads are to be pipelined
_LIBRARY_FUNCTION = 20  # the fewest instructions that one takes
_FEW_LOADS, _FEW_INSTRUCTIONS = 3, 24  # for each element


def tile_limits(index: Index, fusion: Fusion, tiling: Tiling, tiles: Tiles) -> tuple[Formula, ...]:
    """How large the index's tile may be, beside the tiles that are already settled."""
    beside = [[other for other in each if other is not index] for each in tiling.footprints if index in each]
    lengths = {each: likely_points([each], fusion) for each in _rows_that_share_a_load(fusion)}
    taken = {**{each: where(n <= MOST_POINTS, formula.next_power_of_2(n), 1) for each, n in lengths.items()}, **tiles}
    settled = largest(build.product(taken.get(other, ONE) for other in others) for others in beside)
    room = _budget(fusion, tiling) // settled
    if fusion.is_merge:
        return (minimum(room, config.merge) if index in tiling.contiguous else room,)
    if index in taps_of(fusion):
        return (where(is_short(index), 1, room), *[ONE] * resamples_rows(fusion))
    later = [other for others in beside for other in others if other not in tiles and other not in taps_of(fusion)]
    if index in fusion.grid and _goes_by_planes(fusion):
        return (_in_a_plane(room, settled, index, later, fusion, tiling),)
    if index in tiling.contiguous:
        limits = _along_memory(room, index, later, fusion, tiling)
    elif index in fusion.grid and _lies_within_a_reducer(later, fusion, tiling):
        limits = (minimum(room, 2 * _NARROW // settled),)  # groups of channels, as many as make runs of whole lines
    else:
        limits = _across_memory(room, minimum(room, gpu.tile // 2 // settled), index, later, fusion, tiles)
    if index not in fusion.grid and lengths:  # each thread adds up a tiny matmul alone
        return tuple(where(likely_points([index], fusion) <= MOST_POINTS, 1, each) for each in limits)
    return limits


def _goes_by_planes(fusion: Fusion) -> bool:
    """Not so where a thread already has several rows, each with a sum of its own."""
    return resamples_rows(fusion) and _accumulators(fusion) == 1


def _accumulators(fusion: Fusion) -> int:
    return max(min(len(fusion.equations), len(outermost_reducers(*fusion.expressions))), 1)


def _in_a_plane(
    room: Formula, settled: Formula, index: Index, later: list[Index], fusion: Fusion, tiling: Tiling
) -> Formula:
    """Where rows are resampled, a thread takes one place in many planes, and so works out its subscripts once."""
    length, places = likely_points([index], fusion), minimum(room, _PLACES // settled)
    if index in tiling.contiguous:
        places = where(_is_wasteful(length, places), minimum(places, maximum(_snug(length), gpu.warp_size)), places)
    return maximum(places, room // fit(likely_points(dict.fromkeys(later), fusion), room))


def _lies_within_a_reducer(later: list[Index], fusion: Fusion, tiling: Tiling) -> bool:
    """Whether one reducer has both the contiguous index and an outer one, as in a channels-last group norm."""
    spans = (set(each.indices) for each in fusion.reducers)
    return any(span & tiling.contiguous and not span.isdisjoint(later) for span in spans)


def _budget(fusion: Fusion, tiling: Tiling) -> Formula:
    """The elements of a usual tile. A small problem takes small tiles, to reach more SMs."""
    if fusion.is_merge:
        return Const(MERGE_TILE)
    if fusion.purpose == "segments":  # each lane has an address and a mask of its own
        return gpu.tile // 2
    if fusion.has_loops and not taps_of(fusion):
        usual = gpu.tile if _is_heavy(fusion, tiling) else 2 * gpu.tile
        if not _keeps_column_sums(fusion, tiling):
            return usual
        usual = gpu.tile if _calls_the_library(fusion, tiling) else usual
        work = largest(likely_points(each, fusion) for each in tiling.footprints)
        return minimum(usual, work // (2 * gpu.sms * _FEWEST_STEPS))
    if gathers_windows(fusion) and not resamples_rows(fusion):  # with two vectors a thread, its taps spill
        return Const(_SMALL_TILE)
    work = likely_points(dict.fromkeys((*grid_rows(fusion), *tiling.footprints[0])), fusion)
    usual = minimum(gpu.tile, maximum(_SMALL_TILE, work // (2 * gpu.sms)))
    if _goes_by_planes(fusion) and len(taps_of(fusion)) > 1 and max(map(dependent_loads, fusion.loads)) == 1:
        return usual // 2  # each plane has all the loads of its window in registers
    return usual // _accumulators(fusion) if taps_of(fusion) else usual


def _keeps_column_sums(fusion: Fusion, tiling: Tiling) -> bool:
    """Whether each program holds whole rows, and loops over its share of them."""
    holds_rows = any(not is_part(each) for each in fusion.held & tiling.contiguous)
    return fusion.purpose == "partials" and holds_rows and not leaves_only_totals(fusion)


def leaves_only_totals(fusion: Fusion) -> bool:
    """Whether its partial results are single numbers, as for the mean of the rows' losses. Many then cost little."""
    is_total = any(all(map(is_part, each.indices)) for each in fusion.equations)
    return is_total and all(fusion.held.isdisjoint(each.indices) for each in fusion.equations)


def _is_heavy(fusion: Fusion, tiling: Tiling) -> bool:
    """Whether each element takes so much code that a thread with many would run short of registers and of cache."""
    if not all(map(is_part, fusion.held)) or ordered_indices(fusion):
        return False
    return resamples_rows(fusion) or _calls_the_library(fusion, tiling)


def _calls_the_library(fusion: Fusion, tiling: Tiling) -> bool:
    """Whether each element takes a long function, such as `log` or `sin`, whatever the options."""
    long = {each for each in fusion.nodes if each.types == F32 and instructions(each) >= _LIBRARY_FUNCTION}
    if not (calls := [each for each in long if each.reach >= tiling.contiguous]):
        return False
    uses = when_used(fusion.equations, long.__contains__, longest=0)
    return any(not any(isinstance(node, Option | Given) for node in walk(*uses.get(each, ()))) for each in calls)


def _is_wasteful(length: Formula, room: Formula) -> Formula:
    return 5 * length < 4 * fit(length, room) * cdiv(length, fit(length, room))


def _snug(length: Formula) -> Formula:
    """The widest of the narrow tiles that leave few lanes idle."""
    tile: Formula = Const(_NARROW // 4)
    for each in (_NARROW // 2, _NARROW):
        tile = where(8 * length >= 7 * each * cdiv(length, each), each, tile)
    return tile


def _along_memory(
    room: Formula, index: Index, later: list[Index], fusion: Fusion, tiling: Tiling
) -> tuple[Formula, ...]:
    narrow, medium, length = minimum(room, _NARROW), minimum(room, _MEDIUM), likely_points([index], fusion)
    if any(index in each.reach and tiling.contiguous.intersection(later, each.reach) for each in fusion.accesses):
        return narrow, where(_is_wasteful(length, narrow), minimum(room, _snug(length)), narrow)  # a transpose
    if tiling.contiguous.intersection(later):  # work on all pairs, whose loads a tile's rows and its columns share
        return medium, narrow, minimum(room, _snug(length))
    if (column := column_length(fusion, tiling)) is not None and not taps_of(fusion):
        if not fusion.has_loops:
            return maximum(room, MERGE_WIDTH), maximum(room, _NARROW), where(column <= MOST_POINTS, gpu.tile // 2, room)
        return where(column > _SHORT_COLUMN, medium, minimum(room, gpu.tile // 2)), narrow, minimum(room, gpu.tile)
    is_wasteful = _is_wasteful(length, room)
    if index not in fusion.grid and any(len(tiling.contiguous.intersection(each)) > 1 for each in tiling.footprints):
        room = where(is_wasteful, minimum(room, _snug(length)), room)  # each idle lane would work on all its pairs
    snug = (where(is_wasteful, minimum(room, _snug(length)), room),) if later else ()
    if any(_is_shared(index, other, fusion) for other in later if other in fusion.grid) and _has_many_loads(fusion):
        return room, medium, narrow if index in fusion.grid else minimum(room, _SHARING_ROWS), *snug
    if index not in fusion.grid:  # with one large program on each SM, rows that are read again are still in L2
        long = _LONG_HEAVY_TILES if _is_heavy(fusion, tiling) else _LONG_TILES[: 3 if rereads(fusion) else 1]
        return room, *(where(length > _EASY_ROW, each, room) for each in long), *snug
    strides = (
        stride_of(each.tensor, len(each.subscripts) - 1)
        for each in largest_loads(fusion)
        if each.subscripts and not each.tensor.optional
    )
    is_transposed = build.any_of(each > 1 for each in strides)
    return (room, where(is_transposed | is_wasteful, narrow, room), *snug) if later else (room,)


def _across_memory(
    room: Formula, small: Formula, index: Index, later: list[Index], fusion: Fusion, tiles: Tiles
) -> tuple[Formula, ...]:
    """`small` is the room in a tile that one warp can take, whose reductions need no barriers."""
    if fusion.has_loops and index in fusion.grid and not (extents.split_loops(fusion) and later):
        others = extents.likely_tiles((each for each in grid_rows(fusion) if each is not index), fusion, tiles)
        room, small = (minimum(each, build.length(index) * others // (2 * gpu.sms)) for each in (room, small))
    limits = [room, small] if fusion.reducers else [room]
    writes_rows = any(fusion.held.intersection(each.indices) for each in fusion.equations)
    if writes_rows and not fusion.has_loops and not later:  # the programs of short ones could not start fast enough
        limits.append(where(room > 1, 2 * room, room))
    if any(_is_shared(index, other, fusion) for other in later):
        limits.append(room // _SHARING_ROWS)
    elif any(index not in load.reach and not load.reach.isdisjoint(tiles) for load in fusion.loads) and _has_many_loads(
        fusion
    ):
        limits.append(4 * room)
    return tuple(limits)


def _is_shared(index: Index, by: Index, fusion: Fusion) -> bool:
    """Whether the points of one index share a load along the other."""
    return any(index in load.reach and by not in load.reach for load in fusion.loads)


def _has_many_loads(fusion: Fusion) -> bool:
    """Whether the loads that a tile's rows share may cost more than their own, as in a gather or a matmul."""
    shared = _shared_loads(fusion)
    return _gathers(shared) or any(taps_of(fusion) or len(load.subscripts) > 1 for load in shared)


def _shared_loads(fusion: Fusion) -> list[Load]:
    return [load for load in fusion.loads if load.reach and not load.reach.issuperset(grid_rows(fusion))]


def _gathers(loads: list[Load]) -> bool:
    return any(last.axes and not isinstance(last, Index) for load in loads for last in load.subscripts[-1:])


def _rows_that_share_a_load(fusion: Fusion) -> list[Index]:
    """The grid's indices that one of the largest loads lacks. A tile that has them whole makes that load only once."""
    reduced = {index for reducer in fusion.reducers for index in reducer.indices}
    if len(reduced) > 1 or not all(index.is_rectangular for index in fusion.indices):
        return []
    return [index for index in grid_rows(fusion) if any(index not in load.reach for load in largest_loads(fusion))]


def warp_counts(launches: list[Launch]) -> tuple[Formula, ...]:
    """A thread takes 16 elements, or fewer in a small tile. With more, a reduction crosses fewer warps."""
    usual, fewer = fit(16, maximum(ELEMENTS // 512, minimum(ELEMENTS // 128, 4))), fit(32, ELEMENTS // 1024)
    launch, fusion = launches[0], launches[0].fusion
    if gathers_windows(fusion) or _goes_by_planes(fusion) or fusion.purpose == "segments":
        return (usual,)
    if any(_is_heavy(each.fusion, each.tiling) for each in launches):
        return (fit(32, maximum(ELEMENTS // 256, minimum(ELEMENTS // 64, 4))),)
    if any(taps_of(each.fusion) for each in launches):  # an unrolled loop has the loads of all its steps in registers
        return usual, maximum(usual, fit(16, ELEMENTS // 256))
    if _keeps_column_sums(fusion, launch.tiling):
        # Triton would give the tile the layout of a row that has an element or two for each thread.
        row = build.product(launch.tiles[each] for each in fusion.held & launch.tiling.contiguous)
        least = where(row <= _MEDIUM, fit(32, 2 * row // gpu.warp_size), 1)
        usual, fewer = maximum(usual, least), maximum(fewer, least)
    if fusion.has_loops:
        peeling = launch.peeling
        if peeling and any(peeling.index in each.reach and each not in peeling.accesses for each in fusion.loads):
            fewer = where(peeling.vector > 1, usual, fewer)  # those loads take a register for each element
        return where(gpu.tile < ELEMENTS, fewer, usual), fewer
    if ordered_indices(fusion):  # each of its many steps crosses the warps
        # A lone long sort is bound by latency. A few maxima in turn are quickest within a warp.
        ranks = axes_in_order(*(each.rank for each in fusion.reducers if isinstance(each, Selection)))
        is_sort = build.any_of(each.hi > _FEW_RANKS for each in ranks if each.hi.is_static)
        most = where(is_sort & (ELEMENTS >= _LONG_SORT), fit(16, ELEMENTS // 64), usual)
        return usual, fit(16, ELEMENTS // 512), fewer, most
    if not _is_light(launch):
        if (column := column_length(fusion, launch.tiling)) is None:
            may_gain = Const(_reduces_down_a_plane(launch)) | (gpu.tile // 2 >= ELEMENTS)
            return (usual, where(may_gain, fewer, usual)) if fusion.reducers else (usual,)
        # A thread that has all of a short column for its vector reduces it alone.
        return (where((ELEMENTS >= _EASY_ROW) | (column <= MOST_POINTS), fewer, usual),)
    fewest = fit(32, ELEMENTS // 2048)
    return usual, fewer, fewest if any(gemv_vectors(launch)) else where(ELEMENTS >= _EASY_ROW, fewest, usual)


def _reduces_down_a_plane(launch: Launch) -> bool:
    """Whether it holds a few rows and reduces across them. With few enough warps, each thread does that alone."""
    columns = launch.tiling.contiguous & launch.fusion.held
    return any(columns & each.reach and not any(map(is_part, each.indices)) for each in launch.fusion.reducers)


def _is_light(launch: Launch) -> bool:
    """Whether a thread could take more elements without running short of registers, and would gain by it."""
    fusion = launch.fusion
    loads = [load for load in fusion.loads if not load.reach.isdisjoint(launch.tiling.contiguous)]
    if _gathers(largest_loads(fusion)):  # as of groups or pairs, which are reduced within a warp anyway
        return False
    work = instructions_over(launch.tiling.contiguous, *fusion.expressions)
    gains = bool(fusion.reducers) or _gathers(_shared_loads(fusion))
    return gains and len(loads) <= _FEW_LOADS and work <= _FEW_INSTRUCTIONS


def when_preferred(arrangement: Arrangement, launches: list[Launch]) -> Formula:
    """When the variant has a chance of the least estimate. Leaving it out elsewhere only spares the search."""
    chance = _has_a_chance(arrangement, launches) & ~arrangement.is_outdone
    if (twin := arrangement.flat_twin) is not None:
        return chance & ~(twin.applies & _has_awkward_rows(twin))
    return (
        chance & _has_awkward_rows(arrangement) if arrangement.runs and arrangement.name != "grouped_flat" else chance
    )


def _has_awkward_rows(flat: Arrangement) -> Formula:
    """Whether the rows that it joins are too short for a vector, or would leave a tile partly empty."""
    first = flat.fusions[0]
    is_plain = not first.reducers and all(each.axes.issubset(each.subscripts) for each in first.accesses)
    tile = gpu.tile if is_plain else _NARROW  # with no gathers to pay for, any idle lane is a loss
    lengths = (run[-1].hi for run in flat.runs)
    return build.any_of(~divides(fit(tile, maximum(16, 2 * length - 1)), length) for length in lengths)


def _has_a_chance(arrangement: Arrangement, launches: list[Launch]) -> Formula:
    name, rivals, last = arrangement.name.removesuffix("_flat"), arrangement.rivals, launches[-1]
    if name == "segments":
        return build.all_of(_has_short_segments(each) for each in launches if each.fusion.purpose == "segments")
    if "tokens" in rivals and not name.startswith("tokens") and not (name == "split" and "tokens_split" in rivals):
        return FALSE
    held = extents.held_elements(launches, with_parts=False)  # no knob is set yet
    match name:
        case "row" | "row_apart" | "tokens_row" | "columns" if "looped" not in rivals:
            return held <= _LONGEST_HELD_ROW
        case "row" if any(each.fusion.held.intersection(taps_of(each.fusion)) for each in launches):
            return FALSE
        case "row" if (column := column_length(last.fusion, last.tiling)) is not None:
            return column <= _LONGEST_HELD_COLUMN
        case "row" if len(last.fusion.held) > 1:  # its loops would be nested, and so not pipelined
            return held <= _LARGEST_HELD_PLANE
        case "row" | "row_apart" | "tokens_row" | "columns":
            return held <= _LONGEST_HELD_ROW
        case "blocked":
            return build.all_of(map(is_short, taps_of(last.fusion)))
        case "split" if "looped" in rivals:
            return _when_to_split(arrangement.unsplit)
        case "looped" if "row" in rivals:
            return ~_suits_registers(last)
    return TRUE


def _has_short_segments(launch: Launch) -> Formula:
    """Whether an average one, with all its features, would leave the smallest of tiles partly empty."""
    fusion = launch.fusion
    batch = {index for each in fusion.indices for index in each.lo.reach}
    lengths = ((extents.typical_length(i, fusion) for i in each if i not in batch) for each in launch.tiling.footprints)
    return largest(map(build.product, lengths)) <= _SMALL_TILE


def _suits_registers(looped: Launch) -> Formula:
    """Whether the launch loops only along rows that are short enough for `row` to be surely quicker."""
    fusion = looped.fusion
    inner = {index for index in fusion.indices if index not in fusion.grid}
    is_plain = (
        not taps_of(fusion) and not _rows_that_share_a_load(fusion) and column_length(fusion, looped.tiling) is None
    )
    if not is_plain or not all(index.is_rectangular for index in inner):
        return FALSE
    return _looped_points(fusion, looped.tiling) <= _EASY_ROW


def _when_to_split(unsplit: tuple[Fusion, ...]) -> Formula:
    """Where all the work goes along one index, only if the programs are few and long. Any other is the estimate's."""
    (fusion, tiling), *others = map(tile_fusion, unsplit)
    if others or len(set(fusion.indices) - set(fusion.grid)) != 1 or not fusion.reducers:
        return TRUE
    if not all(each.reach.issuperset(fusion.grid) for each in fusion.reducers):
        return TRUE
    # One program takes one row of a contiguous reduction, but many columns of a strided one.
    programs = extents.likely_tiles(grid_rows(fusion), fusion, dict.fromkeys(tiling.contiguous, Const(_MEDIUM)))
    is_row = tiling.contiguous.isdisjoint(fusion.grid)
    is_long = _looped_points(fusion, tiling) > (_EASY_ROW if is_row else _LONGEST_UNSPLIT_COLUMN)
    return (programs < 4 * gpu.sms) & is_long


def _looped_points(fusion: Fusion, tiling: Tiling) -> Formula:
    """The most that one value has along the indices that a program loops over."""
    looped = set[Index]().union(*map(fusion.looped, fusion.equations), *map(fusion.looped, fusion.reducers))
    return largest(likely_points(filter(looped.__contains__, each), fusion) for each in tiling.footprints)

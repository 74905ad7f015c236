"""A variant's space of configurations: its knobs, their defaults, and which settings can run or are worth a try."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from kdsl.schedules.formulas import extent, formula, knob_name, largest, times
from kdsl.schedules.plan import Formula, KnobRange, Launch, Stage, Strided, Tiling, Variant, is_part
from kdsl.schedules.rewriter import Equations, Rewriter
from kdsl.schedules.slightness import MOST_POINTS
from kdsl.schedules.stages import holding
from kdsl.schedules.tiling import tile_stage
from kdsl.schedules.variants import Arrangement
from kdsl.semantics.expr import Index, Load, loads_in
from kdsl.semantics.kernel import Equation

_TILES = tuple(2**power for power in range(15))
_SPLITS = tuple(2**power for power in range(11))
_WARPS = (1, 2, 4, 8, 16, 32)

# In elements, unless they say otherwise.
_LARGEST_TILE = 65536  # beyond this a compile takes minutes, and the result lives in spilled memory
_LONGEST_HELD_ROW = 16384
_SMALL_TILE, _USUAL_TILE, _LOOPED_TILE = 512, "gpu.tile", "2 * gpu.tile"
_LONGEST_UNSPLIT_COLUMN = 128
_SMALLEST_USEFUL_TILE = 64
_TRANSPOSE_EDGE = 64
_MERGE_TILE, _MERGE_WIDTH, _MERGE_WIDTHS = 4096, 32, (8, 16, 32, 64, 128, 256)
_SHORT_COLUMN, _LONGEST_HELD_COLUMN = 16, 512
_THREADS_COLUMN = 8  # the longest that one thread holds whole
_UNKNOWN_EXTENT = "128"
_PREFETCH_BYTES = 65536  # every target has this much shared memory

BODY_OVERLAP = KnobRange("overlap", ("none", "late", "early"), "'late' if gpu.overlaps else 'none'")
OVERLAP_IS_LEGAL = "gpu.overlaps or config.overlap == 'none'"
_ELEMENTS = "launch.elements"
_THREADS = "config.warps * gpu.warp_size"


def make_variant(arrangement: Arrangement) -> Variant:
    space = _Space()
    launches = tuple(space.add_launch(*tile_stage(stage)) for stage in arrangement.stages)
    launches = tuple(map(_overlapped, launches, (*launches[1:], None)))
    tuned = [launch for launch in launches if launch.stage.purpose != "merge"]
    return Variant(
        arrangement.name,
        arrangement.summary,
        launches,
        arrangement.scratch,
        (*space.knobs(tuned), _overlap_knob(launches)),
        {_ELEMENTS: largest(each for launch in tuned for each in _footprints(launch.tiling, launch.tiles))},
        (_fits(launches), f"{_THREADS} <= 1024", OVERLAP_IS_LEGAL),
        space.sensible(),
        _preferred(arrangement, tuned),
    )


def with_merges(
    launch: Launch, merging: Equations, rewriter: Rewriter, width: int = _MERGE_WIDTH
) -> tuple[tuple[Launch, ...], tuple[KnobRange, ...]]:
    """A launch that has a body, then launches for rectangular equations that merge its parts, and their knobs.

    The knobs include `overlap`, which needs `OVERLAP_IS_LEGAL`.
    """
    space, groups = _Space(), dict[frozenset[Index], list[Equation]]()
    for equation in merging:
        groups.setdefault(frozenset(equation.indices), []).append(equation)
    stages = (holding(Stage("merge", tuple(each), each[0].indices), is_part, rewriter) for each in groups.values())
    launches = (launch, *(space.add_launch(*tile_stage(stage)) for stage in stages))
    overlap = replace(BODY_OVERLAP, values=("none", "within", "late", "early")) if merging else BODY_OVERLAP
    knobs = (*(replace(knob, default=str(width)) for knob in space.counts.values()), overlap)
    return tuple(map(_overlapped, launches, (*launches[1:], None))), knobs


def untuned_launch(stage: Stage) -> tuple[Launch, dict[str, Formula]]:
    """A launch that serves a product's, and whose tiles follow from the sizes alone. Its splits are terms."""
    space, (tiled, tiling) = _Space(), tile_stage(replace(stage, purpose="merge"))
    launch = space.add_launch(tiled, tiling)
    width = str(_MERGE_TILE if _column_length(tiled, tiling) is None else _MERGE_WIDTH)
    tiles = {index: tile.replace("config.merge", width) for index, tile in launch.tiles.items()}
    warps = launch.warps.replace("config.merge", width)
    space.add_splits(tiled, tiles)
    splits = {name: space.counts[name].default for name in space.split_limits}
    return replace(launch, stage=replace(tiled, purpose=stage.purpose), tiles=tiles, warps=warps), splits


@dataclass
class _Space:
    """Launches share a knob when their indices share a name."""

    # In the order that launches need them, since a default may use the knobs of an earlier launch.
    counts: dict[str, KnobRange] = field(default_factory=dict)
    extents: dict[str, list[Formula]] = field(default_factory=dict)
    split_limits: dict[str, Formula] = field(default_factory=dict)

    def add_launch(self, stage: Stage, tiling: Tiling) -> Launch:
        is_merge = stage.purpose == "merge"
        tiles = {index: f"next_power_of_2({extent(index)})" for index in tiling.dimensions if index in stage.held}
        for index in (index for index in tiling.dimensions if index not in stage.held):  # innermost first
            default = f"fit({_likely_extent(index, stage)}, {_room(index, stage, tiling, tiles)})"
            tiles[index] = default if is_merge else knob_name(f"tile.{index.name}")
            if not is_merge:
                self.counts.setdefault(tiles[index], KnobRange(tiles[index], _TILES, default))
                self.extents.setdefault(tiles[index], []).append(_likely_extent(index, stage))
        if is_merge and not tiling.contiguous.isdisjoint(stage.grid):
            self.counts.setdefault("merge", KnobRange("merge", _MERGE_WIDTHS, str(_MERGE_WIDTH)))
        if is_merge:
            return Launch(stage, tiling, tiles, f"fit(8, {largest(_footprints(tiling, tiles))} // 512)", frozenset())
        self.add_splits(stage, tiles)
        obeyed = {"cache"} | ({"stages"} if stage.has_loops else set())
        if not stage.reducers and len(tiling.contiguous.intersection(stage.grid)) > 1:
            obeyed.add("order")
        return Launch(stage, tiling, tiles, "config.warps", frozenset(obeyed))

    def add_splits(self, stage: Stage, tiles: dict[Index, Formula]) -> None:
        programs = [_tile_count(index, stage, tiles) for index in _rows(stage)]
        # A program that holds whole rows leaves a large partial result, so there should be few of them.
        wanted = "2 * gpu.sms" if any(not is_part(index) for index in stage.held) else "4 * gpu.sms"
        for index in _shared_out(stage):
            knob, count = knob_name(f"split.{index.name}"), _tile_count(index, stage, tiles)
            share = f"{wanted} // max({times(programs)}, 1)" if programs else wanted
            self.split_limits.setdefault(knob, count)
            self.counts.setdefault(knob, KnobRange(knob, _SPLITS, f"fit({count}, {share})"))
            programs += [] if knob in programs else [knob]

    def knobs(self, launches: list[Launch]) -> tuple[KnobRange, ...]:
        loads = max(1, *(len(_largest_loads(launch.stage)) for launch in launches))
        optional = (
            KnobRange("stages", (1, 2, 3, 4), f"3 if {_ELEMENTS} <= {_PREFETCH_BYTES // (8 * loads)} else 1"),
            KnobRange("cache", ("default", "stream", "bypass"), "'default'"),
            KnobRange("order", ("inner", "outer"), "'inner'"),
        )
        return (
            *self.counts.values(),
            KnobRange("warps", _WARPS, _default_warps(launches[0])),
            *(knob for knob in optional if any(knob.name in launch.knobs for launch in launches)),
        )

    def sensible(self) -> tuple[Formula, ...]:
        whole = {knob: f"next_power_of_2({largest(extents)})" for knob, extents in self.extents.items()}
        return (
            *(f"{knob} <= {limit}" for knob, limit in whole.items()),
            f"{_ELEMENTS} >= min({_SMALLEST_USEFUL_TILE}, {times(whole.values())})",
            *(f"{knob} <= next_power_of_2({count})" for knob, count in self.split_limits.items()),
            f"config.warps == 1 or 2 * {_THREADS} <= {_ELEMENTS}",
            f"{_ELEMENTS} <= 64 * {_THREADS}",
        )


def _default_warps(launch: Launch) -> Formula:
    usual = f"fit(16, max({_ELEMENTS} // 512, min({_ELEMENTS} // 128, 4)))"
    column = None if launch.stage.has_loops else _column_length(launch.stage, launch.tiling)
    return usual if column is None else f"min({usual}, 4 if {column} <= {_THREADS_COLUMN} else 16)"


def _overlapped(launch: Launch, following: Launch | None) -> Launch:
    """A merge is too short to be hurt by where its programs land, so it may start early when nothing else does."""
    if following is not None and following.stage.purpose == "merge":
        launch = replace(
            launch, overlap="'early' if config.overlap == 'late' or config.overlap == 'within' else config.overlap"
        )
    if launch.stage.purpose == "merge":
        return replace(launch, starts_early="config.overlap != 'none'")
    return launch


def _overlap_knob(launches: tuple[Launch, ...]) -> KnobRange:
    """Programs that start early crowd onto the first multiprocessors to have room, which long loops pay for."""
    within = ("within",) if any(launch.stage.purpose == "merge" for launch in launches) else ()
    default = "late" if any(launch.stage.has_loops for launch in launches) else "early"
    return KnobRange(
        "overlap", ("none", *within, "late", "early", "prefetch"), f"'{default}' if gpu.overlaps else 'none'"
    )


def _fits(launches: tuple[Launch, ...]) -> Formula:
    merges = [launch for launch in launches if launch.stage.purpose == "merge"]
    return f"{largest([_ELEMENTS, *(each for launch in merges for each in _held(launch))])} <= {_LARGEST_TILE}"


def _held(launch: Launch, with_parts: bool = True) -> list[Formula]:
    held = {index for index in launch.stage.held if with_parts or not is_part(index)}
    spans = ([index for index in footprint if index in held] for footprint in launch.tiling.footprints)
    return [times(launch.tiles[index] for index in span) for span in spans]


def _room(index: Index, stage: Stage, tiling: Tiling, tiles: dict[Index, Formula]) -> Formula:
    """How large a default tile of the index may be, beside the tiles of the indices inside it."""
    if stage.purpose == "merge" or stage.has_loops:
        budget = str(_MERGE_TILE if stage.purpose == "merge" else _LOOPED_TILE)
    else:  # a small problem takes small tiles, to reach more multiprocessors
        work = times(f"({extent(each)})" for each in dict.fromkeys((*stage.grid, *tiling.footprints[0])))
        budget = f"min({_USUAL_TILE}, max({_SMALL_TILE}, {work} // (2 * gpu.sms)))"
    beside = [[other for other in each if other is not index] for each in tiling.footprints if index in each]
    taken = {each: _whole_if_short(each, stage) for each in _reusing(stage)} | tiles
    used = largest(times(taken.get(other, "1") for other in others) for others in beside)
    room = budget if used == "1" else f"{budget} // ({used})"
    if stage.purpose == "merge":
        return f"min({room}, config.merge)" if index in tiling.contiguous else room
    if index not in stage.grid and _reusing(stage):  # each thread adds up a short product alone
        return f"1 if {_likely_extent(index, stage)} <= {MOST_POINTS} else {_share(room, index, stage, tiling, tiles)}"
    return _share(room, index, stage, tiling, tiles)


def _share(room: Formula, index: Index, stage: Stage, tiling: Tiling, tiles: dict[Index, Formula]) -> Formula:
    """How much of the room the index should take, given where it lies in memory."""
    beside = [[other for other in each if other is not index] for each in tiling.footprints if index in each]
    if any(other in tiling.contiguous and other not in tiles for others in beside for other in others):
        return f"min({room}, {_TRANSPOSE_EDGE})"
    if stage.has_loops and index in stage.grid and index not in tiling.contiguous:
        others = (_tile_count(each, stage, tiles) for each in _rows(stage) if each is not index)
        return f"min({room}, {times([f'({extent(index)})', *others])} // (2 * gpu.sms))"
    if not stage.has_loops and index in tiling.contiguous and (column := _column_length(stage, tiling)) is not None:
        return f"max({room}, gpu.tile // 2 if {column} <= {_THREADS_COLUMN} else {_MERGE_WIDTH})"
    if stage.has_loops and (column := _column_length(stage, tiling)) is not None:
        # Each thread adds up a short column alone. A long one is cut among the warps, in narrower tiles.
        if index not in stage.grid:
            return f"{room} if {column} > {_SHORT_COLUMN} else 1"
        return f"min({room}, {4 * _TRANSPOSE_EDGE} if {column} > {_SHORT_COLUMN} else gpu.tile // 2)"
    return room


def _reusing(stage: Stage) -> list[Index]:
    """The rows that share one of the largest loads. A tile that leaves room for a few of them makes it only once."""
    reduced = {index for reducer in stage.reducers for index in reducer.indices}
    if len(reduced) > 1 or not all(index.is_rectangular for index in stage.indices):
        return []
    return [index for index in _rows(stage) if any(index not in load.reach for load in _largest_loads(stage))]


def _whole_if_short(index: Index, stage: Stage) -> Formula:
    length = _likely_extent(index, stage)
    return f"(next_power_of_2({length}) if {length} <= {MOST_POINTS} else 1)"


def _column_length(stage: Stage, tiling: Tiling) -> Formula | None:
    """How many points are reduced, if that is done across rows whose elements the grid divides up."""
    reduced = dict.fromkeys(index for reducer in stage.reducers for index in reducer.indices if not is_part(index))
    if not reduced or not tiling.contiguous.isdisjoint(reduced) or tiling.contiguous.isdisjoint(stage.grid):
        return None
    return times(f"({_likely_extent(index, stage)})" for index in reduced)


def _preferred(arrangement: Arrangement, launches: list[Launch]) -> Formula:
    """When an untuned call should take the variant, if it has taken none of those before it."""
    match arrangement.name, arrangement.has_looped_rival:
        case "row", True:
            return _when_to_hold_columns(launches) or _rows_fit(launches)
        case "columns", True if _rows(launches[0].stage):
            # Where programs can divide up the columns, a short one is not worth a merge.
            length = times(f"({extent(index)})" for index in _shared_out(launches[0].stage))
            return f"{_rows_fit(launches)} and {length} > {_SHORT_COLUMN}"
        case "row" | "columns", _:
            return _rows_fit(launches)
        case "split", True:
            return _when_to_split(launches)
    return "True"


def _rows_fit(launches: list[Launch]) -> Formula:
    """No knob is set yet, so the parts of a split sum cannot count."""
    return f"{largest(each for launch in launches for each in _held(launch, with_parts=False))} <= {_LONGEST_HELD_ROW}"


def _when_to_hold_columns(launches: list[Launch]) -> Formula | None:
    """None unless every launch reduces down columns."""
    columns = [_column_length(launch.stage, launch.tiling) for launch in launches]
    if not all(columns):
        return None
    # A loop down the columns is as quick, unless it would have to read them again to write them.
    is_rewritten = any(not each.stage.held.isdisjoint(e.indices) for each in launches for e in each.stage.equations)
    return f"{largest(filter(None, columns))} <= {_LONGEST_HELD_COLUMN}" if is_rewritten else "False"


def _when_to_split(launches: list[Launch]) -> Formula:
    stage, contiguous = launches[0].stage, launches[0].tiling.contiguous
    rows, long = _rows(stage), _shared_out(stage)
    if not long:  # equations that would otherwise share a launch over their common indices
        rows = [index for index in rows if all(index in launch.stage.grid for launch in launches)]
        long = [index for index in _rows(stage) if index not in rows]
    # One program takes one row of a contiguous reduction, but many columns of a strided one.
    programs = times(f"cdiv({extent(i)}, {_MERGE_WIDTH})" if i in contiguous else f"({extent(i)})" for i in rows)
    length = times(f"({_likely_extent(index, stage)})" for index in long)
    limit = _LONGEST_HELD_ROW if contiguous.intersection(long) else _LONGEST_UNSPLIT_COLUMN
    return f"{programs} < 4 * gpu.sms and {length} > {limit}"


def _shared_out(stage: Stage) -> list[Index]:
    return [index for index in stage.indices if isinstance(index, Strided)]


def _rows(stage: Stage) -> list[Index]:
    """The grid without its parts."""
    return [index for index in stage.grid if not is_part(index)]


def _footprints(tiling: Tiling, tiles: Mapping[Index, Formula]) -> list[Formula]:
    return [times(tiles[index] for index in footprint) for footprint in tiling.footprints]


def _largest_loads(stage: Stage) -> list[Load]:
    loads = loads_in(*stage.expressions)
    return [load for load in loads if not any(load.reach < other.reach for other in loads)]


def _tile_count(index: Index, stage: Stage, tiles: dict[Index, Formula]) -> Formula:
    length = _likely_extent(index, stage)
    return f"cdiv({length}, {tiles[index]})" if index in tiles else f"({length})"


def _likely_extent(index: Index, stage: Stage) -> Formula:
    """For a range that is not known on the host, the size of a dimension that the index addresses."""
    if index.lo.is_static and index.hi.is_static:
        return extent(index)
    for access in stage.accesses:
        if index in access.subscripts:
            return formula(access.tensor.shape[access.subscripts.index(index)])
    return _UNKNOWN_EXTENT

"""A variant's space of configurations: its knobs, and which settings can run or are worth a try."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from kdsl.schedules.formulas import extent, knob_name, largest, times
from kdsl.schedules.nest.defaults import MERGE_TILE, MERGE_WIDTH, default_warps, tile_room, when_preferred
from kdsl.schedules.nest.extents import (
    ELEMENTS,
    column_length,
    footprints,
    grid_rows,
    held_elements,
    largest_loads,
    likely_extent,
    shared_out,
    tile_count,
)
from kdsl.schedules.nest.fusion import holding
from kdsl.schedules.nest.tiling import tile_fusion
from kdsl.schedules.nest.variants import Arrangement
from kdsl.schedules.plan import Formula, Fusion, KnobRange, Launch, Tiling, Variant, is_part
from kdsl.semantics.expr import Index
from kdsl.semantics.kernel import Equation
from kdsl.transforms.rewriter import Equations, Rewriter

_TILES = tuple(2**power for power in range(16))
_SPLITS = tuple(2**power for power in range(11))
_WARPS = (1, 2, 4, 8, 16, 32)
_MERGE_WIDTHS = (8, 16, 32, 64, 128, 256)

# In elements, unless they say otherwise.
_LARGEST_TILE = 65536  # beyond this a compile takes minutes, and the result lives in spilled memory
_SMALLEST_USEFUL_TILE = 64
_RESIDENT = 32768  # about as many as a multiprocessor's registers hold
_PREFETCH_BYTES = 65536  # every target has this much shared memory

BODY_OVERLAP = KnobRange("overlap", ("none", "late", "early"), "'late' if gpu.overlaps else 'none'")
OVERLAP_IS_LEGAL = "gpu.overlaps or config.overlap == 'none'"
_CROWDS = "launch.crowds"
_THREADS = "config.warps * gpu.warp_size"


def make_variant(arrangement: Arrangement) -> Variant:
    space = _Space()
    launches = tuple(space.add_launch(*tile_fusion(fusion)) for fusion in arrangement.fusions)
    launches = tuple(map(_overlapped, launches, (*launches[1:], None)))
    tuned = [launch for launch in launches if launch.fusion.purpose != "merge"]
    terms = {ELEMENTS: largest(each for launch in tuned for each in footprints(launch.tiling, launch.tiles))}
    has_loops = any(launch.fusion.has_loops for launch in launches)
    return Variant(
        arrangement.name,
        arrangement.summary,
        launches,
        arrangement.scratch,
        (*space.knobs(tuned), _overlap_knob(launches, has_loops)),
        terms if has_loops else terms | _crowding(tuned[0]),
        (_fits(launches), f"{_THREADS} <= 1024", OVERLAP_IS_LEGAL),
        space.sensible(),
        when_preferred(arrangement, tuned),
    )


def with_merges(
    launch: Launch, merging: Equations, rewriter: Rewriter, width: int = MERGE_WIDTH
) -> tuple[tuple[Launch, ...], tuple[KnobRange, ...]]:
    """A launch that has a body, then launches for rectangular equations that merge its parts, and their knobs.

    The knobs include `overlap`, which needs `OVERLAP_IS_LEGAL`.
    """
    space, groups = _Space(), dict[frozenset[Index], list[Equation]]()
    for equation in merging:
        groups.setdefault(frozenset(equation.indices), []).append(equation)
    fusions = (holding(Fusion("merge", tuple(each), each[0].indices), is_part, rewriter) for each in groups.values())
    launches = (launch, *(space.add_launch(*tile_fusion(fusion)) for fusion in fusions))
    overlap = replace(BODY_OVERLAP, values=("none", "within", "late", "early")) if merging else BODY_OVERLAP
    knobs = (*(replace(knob, default=str(width)) for knob in space.counts.values()), overlap)
    return tuple(map(_overlapped, launches, (*launches[1:], None))), knobs


def untuned_launch(fusion: Fusion) -> tuple[Launch, dict[str, Formula]]:
    """A launch that serves a product's, and whose tiles follow from the sizes alone. Its splits are terms."""
    space, (tiled, tiling) = _Space(), tile_fusion(replace(fusion, purpose="merge"))
    launch = space.add_launch(tiled, tiling)
    width = str(MERGE_TILE if column_length(tiled, tiling) is None else MERGE_WIDTH)
    tiles = {index: tile.replace("config.merge", width) for index, tile in launch.tiles.items()}
    warps = launch.warps.replace("config.merge", width)
    space.add_splits(tiled, tiles)
    splits = {name: space.counts[name].default for name in space.split_limits}
    return replace(launch, fusion=replace(tiled, purpose=fusion.purpose), tiles=tiles, warps=warps), splits


@dataclass
class _Space:
    """Launches share a knob when their indices share a name."""

    # In the order that launches need them, since a default may use the knobs of an earlier launch.
    counts: dict[str, KnobRange] = field(default_factory=dict)
    extents: dict[str, list[Formula]] = field(default_factory=dict)
    split_limits: dict[str, Formula] = field(default_factory=dict)

    def add_launch(self, fusion: Fusion, tiling: Tiling) -> Launch:
        is_merge = fusion.purpose == "merge"
        tiles = {index: f"next_power_of_2({extent(index)})" for index in tiling.dimensions if index in fusion.held}
        for index in (index for index in tiling.dimensions if index not in fusion.held):  # innermost first
            default = f"fit({likely_extent(index, fusion)}, {tile_room(index, fusion, tiling, tiles)})"
            tiles[index] = default if is_merge else knob_name(f"tile.{index.name}")
            if not is_merge:
                self.counts.setdefault(tiles[index], KnobRange(tiles[index], _TILES, default))
                self.extents.setdefault(tiles[index], []).append(likely_extent(index, fusion))
        if is_merge and not tiling.contiguous.isdisjoint(fusion.grid):
            self.counts.setdefault("merge", KnobRange("merge", _MERGE_WIDTHS, str(MERGE_WIDTH)))
        if is_merge:
            return Launch(fusion, tiling, tiles, f"fit(8, {largest(footprints(tiling, tiles))} // 512)", frozenset())
        self.add_splits(fusion, tiles)
        obeyed = {"cache"} | ({"stages"} if fusion.has_loops else set())
        if not fusion.reducers and len(tiling.contiguous.intersection(fusion.grid)) > 1:
            obeyed.add("order")
        return Launch(fusion, tiling, tiles, "config.warps", frozenset(obeyed))

    def add_splits(self, fusion: Fusion, tiles: dict[Index, Formula]) -> None:
        programs = [tile_count(index, fusion, tiles) for index in grid_rows(fusion)]
        # A program that holds whole rows leaves a large partial result, so there should be few of them.
        wanted = "2 * gpu.sms" if any(not is_part(index) for index in fusion.held) else "4 * gpu.sms"
        for index in shared_out(fusion):
            knob, count = knob_name(f"split.{index.name}"), tile_count(index, fusion, tiles)
            share = f"{wanted} // max({times(programs)}, 1)" if programs else wanted
            self.split_limits.setdefault(knob, count)
            self.counts.setdefault(knob, KnobRange(knob, _SPLITS, f"fit({count}, {share})"))
            programs += [] if knob in programs else [knob]

    def knobs(self, launches: list[Launch]) -> tuple[KnobRange, ...]:
        loads = max(1, *(len(largest_loads(launch.fusion)) for launch in launches))
        optional = (
            KnobRange("stages", (1, 2, 3, 4), f"3 if {ELEMENTS} <= {_PREFETCH_BYTES // (8 * loads)} else 1"),
            KnobRange("cache", ("default", "stream", "bypass"), "'default'"),
            KnobRange("order", ("inner", "outer"), "'inner'"),
        )
        return (
            *self.counts.values(),
            KnobRange("warps", _WARPS, default_warps(launches[0])),
            *(knob for knob in optional if any(knob.name in launch.knobs for launch in launches)),
        )

    def sensible(self) -> tuple[Formula, ...]:
        whole = {knob: f"next_power_of_2({largest(extents)})" for knob, extents in self.extents.items()}
        return (
            *(f"{knob} <= {limit}" for knob, limit in whole.items()),
            f"{ELEMENTS} >= min({_SMALLEST_USEFUL_TILE}, {times(whole.values())})",
            *(f"{knob} <= next_power_of_2({count})" for knob, count in self.split_limits.items()),
            f"config.warps == 1 or 2 * {_THREADS} <= {ELEMENTS}",
            f"{ELEMENTS} <= 64 * {_THREADS}",
        )


def _overlapped(launch: Launch, following: Launch | None) -> Launch:
    """A merge is too short to be hurt by where its programs land, so it may start early when nothing else does."""
    if following is not None and following.fusion.purpose == "merge":
        launch = replace(
            launch, overlap="'early' if config.overlap == 'late' or config.overlap == 'within' else config.overlap"
        )
    if launch.fusion.purpose == "merge":
        return replace(launch, starts_early="config.overlap != 'none'")
    return launch


def _overlap_knob(launches: tuple[Launch, ...], has_loops: bool) -> KnobRange:
    """Programs that start early crowd onto the first multiprocessors to have room, which long loops pay for."""
    within = ("within",) if any(launch.fusion.purpose == "merge" for launch in launches) else ()
    default = "'late'" if has_loops else f"('late' if {_CROWDS} else 'early')"
    return KnobRange(
        "overlap", ("none", *within, "late", "early", "prefetch"), f"{default} if gpu.overlaps else 'none'"
    )


def _crowding(first: Launch) -> dict[str, Formula]:
    """A grid that fits the GPU once but not twice lands unevenly, if it starts beside the call before it.

    That costs about a third, and the estimate keeps an entry that starts early from being extended to such a shape.
    """
    programs = (tile_count(index, first.fusion, dict(first.tiles)) for index in first.fusion.grid)
    elements = times([*programs, f"({largest(footprints(first.tiling, first.tiles))})"])
    is_early = "config.overlap == 'early' or config.overlap == 'prefetch'"
    return {
        _CROWDS: f"{elements} > {_RESIDENT // 2} * gpu.sms and {elements} <= {_RESIDENT} * gpu.sms",
        "estimate.cost": f"4 if {_CROWDS} and ({is_early}) else 3",
    }


def _fits(launches: tuple[Launch, ...]) -> Formula:
    merges = [launch for launch in launches if launch.fusion.purpose == "merge"]
    return f"{largest([ELEMENTS, *(each for launch in merges for each in held_elements(launch))])} <= {_LARGEST_TILE}"

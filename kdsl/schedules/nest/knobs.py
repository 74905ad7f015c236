"""The search space of a map or reduce variant: its knobs, and which settings can run or are worth a try."""

from dataclasses import dataclass, field, replace

from kdsl.schedules.nest import extents
from kdsl.schedules.nest.defaults import MERGE_TILE, MERGE_WIDTH, default_warps, tile_limit, when_preferred
from kdsl.schedules.nest.estimate import with_estimate
from kdsl.schedules.nest.extents import ELEMENTS, Tiles, footprints, likely_points, likely_tiles
from kdsl.schedules.nest.fusion import holding
from kdsl.schedules.nest.tiling import tile_fusion
from kdsl.schedules.nest.variants import Arrangement
from kdsl.schedules.plan import COST, THREADS, Fusion, KnobRange, Launch, Variant, is_part, knob_for
from kdsl.semantics import build, formula
from kdsl.semantics.expr import Const, Index, Knob, Term
from kdsl.semantics.formula import Formula, config, equal, fit, gpu, largest, next_power_of_2, where
from kdsl.semantics.kernel import Equation
from kdsl.transforms.rewriter import Equations, Rewriter

_TILES = tuple(2**power for power in range(16))
_SPLITS = tuple(2**power for power in range(11))
_MERGE_WIDTHS = (8, 16, 32, 64, 128, 256)

# In elements, unless they say otherwise.
_LARGEST_TILE = 65536  # beyond this a compile takes minutes, and the result lives in spilled memory
_SMALLEST_USEFUL_TILE = 64
_RESIDENT = 32768  # about as many as an SM's registers hold
_PREFETCH_BYTES = 65536  # every target has this much shared memory

OVERLAP_IS_LEGAL = gpu.pdl | equal(config.overlap, "none")
_CROWDS = Term("launch.crowds")


def make_variant(arrangement: Arrangement) -> Variant:
    space = _Space(arrangement.splits_batch)
    launches = _with_early_merges([with_estimate(space.add_launch(each)) for each in arrangement.fusions])
    tuned = [launch for launch in launches if not launch.fusion.is_merge]
    merges = [launch for launch in launches if launch.fusion.is_merge]
    terms = {ELEMENTS: largest(each for launch in tuned for each in footprints(launch.tiling, launch.tiles))}
    # Programs that start early crowd onto the first SMs to have room, which long loops pay for.
    has_loops = any(launch.fusion.has_loops for launch in launches)
    overlap = overlap_knob(bool(merges), "prefetch", default="late" if has_loops else where(_CROWDS, "late", "early"))
    return Variant(
        arrangement.name,
        arrangement.summary,
        launches,
        arrangement.scratch,
        (*space.knobs(tuned), overlap),
        terms if has_loops else terms | _crowding(tuned[0]),
        (formula.maximum(ELEMENTS, extents.held_elements(merges)) <= _LARGEST_TILE, THREADS <= 1024, OVERLAP_IS_LEGAL),
        space.sensible(),
        preferred=when_preferred(arrangement, tuned),
        applies=arrangement.applies,
    )


def overlap_knob(has_merges: bool = False, *more: str, default: Formula | str = "late") -> KnobRange:
    """For programmatic dependent launch (PDL). A variant that has it needs `OVERLAP_IS_LEGAL`."""
    values = ("none", *["within"] * has_merges, "late", "early", *more)
    return KnobRange(config.overlap, values, where(gpu.pdl, default, "none"))


def with_merges(
    launch: Launch, merging: Equations, rewriter: Rewriter, width: int = MERGE_WIDTH
) -> tuple[tuple[Launch, ...], tuple[KnobRange, ...]]:
    """A launch that has a body, then launches for rectangular equations that merge its parts, and their knobs."""
    space, groups = _Space(), dict[frozenset[Index], list[Equation]]()
    for equation in merging:
        groups.setdefault(frozenset(equation.indices), []).append(equation)
    fusions = (holding(Fusion("merge", tuple(each), each[0].indices), is_part, rewriter) for each in groups.values())
    launches = _with_early_merges([launch, *(with_estimate(space.add_launch(each)) for each in fusions)])
    return launches, (*(replace(k, default=Const(width)) for k in space.counts.values()), overlap_knob(bool(merging)))


def untuned_launch(fusion: Fusion) -> tuple[Launch, dict[Formula, Formula]]:
    """A launch whose tiles follow from the sizes alone, as a merge's do, and the value of each of its splits."""
    launch = (space := _Space()).add_launch(replace(fusion, purpose="merge"))
    is_column = extents.column_length(launch.fusion, launch.tiling) is not None
    width = {config.merge: Const(MERGE_WIDTH if is_column else MERGE_TILE)}
    tiles = {index: formula.replaced(tile, width) for index, tile in launch.tiles.items()}
    space.add_splits(launch.fusion, tiles)
    tiled = replace(launch.fusion, purpose=fusion.purpose)
    launch = replace(launch, fusion=tiled, tiles=tiles, warps=formula.replaced(launch.warps, width))
    return with_estimate(launch), {knob: space.counts[knob].default for knob in space.split_limits}


@dataclass
class _Space:
    """Launches share a knob when their indices share a name."""

    splits_batch: bool = False
    # In the order that launches need them, since a default may use the knobs of an earlier launch.
    counts: dict[Knob, KnobRange] = field(default_factory=dict)
    lengths: dict[Knob, list[Formula]] = field(default_factory=dict)
    split_limits: dict[Knob, Formula] = field(default_factory=dict)

    def add_launch(self, fusion: Fusion) -> Launch:
        fusion, tiling = tile_fusion(fusion)
        tiles = {index: next_power_of_2(build.length(index)) for index in tiling.dimensions if index in fusion.held}
        for index in (index for index in tiling.dimensions if index not in fusion.held):  # innermost first
            knob, length = knob_for("tile", index.name), likely_points([index], fusion)
            default = fit(length, tile_limit(index, fusion, tiling, tiles))
            tiles[index] = default if fusion.is_merge else knob
            if not fusion.is_merge:
                self.counts.setdefault(knob, KnobRange(knob, _TILES, default))
                self.lengths.setdefault(knob, []).append(length)
        if fusion.is_merge:
            if not tiling.contiguous.isdisjoint(fusion.grid):
                self.counts.setdefault(config.merge, KnobRange(config.merge, _MERGE_WIDTHS, Const(MERGE_WIDTH)))
            return Launch(fusion, tiling, tiles, fit(8, largest(footprints(tiling, tiles)) // 512))
        self.add_splits(fusion, tiles)
        obeyed = {"cache"} | ({"stages"} if fusion.has_loops else set())
        if not fusion.reducers and len(tiling.contiguous.intersection(fusion.grid)) > 1:
            obeyed.add("order")
        return Launch(fusion, tiling, tiles, config.warps, frozenset(obeyed))

    def add_splits(self, fusion: Fusion, tiles: Tiles) -> None:
        factors = [likely_tiles(extents.grid_rows(fusion), fusion, tiles)]
        # A program that holds whole rows leaves a large partial result, so there should be few of them.
        wanted = (2 if any(not is_part(index) for index in fusion.held) else 4) * gpu.sms
        for index in extents.split_loops(fusion):
            knob, count = knob_for("split", index.name), likely_tiles([index], fusion, tiles)
            share = wanted // formula.maximum(build.product(dict.fromkeys(factors)), 1)
            self.split_limits.setdefault(knob, count)
            self.counts.setdefault(knob, KnobRange(knob, _SPLITS, fit(count, share), splits_batch=self.splits_batch))
            factors.append(knob)

    def knobs(self, launches: list[Launch]) -> tuple[KnobRange, ...]:
        loads = max(1, *(len(extents.largest_loads(launch.fusion)) for launch in launches))
        optional = (
            KnobRange(config.stages, (1, 2, 3, 4), where(_PREFETCH_BYTES // (8 * loads) >= ELEMENTS, 3, 1)),
            KnobRange(config.cache, ("default", "stream", "bypass"), Const("default")),
            KnobRange(config.order, ("inner", "outer"), Const("inner")),
        )
        return (
            *self.counts.values(),
            KnobRange(config.warps, (1, 2, 4, 8, 16, 32), default_warps(launches[0])),
            *(knob for knob in optional if any(knob.name in launch.knobs for launch in launches)),
        )

    def sensible(self) -> tuple[Formula, ...]:
        whole = {knob: next_power_of_2(largest(lengths)) for knob, lengths in self.lengths.items()}
        return (
            *(knob <= limit for knob, limit in whole.items()),
            formula.minimum(_SMALLEST_USEFUL_TILE, build.product(whole.values())) <= ELEMENTS,
            *(knob <= next_power_of_2(count) for knob, count in self.split_limits.items()),
            equal(config.warps, 1) | (2 * THREADS <= ELEMENTS),
            ELEMENTS <= 64 * THREADS,
        )


def _with_early_merges(launches: list[Launch]) -> tuple[Launch, ...]:
    """A merge is too short to be hurt by where its programs land, so it may start early when nothing else does."""
    lets_it_start = where(equal(config.overlap, "late") | equal(config.overlap, "within"), "early", config.overlap)
    for at in (at for at, launch in enumerate(launches) if launch.fusion.is_merge):
        launches[at] = replace(launches[at], starts_early=~equal(config.overlap, "none"))
        if at:
            launches[at - 1] = replace(launches[at - 1], overlap=lets_it_start)
    return tuple(launches)


def _crowding(first: Launch) -> dict[Term, Formula]:
    """A grid that fits the GPU once but not twice lands unevenly, if it starts beside the call before it.

    That costs about a third, and the estimate keeps an entry that starts early from being extended to such a shape.
    """
    programs = likely_tiles(first.fusion.grid, first.fusion, first.tiles)
    elements = programs * largest(footprints(first.tiling, first.tiles))
    is_early = equal(config.overlap, "early") | equal(config.overlap, "prefetch")
    return {
        _CROWDS: (elements > _RESIDENT // 2 * gpu.sms) & (elements <= _RESIDENT * gpu.sms),
        COST: where(_CROWDS & is_early, 4, 3),
    }

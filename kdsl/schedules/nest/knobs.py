"""The search space of a map or reduce variant: its knobs, and which settings can run or are worth a try."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from kdsl.cost.model import rate
from kdsl.schedules.nest import extents, traffic
from kdsl.schedules.nest.defaults import (
    MERGE_TILE,
    MERGE_WIDTH,
    leaves_only_totals,
    tile_limits,
    warp_counts,
    when_preferred,
)
from kdsl.schedules.nest.estimate import with_estimate
from kdsl.schedules.nest.extents import ELEMENTS, Tiles, footprints, likely_points, likely_tiles
from kdsl.schedules.nest.fusion import holding, unsplit_reducers
from kdsl.schedules.nest.loops import build_nest, rereads
from kdsl.schedules.nest.odd_rows import find_peeling
from kdsl.schedules.nest.taps import taps_of
from kdsl.schedules.nest.tiling import tile_fusion
from kdsl.schedules.nest.variants import Arrangement
from kdsl.schedules.plan import THREADS, Fusion, KnobRange, Launch, Strided, Tiling, Variant, is_part, knob_for
from kdsl.semantics import build, formula
from kdsl.semantics.expr import ONE, Const, Index, Knob, Op, Tensor, loads_in
from kdsl.semantics.formula import (
    Formula,
    config,
    equal,
    fit,
    gpu,
    largest,
    minimum,
    next_power_of_2,
    type_bytes,
    where,
)
from kdsl.semantics.kernel import Equation
from kdsl.transforms.rewriter import Equations, Rewriter

_TILES = tuple(2**power for power in range(16))
_SPLITS = tuple(2**power for power in range(11))
_MERGE_WIDTHS = (8, 16, 32, 64, 128, 256)

# In elements, unless they say otherwise.
_LARGEST_TILE = 65536  # beyond this a compile takes minutes, and the result lives in spilled memory
_SMALLEST_USEFUL_TILE = 64
_RESIDENT = 32768  # about as many as an SM's registers hold
_FILLS_AN_SM = 8192  # a row whose program, with its column sums, takes most of those
_MANY_PARTS = 128
_PREFETCH_BYTES = 65536  # every target has this much shared memory

OVERLAP_IS_LEGAL = gpu.pdl | equal(config.overlap, "none")


def make_variant(arrangement: Arrangement) -> Variant:
    space = _Space(arrangement.splits_batch)
    launches = _with_early_merges(list(_estimated(map(space.add_launch, arrangement.fusions))))
    tuned = [launch for launch in launches if not launch.fusion.is_merge]
    merges = [launch for launch in launches if launch.fusion.is_merge]
    terms = {ELEMENTS: largest(each for launch in tuned for each in footprints(launch.tiling, launch.tiles))}
    is_late = _crowds(tuned[0]) | Const(_draws_for_a_map(tuned[0].fusion))
    overlap = overlap_knob(bool(merges), "prefetch", default=where(is_late, "late", "prefetch"))
    return Variant(
        arrangement.name,
        arrangement.summary,
        launches,
        arrangement.scratch,
        (*space.knobs(tuned), overlap),
        terms,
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
    """Launches share a tile's knob when their indices share a name."""

    splits_batch: bool = False
    # In the order that launches need them, since a default may use the knobs of an earlier launch.
    counts: dict[Knob, KnobRange] = field(default_factory=dict)
    lengths: dict[Knob, list[Formula]] = field(default_factory=dict)
    split_limits: dict[Knob, Formula] = field(default_factory=dict)
    layouts: dict[Knob, set[str]] = field(default_factory=dict)  # the contiguous indices of each tile's first launch

    def add_launch(self, fusion: Fusion) -> Launch:
        fusion, tiling = tile_fusion(fusion)
        tiles = {index: next_power_of_2(build.length(index)) for index in tiling.dimensions if index in fusion.held}
        knobs = {index: knob_for("tile", index.name) for index in tiling.dimensions if index not in fusion.held}
        tuned = {index: knob for index, knob in knobs.items() if self._is_tuned(knob, fusion, tiling)}
        tiles |= {index: knob for index, knob in tuned.items() if knob in self.counts}
        for index, knob in knobs.items():  # innermost first
            if index not in tiles:
                length = extents.typical_length(index, fusion)
                default, *others = dict.fromkeys(
                    fit(length, each) for each in tile_limits(index, fusion, tiling, tiles)
                )
                tiles[index] = tuned.get(index, default)
            if index in tuned:
                if knob not in self.counts:
                    self.counts[knob] = KnobRange(knob, _TILES, default, alternatives=tuple(others))
                self.lengths.setdefault(knob, []).append(likely_points([index], fusion))
        if fusion.is_merge:
            if tiling.contiguous - fusion.held:
                self.counts.setdefault(config.merge, KnobRange(config.merge, _MERGE_WIDTHS, self._merge_width(fusion)))
            return Launch(fusion, tiling, tiles, fit(8, largest(footprints(tiling, tiles)) // 512))
        self.add_splits(fusion, tiles)
        obeyed = {"cache"} | ({"stages"} if fusion.has_loops else set())
        if not fusion.reducers and len(tiling.contiguous.intersection(fusion.grid)) > 1:
            obeyed.add("order")
        launch = Launch(fusion, tiling, tiles, config.warps, frozenset(obeyed))
        return replace(launch, peeling=find_peeling(launch))

    def _is_tuned(self, knob: Knob, fusion: Fusion, tiling: Tiling) -> bool:
        """A map that runs along other indices than the knob's first launch sizes its own tile.

        A reduction may not, since the order of its sums would then follow the size of the batch.
        """
        if fusion.is_merge:
            return False
        layout = {index.name for index in tiling.contiguous}
        return self.layouts.setdefault(knob, layout) == layout or bool(unsplit_reducers(fusion.equations))

    def _merge_width(self, merge: Fusion) -> Formula:
        """Column sums have many parts and few columns, so narrower tiles reach more SMs."""
        parts = build.product(index.hi for index in merge.indices if is_part(index))
        return where(parts >= _MANY_PARTS, MERGE_WIDTH // 2, MERGE_WIDTH) if self.splits_batch else Const(MERGE_WIDTH)

    def add_splits(self, fusion: Fusion, tiles: Tiles) -> None:
        factors = [likely_tiles(extents.grid_rows(fusion), fusion, tiles)]
        # A program that holds whole rows leaves a large partial result, so there should be few of them.
        held = [tiles[index] for index in fusion.indices if index in fusion.held and not is_part(index)]
        only_totals = bool(held) and leaves_only_totals(fusion)
        wanted = (where(build.product(held) >= _FILLS_AN_SM, 1, 2) if held and not only_totals else 4) * gpu.sms
        has_large_parts = self.splits_batch and not only_totals
        loops = extents.split_loops(fusion)
        # An inner loop of a few steps is split whole. It is then no loop, and the one around it is pipelined.
        inner = likely_tiles(loops[1:][-1:], fusion, tiles)
        ahead = where(equal(inner, 2) | equal(inner, 4), inner, 1) if loops[1:] else ONE
        for index in loops:
            knob, count = _split_knob(index), likely_tiles([index], fusion, tiles)
            share = wanted // formula.maximum(build.product(dict.fromkeys(factors)), 1)
            share = formula.maximum(share, ahead) if index is loops[-1] else share // ahead
            if has_large_parts and len(loops) == 1:  # the partial result of a single row is larger than the row
                share = minimum(share, formula.maximum(count // 2, gpu.sms))
            self.split_limits.setdefault(knob, count)
            others = (
                (fit(count, minimum(share, gpu.sms) if has_large_parts else 4 * share),) if len(factors) == 1 else ()
            )
            split = KnobRange(knob, _SPLITS, fit(count, share), splits_batch=self.splits_batch, alternatives=others)
            self.counts.setdefault(knob, split)
            factors.append(knob)

    def knobs(self, launches: list[Launch]) -> tuple[KnobRange, ...]:
        loads = max(1, *(len(extents.largest_loads(launch.fusion)) for launch in launches))
        first, (warps, *other_warps) = launches[0], warp_counts(launches)
        subscripts = (each for load in extents.largest_loads(first.fusion) for each in load.subscripts)
        is_gather = first.fusion.purpose == "segments" or any(loads_in(each, skipping=each.axes) for each in subscripts)
        fits = _PREFETCH_BYTES // (8 * loads) >= ELEMENTS
        if self.splits_batch:  # its few programs have an SM's shared memory to themselves
            row_bytes = build.total(type_bytes(each.tensor.element) for each in extents.largest_loads(first.fusion))
            fits |= 3 * row_bytes * ELEMENTS <= gpu.shared_bytes
        stages = ONE if is_gather or taps_of(first.fusion) else where(fits, 3, 1)
        if first.peeling:  # pipelined, the masks of its ends would take most of the registers
            stages = where(first.peeling.vector > 1, 1, stages)
        is_column = extents.column_length(first.fusion, first.tiling) is not None
        others = (ONE,) if is_column and stages is not ONE and first.fusion.purpose != "partials" else ()
        optional = (
            KnobRange(config.stages, (1, 2, 3, 4), stages, alternatives=others),
            KnobRange(config.cache, ("default", "stream", "bypass"), _cache_policy(launches)),
            KnobRange(config.order, ("inner", "outer"), Const("inner")),
        )
        return (
            *self.counts.values(),
            KnobRange(config.warps, (1, 2, 4, 8, 16, 32), warps, alternatives=tuple(other_warps)),
            *(knob for knob in optional if any(knob.name in launch.knobs for launch in launches)),
        )

    def sensible(self) -> tuple[Formula, ...]:
        whole = {knob: next_power_of_2(largest(lengths)) for knob, lengths in self.lengths.items()}
        return (
            *(knob <= limit for knob, limit in whole.items()),
            formula.minimum(_SMALLEST_USEFUL_TILE, build.product(whole.values())) <= ELEMENTS,
            *(knob <= next_power_of_2(count) for knob, count in self.split_limits.items()),
            equal(config.warps, 1) | (2 * THREADS <= ELEMENTS),
            ELEMENTS <= 128 * THREADS,
        )


def _split_knob(index: Index) -> Knob:
    assert isinstance(index, Strided) and isinstance(index.part, Index) and isinstance(index.part.hi, Knob)
    return index.part.hi


def _estimated(launches: Iterable[Launch]) -> Iterator[Launch]:
    read = set[Tensor]()
    for launch in launches:
        yield with_estimate(launch, read)
        read = read.union(load.tensor for load in launch.fusion.loads)


def _with_early_merges(launches: list[Launch]) -> tuple[Launch, ...]:
    """A merge is too short to be hurt by where its programs land, so it may start early when nothing else does."""
    lets_it_start = where(equal(config.overlap, "late") | equal(config.overlap, "within"), "early", config.overlap)
    for at in (at for at, launch in enumerate(launches) if launch.fusion.is_merge):
        launches[at] = replace(launches[at], starts_early=~equal(config.overlap, "none"))
        if at:
            launches[at - 1] = replace(launches[at - 1], overlap=lets_it_start)
    return tuple(launches)


def _crowds(first: Launch) -> Formula:
    """Programs that start beside the call before crowd onto the first SMs to have room.

    Long loops pay for that, and so does a grid that fits the GPU once but not twice.
    """
    programs = likely_tiles(first.fusion.grid, first.fusion, first.tiles)
    elements = programs * largest(footprints(first.tiling, {i: extents.covered_lanes(i, first) for i in first.tiles}))
    steps = largest(extents.loop_steps(loop.index, first) for loop in build_nest(first.fusion).loops)
    is_large = elements > _RESIDENT // 2 * gpu.sms
    return is_large if _reduces_in_place(first.fusion) else (is_large | (steps > 2)) & (elements <= _RESIDENT * gpu.sms)


def _draws_for_a_map(fusion: Fusion) -> bool:
    """Its random numbers need no memory, and already fill the time that its loads take."""
    return not fusion.reducers and any(isinstance(each, Op) and each.op == "uniform" for each in fusion.nodes)


def _reduces_in_place(fusion: Fusion) -> bool:
    """Whether it overwrites rows that it holds. Many of those lose by a prefetch."""
    is_in_place = all(each.target.role == "inout" for each in fusion.equations)
    return is_in_place and bool(fusion.reducers) and not fusion.has_loops


def _cache_policy(launches: list[Launch]) -> Formula:
    """What is read for the last time makes way for a row that is read again, or for results that fit in L2."""
    fusion, others = launches[0].fusion, launches[1:]
    if not others and rereads(fusion):
        return where(2 * gpu.tile < ELEMENTS, "bypass", "default")
    tensors = [load.tensor for load in extents.largest_loads(fusion)]
    if others or fusion.has_loops or taps_of(fusion) or len(tensors) > 2 * len(set(tensors)):
        return Const("default")
    written = (traffic.distinct_bytes(each.target, [each.destination], fusion) for each in fusion.equations)
    return where(build.total(written) <= rate.l2_bytes, "stream", "default")

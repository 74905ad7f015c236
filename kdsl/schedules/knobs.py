"""A variant's space of configurations: its knobs, their defaults, and which settings can run or are worth a try."""

from __future__ import annotations

from dataclasses import dataclass, field

from kdsl.schedules.formulas import extent, formula, knob_name, largest, times
from kdsl.schedules.plan import Formula, KnobRange, Launch, Scratch, Stage, Strided, Tiling, Variant
from kdsl.schedules.tiling import tile_stage
from kdsl.schedules.variants import Arrangement
from kdsl.semantics.expr import Index, Knob, Load, walk

_TILES = tuple(2**power for power in range(15))
_SPLITS = tuple(2**power for power in range(11))
_WARPS = (1, 2, 4, 8, 16, 32)

_LARGEST_TILE = 65536  # beyond this a compile takes minutes, and the result lives in spilled memory
_LONGEST_HELD_ROW = 16384
_USUAL_TILE = 2048
_USUAL_LOOPED_TILE = 4096
_ELEMENTS_PER_WARP = 512
_TRANSPOSE_EDGE = 64
_MERGE_TILE, _MERGE_WIDTH, _MERGE_WARPS = 4096, 32, "4"
_UNKNOWN_EXTENT = "128"


def make_variant(arrangement: Arrangement, scratch: tuple[Scratch, ...]) -> Variant:
    space = _Space()
    launches = tuple(space.add_launch(*tile_stage(stage)) for stage in arrangement.stages)
    return Variant(
        arrangement.name,
        arrangement.summary,
        launches,
        scratch + arrangement.scratch,
        space.knobs(),
        space.legal(),
        space.sensible(),
        space.preferred(arrangement.name),
    )


@dataclass
class _Space:
    """Launches share a knob when their indices share a name."""

    launches: list[Launch] = field(default_factory=list)
    tile_defaults: dict[str, Formula] = field(default_factory=dict)
    extents: dict[str, list[Formula]] = field(default_factory=dict)
    split_defaults: dict[str, Formula] = field(default_factory=dict)
    split_limits: dict[str, Formula] = field(default_factory=dict)

    def add_launch(self, stage: Stage, tiling: Tiling) -> Launch:
        is_merge = stage.purpose == "merge"
        loops = any(stage.looped(binder) for binder in (*stage.equations, *stage.reducers))  # type: ignore[arg-type]
        budget = _MERGE_TILE if is_merge else _USUAL_LOOPED_TILE if loops else _USUAL_TILE
        tiles = {index: f"next_power_of_2({extent(index)})" for index in tiling.dimensions if index in stage.held}
        for index in (index for index in tiling.dimensions if index not in stage.held):  # innermost first
            beside = [[other for other in each if other is not index] for each in tiling.footprints if index in each]
            used = largest(times(tiles.get(other, "1") for other in others) for others in beside)
            room = str(budget) if used == "1" else f"{budget} // ({used})"
            rivals = any(other in tiling.contiguous and other not in tiles for others in beside for other in others)
            if is_merge and index in tiling.contiguous:
                room = f"min({room}, {_MERGE_WIDTH})"
            elif rivals:
                room = f"min({room}, {_TRANSPOSE_EDGE})"
            elif index in stage.grid and index not in tiling.contiguous and not is_merge:
                room = f"min({room}, {_spare(stage, index, tiles)})"
            default = f"fit({_likely_extent(index, stage)}, {room})"
            tiles[index] = default if is_merge else _tile_knob(index)
            if not is_merge:
                self.tile_defaults.setdefault(tiles[index], default)
                self.extents.setdefault(tiles[index], []).append(_likely_extent(index, stage))
        self._add_splits(stage, tiles)
        obeyed = {"cache"} | ({"stages"} if loops else set())
        if not stage.reducers and len(tiling.contiguous.intersection(stage.grid)) > 1:
            obeyed.add("order")
        launch = Launch(
            stage, tiling, tiles, _MERGE_WARPS if is_merge else "config.warps", frozenset(() if is_merge else obeyed)
        )
        self.launches.append(launch)
        return launch

    def _add_splits(self, stage: Stage, tiles: dict[Index, Formula]) -> None:
        programs = [_tile_count(index, stage, tiles) for index in stage.grid if not isinstance(index.hi, Knob)]
        for index in stage.indices:
            if isinstance(index, Strided):
                knob = knob_name(f"split.{index.name}")
                count = _tile_count(index, stage, tiles)
                self.split_limits.setdefault(knob, count)
                self.split_defaults.setdefault(knob, f"fit({count}, 4 * gpu.sms // max({times(programs)}, 1))")
                programs += [] if knob in programs else [knob]

    def knobs(self) -> tuple[KnobRange, ...]:
        ranges = [KnobRange(name, _TILES, default) for name, default in self.tile_defaults.items()]
        ranges += [KnobRange(name, _SPLITS, default) for name, default in self.split_defaults.items()]
        ranges.append(KnobRange("warps", _WARPS, f"fit(16, {self._footprint()} // {_ELEMENTS_PER_WARP})"))
        others = (
            KnobRange("stages", (1, 2, 3, 4), "1"),
            KnobRange("cache", ("default", "stream"), "'default'"),
            KnobRange("order", ("inner", "outer"), "'inner'"),
        )
        return (*ranges, *(each for each in others if any(each.name in launch.knobs for launch in self.launches)))

    def legal(self) -> tuple[Formula, ...]:
        return f"{self._footprint(self.launches)} <= {_LARGEST_TILE}", "config.warps * gpu.warp_size <= 1024"

    def sensible(self) -> tuple[Formula, ...]:
        threads = "config.warps * gpu.warp_size"
        return (
            *(f"{knob} <= next_power_of_2({largest(extents)})" for knob, extents in self.extents.items()),
            *(f"{knob} <= next_power_of_2({count})" for knob, count in self.split_limits.items()),
            f"config.warps == 1 or 2 * {threads} <= {self._footprint()}",
            f"{self._footprint()} <= 64 * {threads}",
        )

    def preferred(self, name: str) -> Formula:
        if name == "split":
            first = self.launches[0]
            rows = [extent(i) for i in first.stage.grid if not isinstance(i.hi, Knob)]
            if not self.split_limits:
                shared = [
                    index for index in first.stage.grid if all(index in each.stage.grid for each in self.launches)
                ]
                return f"{times(f'({extent(index)})' for index in shared)} < gpu.sms and {largest(rows)} > {_LONGEST_HELD_ROW}"
            # A program takes one row of a contiguous reduction, but a tile of the columns of a strided one.
            programs = times(
                f"cdiv({extent(i)}, {_MERGE_WIDTH})" if i in first.tiling.contiguous else f"({extent(i)})"
                for i in first.stage.grid
                if not isinstance(i.hi, Knob)
            )
            reduced = [index for index in first.stage.indices if isinstance(index, Strided)]
            long = _LONGEST_HELD_ROW if first.tiling.contiguous.intersection(reduced) else _USUAL_TILE // _MERGE_WIDTH
            return (
                f"{programs} < 2 * gpu.sms and {times(f'({_likely_extent(i, first.stage)})' for i in reduced)} > {long}"
            )
        if name in ("row", "columns"):
            held = (
                times(launch.tiles[index] for index in footprint if index in launch.stage.held)
                for launch in self._tuned()
                for footprint in launch.tiling.footprints
            )
            return f"{largest(held)} <= {_LONGEST_HELD_ROW}"
        return "True"

    def _tuned(self) -> list[Launch]:
        return [launch for launch in self.launches if launch.stage.purpose != "merge"]

    def _footprint(self, launches: list[Launch] | None = None) -> Formula:
        """The elements in the largest tile."""
        chosen = self._tuned() if launches is None else launches
        return largest(times(each.tiles[i] for i in indices) for each in chosen for indices in each.tiling.footprints)


def _tile_knob(index: Index) -> str:
    return knob_name(f"tile.{index.name}")


def _tile_count(index: Index, stage: Stage, tiles: dict[Index, Formula]) -> Formula:
    length = _likely_extent(index, stage)
    return f"cdiv({length}, {tiles[index]})" if index in tiles else f"({length})"


def _spare(stage: Stage, index: Index, tiles: dict[Index, Formula]) -> Formula:
    """The largest tile of an index that still leaves a few programs for each multiprocessor."""
    others = [each for each in stage.grid if each is not index and not isinstance(each.hi, Knob)]
    return f"{times([f'({extent(index)})', *(_tile_count(each, stage, tiles) for each in others)])} // (2 * gpu.sms)"


def _likely_extent(index: Index, stage: Stage) -> Formula:
    """For a range that is not known on the host, the size of a dimension that the index addresses."""
    if index.lo.is_static and index.hi.is_static:
        return extent(index)
    accesses = [node for node in walk(*stage.expressions) if isinstance(node, Load)]
    for access in accesses + [Load(equation.target, equation.subscripts) for equation in stage.equations]:
        if index in access.subscripts:
            return formula(access.tensor.shape[access.subscripts.index(index)])
    return _UNKNOWN_EXTENT

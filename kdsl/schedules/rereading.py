"""Defaults for rows that are too long to hold, and so are read again as they are written.

With one large program on each multiprocessor, few enough rows are under way for the second reading to come from L2.
"""

from dataclasses import replace

from kdsl.schedules.extents import grid_rows, largest_loads
from kdsl.schedules.formulas import extent, times
from kdsl.schedules.nest import Loop, build_nest
from kdsl.schedules.operands import type_bytes
from kdsl.schedules.plan import Formula, Launch, Variant
from kdsl.semantics.expr import Index

_STAYS = "launch.stays_in_l2"
_SHORTEST_ROW = 24576  # elements
_LONGEST_ROW, _TILE = 524288, 65536  # bytes
_MOST_BYTES = 4  # for an element; any more, and 32 warps spill


def with_rows_in_l2(variants: list[Variant]) -> list[Variant]:
    looped = next((each for each in variants if each.name == "looped" and len(each.launches) == 1), None)
    if looped is None or (index := _reread_index(launch := looped.launches[0])) is None:
        return variants
    stage, length = launch.stage, f"({extent(index)})"
    loaded = " + ".join(type_bytes(load.tensor.element) for load in largest_loads(stage) if index in load.reach)
    weight = f"max({loaded}, {2 * max(map(_accumulators, build_nest(stage).loops))})"
    stays = f"gpu.capability > 0 and {weight} <= {_MOST_BYTES} and {length} % 16 == 0"
    stays += f" and {_SHORTEST_ROW} < {length} and {length} * {weight} <= {_LONGEST_ROW}"
    wanted = {launch.tiles[each]: "1" for each in stage.grid if each in launch.tiles}
    wanted |= {launch.tiles[index]: f"{_TILE} // {weight}", "warps": "32", "stages": "1", "cache": "'bypass'"}
    knobs = tuple(
        replace(knob, default=f"{wanted[knob.name]} if {_STAYS} else {knob.default}") if knob.name in wanted else knob
        for knob in looped.knobs
    )
    suits = f"{stays} and {_fills_its_waves(times(f'({extent(each)})' for each in grid_rows(stage)))}"

    def revised(variant: Variant) -> Variant:
        if variant is looped:
            return replace(variant, knobs=knobs, terms={**variant.terms, _STAYS: stays})
        if variant.name == "split":
            return replace(variant, preferred=f"{variant.preferred} and not ({suits})")
        return variant

    return list(map(revised, variants))


def _reread_index(launch: Launch) -> Index | None:
    """The one index that the launch loops over, if it runs along memory and is both reduced and written."""
    stage = launch.stage
    match [index for index in stage.indices if index not in stage.grid]:
        case [index] if index in launch.tiling.contiguous and index.lo.is_static and index.hi.is_static:
            is_read = any(index in load.reach for load in largest_loads(stage))
            loops = build_nest(stage).loops
            return index if is_read and len(loops) > 1 and loops[-1].stores else None
    return None


def _accumulators(loop: Loop) -> int:
    """How many values the loop carries for each element of a tile. A sum of exponentials comes with its maximum."""
    return sum({"sum_of_exp": 0, "first_at_max": 2}.get(reducer.kind, 1) for reducer in loop.reducers)


def _fills_its_waves(programs: Formula) -> Formula:
    return f"10 * {programs} >= 7 * gpu.sms * cdiv({programs}, gpu.sms)"

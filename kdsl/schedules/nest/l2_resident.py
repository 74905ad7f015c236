"""Defaults for rows that are too long to hold, and so are read again as they are written.

With one large program on each multiprocessor, few enough rows are under way for the second reading to come from L2.
"""

from dataclasses import replace

from kdsl.analysis.operands import type_bytes
from kdsl.analysis.subscripts import steps_by_one
from kdsl.schedules.formulas import extent, largest, times
from kdsl.schedules.nest.extents import ELEMENTS, grid_rows, largest_loads
from kdsl.schedules.nest.loops import Loop, build_nest
from kdsl.schedules.plan import Formula, Launch, Variant
from kdsl.semantics.expr import Index, Load
from kdsl.semantics.reducers import maximum_of

_TILE = "launch.lone_tile"  # the term for that program's tile, which is 0 where the row does not suit
_SHORT_TILE, _LONG_TILE = 16384, 32768  # as much as 32 warps hold without spilling, at 4 and 2 bytes an element
_SHORTEST_ROW = 24576
_MOST_ROW_BYTES = 524288


def with_rows_in_l2(variants: list[Variant]) -> list[Variant]:
    """For a kernel of the reduce schedule, after its tune block has narrowed the knobs."""
    looped = next((each for each in variants if each.name == "looped" and len(each.launches) == 1), None)
    if looped is None or (index := _row_index(launch := looped.launches[0])) is None:
        return variants
    loops = build_nest(launch.fusion).loops
    is_reread = len(loops) > 1 and loops[-1].stores
    if not is_reread or not _has_the_values(looped, index):
        return variants
    tile, is_lone = _lone_tile(launch, index, loops), f"{ELEMENTS} == {_TILE}"
    wanted = {"warps": f"32 if {is_lone}", "stages": f"1 if {is_lone}", "cache": f"'bypass' if {is_lone}"}
    wanted[launch.tiles[index]] = f"{_TILE} if {_TILE}"
    knobs = tuple(
        replace(knob, default=f"{wanted[knob.name]} else {knob.default}") if knob.name in wanted else knob
        for knob in looped.knobs
    )
    rows = times(f"({extent(each)})" for each in grid_rows(launch.fusion))
    leaves_waves_empty = f"10 * {rows} < 7 * gpu.sms * cdiv({rows}, gpu.sms)"

    def revised(variant: Variant) -> Variant:
        terms = {**variant.terms, _TILE: tile}
        if variant is looped:
            return replace(variant, knobs=knobs, terms=terms)
        if variant.name == "split":
            preferred = f"{variant.preferred} and (not {_TILE} or {leaves_waves_empty})"
            return replace(variant, preferred=preferred, terms=terms)
        return variant

    return list(map(revised, variants))


def _row_index(launch: Launch) -> Index | None:
    """The one index that the launch loops over, if it reads along that and every access has it side by side."""
    fusion = launch.fusion
    match [index for index in fusion.indices if index not in fusion.grid]:
        case [index] if launch.tiling.contiguous == {index} and index.lo.is_static and index.hi.is_static:
            is_read = any(index in load.reach for load in largest_loads(fusion))
            is_direct = all(_runs_along(access, index) for access in fusion.accesses if index in access.reach)
            return index if is_read and is_direct else None
    return None


def _runs_along(access: Load, index: Index) -> bool:
    *leading, last = access.subscripts
    return steps_by_one(last, index) and not any(index in each.reach for each in leading)


def _has_the_values(variant: Variant, index: Index) -> bool:
    values, tiles = {knob.name: knob.values for knob in variant.knobs}, variant.launches[0].tiles
    needed = {tile: {_SHORT_TILE, _LONG_TILE} if each is index else {1} for each, tile in tiles.items()}
    return max(map(int, values["warps"])) >= 16 and all(own.issubset(values[knob]) for knob, own in needed.items())


def _lone_tile(launch: Launch, index: Index, loops: tuple[Loop, ...]) -> Formula:
    fusion, length = launch.fusion, f"({extent(index)})"
    read = " + ".join(type_bytes(load.tensor.element) for load in largest_loads(fusion) if index in load.reach)
    widths = (type_bytes(access.tensor.element) for access in fusion.accesses if index in access.reach)
    # In bytes, where two stand for each value that a loop carries.
    width = largest([read, *widths, str(2 * max(map(_carried, loops)))])
    is_long = f"{_SHORTEST_ROW} < {length} and {length} * ({read}) <= {_MOST_ROW_BYTES}"
    suits = f"gpu.capability and {width} <= 4 and divides(16, {length}) and {is_long}"
    return f"({_LONG_TILE} if {width} <= 2 else {_SHORT_TILE}) if {suits} else 0"


def _carried(loop: Loop) -> int:
    """For each element of a tile. The maximum of a sum of exponentials is carried for the row."""
    peaks = {maximum_of(each) for each in loop.reducers if each.kind == "sum_of_exp"}
    return sum(2 if each.kind == "first_at_max" else 1 for each in loop.reducers if each not in peaks)

"""Defaults that keep rows resident in L2, when they are too long for registers and so are read twice.

With one large program on each SM, few enough rows are under way for the second read to come from L2.
"""

from dataclasses import replace

from kdsl.analysis.subscripts import steps_by_one
from kdsl.schedules.nest.extents import ELEMENTS, grid_rows, largest_loads
from kdsl.schedules.nest.loops import Loop, build_nest
from kdsl.schedules.plan import Launch, Variant
from kdsl.semantics import build
from kdsl.semantics.expr import Index, Term
from kdsl.semantics.formula import Formula, cdiv, config, divides, equal, gpu, maximum, type_bytes, where
from kdsl.semantics.reducers import maximum_of

_TILE = Term("launch.l2_tile")  # of that program, or 0 where the row does not suit
_SHORT_TILE, _LONG_TILE = 16384, 32768  # as much as 32 warps hold without spilling, at 4 and 2 bytes an element
_SHORTEST_ROW = 24576
_MOST_ROW_BYTES = 524288


def with_rows_in_l2(variants: list[Variant]) -> list[Variant]:
    """For a kernel of the reduce schedule, after its tune block has narrowed the knobs."""
    looped = next((each for each in variants if each.name == "looped" and len(each.launches) == 1), None)
    if looped is None or (index := _row_index(launch := looped.launches[0])) is None:
        return variants
    loops = build_nest(launch.fusion).loops
    if len(loops) < 2 or not loops[-1].stores or not _knobs_allow_it(looped, index):
        return variants
    tile, is_taken = _l2_tile(launch, index, loops), equal(ELEMENTS, _TILE)
    wanted: dict[Formula, tuple[Formula, Formula | int | str]] = {
        launch.tiles[index]: (_TILE, _TILE),
        config.warps: (is_taken, 32),
        config.stages: (is_taken, 1),
        config.cache: (is_taken, "bypass"),
    }
    knobs = [replace(k, default=where(*wanted[k.knob], k.default)) if k.knob in wanted else k for k in looped.knobs]
    rows = build.product(map(build.length, grid_rows(launch.fusion)))
    leaves_waves_empty = 10 * rows < 7 * gpu.sms * cdiv(rows, gpu.sms)

    def revised(variant: Variant) -> Variant:
        terms = {**variant.terms, _TILE: tile}
        if variant.name == "split":
            return replace(variant, preferred=variant.preferred & (~_TILE | leaves_waves_empty), terms=terms)
        return replace(variant, knobs=tuple(knobs), terms=terms) if variant is looped else variant

    return list(map(revised, variants))


def _row_index(launch: Launch) -> Index | None:
    """The one index that the launch loops over, if it reads along that and every access is contiguous in it."""
    fusion = launch.fusion
    match [index for index in fusion.indices if index not in fusion.grid]:
        case [index] if launch.tiling.contiguous == {index} and index.lo.is_static and index.hi.is_static:
            is_read = any(index in load.reach for load in largest_loads(fusion))
            along = [access.subscripts for access in fusion.accesses if index in access.reach]
            is_last = not any(index in each.reach for subscripts in along for each in subscripts[:-1])
            return index if is_read and is_last and all(steps_by_one(each[-1], index) for each in along) else None
    return None


def _knobs_allow_it(variant: Variant, index: Index) -> bool:
    values, tiles = {each.knob: each.values for each in variant.knobs}, variant.launches[0].tiles
    needed = {tile: {_SHORT_TILE, _LONG_TILE} if each is index else {1} for each, tile in tiles.items()}
    has_tiles = all(needed.get(knob, set()).issubset(own) for knob, own in values.items())
    return has_tiles and max(map(int, values[config.warps])) >= 16


def _l2_tile(launch: Launch, index: Index, loops: tuple[Loop, ...]) -> Formula:
    fusion, length = launch.fusion, build.length(index)
    read = build.total(type_bytes(load.tensor.element) for load in largest_loads(fusion) if index in load.reach)
    widths = (type_bytes(access.tensor.element) for access in fusion.accesses if index in access.reach)
    # In bytes, where two stand for each value that a loop carries.
    width = maximum(read, *widths, 2 * max(map(_carried, loops)))
    is_long = (length > _SHORTEST_ROW) & (length * read <= _MOST_ROW_BYTES)
    suits = gpu.capability & (width <= 4) & divides(16, length) & is_long
    return where(suits, where(width <= 2, _LONG_TILE, _SHORT_TILE), 0)


def _carried(loop: Loop) -> int:
    """The values that the loop carries for each element of a tile. An online softmax has one maximum for the row."""
    row_maxima = {maximum_of(each) for each in loop.reducers if each.kind == "sum_of_exp"}
    return sum(2 if each.kind == "first_at_max" else 1 for each in loop.reducers if each not in row_maxima)

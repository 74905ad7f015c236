"""The sizes of a fusion's indices and tiles, as formulas."""

from collections.abc import Iterable, Mapping

from kdsl.schedules.plan import Fusion, Launch, Strided, Tiling, is_part
from kdsl.semantics import build
from kdsl.semantics.expr import ONE, ZERO, Const, Index, Load, Term
from kdsl.semantics.formula import Formula, cdiv, divides, largest, maximum, where
from kdsl.transforms.segments import offsets_of, segments_of

Tiles = Mapping[Index, Formula]
ELEMENTS = Term("launch.elements")  # in a variant's largest tile
_SHORTEST_TRIMMED, _SHORTEST_IN_EIGHTHS, _USUAL_MULTIPLE = 128, 1024, 64


def grid_rows(fusion: Fusion) -> list[Index]:
    """The grid without the indices that count a split's parts."""
    return [index for index in fusion.grid if not is_part(index)]


def split_loops(fusion: Fusion) -> list[Index]:
    return [index for index in fusion.indices if isinstance(index, Strided)]


def likely_length(index: Index, accesses: Iterable[Load], guess: int = 128) -> Formula:
    """For a range that the host does not know, the size of the first dimension that the index addresses."""
    if index.has_static_range:
        return build.length(index)
    sizes = (each.tensor.shape[each.subscripts.index(index)] for each in accesses if index in each.subscripts)
    return next(sizes, Const(guess))


def likely_points(indices: Iterable[Index], fusion: Fusion) -> Formula:
    return build.product(likely_length(index, fusion.accesses) for index in indices)


def likely_tiles(indices: Iterable[Index], fusion: Fusion, tiles: Tiles) -> Formula:
    return build.product(cdiv(likely_length(index, fusion.accesses), tiles.get(index, ONE)) for index in indices)


def typical_length(index: Index, fusion: Fusion) -> Formula:
    """Like `likely_length`, but a ragged batch's rows are those of one average segment."""
    if (offsets := offsets_of(index)) is not None and offsets.splits is not None:
        return cdiv(offsets.splits, maximum(offsets.shape[0] - 1, 1))
    return likely_length(index, fusion.accesses)


def longest_to_typical(index: Index) -> Formula:
    """How much longer than the average the longest segment is likely to be, as it is for lengths drawn at random."""
    if (segments := segments_of(index)) is None:
        return ONE
    return 1 + build.apply("log", maximum(segments.count, 1)) / 2


def loop_steps(index: Index, launch: Launch) -> Formula:
    """Of one program."""
    tiles = cdiv(typical_length(index, launch.fusion) + launch.margin(index), launch.tiles[index])
    return cdiv(tiles, index.part.hi) if isinstance(index, Strided) and isinstance(index.part, Index) else tiles


def tile_fill(index: Index, launch: Launch) -> Formula:
    """The lanes of an average tile that are in range."""
    length = maximum(typical_length(index, launch.fusion), 1)
    return build.as_float(length) if index in launch.fusion.held else length / cdiv(length, launch.tiles[index])


def trims_its_tile(index: Index, launch: Launch) -> bool:
    """Whether the index is a row that is held whole, and whose code knows how much of the tile it needs."""
    return index in launch.fusion.held and index in launch.tiling.contiguous and index.lo is ZERO and not is_part(index)


def covered_lanes(index: Index, launch: Launch) -> Formula:
    """A held row takes only some of its tile."""
    if not trims_its_tile(index, launch):
        return launch.tiles[index]
    return cdiv(maximum(build.length(index), 1), step := _trimming_step(index, launch)) * step


def full_lanes(index: Index, launch: Launch) -> Formula:
    """Those of a held row's that are in range in every call that shares its code."""
    return covered_lanes(index, launch) - _trimming_step(index, launch)


def _trimming_step(index: Index, launch: Launch) -> Formula:
    """Each step is a binary: eighths of the tile for a model's usual widths, such as 768 or 5120, or else quarters."""
    tile, is_usual = launch.tiles[index], divides(_USUAL_MULTIPLE, build.length(index))
    steps = where((tile >= _SHORTEST_IN_EIGHTHS) & is_usual, 8, 4)
    return where(tile >= _SHORTEST_TRIMMED, cdiv(tile, steps), tile)


def footprints(tiling: Tiling, tiles: Tiles) -> list[Formula]:
    return [build.product(tiles[index] for index in footprint) for footprint in tiling.footprints]


def held_elements(launches: Iterable[Launch], with_parts: bool = True) -> Formula:
    """The most that one value has along the indices that are held in registers."""
    return largest(
        build.product(each.tiles[i] for i in footprint if i in each.fusion.held and (with_parts or not is_part(i)))
        for each in launches
        for footprint in each.tiling.footprints
    )


def column_length(fusion: Fusion, tiling: Tiling) -> Formula | None:
    """The points of a column reduction: one across rows whose contiguous axis the grid divides. None for another."""
    reduced = dict.fromkeys(index for reducer in fusion.reducers for index in reducer.indices if not is_part(index))
    if not reduced or not tiling.contiguous.isdisjoint(reduced) or tiling.contiguous.isdisjoint(fusion.grid):
        return None
    return likely_points(reduced, fusion)


def largest_loads(fusion: Fusion) -> list[Load]:
    return [load for load in fusion.loads if not any(load.reach < other.reach for other in fusion.loads)]

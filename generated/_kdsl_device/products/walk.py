"""How programs find their tiles, and their shares of a sum."""

import triton
import triton.language as tl


@triton.jit
def turns(tiles: tl.tensor, checkers: tl.tensor = 0) -> tl.tensor:
    """How many tiles this program takes, when they are dealt out in turn among all but the first `checkers`."""
    return tl.cdiv(tiles - (tl.program_id(0) - checkers), tl.num_programs(0) - checkers)


@triton.jit
def place(
    tile: tl.tensor, row_tiles: tl.tensor, column_tiles: tl.tensor, GROUP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's matrix, row and column. Going down `GROUP` rows at a time keeps what tiles share in the cache."""
    within = tile % (row_tiles * column_tiles)
    first = within // (GROUP * column_tiles) * GROUP
    height = tl.minimum(row_tiles - first, GROUP)
    within -= first * column_tiles
    return tile // (row_tiles * column_tiles), first + within % height, within // height


@triton.jit
def tile_start(tile: tl.tensor, BLOCK: tl.constexpr, length: tl.tensor, BACKS_UP: tl.constexpr) -> tl.tensor:
    """With `BACKS_UP`, the last tile overlaps the one before rather than the end, past which TMA is slow."""
    return tl.maximum(tl.minimum(tile * BLOCK, length - BLOCK), 0) if BACKS_UP else tile * BLOCK


@triton.jit
def count_tiles(lo: tl.tensor, hi: tl.tensor, live: tl.tensor, BLOCK: tl.constexpr, INT: tl.constexpr) -> tl.tensor:
    return tl.where(live, tl.cdiv(tl.maximum(hi, lo) - lo, BLOCK), 0).to(INT)


@triton.jit
def find_owner(tile: tl.tensor, ends: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Which range has a tile, and the tile's number in it. `ends` counts the tiles up to the end of each range."""
    is_before = ends <= tile
    return tl.sum(is_before.to(tile.dtype), 0), tile - tl.max(tl.where(is_before, ends, 0), 0)


@triton.jit
def share(
    lo: tl.tensor, hi: tl.tensor, part: tl.tensor, PARTS: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """One part of a range, in whole tiles."""
    if PARTS == 1:
        return lo, hi
    else:
        length = (tl.maximum(hi - lo, 0) + (PARTS * BLOCK - 1)) // (PARTS * BLOCK) * BLOCK
        return lo + part * length, tl.minimum(lo + (part + 1) * length, hi)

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
def share(
    lo: tl.tensor, hi: tl.tensor, part: tl.tensor, PARTS: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """One part of a range, in whole tiles."""
    if PARTS == 1:
        return lo, hi
    else:
        length = (tl.maximum(hi - lo, 0) + (PARTS * BLOCK - 1)) // (PARTS * BLOCK) * BLOCK
        return lo + part * length, tl.minimum(lo + (part + 1) * length, hi)

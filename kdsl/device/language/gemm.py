"""A GEMM's tile order, its TMA loads and stores, and the parts of its accumulator."""

import triton
import triton.language as tl


@triton.jit
def grouped_order(
    tile: tl.tensor, row_tiles: tl.tensor, column_tiles: tl.tensor, GROUP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's batch, row and column. Going down `GROUP` rows at a time keeps what tiles share in the cache."""
    within = tile % (row_tiles * column_tiles)
    first = within // (GROUP * column_tiles) * GROUP
    height = tl.minimum(row_tiles - first, GROUP)
    within -= first * column_tiles
    return tile // (row_tiles * column_tiles), first + within % height, within // height


@triton.jit
def grouped_batches(
    tile: tl.tensor, row_tiles: tl.tensor, batches: tl.tensor, splits: tl.tensor, GROUP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """As `grouped_order`, where a matrix has one column of tiles. Batches such as heads share rows like columns."""
    part, row, batch = grouped_order(tile, row_tiles, batches, GROUP)
    return batch * splits + part, row, tile * 0


@triton.jit
def count_tiles(lo: tl.tensor, hi: tl.tensor, live: tl.tensor, BLOCK: tl.constexpr, INT: tl.constexpr) -> tl.tensor:
    return tl.where(live, tl.cdiv(tl.maximum(hi, lo) - lo, BLOCK), 0).to(INT)


@triton.jit
def find_group(tile: tl.tensor, ends: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Which group has a tile, and the tile's number in it. `ends` counts the tiles up to the end of each group."""
    is_before = ends <= tile
    return tl.sum(is_before.to(tile.dtype), 0), tile - tl.max(tl.where(is_before, ends, 0), 0)


@triton.jit
def split_k_range(
    lo: tl.tensor, hi: tl.tensor, part: tl.tensor, splits: tl.tensor, BLOCK: tl.constexpr, IS_SPLIT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """One split's part of a range, in whole tiles."""
    if IS_SPLIT:
        length = tl.cdiv(tl.maximum(hi - lo, 0), splits * BLOCK) * BLOCK
        return lo + part * length, tl.minimum(lo + (part + 1) * length, hi)
    else:
        return lo, hi


@triton.jit
def tma_load(descriptor: tl.tensor, at: tl.tuple, TRANSPOSED: tl.constexpr) -> tl.tensor:
    """An operand's tile. A `TRANSPOSED` descriptor has its last two dimensions the other way round."""
    last: tl.constexpr = len(at) - 1
    if TRANSPOSED:
        at = at[: last - 1] + (at[last], at[last - 1])  # noqa: RUF005 (Triton cannot unpack into a tuple)
    tile = descriptor.load([tl.cast(each, tl.int32) for each in at])
    tile = tile.reshape(tile.numel // tile.shape[last], tile.shape[last])
    if TRANSPOSED and tile.dtype == tl.float32:
        tile += 0.0  # sends it to the dot through registers, which is quicker than transposing it in shared memory
    return tile.T if TRANSPOSED else tile


@triton.jit
def tma_store(descriptor: tl.tensor, at: tl.tuple, tile: tl.tensor) -> None:
    shape: tl.constexpr = descriptor.block_shape
    tile = tl.broadcast_to(tile, shape[len(at) - 2], shape[len(at) - 1]).reshape(shape)
    descriptor.store([tl.cast(each, tl.int32) for each in at], tile)


@triton.jit
def zero_unless(tile: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.where(mask, tile, tl.cast(0, tl.float32).to(tile.dtype))


@triton.jit
def is_within(x: tl.tensor, length: tl.tensor, INT: tl.constexpr) -> tl.tensor:
    """`0 <= x < length` in one comparison, for a length that is not negative."""
    UNSIGNED: tl.constexpr = tl.uint64 if tl.int64 == INT else tl.uint32
    return x.to(INT).to(UNSIGNED) < tl.cast(length, UNSIGNED)


@triton.jit
def branchless_log1p(x: tl.tensor) -> tl.tensor:
    """The logarithm of the rounded sum, less what that rounding added to it."""
    total = 1.0 + x
    is_finite = (total > 0) & (total < float("inf"))
    return tl.log(total) - tl.where(is_finite, (total - 1.0 - x) / total, 0.0)


@triton.jit
def split_columns(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The left and the right."""
    left, right = tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()
    return left, right


@triton.jit
def join_columns(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.join(left, right).permute(0, 2, 1).reshape(left.shape[0], 2 * left.shape[1])


@triton.jit
def deinterleave(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The even columns and the odd."""
    even, odd = tile.reshape(tile.shape[0], tile.shape[1] // 2, 2).split()
    return even, odd


@triton.jit
def subtile(tile: tl.tensor, NUMBER: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """One of `COUNT` equal groups of columns."""
    if COUNT == 1:
        return tile
    else:
        return subtile(split_columns(tile)[NUMBER // (COUNT // 2)], NUMBER % (COUNT // 2), COUNT // 2)


@triton.jit
def with_subtile(tile: tl.tensor, new: tl.tensor, NUMBER: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """The tile, with `new` in place of that `subtile`."""
    if COUNT == 1:
        return new
    else:
        left, right = split_columns(tile)
        if NUMBER < COUNT // 2:
            left = with_subtile(left, new, NUMBER, COUNT // 2)
        else:
            right = with_subtile(right, new, NUMBER - COUNT // 2, COUNT // 2)
        return join_columns(left, right)


@triton.jit
def sum_partials(
    pointers: tl.tensor, stride: tl.tensor, mask: tl.tensor, splits: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    """In order, so the result is the same on every run. The partials of an integer sum are kept as their bits."""
    total = tl.zeros(pointers.shape, dtype)
    for first in range(0, splits, 8):
        for at in tl.static_range(8):  # so that their loads can be in flight together
            partial = tl.load(pointers + (first + at) * stride, mask & (first + at < splits), other=0.0)
            total += partial.to(dtype, bitcast=True)
    return total


@triton.jit
def sum_of_squares(tile: tl.tensor) -> tl.tensor:
    wide = tile.to(tl.float32)
    return tl.sum(wide * wide, 1)


@triton.jit
def distances(products: tl.tensor, rows: tl.tensor, columns: tl.tensor, in_range: tl.tensor) -> tl.tensor:
    """Squared distances, given sums of squares. It is -1 where that loses more than three bits, or is not finite."""
    squares = rows[:, None] + columns[None, :]
    distance = squares - 2 * products
    is_accurate = (8 * distance >= squares) & (distance < float("inf"))
    return tl.where(in_range, tl.where(is_accurate, distance, -1.0), 0.0)

"""When a launch may touch memory, and where an index lies in it."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def pdl_wait(OVERLAP: tl.constexpr) -> None:
    """With PDL a launch starts while the one before it still runs, and touches no memory until that has ended."""
    if OVERLAP != "none":
        gdc_wait()
    if OVERLAP == "early" or OVERLAP == "prefetch":
        gdc_launch_dependents()


@triton.jit
def prefetch(pointers: tl.tensor, mask: tl.tensor) -> None:
    """Into L2. Safe before the previous launch has ended, since what that writes goes through L2 as well."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; } // $0",
        "=r,l,r",
        [pointers, tl.cast(mask, tl.int32)],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def unfold(index: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """The offset of an index into leading dimensions. A tuple lists those that one stride cannot stand for."""
    if isinstance(stride, tl.tuple):
        offset = index * 0
        for level in tl.static_range(len(stride) // 2, 0, -1):
            offset += index % stride[2 * level - 1] * stride[2 * level]
            index = index // stride[2 * level - 1]
        return offset + index * stride[0]
    else:
        return index * stride


@triton.jit
def multiple_of(x: tl.tensor, MULTIPLE: tl.constexpr) -> tl.tensor:
    """Shows Triton what `x` is a multiple of. Its own `tl.multiple_of` is lost on an argument, or when it folds."""
    if MULTIPLE == 1:
        return x
    elif MULTIPLE == 0:  # hides what Triton knows of a value that is not negative
        return tl.abs(x)
    else:
        return (x & -MULTIPLE) // MULTIPLE * MULTIPLE


@triton.jit
def peel(
    mask: tl.tensor, start: tl.tensor, lanes: tl.tensor, first: tl.tensor, count: tl.tensor, VECTOR: tl.constexpr
) -> tuple[tl.tensor, tl.tuple]:
    """For a row of `count` lanes from `first`: a tile's mask, and the tile as `load_row` and `store_row` take it.

    Each vector has a bit for each of its lanes, so a lane's test takes one instruction and no register.
    With a `VECTOR` of 1 nothing is peeled, and `mask` stands.
    """
    if VECTOR == 1:
        return mask, (mask,)
    else:
        start, one = tl.cast(start, lanes.dtype), tl.full((), 1, tl.int32)
        vector_start, bit = start + lanes // VECTOR * VECTOR, one << (lanes % VECTOR)
        lo = tl.minimum(tl.maximum(first - vector_start, 0), VECTOR)
        hi = tl.minimum(tl.maximum(first + count - vector_start, lo), VECTOR)
        bits, is_whole = (one << hi) - (one << lo), hi - lo == VECTOR
        has_ends = (start == 0) | (start + lanes.numel > count)
        return (bits & bit) != 0, (is_whole, has_ends, tl.where(is_whole, 0, bits), bit)


@triton.jit
def load_row(pointers: tl.tensor, mask: tl.tensor, tile: tl.tuple, EVICT: tl.constexpr) -> tl.tensor:
    """Whole vectors at once, and a peeled row's two ends one element at a time. `mask` is that of the other indices."""
    OTHER: tl.constexpr = 0 if pointers.dtype.element_ty.is_int() else None
    x = tl.load(pointers, tile[0] & mask, OTHER, eviction_policy=EVICT)
    if len(tile) > 1:
        is_whole, has_ends, ends, bit = tile
        if has_ends:
            x = tl.where(is_whole, x, tl.load(pointers, ((ends & bit) != 0) & mask, OTHER))
    return x


@triton.jit
def store_row(pointers: tl.tensor, x: tl.tensor, mask: tl.tensor, tile: tl.tuple, EVICT: tl.constexpr) -> None:
    tl.store(pointers, x, tile[0] & mask, eviction_policy=EVICT)
    if len(tile) > 1:
        _, has_ends, ends, bit = tile
        if has_ends:
            tl.store(pointers, x, ((ends & bit) != 0) & mask)


@triton.jit
def segment_of(offsets: tl.tensor, stride: tl.tensor, count: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """How many of `count` segments end at or before each row, by a binary search."""
    low, left = rows * 0, count + tl.zeros((), rows.dtype)
    while left > 0:
        half = left // 2
        has_ended = tl.load(offsets + (low + half + 1) * stride) <= rows
        low += tl.where(has_ended, left - half, 0)
        left = half
    return low


@triton.jit
def clamp_offset(offset: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Broken offsets fail a bounds check. Until they do, this keeps every access inside its tensor."""
    return tl.minimum(tl.maximum(offset, 0), total)


@triton.jit
def any(flags: tl.tensor) -> tl.tensor:
    """In one reduction. For sm100, Triton 3.6 cannot reduce twice in turn over a dot's result, or reduce its vector."""
    return tl.max(flags.to(tl.int32)) != 0


@triton.jit
def require(condition: tl.tensor, MESSAGE: tl.constexpr, TRAPS: tl.constexpr) -> None:
    """An assertion is a call, and ptxas serialises every wgmma of a kernel that has one. Such a kernel `TRAPS`.

    Whole warps trap, or ptxas would use no uniform register after it.
    """
    if TRAPS:
        TRAP: tl.constexpr = "{ .reg .pred p; setp.eq.b32 p, $1, 0; vote.sync.any.pred p, p, -1; @p trap; } // $0"
        tl.inline_asm_elementwise(TRAP, "=r,r", [condition.to(tl.int32)], dtype=tl.int32, is_pure=False, pack=1)
    else:
        tl.device_assert(condition, MESSAGE)

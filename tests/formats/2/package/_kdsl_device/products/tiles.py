"""Fetches, multiplies and parts a product's tiles.

Both factors have the summed axis last. With `SWAP` they change places, so the sum is held transposed.
"""

import triton
import triton.language as tl

from ..._kdsl_device import language as kl


@triton.jit
def fetch(descriptor: tl.tensor, at: tl.tuple, FLIPPED: tl.constexpr) -> tl.tensor:
    """A factor's tile. A `FLIPPED` descriptor has its last two dimensions the other way round."""
    last: tl.constexpr = len(at) - 1
    if FLIPPED:
        at = at[: last - 1] + (at[last], at[last - 1])  # noqa: RUF005 (Triton cannot unpack into a tuple)
    tile = descriptor.load([tl.cast(each, tl.int32) for each in at])
    tile = tile.reshape(tile.numel // tile.shape[last], tile.shape[last])
    if FLIPPED and tile.dtype == tl.float32:
        tile += 0.0  # sends it to the dot through registers, which is quicker than transposing it in shared memory
    return tile.T if FLIPPED else tile


@triton.jit
def put(descriptor: tl.tensor, at: tl.tuple, tile: tl.tensor) -> None:
    shape: tl.constexpr = descriptor.block_shape
    tile = tl.broadcast_to(tile, shape[len(at) - 2], shape[len(at) - 1]).reshape(shape)
    descriptor.store([tl.cast(each, tl.int32) for each in at], tile)


@triton.jit
def zeros(ROWS: tl.constexpr, COLUMNS: tl.constexpr, dtype: tl.constexpr, SWAP: tl.constexpr) -> tl.tensor:
    return tl.zeros((COLUMNS, ROWS) if SWAP else (ROWS, COLUMNS), dtype)


@triton.jit
def multiply(
    a: tl.tensor,
    b: tl.tensor,
    total: tl.tensor,
    SWAP: tl.constexpr,
    PRECISION: tl.constexpr,
    FAST: tl.constexpr,
    WAIT: tl.constexpr = False,
) -> tl.tensor:
    if SWAP:
        a, b = b, a
    if a.dtype == tl.int8 and b.dtype == tl.int8 and total.dtype == tl.float32:  # only under some options
        total += kl.dot(a, b.T, None, PRECISION).to(tl.float32)
    elif a.dtype.is_fp8() and b.dtype.is_fp8() and not FAST:
        total = tl.dot(a, b.T, total, max_num_imprecise_acc=a.shape[1] if a.shape[1] < 128 else 128)
    elif a.dtype.is_fp8() and b.dtype.is_fp8():
        total = tl.dot(a, b.T, total)
    else:
        total = kl.dot(a, b.T, total, PRECISION)
    return kl.finished(total, WAIT)


@triton.jit
def upright(total: tl.tensor, SWAP: tl.constexpr) -> tl.tensor:
    return total.T if SWAP else total


@triton.jit
def halves(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The left and the right."""
    left, right = tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()
    return left, right


@triton.jit
def piece(tile: tl.tensor, NUMBER: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """One of `COUNT` equal groups of columns."""
    if COUNT == 1:
        return tile
    else:
        return piece(halves(tile)[NUMBER // (COUNT // 2)], NUMBER % (COUNT // 2), COUNT // 2)


@triton.jit
def add_parts(
    pointers: tl.tensor, stride: tl.tensor, mask: tl.tensor, PARTS: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """In order, so the result is the same on every run. The parts of an integer sum are kept as their bits."""
    total = tl.load(pointers, mask).to(dtype, bitcast=True)
    for part in tl.static_range(1, PARTS):
        total += tl.load(pointers + part * stride, mask).to(dtype, bitcast=True)
    return total

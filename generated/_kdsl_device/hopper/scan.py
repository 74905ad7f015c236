"""What a matrix state's chunks take from shared memory, and leave there for TMA to store."""

from typing import Any

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, warpgroup_mma_wait

from ..._kdsl_device.hopper.mma import lanes
from ..._kdsl_device.hopper.ring import _as_block, _as_int32, wait_for_stores
from ..._kdsl_device.hopper.steps import unswizzled
from kdsl.runtime.internals.gluon_names import barrier, copy_out, reinterpret


@gluon.jit
def allocate_vectors(SLOTS: gl.constexpr, SIZE: gl.constexpr) -> Any:
    return gl.allocate_shared_memory(gl.float32, [SLOTS, 4, SIZE // 4], gl.NVMMASharedLayout(0, 32))


@gluon.jit
def load_row(vectors: gl.base_value, FIRST: gl.constexpr, LENGTH: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """One of the vectors that lie end to end, for all the rows of an accumulator."""
    flat = reinterpret(vectors, gl.float32, [vectors.shape[0] * vectors.shape[1]], unswizzled(1))
    return gl.expand_dims(flat.slice(FIRST, LENGTH).load(gl.SliceLayout(0, LAYOUT)), 0)


@gluon.jit
def load_column_slice(tile: gl.base_value, FIRST: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """A warp group's 64, as an accumulator's rows."""
    if tile.shape[1] > 64:
        return tile.slice(FIRST, 64, 1).permute((1, 0)).load(LAYOUT)
    else:
        return tile.permute((1, 0)).load(LAYOUT)


@gluon.jit
def finish(PENDING: gl.constexpr, started: gl.base_value, operands: gl.tuple) -> gl.tensor:
    """As `wait`, for a sum of several wgmmas."""
    return warpgroup_mma_wait(PENDING, deps=(started,) + operands)[0]  # noqa: RUF005 (Triton has no starred tuples)


@gluon.jit
def reclaim_staging() -> None:
    wait_for_stores()
    barrier()  # one thread has waited for the tiles before to leave


@gluon.jit
def synchronise() -> None:
    """Orders the threads' use of shared memory before what TMA does next."""
    fence_async_shared()
    barrier()


@gluon.jit
def store_staged(descriptor: gl.base_value, at: gl.tuple, staging: gl.base_value) -> None:
    copy_out(descriptor, _as_int32(at), _as_block(staging, descriptor))


@gluon.jit
def has_nonfinite(state: gl.tensor, sums: gl.tensor) -> gl.tensor:
    return ~(gl.abs(gl.sum(gl.sum(state, 1), 0) + gl.sum(gl.sum(sums, 1), 0)) < float("inf"))


@gluon.jit
def close_ring(ring: gl.tuple) -> None:
    """Keeps its mbarriers' memory from other uses until here. The hardware may write one back at any time."""
    barrier()
    SLOTS: gl.constexpr = ring[1].shape[0]
    for at in gl.static_range(SLOTS):
        mbarrier.invalidate(ring[1].index(at))
        mbarrier.invalidate(ring[2].index(at))


@triton.constexpr_function
def repeated(value: int, count: int) -> list[int]:
    return [value] * count


@triton.constexpr_function
def chunk_layout(width: int, warps: int) -> Any:
    """For tiles of 64 rows, whose warp groups each take so many columns in turn."""
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, warps // 4], instr_shape=[16, width, 16])


@triton.constexpr_function
def rows_layout(warps: int) -> Any:
    """Each thread moves eight elements, and four threads share a row."""
    return gl.BlockedLayout([1, 8], [8, 4], [warps, 1], [1, 0])


@gluon.jit
def store_tile(first: gl.tensor, stride: gl.tensor, tile: gl.tensor) -> None:
    """A column stays in the threads that have it."""
    if tile.shape[1] == 1:
        ALONG: gl.constexpr = gl.SliceLayout(1, tile.type.layout)
        column = gl.convert_layout(gl.reshape(tile, [tile.shape[0]]), ALONG)
        gl.store(first + gl.arange(0, tile.shape[0], ALONG) * stride, column)
    else:
        LAYOUT: gl.constexpr = rows_layout(gl.num_warps())
        rows, columns = lanes(tile.shape[0], 0, LAYOUT, gl.int32), lanes(tile.shape[1], 1, LAYOUT, gl.int32)
        gl.store(first + (rows * stride + columns), gl.convert_layout(tile, LAYOUT))

"""The steps of attention's backward.

Two consumers hold 64 keys each, and share the matmul that adds up all 128. With wide heads they hold the same 64, and
each has half of a step's scores and half of the features.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from ..._kdsl_device.hopper.mma import wgmma
from ..._kdsl_device.hopper.ring import slot_and_phase, wait_for_stores
from kdsl.runtime.internals.gluon_names import barrier

QUERY_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 1], [1, 32], [1, 4], [1, 0]))  # a thread for each query


@gluon.jit
def allocate_columns(dtype: gl.constexpr, SLOTS: gl.constexpr, COUNT: gl.constexpr) -> Any:
    """A number for each column, beside each slot of a ring."""
    return gl.allocate_shared_memory(dtype, [SLOTS, COUNT], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def store_columns(ring: gl.tuple, number: gl.tensor, buffers: gl.tuple, values: gl.tuple) -> None:
    """Beside a free slot. They arrive with the tiles that then fill it."""
    for n in gl.static_range(len(buffers)):
        buffers[n].index(slot_and_phase(ring, number)[0]).store(gl.ravel(values[n]).to(buffers[n].dtype))
    barrier()


@gluon.jit
def load_columns(
    ring: gl.tuple, number: gl.tensor, buffer: gl.base_value, LAYOUT: gl.constexpr, HALF: gl.constexpr = None
) -> gl.tensor:
    columns = buffer.index(slot_and_phase(ring, number)[0])
    if HALF is None:
        return columns.load(gl.SliceLayout(0, LAYOUT))[None, :]
    else:
        return half_of(columns, HALF, 0).load(gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def held_tile(ring: gl.tuple, step: gl.tensor, BUFFER: gl.constexpr) -> Any:
    """Of a ring with one slot. If ptxas saw that the address is fixed, it would keep each descriptor in registers."""
    return ring[0][BUFFER].index(step >> 31)


@gluon.jit
def half_of(tile: gl.base_value, HALF: gl.constexpr, DIMENSION: gl.constexpr) -> Any:
    LENGTH: gl.constexpr = tile.shape[DIMENSION] // 2
    return tile.slice(HALF * LENGTH, LENGTH, DIMENSION)


@gluon.jit
def as_bytes(flags: gl.tensor) -> gl.tensor:
    """Four to a register, here and now. A plain test drifts down to its use, and what it tests then needs registers."""
    flags = gl.to_tensor(flags)
    if len(flags.shape) > 0:
        flags = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [flags.to(gl.int8)], gl.int8, False, 4)
    return flags


@gluon.jit
def share_weights(tile: gl.base_value, weights: gl.tensor, CONSUMER: gl.constexpr) -> None:
    """Waits until both consumers' weights are in the tile, and this one's last part of dq has left shared memory."""
    half_of(tile, CONSUMER, 0).store(weights)
    fence_async_shared()
    wait_for_stores()
    _wait_for_both()


@gluon.jit
def share_columns(tiles: gl.tuple, weights: gl.tuple, CONSUMER: gl.constexpr) -> None:
    """Waits until both consumers' columns of the weights are in their tiles."""
    for n in gl.static_range(len(tiles)):
        half_of(tiles[n], CONSUMER, 1).store(weights[n].to(tiles[n].dtype))
    fence_async_shared()
    _wait_for_both()


@gluon.jit
def _wait_for_both() -> None:
    gl.inline_asm_elementwise("bar.sync 8, 256; // $0", "=r", [], gl.int32, False, 1)


@gluon.jit
def keys_by_weights(keys: gl.base_value, weights: gl.base_value, CONSUMER: gl.constexpr) -> Any:
    """Starts half of a step's dq, as 64 features by 64 queries. That way round it is stored without bank conflicts."""
    if keys.shape[1] > 64:
        return wgmma(half_of(keys, CONSUMER, 1).permute((1, 0)), weights)
    else:
        return wgmma(keys.permute((1, 0)), half_of(weights, CONSUMER, 1))


@gluon.jit
def flag_nonfinite(sums: gl.tensor, flag: gl.tensor) -> None:
    is_bad = ~(gl.abs(gl.sum(sums, 1)) < float("inf"))
    gl.store(flag + is_bad.to(gl.int32) * 0, 1, is_bad)

"""The steps of attention's backward. Two consumers hold 64 keys each, and share the matmul that adds up all 128."""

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
def load_columns(ring: gl.tuple, number: gl.tensor, buffer: gl.base_value, LAYOUT: gl.constexpr) -> gl.tensor:
    return buffer.index(slot_and_phase(ring, number)[0]).load(gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def held_tile(ring: gl.tuple, step: gl.tensor, BUFFER: gl.constexpr) -> Any:
    """Of a ring with one slot. If ptxas saw that the address is fixed, it would keep each descriptor in registers."""
    return ring[0][BUFFER].index(step >> 31)


@gluon.jit
def own_rows(tile: gl.base_value, CONSUMER: gl.constexpr) -> Any:
    return tile.slice(64 * CONSUMER, 64)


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
    own_rows(tile, CONSUMER).store(weights)
    fence_async_shared()
    wait_for_stores()
    gl.inline_asm_elementwise("bar.sync 8, 256; // $0", "=r", [], gl.int32, False, 1)


@gluon.jit
def keys_by_weights(keys: gl.base_value, weights: gl.base_value, CONSUMER: gl.constexpr) -> Any:
    """Starts half of a step's dq, as 64 features by 64 queries. That way round it is stored without bank conflicts."""
    if keys.shape[1] > 64:
        return wgmma(keys.slice(64 * CONSUMER, 64, 1).permute((1, 0)), weights)
    else:
        return wgmma(keys.permute((1, 0)), weights.slice(64 * CONSUMER, 64, 1))


@gluon.jit
def flag_nonfinite(sums: gl.tensor, flag: gl.tensor) -> None:
    is_bad = ~(gl.abs(gl.sum(sums, 1)) < float("inf"))
    gl.store(flag + is_bad.to(gl.int32) * 0, 1, is_bad)

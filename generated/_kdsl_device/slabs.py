"""Warp-specialised fp8 products, in Triton's Gluon dialect.

A ring is (left, right, full, free): slots for both factors' tiles, and two barriers for each. Steps count from 0.
A slab is 64 rows of a tile, which one warp group multiplies at once.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared, mbarrier, tma, warpgroup_mma, warpgroup_mma_wait,
)

from kdsl.runtime.internals.gluon_names import barrier, copy_in, copy_out, reinterpret

ROWS, WIDTH = gl.constexpr(64), gl.constexpr(128)
LAYOUT = gl.constexpr(gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, 128, 32]))


@gluon.jit
def make_ring(
    left: tma.tensor_descriptor, right: tma.tensor_descriptor, SLOTS: gl.constexpr, HEIGHT: gl.constexpr
) -> Any:
    """Two warp groups read each slot."""
    lefts = gl.allocate_shared_memory(left.dtype, [SLOTS, HEIGHT, WIDTH], gl.NVMMASharedLayout(128, 8))
    rights = gl.allocate_shared_memory(right.dtype, [SLOTS, WIDTH, WIDTH], gl.NVMMASharedLayout(128, 8))
    full = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(full.index(slot), count=1)
        mbarrier.init(free.index(slot), count=2)
    fence_async_shared()
    return lefts, rights, full, free


@gluon.jit
def make_outbox(result: tma.tensor_descriptor) -> Any:
    """A slab of results on its way out, for each warp group."""
    layout: gl.constexpr = gl.NVMMASharedLayout(128, result.dtype.primitive_bitwidth)
    return gl.allocate_shared_memory(result.dtype, [2, ROWS, WIDTH], layout)


@gluon.jit
def lanes(COUNT: gl.constexpr, DIMENSION: gl.constexpr, INT: gl.constexpr) -> gl.tensor:
    return gl.expand_dims(gl.arange(0, COUNT, gl.SliceLayout(1 - DIMENSION, LAYOUT)).to(INT), 1 - DIMENSION)


@gluon.jit
def zeros() -> Any:
    """Sums for two slabs."""
    return gl.zeros([ROWS, WIDTH], gl.float32, LAYOUT), gl.zeros([ROWS, WIDTH], gl.float32, LAYOUT)


@gluon.jit
def fill(
    ring: gl.tuple,
    step: gl.tensor,
    left: tma.tensor_descriptor,
    left_at: gl.tuple,
    right: tma.tensor_descriptor,
    right_at: gl.tuple,
) -> None:
    lefts, rights, full, free = ring
    slot, phase = _slot_and_phase(ring, step)
    mbarrier.wait(free.index(slot), phase ^ 1)
    mbarrier.expect(full.index(slot), left.block_type.nbytes + right.block_type.nbytes)
    copy_in(left, _coordinates(left_at), full.index(slot), _as_block(lefts.index(slot), left))
    copy_in(right, _coordinates(right_at), full.index(slot), _as_block(rights.index(slot), right))


@gluon.jit
def multiply(
    ring: gl.tuple, step: gl.tensor, GROUP: gl.constexpr, SLAB: gl.constexpr, SLABS: gl.constexpr
) -> gl.tensor:
    """One step's product for one of a warp group's slabs. Its first waits for the slot, and its last frees it."""
    lefts, rights, full, free = ring
    slot, phase = _slot_and_phase(ring, step)
    if SLAB == 0:
        mbarrier.wait(full.index(slot), phase)
    left, right = lefts.index(slot).slice((GROUP * SLABS + SLAB) * ROWS, ROWS), rights.index(slot).permute((1, 0))
    product = warpgroup_mma(left, right, zeros()[0], use_acc=False, is_async=True)
    product = warpgroup_mma_wait(0, deps=[product])
    if SLAB == SLABS - 1:
        mbarrier.arrive(free.index(slot))
    return product


@gluon.jit
def add(totals: gl.tuple, SLAB: gl.constexpr, term: gl.tensor) -> Any:
    """Here and now. A plain sum drifts below the next product, and both then need registers."""
    total = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [totals[SLAB] + term], gl.float32, False, 1)
    if SLAB == 0:
        return total, totals[1]
    else:
        return totals[0], total


@gluon.jit
def put(
    outbox: gl.base_value, GROUP: gl.constexpr, result: tma.tensor_descriptor, at: gl.tuple, slab: gl.tensor
) -> None:
    drain()
    barrier()  # one thread has waited for the slab before to leave
    outbox.index(GROUP).store(gl.broadcast(slab, zeros()[0].to(slab.dtype))[0])
    fence_async_shared()
    barrier()
    copy_out(result, _coordinates(at), _as_block(outbox.index(GROUP), result))


@gluon.jit
def drain() -> None:
    tma.store_wait(0)


@gluon.jit
def _slot_and_phase(ring: gl.tuple, step: gl.tensor) -> Any:
    SLOTS: gl.constexpr = ring[0].shape[0]
    step = gl.to_tensor(step).to(gl.uint32)
    return (step % SLOTS).to(gl.int32), (step // SLOTS & 1).to(gl.int32)


@gluon.jit
def _coordinates(at: gl.tuple) -> Any:
    return [gl.to_tensor(each).to(gl.int32) for each in at]


@gluon.jit
def _as_block(tile: gl.base_value, descriptor: tma.tensor_descriptor) -> Any:
    return reinterpret(tile, descriptor.dtype, descriptor.block_type.shape, descriptor.layout)

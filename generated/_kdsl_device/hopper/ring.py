"""Moves tiles between global and shared memory.

A ring is (buffers, full, free): slots for one or more tiles, and two mbarriers for each slot. Its uses count from 0.
"""

from typing import Any

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from kdsl.runtime.internals.gluon_names import add_out, barrier, copy_in, copy_lanes, copy_out, reinterpret


@triton.constexpr_function
def copy_layout(width: int) -> Any:
    """Each thread moves eight elements, and up to eight threads share a row."""
    across = min(max(width // 8, 1), 8)
    return gl.BlockedLayout([1, 8], [32 // across, across], [4, 1], [1, 0])


@gluon.jit
def allocate(dtype: gl.constexpr, SLOTS: gl.constexpr, ROWS: gl.constexpr, WIDTH: gl.constexpr) -> Any:
    BITS: gl.constexpr = dtype.primitive_bitwidth
    return gl.allocate_shared_memory(
        dtype, [SLOTS, ROWS, WIDTH], gl.NVMMASharedLayout(min(WIDTH * BITS // 8, 128), BITS)
    )


@gluon.jit
def make_barriers(SLOTS: gl.constexpr, ARRIVALS: gl.constexpr) -> Any:
    barriers = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for at in gl.static_range(SLOTS):
        mbarrier.init(barriers.index(at), count=ARRIVALS)
    return barriers


@gluon.jit
def make_ring(buffers: gl.tuple, TMA: gl.constexpr, CONSUMERS: gl.constexpr) -> Any:
    full = make_barriers(buffers[0].shape[0], 1 if TMA else 128)  # each thread reports its own copies
    free = make_barriers(buffers[0].shape[0], CONSUMERS)
    fence_async_shared()
    return buffers, full, free


@gluon.jit
def slot_and_phase(ring: gl.tuple, number: gl.tensor) -> Any:
    SLOTS: gl.constexpr = ring[1].shape[0]
    number = gl.to_tensor(number).to(gl.uint32)
    return (number % SLOTS).to(gl.int32), (number // SLOTS & 1).to(gl.int32)


@gluon.jit
def slot(ring: gl.tuple, number: gl.tensor, BUFFER: gl.constexpr = 0) -> Any:
    return ring[0][BUFFER].index(slot_and_phase(ring, number)[0])


@gluon.jit
def tiles(ring: gl.tuple, number: gl.tensor) -> Any:
    """All those of a slot."""
    return [each.index(slot_and_phase(ring, number)[0]) for each in ring[0]]


@gluon.jit
def wait_free(ring: gl.tuple, number: gl.tensor) -> None:
    at, phase = slot_and_phase(ring, number)
    mbarrier.wait(ring[2].index(at), phase ^ 1)


@gluon.jit
def tma_load(ring: gl.tuple, number: gl.tensor, descriptors: gl.tuple, coordinates: gl.tuple) -> None:
    """Fills a slot, with a descriptor for each buffer."""
    wait_free(ring, number)
    full = ring[1].index(slot_and_phase(ring, number)[0])
    mbarrier.expect(full, _total([each.block_type.nbytes for each in descriptors]))
    for n in gl.static_range(len(descriptors)):
        copy_in(descriptors[n], _as_int32(coordinates[n]), full, _as_block(slot(ring, number, n), descriptors[n]))


@gluon.jit
def gather(tile: gl.base_value, pointers: gl.tensor, mask: gl.tensor) -> None:
    """Starts to fill a free slot's tile, with zeros where the mask fails."""
    copy_lanes(tile, pointers, mask)


@gluon.jit
def commit(ring: gl.tuple, number: gl.tensor, TMA: gl.constexpr) -> None:
    """The slot is full once its gathers end. `TMA` says that the ring was made for that."""
    at, full = slot_and_phase(ring, number)[0], ring[1]
    if TMA:
        async_copy.commit_group()
        async_copy.wait_group(0)
        fence_async_shared()
        barrier()
        mbarrier.arrive(full.index(at))
    else:
        async_copy.mbarrier_arrive(full.index(at), increment_count=False)


@gluon.jit
def wait_full(ring: gl.tuple, number: gl.tensor, TMA: gl.constexpr, exists: gl.tensor = True) -> None:
    at, phase = slot_and_phase(ring, number)
    mbarrier.wait(ring[1].index(at), phase, exists)
    if not TMA:
        fence_async_shared()  # the tensor cores read what ordinary copies wrote


@gluon.jit
def release(ring: gl.tuple, number: gl.tensor) -> None:
    mbarrier.arrive(ring[2].index(slot_and_phase(ring, number)[0]))


@gluon.jit
def tma_store(descriptor: tma.tensor_descriptor, at: gl.tuple, tile: gl.tensor, staging: gl.base_value) -> None:
    wait_for_stores()
    barrier()  # one thread has waited for the tile before to leave
    staging.store(tile)
    fence_async_shared()
    barrier()
    copy_out(descriptor, _as_int32(at), _as_block(staging, descriptor))


@gluon.jit
def tma_add(descriptor: tma.tensor_descriptor, at: gl.tuple, transposed: gl.tensor, staging: gl.base_value) -> None:
    """Adds a tile to global memory atomically. The store before must have left `staging`."""
    staging.store(transposed.permute(1, 0))
    fence_async_shared()
    barrier()
    add_out(descriptor, _as_int32(at), _as_block(staging, descriptor))


@gluon.jit
def wait_for_stores() -> None:
    tma.store_wait(0)


@triton.constexpr_function
def _total(sizes: Any) -> int:
    return sum(map(int, sizes))


@gluon.jit
def _as_int32(coordinates: gl.tuple) -> Any:
    return [gl.to_tensor(each).to(gl.int32) for each in coordinates]


@gluon.jit
def _as_block(tile: gl.base_value, descriptor: tma.tensor_descriptor) -> Any:
    return reinterpret(tile, descriptor.dtype, descriptor.block_type.shape, descriptor.layout)

"""A warp-specialised GEMM's tiles in shared memory, and the order in which its programs take them.

An operand's tiles are a tuple of buffers, one for each part of its own axis. Parts that are `JOINED` share one buffer
instead, and follow each other in every slot, so that one wgmma can read them all.
"""

from typing import Any

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from ..._kdsl_device.hopper.ring import (
    _as_block, _as_int32, _total, allocate, make_barriers, release, slot_and_phase, wait_free,
)
from ..._kdsl_device.hopper.work_queue import make_work_queue, post, read, take_work
from kdsl.runtime.internals.gluon_names import VIEWS_MAY_GROW, barrier, copy_in, copy_out, reinterpret


@triton.constexpr_function
def _arrivals(by_tma: bool, by_gathers: bool) -> int:
    return by_tma + 128 * by_gathers  # each thread reports its own copies


@gluon.jit
def allocate_parts(
    dtype: gl.constexpr,
    SLOTS: gl.constexpr,
    PARTS: gl.constexpr,
    DEPTH: gl.constexpr,
    TRANSPOSED: gl.constexpr,
    JOINED: gl.constexpr,
) -> Any:
    if JOINED:
        UNIT: gl.constexpr = PARTS[len(PARTS) - 1]  # only a buffer's first dimension may be other than a power of two
        return (allocate(dtype, SLOTS * _total(PARTS) // UNIT, UNIT, DEPTH),)
    else:
        tiles = ()
        for at in gl.static_range(len(PARTS)):
            if TRANSPOSED:
                tiles += (allocate(dtype, SLOTS, DEPTH, PARTS[at]),)  # type: ignore[assignment]
            else:
                tiles += (allocate(dtype, SLOTS, PARTS[at], DEPTH),)  # type: ignore[assignment]
        return tiles


@gluon.jit
def take_over(tiles: gl.tuple, TURNED: gl.constexpr) -> Any:
    """The same memory for another K loop's operand, which may lie the other way."""
    if TURNED:
        return [_turned(each) for each in tiles]
    else:
        return tiles


@gluon.jit
def _turned(tiles: gl.base_value) -> Any:
    BITS: gl.constexpr = tiles.dtype.primitive_bitwidth
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(min(tiles.shape[1] * BITS // 8, 128), BITS)
    return reinterpret(tiles, tiles.dtype, [tiles.shape[0], tiles.shape[2], tiles.shape[1]], LAYOUT)


@gluon.jit
def make_operand_ring(
    buffers: gl.tuple, SLOTS: gl.constexpr, TMA: gl.constexpr, GATHERS: gl.constexpr, CONSUMERS: gl.constexpr
) -> Any:
    """TMA fills its first buffers, and gathers the others."""
    full = make_barriers(SLOTS, _arrivals(TMA, GATHERS))
    free = make_barriers(SLOTS, CONSUMERS)
    fence_async_shared()
    return buffers, full, free


@gluon.jit
def part_coordinates(
    leading: gl.tuple, start: gl.tensor, term: gl.tensor, PARTS: gl.constexpr, TRANSPOSED: gl.constexpr
) -> Any:
    found = ()
    for at in gl.static_range(len(PARTS)):
        found += (leading + ((term, start) if TRANSPOSED else (start, term)),)  # type: ignore[assignment]
        start += PARTS[at]
    return found


@gluon.jit
def in_slot(ring: gl.tuple, number: gl.tensor, tiles: gl.tuple) -> Any:
    return tiles[0].index(slot_and_phase(ring, number)[0])


@gluon.jit
def parts_in_slot(ring: gl.tuple, number: gl.tensor, tiles: gl.tuple, PARTS: gl.constexpr) -> Any:
    at = slot_and_phase(ring, number)[0]
    if len(tiles) == len(PARTS):
        return [each.index(at) for each in tiles]
    else:
        found = ()
        for part in gl.static_range(len(PARTS)):
            found += (_joined_part(tiles[0], at, PARTS, part),)  # type: ignore[assignment]
        return found


@triton.constexpr_function
def _units_before(parts: Any, part: int) -> int:
    sizes = [int(each) for each in parts]
    return sum(sizes[:part]) // sizes[-1]


@gluon.jit
def _joined_part(units: gl.base_value, at: gl.tensor, PARTS: gl.constexpr, PART: gl.constexpr) -> Any:
    FIRST: gl.constexpr = _units_before(PARTS, PART)
    IN_A_SLOT: gl.constexpr = _units_before(PARTS, len(PARTS))
    SHAPE: gl.constexpr = [PARTS[PART], units.shape[2]]
    if VIEWS_MAY_GROW:
        tile = reinterpret(units.index(at * IN_A_SLOT + FIRST), units.dtype, SHAPE, units.layout)
    else:  # a slice starts at a constant, so the slot picks among them all
        COUNT: gl.constexpr = PARTS[PART] // units.shape[1]
        tile = reinterpret(units.slice(FIRST, COUNT), units.dtype, SHAPE, units.layout)
        for slot in gl.static_range(1, units.shape[0] // IN_A_SLOT):
            if at == slot:
                tile = reinterpret(units.slice(slot * IN_A_SLOT + FIRST, COUNT), units.dtype, SHAPE, units.layout)
    return tile


@gluon.jit
def load_parts(
    ring: gl.tuple, number: gl.tensor, descriptors: gl.tuple, coordinates: gl.tuple, parts: gl.tuple
) -> None:
    """Fills a slot by TMA, with a descriptor for each of its parts."""
    wait_free(ring, number)
    full = ring[1].index(slot_and_phase(ring, number)[0])
    mbarrier.expect(full, _total([each.block_type.nbytes for each in descriptors]))
    for n in gl.static_range(len(descriptors)):
        copy_in(descriptors[n], _as_int32(coordinates[n]), full, _as_block(parts[n], descriptors[n]))


@gluon.jit
def commit_gathers(ring: gl.tuple, number: gl.tensor) -> None:
    async_copy.mbarrier_arrive(ring[1].index(slot_and_phase(ring, number)[0]), increment_count=False)


@gluon.jit
def release_if(ring: gl.tuple, number: gl.tensor, exists: gl.tensor) -> None:
    mbarrier.arrive(ring[2].index(slot_and_phase(ring, number)[0]), pred=exists)


@gluon.jit
def first_operand(
    ring: gl.tuple, number: gl.tensor, tiles: gl.tuple, START: gl.constexpr, TRANSPOSED: gl.constexpr
) -> Any:
    tile = in_slot(ring, number, tiles)
    return tile.slice(START, 64, 1).permute((1, 0)) if TRANSPOSED else tile.slice(START, 64)


@gluon.jit
def second_operands(parts: gl.tuple, TRANSPOSED: gl.constexpr) -> Any:
    if TRANSPOSED:
        return parts
    else:
        return [each.permute((1, 0)) for each in parts]


@gluon.jit
def allocate_staging(descriptors: gl.tuple) -> Any:
    """Shared memory for a tile of each."""
    return [_staging_for(each) for each in descriptors]


@gluon.jit
def _staging_for(descriptor: gl.base_value) -> Any:
    SHAPE: gl.constexpr = descriptor.block_type.shape
    return allocate(descriptor.dtype, 1, SHAPE[len(SHAPE) - 2], SHAPE[len(SHAPE) - 1]).index(0)


@gluon.jit
def store_piece(
    descriptor: tma.tensor_descriptor, at: gl.tuple, piece: gl.tensor, staging: gl.base_value, PENDING: gl.constexpr
) -> None:
    """Through the start of `staging`, which the last `PENDING` stores did not use."""
    tma.store_wait(PENDING)
    barrier()  # one thread has waited
    BITS: gl.constexpr = piece.dtype.primitive_bitwidth
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(min(piece.shape[1] * BITS // 8, 128), BITS)
    SHAPE: gl.constexpr = [staging.shape[0] * staging.shape[1] // piece.numel, piece.shape[0], piece.shape[1]]
    tile = reinterpret(staging, piece.dtype, SHAPE, LAYOUT).index(0)
    tile.store(piece)
    fence_async_shared()
    barrier()
    copy_out(descriptor, _as_int32(at), _as_block(tile, descriptor))


@gluon.jit
def uniform(number: gl.tensor) -> gl.tensor:
    """Shows ptxas that a warp's threads agree on it, so that a loop which depends on it may use uniform registers."""
    number = gl.to_tensor(number)
    if number.dtype == gl.int64:
        return _from_first_lane((number >> 32).to(gl.uint32)).to(gl.int64) << 32 | _from_first_lane(
            number.to(gl.uint32)
        )
    else:
        return _from_first_lane(number.to(gl.uint32)).to(number.dtype)


@gluon.jit
def _from_first_lane(word: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [word], gl.uint32, False, 1)


@gluon.jit
def make_tile_queue(INT: gl.constexpr, CONSUMERS: gl.constexpr) -> Any:
    """A ring of tiles' numbers. Tiles may have few steps or none, so the operands' ring does not hold it back."""
    numbers, full = make_work_queue(INT, 1)
    return numbers, full, make_barriers(numbers.shape[0], CONSUMERS)


@gluon.jit
def take_tile(queue: gl.tuple, turn: gl.tensor, tile: gl.tensor, counter: gl.tensor) -> gl.tensor:
    """The producer's next tile: the first that no program has taken, or with no counter, the same one of each wave."""
    if counter is None:
        return tile + gl.num_programs(0)
    else:
        taken = take_work(counter).to(tile.dtype)
        wait_free(queue, turn)
        post(queue, turn, (taken,))
        return uniform(taken)


@gluon.jit
def follow_tile(queue: gl.tuple, turn: gl.tensor, tile: gl.tensor) -> gl.tensor:
    """A consumer's next tile, which is the producer's."""
    if len(queue) == 0:
        return tile + gl.num_programs(0)
    else:
        taken = read(queue, turn, 1)[0]
        barrier()
        release(queue, turn)
        return uniform(taken)

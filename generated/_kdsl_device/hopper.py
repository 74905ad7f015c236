"""Queues and products for warp-specialised kernels, in Triton's Gluon dialect.

A queue is (tiles, full, free): slots in shared memory, and two barriers for each. Its tiles are numbered from 0.
"""

from typing import Any

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared, mbarrier, tma, warpgroup_mma, warpgroup_mma_wait,
)

from kdsl.runtime.internals.gluon_names import barrier, copy_in, copy_lanes, reinterpret

# Eight threads move a line of 128 bytes.
COPY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
FLAT = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
SCAN = gl.constexpr(gl.BlockedLayout([1, 4], [1, 32], [1, 4], [1, 0]))


@triton.constexpr_function
def product_layout(width: int) -> Any:
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, width, 16])


@triton.constexpr_function
def registers(is_light: bool) -> list[int]:
    """For each thread that computes. The loader has what is left of 3 x 168, and needs more for pointers or a scan."""
    return [232, 232] if is_light else [216, 216]


@gluon.jit
def next_work(turn: gl.tensor, claimed: gl.tensor, IS_DYNAMIC: gl.constexpr) -> gl.tensor:
    """Claimed, or else dealt back and forth, which evens out pieces that come longest first."""
    programs, program = gl.num_programs(0), gl.program_id(0)
    if IS_DYNAMIC:
        return programs + gl.atomic_add(claimed, 1, sem="relaxed")
    else:
        return turn * programs + gl.where(turn & 1 == 0, program, programs - 1 - program)


@gluon.jit
def make_board(INT: gl.constexpr, FIELDS: gl.constexpr) -> Any:
    """Where the loader posts each tile's numbers. The queue of queries keeps it from getting four tiles ahead."""
    notes = gl.allocate_shared_memory(INT, [4, FIELDS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    posted = gl.allocate_shared_memory(gl.int64, [4, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(4):
        mbarrier.init(posted.index(slot), count=1)
    return notes, posted


@gluon.jit
def post(board: gl.tuple, number: gl.tensor, fields: gl.tuple) -> None:
    slot, _ = _slot_and_phase(board, number)
    place = gl.arange(0, board[0].shape[1], gl.BlockedLayout([board[0].shape[1]], [32], [4], [0]))
    note = place.to(board[0].dtype) * 0
    for field in gl.static_range(len(fields)):
        note = gl.where(place == field, fields[field], note)
    board[0].index(slot).store(note.to(board[0].dtype))
    barrier()
    mbarrier.arrive(board[1].index(slot))


@gluon.jit
def read(board: gl.tuple, number: gl.tensor, COUNT: gl.constexpr) -> Any:
    slot, phase = _slot_and_phase(board, number)
    mbarrier.wait(board[1].index(slot), phase)
    LAYOUT: gl.constexpr = gl.BlockedLayout([board[0].shape[1]], [32], [4], [0])  # every thread has all of it
    note, place = board[0].index(slot).load(LAYOUT), gl.arange(0, board[0].shape[1], LAYOUT)
    fields = ()
    for field in gl.static_range(COUNT):
        fields += (gl.sum(gl.where(place == field, note, 0), 0),)  # type: ignore[assignment]
    return fields


@gluon.jit
def lanes(COUNT: gl.constexpr, DIMENSION: gl.constexpr, LAYOUT: gl.constexpr, INT: gl.constexpr) -> gl.tensor:
    return gl.expand_dims(gl.arange(0, COUNT, gl.SliceLayout(1 - DIMENSION, LAYOUT)).to(INT), 1 - DIMENSION)


@gluon.jit
def near(start: gl.tensor, COUNT: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """For each column of a product, the first that the same thread holds. Threads differ only in bits 1 and 2."""
    own = lanes(COUNT, 1, LAYOUT, gl.int32) & 6
    # The move hides that this never changes, or the compiler would keep every column in a register of its own.
    return start + gl.inline_asm_elementwise(
        "mov.b32 $0, $1; // $2", "=r,r,r", [own, start.to(gl.int32)], gl.int32, True, 1
    )


@gluon.jit
def far(COUNT: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """How far each column is from that, which the compiler works out."""
    return lanes(COUNT, 1, LAYOUT, gl.int32) & ~6


@gluon.jit
def as_rows(x: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(x, gl.SliceLayout(1, LAYOUT))


@gluon.jit
def as_operand(x: gl.tensor, dtype: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """Rounds two at a time, here and now. A plain cast drifts below the next product, and both then need registers."""
    if dtype == gl.bfloat16:
        x = gl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [x], gl.bfloat16, False, 2)
    else:
        x = gl.inline_asm_elementwise("cvt.rn.f16x2.f32 $0, $2, $1;", "=r,r,r", [x], gl.float16, False, 2)
    return gl.convert_layout(x, gl.DotOperandLayout(operand_index=0, parent=LAYOUT, k_width=2))


@gluon.jit
def make_queue(
    dtype: gl.constexpr,
    SLOTS: gl.constexpr,
    ROWS: gl.constexpr,
    WIDTH: gl.constexpr,
    TMA: gl.constexpr,
    READERS: gl.constexpr,
) -> Any:
    tiles = gl.allocate_shared_memory(dtype, [SLOTS, ROWS, WIDTH], gl.NVMMASharedLayout(128, 16))
    full = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(full.index(slot), count=1 if TMA else 128)  # each thread reports its own copies
        mbarrier.init(free.index(slot), count=READERS)
    fence_async_shared()
    return tiles, full, free


@gluon.jit
def make_flags() -> Any:
    """One for each warp group that computes, and a barrier that both have been set."""
    flags = gl.allocate_shared_memory(gl.int32, [2, 4], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    are_set = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(are_set, count=2)
    return flags, are_set


@gluon.jit
def set_flag(flags: gl.tuple, HALF: gl.constexpr, rows: gl.tensor) -> None:
    """To whether any of the rows is true."""
    flags[0].index(HALF).store(gl.zeros([4], gl.int32, FLAT) + gl.max(rows.to(gl.int32), 0))
    barrier()
    mbarrier.arrive(flags[1])


@gluon.jit
def any_flag(flags: gl.tuple) -> gl.tensor:
    mbarrier.wait(flags[1], 0)
    LAYOUT: gl.constexpr = gl.BlockedLayout([4], [32], [4], [0])  # every thread has all of it
    return gl.max(flags[0].index(0).load(LAYOUT) | flags[0].index(1).load(LAYOUT), 0) != 0


@gluon.jit
def mark_nan(sums: gl.tensor, is_wanted: gl.tensor, mark: gl.tensor) -> gl.tensor:
    """Which of the wanted rows have a NaN. If any has, `mark` gets this program's number."""
    total = gl.sum(sums, 1)
    has_nan = (total != total) & is_wanted
    gl.store(mark + has_nan.to(gl.int32) * 0, gl.program_id(0), has_nan)
    return has_nan


@gluon.jit
def runs_to_redo(mark: gl.tensor, start: gl.tensor, end: gl.tensor, RUN: gl.tensor) -> gl.tensor:
    """How many runs of rows a tile has, if this program marked it. A mark left over from another call does no harm."""
    runs = (end - 1) // RUN - start // RUN + 1
    return gl.where(gl.load(mark) == gl.program_id(0), runs, 0)


@gluon.jit
def _slot_and_phase(queue: gl.tuple, number: gl.tensor) -> Any:
    SLOTS: gl.constexpr = queue[0].shape[0]
    number = gl.to_tensor(number).to(gl.uint32)
    return (number % SLOTS).to(gl.int32), (number // SLOTS & 1).to(gl.int32)


@gluon.jit
def copy(queue: gl.tuple, number: gl.tensor, descriptor: tma.tensor_descriptor, coordinates: gl.tuple) -> None:
    """Fills a slot through the copy engine."""
    tiles, full, free = queue
    slot, phase = _slot_and_phase(queue, number)
    mbarrier.wait(free.index(slot), phase ^ 1)
    mbarrier.expect(full.index(slot), descriptor.block_type.nbytes)
    tile = reinterpret(tiles.index(slot), tiles.dtype, descriptor.block_type.shape, descriptor.layout)
    copy_in(descriptor, coordinates, full.index(slot), tile)


@gluon.jit
def gather(queue: gl.tuple, number: gl.tensor, pointers: gl.tensor, mask: gl.tensor, TMA: gl.constexpr = False) -> None:
    """Fills a slot from pointers, with zeros where the mask fails. `TMA` says that the queue was made for that."""
    tiles, full, free = queue
    slot, phase = _slot_and_phase(queue, number)
    mbarrier.wait(free.index(slot), phase ^ 1)
    copy_lanes(tiles.index(slot), pointers, mask)
    if TMA:
        async_copy.commit_group()
        async_copy.wait_group(0)
        fence_async_shared()
        barrier()
        mbarrier.arrive(full.index(slot))
    else:
        async_copy.mbarrier_arrive(full.index(slot), increment_count=False)


@gluon.jit
def _take(queue: gl.tuple, number: gl.tensor, waits: gl.tensor, TMA: gl.constexpr) -> Any:
    slot, phase = _slot_and_phase(queue, number)
    mbarrier.wait(queue[1].index(slot), phase, waits)
    if not TMA:
        fence_async_shared()  # the tensor cores read what ordinary copies wrote
    return queue[0].index(slot)


@gluon.jit
def release(queue: gl.tuple, number: gl.tensor) -> None:
    mbarrier.arrive(queue[2].index(_slot_and_phase(queue, number)[0]))


@gluon.jit
def hold_back(number: gl.tensor) -> None:
    """A branch that is never taken. The assembler would otherwise move the next wait above the work before it."""
    NEVER: gl.constexpr = (
        "{ .reg .pred p; setp.lt.s32 p, $1, 0; @!p bra.uni on; back: nanosleep.u32 1; bra.uni back; on: } // $0"
    )
    gl.inline_asm_elementwise(NEVER, "=r,r", [number], gl.int32, is_pure=False, pack=1)


@gluon.jit
def start_scores(
    queries: gl.tuple,
    query_number: gl.tensor,
    keys: gl.tuple,
    key_number: gl.tensor,
    exists: gl.tensor,
    TMA: gl.constexpr,
    IS_NEW: gl.constexpr = True,
) -> Any:
    """Unless the tiles exist, it multiplies whatever the slots hold. That keeps a branch from around the product."""
    if IS_NEW:
        query = _take(queries, query_number, exists, False)
    else:
        query = queries[0].index(_slot_and_phase(queries, query_number)[0])
    key = _take(keys, key_number, exists, TMA)
    nothing = gl.full([query.shape[0], key.shape[0]], 0, gl.float32, product_layout(key.shape[0]))
    return warpgroup_mma(query, key.permute((1, 0)), nothing, use_acc=False, is_async=True)


@gluon.jit
def start_sums(
    weights: gl.tensor,
    values: gl.tuple,
    number: gl.tensor,
    sums: gl.tensor,
    TMA: gl.constexpr,
    rescale: gl.tensor = None,
) -> Any:
    """The wait comes before the rescale, or ptxas may put that among the previous product's instructions."""
    tile = _take(values, number, True, TMA)
    if rescale is not None:
        LAYOUT: gl.constexpr = sums.type.layout
        sums *= as_rows(rescale, LAYOUT)[:, None]
    return warpgroup_mma(weights, tile, sums, is_async=True)


@gluon.jit
def finish(product: gl.base_value, PENDING: gl.constexpr) -> gl.tensor:
    """Waits until only so many of the latest products are still running."""
    return warpgroup_mma_wait(PENDING, deps=[product])


@gluon.jit
def finish_sums(product: gl.base_value, weights: gl.tensor, PENDING: gl.constexpr) -> gl.tensor:
    """The weights' registers are read until then."""
    return warpgroup_mma_wait(PENDING, deps=[product, weights])[0]

"""Asynchronous wgmma, and the layouts of its accumulators."""

from typing import Any

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

FLAT_LAYOUT = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
ROW_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 4], [1, 32], [1, 4], [1, 0]))


@triton.constexpr_function
def mma_layout(width: int, bits: int) -> Any:
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, width, 256 // bits])


@triton.constexpr_function
def consumer_registers(consumers: int, is_light: bool) -> list[int]:
    """The producer has what is left of an SM's, and needs more for pointers or a prepass."""
    light, heavy = (160, 152) if consumers == 3 else (232, 216)
    return [light if is_light else heavy] * consumers


@gluon.jit
def wgmma(a: gl.base_value, b: gl.base_value, acc: gl.tensor = None) -> Any:
    if acc is None:
        LAYOUT: gl.constexpr = mma_layout(b.shape[1], a.dtype.primitive_bitwidth)
        return warpgroup_mma(
            a, b, gl.full([a.shape[0], b.shape[1]], 0, gl.float32, LAYOUT), use_acc=False, is_async=True
        )
    else:
        return warpgroup_mma(a, b, acc, is_async=True)


@gluon.jit
def queries_by_keys(queries: gl.tuple, keys: gl.tuple) -> Any:
    """Starts one sum over the features of all the tiles."""
    total = wgmma(queries[0], keys[0].permute((1, 0)))
    for n in gl.static_range(1, len(keys)):
        total = wgmma(queries[n], keys[n].permute((1, 0)), total)
    return total


@gluon.jit
def side_by_side(left: gl.tensor, right: gl.tensor) -> gl.tensor:
    """Two accumulators as one of twice the left's width. Nothing leaves its thread."""
    for _ in gl.static_range(3):
        if right.shape[1] < left.shape[1]:
            right = _joined(right, gl.zeros_like(right))
    return _joined(left, right)


@gluon.jit
def _joined(left: gl.tensor, right: gl.tensor) -> gl.tensor:
    WIDTH: gl.constexpr = 2 * left.shape[1]
    both = gl.join(left, right).permute(0, 2, 1).reshape(left.shape[0], WIDTH)
    return gl.convert_layout(both, mma_layout(WIDTH, 16), assert_trivial=True)


@gluon.jit
def take_turn(CONSUMER: gl.constexpr) -> None:
    """Waits until the consumer before has started its wgmmas. Triton's own barriers have lower numbers."""
    gl.inline_asm_elementwise("bar.sync $1, 256; // $0", "=r,n", [gl.to_tensor(8 + CONSUMER)], gl.int32, False, 1)


@gluon.jit
def give_turn(CONSUMER: gl.constexpr) -> None:
    gl.inline_asm_elementwise("bar.arrive $1, 256; // $0", "=r,n", [gl.to_tensor(8 + CONSUMER)], gl.int32, False, 1)


@gluon.jit
def wait(PENDING: gl.constexpr, started: gl.base_value, operand: gl.tensor = None) -> gl.tensor:
    """A wgmma's result, once only `PENDING` later ones still run. It reads its operand's registers until then."""
    if operand is None:
        return warpgroup_mma_wait(PENDING, deps=[started])
    else:
        return warpgroup_mma_wait(PENDING, deps=[started, operand])[0]


@gluon.jit
def scheduling_barrier(number: gl.tensor) -> None:
    """A branch that is never taken. ptxas would otherwise move the next wait above the work before it."""
    NEVER: gl.constexpr = (
        "{ .reg .pred p; setp.lt.s32 p, $1, 0; @!p bra.uni on; back: nanosleep.u32 1; bra.uni back; on: } // $0"
    )
    gl.inline_asm_elementwise(NEVER, "=r,r", [number], gl.int32, is_pure=False, pack=1)


@gluon.jit
def as_operand(x: gl.tensor, dtype: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """Rounds two at a time, here and now. A plain cast drifts below the next wgmma, and both then need registers."""
    if dtype == gl.bfloat16:
        x = gl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [x], gl.bfloat16, False, 2)
    else:
        x = gl.inline_asm_elementwise("cvt.rn.f16x2.f32 $0, $2, $1;", "=r,r,r", [x], gl.float16, False, 2)
    return operand_for(x, LAYOUT)


@gluon.jit
def operand_for(x: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    """The same registers, as the left operand of an accumulator with this layout."""
    return gl.convert_layout(x, gl.DotOperandLayout(operand_index=0, parent=LAYOUT, k_width=2))


@gluon.jit
def as_rows(x: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(x, gl.SliceLayout(1, LAYOUT))


@gluon.jit
def lanes(COUNT: gl.constexpr, DIMENSION: gl.constexpr, LAYOUT: gl.constexpr, INT: gl.constexpr) -> gl.tensor:
    return gl.expand_dims(gl.arange(0, COUNT, gl.SliceLayout(1 - DIMENSION, LAYOUT)).to(INT), 1 - DIMENSION)


@gluon.jit
def column_base(start: gl.tensor, COUNT: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """For each column of an accumulator, the first that the same thread holds. Threads differ only in bits 1 and 2."""
    own = lanes(COUNT, 1, LAYOUT, gl.int32) & 6
    # The move hides that this never changes, or the compiler would keep every column in a register of its own.
    return start + gl.inline_asm_elementwise(
        "mov.b32 $0, $1; // $2", "=r,r,r", [own, start.to(gl.int32)], gl.int32, True, 1
    )


@gluon.jit
def column_offset(COUNT: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """How far each column is from its base, which the compiler works out."""
    return lanes(COUNT, 1, LAYOUT, gl.int32) & ~6

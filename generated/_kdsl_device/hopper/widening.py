"""Keys and values that are stored in fp8, and multiplied in 16 bits.

They are loaded into one ring, and the producer widens each tile into a second ring, for the consumers.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from ..._kdsl_device.hopper.ring import (
    allocate, copy_layout, make_ring, release, slot, slot_and_phase, wait_free, wait_full,
)
from kdsl.runtime.internals.gluon_names import barrier


@gluon.jit
def make_wide_ring(loaded: gl.tuple, dtype: gl.constexpr, SLOTS: gl.constexpr, CONSUMERS: gl.constexpr) -> Any:
    return make_ring([allocate(dtype, SLOTS, each.shape[1], each.shape[2]) for each in loaded[0]], True, CONSUMERS)


@gluon.jit
def widen(loaded: gl.tuple, ring: gl.tuple, number: gl.tensor) -> None:
    wait_full(loaded, number, True)
    wait_free(ring, number)
    for n in gl.static_range(len(ring[0])):
        tile, wide = slot(loaded, number, n), slot(ring, number, n)
        halves = tile.load(copy_layout(tile.shape[1])).to(gl.float16)
        wide.store(halves if wide.dtype == gl.float16 else _as_bf16(halves))
    fence_async_shared()
    barrier()
    mbarrier.arrive(ring[1].index(slot_and_phase(ring, number)[0]))
    release(loaded, number)


@gluon.jit
def _as_bf16(halves: gl.tensor) -> gl.tensor:
    """Triton's own cast takes the special function unit, which the softmax needs."""
    CONVERT: gl.constexpr = (
        "{ .reg .b16 a, b; .reg .f32 x, y; mov.b32 {a, b}, $1; cvt.f32.f16 x, a; cvt.f32.f16 y, b;"
        " cvt.rn.bf16x2.f32 $0, y, x; }"
    )
    return gl.inline_asm_elementwise(CONVERT, "=r,r", [halves], gl.bfloat16, True, 2)

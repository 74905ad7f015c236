"""3xTF32: a product of f32 as three of tf32, each operand being a tf32 value and that one's error.

wgmma ignores the low 13 bits of an operand, so an f32 tile in shared memory serves as its own tf32 value.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from ..._kdsl_device.hopper.gemm import add_to, upright, vector_layout
from ..._kdsl_device.hopper.mma import mma_layout, wait, wgmma
from ..._kdsl_device.hopper.ring import allocate, make_ring, slot, slot_and_phase, wait_full
from kdsl.runtime.internals.gluon_names import barrier

_KEPT_BITS, _HALF_A_STEP = gl.constexpr(-0x2000), gl.constexpr(0x1000)


@gluon.jit
def _truncated(x: gl.tensor) -> gl.tensor:
    return (x.to(gl.int32, bitcast=True) & _KEPT_BITS).to(gl.float32, bitcast=True)


@gluon.jit
def _error(x: gl.tensor) -> gl.tensor:
    """What truncation loses, raised so that wgmma's own truncation rounds it to nearest."""
    return ((x - _truncated(x)).to(gl.int32, bitcast=True) + _HALF_A_STEP).to(gl.float32, bitcast=True)


@gluon.jit
def make_error_ring(tiles: gl.tuple) -> Any:
    """Its slots go with those of the operands' ring, and are free when they are."""
    return make_ring([allocate(gl.float32, each.shape[0], each.shape[1], each.shape[2]) for each in tiles], True, 1)


@gluon.jit
def store_errors(ring: gl.tuple, number: gl.tensor, tiles: gl.tuple, errors: gl.tuple) -> None:
    wait_full(ring, number, True)
    at = slot_and_phase(ring, number)[0]
    for n in gl.static_range(len(tiles)):
        slot(errors, number, n).store(_error(tiles[n].index(at).load(vector_layout(tiles[n].shape[2], gl.float32))))
    fence_async_shared()
    barrier()
    mbarrier.arrive(errors[1].index(at))


@gluon.jit
def add_3xtf32(totals: gl.tuple, a: gl.base_value, b: gl.tuple, b_error: gl.base_value, SWAP: gl.constexpr) -> Any:
    """Tensor cores truncate as they add, so each step's product is added to the sum outside them."""
    first = a.load(gl.DotOperandLayout(operand_index=0, parent=mma_layout(b[0].shape[1], 32), k_width=1))
    first_error = _error(first)
    small = wait(0, wgmma(first, b_error.permute((1, 0)), wgmma(first_error, b[0])), first_error)
    # An infinity times an error of 0 is NaN. An error has its value's sign, so it changes no infinity.
    small = gl.where(small == small, small, 0.0)
    return add_to(totals, 0, upright(wait(0, wgmma(first, b[0], small), first), SWAP))

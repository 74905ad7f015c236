"""An online softmax over a wgmma's accumulator, in which most steps need no shuffle and no rescale.

Each thread keeps its own maxima and sums, in a tile of eight columns. The shift, which is subtracted before the
exponential, follows a row's maximum only when the weights would otherwise grow too large. Whether it does depends on
that row alone, so no row's rounding depends on another's scores.
"""

from typing import Any

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..._kdsl_device import language as kl
from ..._kdsl_device.hopper.mma import as_rows, mma_layout

PARTIAL_LAYOUT = gl.constexpr(mma_layout(8, 16))


@triton.constexpr_function
def headroom(dtype: Any) -> float:
    """Weights of this type stay below 2 to this power. With less, widely spread scores would often raise the shift."""
    return 14.0 if dtype == gl.float16 else 20.0


@gluon.jit
def partial_max(score: gl.tensor) -> gl.tensor:
    return _as_partial(gl.reduce(_in_eights(score), 1, kl.maximum))


@gluon.jit
def partial_sum(weights: gl.tensor) -> gl.tensor:
    return _as_partial(gl.sum(_in_eights(weights), 1))


@gluon.jit
def _in_eights(tile: gl.tensor) -> gl.tensor:
    return tile.reshape(tile.shape[0], tile.shape[1] // 8, 8)


@gluon.jit
def _as_partial(tile: gl.tensor) -> gl.tensor:
    return gl.convert_layout(tile, PARTIAL_LAYOUT, assert_trivial=True)


@gluon.jit
def row_maximum(partial: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    return as_rows(gl.reduce(partial, 1, kl.maximum), LAYOUT)


@gluon.jit
def excess_of_scores(top: gl.tensor, shift: gl.tensor, rate: gl.tensor, HEADROOM: gl.constexpr) -> gl.tensor:
    """From partial maxima. An excess is 0 or more where the shift has to be raised."""
    return (top - as_rows(shift, PARTIAL_LAYOUT)[:, None]) * rate - HEADROOM


@gluon.jit
def excess_of_weights(sums: gl.tensor, shift: gl.tensor, HEADROOM: gl.constexpr) -> gl.tensor:
    """From partial sums of weights that were worked out with this shift. One that is not yet set is never good."""
    return sums - gl.where(as_rows(shift, PARTIAL_LAYOUT) > float("-inf"), 2.0**HEADROOM, 0.0)[:, None]


@gluon.jit
def any_excess(excess: gl.tensor) -> gl.tensor:
    """In the rows of this warp, so a branch on it must have no barrier. Gluon's own reductions span all four warps."""
    COMPARE: gl.constexpr = (
        "{ .reg .pred over; setp.ge.f32 over, $4, 0.0; setp.ge.or.f32 over, $5, 0.0, over;"
        " setp.ge.or.f32 over, $6, 0.0, over; setp.ge.or.f32 over, $7, 0.0, over; // $0 $1 $2 $3"
    )
    VOTE: gl.constexpr = "vote.sync.any.pred over, over, -1; selp.b32 $0, 1, 0, over; } // $1"
    # The two share one pair of braces, and so a predicate, which is how a tile becomes a scalar.
    gl.inline_asm_elementwise(COMPARE, "=r,=r,=r,=r,f,f,f,f", [excess], gl.int32, False, 4)
    return gl.inline_asm_elementwise(VOTE, "=r,r", [gl.to_tensor(0)], gl.int32, False, 1) != 0


@gluon.jit
def raised_shift(shift: gl.tensor, top: gl.tensor, excess: gl.tensor) -> gl.tensor:
    LAYOUT: gl.constexpr = shift.type.layout.parent
    is_over = as_rows(gl.max(excess, 1), LAYOUT) >= 0  # it passes over the NaN of a thread that has seen nothing yet
    return gl.where(is_over, kl.maximum(shift, row_maximum(top, LAYOUT)), shift)


@gluon.jit
def scaled_rows(tile: gl.tensor, factors: gl.tensor) -> gl.tensor:
    LAYOUT: gl.constexpr = tile.type.layout
    return tile * as_rows(factors, LAYOUT)[:, None]


@gluon.jit
def normalised(acc: gl.tensor, row_sum: gl.tensor) -> gl.tensor:
    """Each row over its sum, or 0 if that is 0. Few rows are empty, so elements are seldom tested for that."""
    LAYOUT: gl.constexpr = acc.type.layout
    if any_excess(gl.zeros((acc.shape[0], 8), gl.float32, PARTIAL_LAYOUT) - as_rows(row_sum, PARTIAL_LAYOUT)[:, None]):
        acc = gl.where(as_rows(row_sum, LAYOUT)[:, None] == 0, 0.0, acc)
    return scaled_rows(acc, gl.where(row_sum == 0, 0.0, 1 / row_sum))


@gluon.jit
def half_of_weights(score: gl.tensor, shift: gl.tensor, rate: gl.tensor, HALF: gl.constexpr) -> gl.tensor:
    """Those of the left or the right columns."""
    WIDTH: gl.constexpr = score.shape[1] // 2
    half = gl.split(score.reshape(score.shape[0], 2, WIDTH).permute(0, 2, 1))[HALF]
    half = gl.convert_layout(half, mma_layout(WIDTH, 16), assert_trivial=True)
    return kl.softmax_weights(half, as_rows(shift, mma_layout(WIDTH, 16)), rate)


@gluon.jit
def compute_here(tile: gl.tensor, number: gl.tensor) -> None:
    """As `scheduling_barrier`, but its branch reads the tile, so ptxas cannot put that off until its use."""
    COUNT: gl.constexpr = tile.numel // 128
    gl.inline_asm_elementwise(_never_reading(COUNT), _constraints(COUNT), [tile, number], gl.int32, False, COUNT)


@triton.constexpr_function
def _never_reading(count: int) -> Any:
    reads = "".join("xor.b32 t, t, $" + str(count + at) + "; " for at in range(count))
    never = "setp.lt.s32 p, $" + str(2 * count) + ", 0; @!p bra.uni on; mov.b32 t, 0; " + reads
    return "{ .reg .pred p; .reg .b32 t; " + never + " back: nanosleep.u32 t; bra.uni back; on: }"


@triton.constexpr_function
def _constraints(count: int) -> Any:
    return ",".join(["=r"] * count + ["r"] * 2 * count)

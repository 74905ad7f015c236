"""Queries and results that TMA moves. A tile's rows are positions by the heads of a GQA group."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..._kdsl_device import language as kl


@gluon.jit
def clipped_positions(
    view: gl.base_value, offset: gl.tensor, stride: gl.tensor, start: gl.tensor, end: gl.tensor, FEATURE: gl.constexpr
) -> gl.tuple:
    """As `kl.clipped_rows`, for the rows from `start`. The first of them is `offset` elements in."""
    HEADS: gl.constexpr = view.block_shape[3]
    at = kl.clipped_rows(view, offset, stride, start * 0, (end - start) // HEADS, FEATURE)
    return at[0], at[1], at[2], gl.to_tensor(0), at[3]


@gluon.jit
def finish_stores() -> None:
    """Waits until TMA has written them, and not just read them, so that a later store cannot be overtaken."""
    gl.inline_asm_elementwise("cp.async.bulk.wait_group 0; // $0 $1", "=r,r", [gl.to_tensor(0)], gl.int32, False, 1)

"""The accumulators of a GEMM's consumer."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..._kdsl_device.hopper.mma import wait, wgmma


@gluon.jit
def multiply_into(totals: gl.tuple, AT: gl.constexpr, a: gl.base_value, b: gl.base_value) -> Any:
    """Starts to add `a @ b` to one of two. Once the first has started, the step before has ended."""
    total = wait(1 + AT, wgmma(a, b, totals[AT]))
    if AT == 0:
        return total, totals[1]
    else:
        return totals[0], total

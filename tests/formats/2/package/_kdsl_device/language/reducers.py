"""The loop nest's reducers, and the bounds of their loops."""

import triton
import triton.language as tl


@triton.jit
def sum(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    return tl.sum(x, axis, keep_dims=True)

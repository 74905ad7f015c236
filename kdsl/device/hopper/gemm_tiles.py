"""The order in which a warp-specialised GEMM's programs take their tiles."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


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

"""Products of tiles, in the precision that their types promise."""

import triton
import triton.language as tl

from ..._kdsl_device.language.arithmetic import _exactly


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr, FAST: tl.constexpr = False) -> tl.tensor:
    """`total + a @ b`, where `total` may be None. Factors that do not share a narrow type go through f32."""
    if a.dtype.primitive_bitwidth == 8 and (b.dtype.is_fp16() or b.dtype.is_bf16()):
        return tl.dot(_exactly(a, b.dtype), b, total)  # either half type holds every value of 8 bits
    elif b.dtype.primitive_bitwidth == 8 and (a.dtype.is_fp16() or a.dtype.is_bf16()):
        return tl.dot(a, _exactly(b, a.dtype), total)
    elif a.dtype != b.dtype or a.dtype == tl.float32 or (a.dtype.is_int() and a.dtype != tl.int8):
        return tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision=PRECISION)
    elif a.dtype == tl.int8:
        return tl.dot(a, b, total, out_dtype=tl.int32)
    elif a.dtype.is_fp8() and not FAST:
        return tl.dot(a, b, total, max_num_imprecise_acc=a.shape[1] if a.shape[1] < 128 else 128)
    else:
        return tl.dot(a, b, total)


@triton.jit
def finished(total: tl.tensor, WAIT: tl.constexpr) -> tl.tensor:
    """With `WAIT`, the dot that gives `total` does not run on into the loop's next step."""
    if WAIT and total.shape[0] >= 64:  # it changes nothing, but any use of the sum makes the dot finish first
        total = tl.inline_asm_elementwise("// $0", "=r,0", [total], total.dtype, is_pure=True, pack=1)
    return total

"""The operands of dots, and what keeps NaN and infinity out of them."""

import triton
import triton.language as tl

from ..._kdsl_device.language.arithmetic import _exactly


@triton.jit
def promote(a: tl.tensor, b: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Operands that do not share a narrow type go through f32. Either half type holds every value of 8 bits."""
    if a.dtype.primitive_bitwidth == 8 and (b.dtype.is_fp16() or b.dtype.is_bf16()):
        return _exactly(a, b.dtype), b
    elif b.dtype.primitive_bitwidth == 8 and (a.dtype.is_fp16() or a.dtype.is_bf16()):
        return a, _exactly(b, a.dtype)
    elif (a.dtype.is_fp8() and b.dtype.is_fp8()) or (
        a.dtype == b.dtype and (a.dtype.is_floating() or a.dtype.is_int8())
    ):
        return a, b
    else:
        return a.to(tl.float32), b.to(tl.float32)


@triton.jit
def wait_for_dot(total: tl.tensor, WAIT: tl.constexpr) -> tl.tensor:
    """With `WAIT`, the dot that gives `total` does not run on into the loop's next step."""
    if WAIT and total.shape[0] >= 64:  # it changes nothing, but any use of the sum makes the dot finish first
        total = tl.inline_asm_elementwise("// $0", "=r,0", [total], total.dtype, is_pure=True, pack=1)
    return total


@triton.constexpr_function
def weight_dtype(values: tl.dtype, is_scaled: bool) -> tl.dtype:
    """What attention's weights may be rounded to. With a scale they may be of any size, so f16 cannot hold them."""
    if is_scaled:
        return tl.bfloat16 if values.is_fp8() or values.is_bf16() else tl.float32
    return tl.float16 if values.is_fp8() else values if values.is_floating() else tl.float32


@triton.jit
def finite_values(values: tl.tensor) -> tl.tensor:
    """With 0 for NaN and infinity, which `add_nonfinite` then adds."""
    if values.dtype.is_floating():
        values = tl.where(
            tl.abs(values.to(tl.float32)) < float("inf"), values, tl.zeros((), tl.float32).to(values.dtype)
        )
    return values


@triton.jit
def add_nonfinite(weights: tl.tensor, values: tl.tensor, total: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Adds each value that is not finite to just the rows that see it, one key at a time."""
    if values.dtype.is_floating():
        COUNT: tl.constexpr = values.shape[0]
        keys, zero = tl.arange(0, COUNT), tl.zeros((), tl.float32).to(values.dtype)
        is_nonfinite = ~(tl.abs(values.to(tl.float32)) < float("inf"))
        is_pending = (tl.max(is_nonfinite.to(tl.int32), 1) != 0) & (tl.max(mask.to(tl.int32), 0) != 0)
        key = tl.min(tl.where(is_pending, keys, COUNT), 0)
        while key < COUNT:
            value = tl.sum(tl.where((keys == key)[:, None], values, zero).to(tl.float32), 0)[None, :]
            column = (keys == key)[None, :] & mask
            weight = tl.sum(tl.where(column, weights.to(tl.float32), 0.0), 1)[:, None]
            is_added = (tl.max(column.to(tl.int32), 1) != 0)[:, None] & ~(tl.abs(value) < float("inf"))
            total = tl.where(is_added, total + weight * value, total)
            key = tl.min(tl.where(is_pending & (keys > key), keys, COUNT), 0)
    return total

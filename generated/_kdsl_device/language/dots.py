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


@triton.jit
def weigh(weights: tl.tensor, values: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """A dot that rounds its f32 weights to the values' type, though to no fewer than 16 bits."""
    if values.dtype.is_fp8():
        return dot(weights.to(tl.float16), values, total, PRECISION)
    elif values.dtype.is_floating():
        return dot(weights.to(values.dtype), values, total, PRECISION)
    else:
        return _weigh_exactly(weights, values, total, PRECISION)


@triton.jit
def finite_values(values: tl.tensor) -> tl.tensor:
    """With 0 for NaN and infinity, which `add_other_values` then adds."""
    if values.dtype.is_floating():
        values = tl.where(
            tl.abs(values.to(tl.float32)) < float("inf"), values, tl.zeros((), tl.float32).to(values.dtype)
        )
    return values


@triton.jit
def add_other_values(weights: tl.tensor, values: tl.tensor, total: tl.tensor, seen: tl.tensor) -> tl.tensor:
    """Adds each value that is not finite to just the rows that see it, one key at a time."""
    if values.dtype.is_floating():
        COUNT: tl.constexpr = values.shape[0]
        keys, zero = tl.arange(0, COUNT), tl.zeros((), tl.float32).to(values.dtype)
        is_other = ~(tl.abs(values.to(tl.float32)) < float("inf"))
        is_pending = (tl.max(is_other.to(tl.int32), 1) != 0) & (tl.max(seen.to(tl.int32), 0) != 0)
        key = tl.min(tl.where(is_pending, keys, COUNT), 0)
        while key < COUNT:
            value = tl.sum(tl.where((keys == key)[:, None], values, zero).to(tl.float32), 0)[None, :]
            column = (keys == key)[None, :] & seen
            weight = tl.sum(tl.where(column, weights.to(tl.float32), 0.0), 1)[:, None]
            is_added = (tl.max(column.to(tl.int32), 1) != 0)[:, None] & ~(tl.abs(value) < float("inf"))
            total = tl.where(is_added, total + weight * value, total)
            key = tl.min(tl.where(is_pending & (keys > key), keys, COUNT), 0)
    return total


@triton.jit
def _weigh_exactly(weights: tl.tensor, values: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """bf16 holds a byte, and three of them add up to an f32. That is much quicker than widening the bytes."""
    if values.dtype.is_int() and values.dtype.primitive_bitwidth == 8:
        values = values.to(tl.bfloat16)
        for _ in tl.static_range(3):
            leading = (weights.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)
            total = tl.dot(leading.to(tl.bfloat16), values, total)
            weights = tl.where(leading == weights, 0.0, weights - leading)  # or an infinity would leave NaN
        return total
    else:
        return dot(weights, values, total, PRECISION)

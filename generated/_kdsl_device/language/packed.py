"""GEMM operands that are stored as fields of words, with shared scales or as codes into a table."""

import triton
import triton.language as tl

from ..._kdsl_device.language.arithmetic import floor_div


@triton.jit
def runs(start: tl.tensor, RUN: tl.constexpr, BLOCK: tl.constexpr, LANES: tl.constexpr, INT: tl.constexpr) -> tl.tensor:
    """The run that each of `LANES` equal stretches of a tile lies in."""
    if RUN * LANES == BLOCK:
        return start // RUN + tl.arange(0, LANES).to(INT)
    elif RUN > 0:
        return (start + tl.arange(0, LANES).to(INT) * (BLOCK // LANES)) // RUN
    else:
        return floor_div(start + tl.arange(0, LANES).to(INT) * (BLOCK // LANES), RUN)


@triton.jit
def repeat(tile: tl.tensor, LENGTH: tl.constexpr) -> tl.tensor:
    """Repeats each column until there are `LENGTH`."""
    rows: tl.constexpr = tile.shape[0]
    return tile[:, :, None].broadcast_to(rows, tile.shape[1], LENGTH // tile.shape[1]).reshape(rows, LENGTH)


@triton.jit
def unpack(words: tl.tensor, SHIFTS: tl.constexpr, BITS: tl.constexpr, INNER: tl.constexpr) -> tl.tensor:
    """The fields of each row's words. `INNER` words in a row give their first field, then their second, and so on."""
    return _in_order(_fields(words, SHIFTS, BITS, 0, 1), words, INNER)


@triton.jit
def unpack_as(
    words: tl.tensor,
    SHIFTS: tl.constexpr,
    BITS: tl.constexpr,
    INNER: tl.constexpr,
    ZERO: tl.constexpr,
    dtype: tl.constexpr,
    NATIVE: tl.constexpr,
) -> tl.tensor:
    """`unpack(...) - ZERO` as floats. Converting is slow, so a field becomes the low bits of a power of two instead."""
    if dtype == tl.float32:
        return (unpack(words, SHIFTS, BITS, INNER) - ZERO).to(dtype)
    else:
        power: tl.constexpr = 128 if dtype == tl.bfloat16 else 1024
        raised = unpack_biased(words, SHIFTS, BITS, INNER, dtype, NATIVE)
        return half_subtract(raised, tl.cast(power + ZERO, tl.float32).to(dtype), NATIVE)


@triton.jit
def unpack_biased(
    words: tl.tensor,
    SHIFTS: tl.constexpr,
    BITS: tl.constexpr,
    INNER: tl.constexpr,
    dtype: tl.constexpr,
    NATIVE: tl.constexpr,
) -> tl.tensor:
    """`unpack(...)` plus a constant of the type's, which drops out of the difference of two."""
    if dtype == tl.float32:
        return unpack(words, SHIFTS, BITS, INNER).to(dtype)
    else:
        mark: tl.constexpr = 0x43004300 if dtype == tl.bfloat16 else 0x64006400
        pairs = _marked(_pairs(words, SHIFTS, BITS, 0, 2), ((1 << BITS) - 1) * 0x10001, mark, NATIVE)
        first, second = _halves(pairs, NATIVE)
        return _in_order(tl.join(first, second), words, INNER).to(dtype, bitcast=True)


@triton.jit
def half_subtract(a: tl.tensor, b: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    return a - b if NATIVE else (a.to(tl.float32) - b.to(tl.float32)).to(a.dtype)


@triton.jit
def half_multiply(a: tl.tensor, b: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """f32 holds the product of two 16-bit floats exactly, so either way it is rounded once."""
    return a * b if NATIVE else (a.to(tl.float32) * b.to(tl.float32)).to(a.dtype)


@triton.jit
def _fields(
    words: tl.tensor, SHIFTS: tl.constexpr, BITS: tl.constexpr, FIRST: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    """Every `STEP`th field from `FIRST`, in new last dimensions."""
    if len(SHIFTS) > STEP:
        even = _fields(words, SHIFTS, BITS, FIRST, 2 * STEP)
        return tl.join(even, _fields(words, SHIFTS, BITS, FIRST + STEP, 2 * STEP))
    else:
        return (words >> SHIFTS[FIRST]) & ((1 << BITS) - 1)


@triton.jit
def _pairs(
    words: tl.tensor, SHIFTS: tl.constexpr, BITS: tl.constexpr, FIRST: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    """As `_fields`, with a field at bit 0 and the one after it at bit 16. The other bits may be anything."""
    if len(SHIFTS) > STEP:
        even = _pairs(words, SHIFTS, BITS, FIRST, 2 * STEP)
        return tl.join(even, _pairs(words, SHIFTS, BITS, FIRST + STEP, 2 * STEP))
    elif SHIFTS[FIRST + 1] == SHIFTS[FIRST] + BITS and BITS <= 4:
        both = (words >> SHIFTS[FIRST]).to(tl.int32) & ((1 << 2 * BITS) - 1)
        return both * (1 + (1 << 16 - BITS))
    elif SHIFTS[FIRST + 1] == SHIFTS[FIRST] + 16:
        return (words >> SHIFTS[FIRST]).to(tl.int32)
    else:
        return (words >> SHIFTS[FIRST]).to(tl.int32) & 0xFFFF | (words >> SHIFTS[FIRST + 1]).to(tl.int32) << 16


@triton.jit
def _marked(bits: tl.tensor, MASK: tl.constexpr, MARK: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    """`bits & MASK | MARK`, which the assembler would make two instructions."""
    if NATIVE:
        operands = [bits, tl.cast(MASK, tl.int32), tl.cast(MARK, tl.int32)]
        return tl.inline_asm_elementwise("lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", operands, tl.int32, True, 1)
    else:
        return bits & MASK | MARK


@triton.jit
def _halves(pairs: tl.tensor, NATIVE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The low and the high. After Triton 3.9's own casts, ptxas swaps them before and after their arithmetic."""
    if NATIVE:
        low, high = tl.inline_asm_elementwise(
            "mov.b32 {$0, $1}, $2;", "=h,=h,r", [pairs], (tl.uint16, tl.uint16), True, 1
        )
        return low, high
    else:
        return pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)


@triton.jit
def _in_order(fields: tl.tensor, words: tl.tensor, INNER: tl.constexpr) -> tl.tensor:
    rows: tl.constexpr = words.shape[0]
    count: tl.constexpr = fields.numel // words.numel
    if INNER > 1:
        fields = fields.reshape(rows, words.shape[1] // INNER, INNER, count).permute(0, 1, 3, 2)
    return fields.reshape(rows, count * words.shape[1])

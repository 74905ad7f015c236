"""GEMM operands that are stored as fields of words, with shared scales or as codes into a table."""

import triton
import triton.language as tl

from kdsl.device.language.arithmetic import convert, floor_div

# Both look up the eight 4-bit codes of $4, and leave two 16-bit entries in each of $0 to $3. `prmt` picks four bytes
# from eight, so the entries' low and high bytes are picked apart and then woven. Each input after $4 comes four times.
PICK_SIGNED = tl.constexpr("""{
.reg .b32 at, even, sign, low, high;
and.b32 at, $4, 0x77777777; shl.b32 even, $4, 4;
prmt.b32 low, $5, $9, at; prmt.b32 high, $13, $17, at;
prmt.b32 sign, even, $4, 0x5140; lop3.b32 high, high, sign, 0x80808080, 0x78;
prmt.b32 $0, low, high, 0x5140; prmt.b32 $1, low, high, 0x7362;
shr.b32 at, at, 16;
prmt.b32 low, $5, $9, at; prmt.b32 high, $13, $17, at;
prmt.b32 sign, even, $4, 0x7362; lop3.b32 high, high, sign, 0x80808080, 0x78;
prmt.b32 $2, low, high, 0x5140; prmt.b32 $3, low, high, 0x7362;
}""")
PICK = tl.constexpr("""{
.reg .b32 at, side, other, low, high;
and.b32 at, $4, 0x77777777; shr.b32 side, $4, 1; lop3.b32 side, side, 0x44444444, 0x32103210, 0xEA;
prmt.b32 low, $5, $9, at; prmt.b32 other, $21, $25, at; prmt.b32 low, low, other, side;
prmt.b32 high, $13, $17, at; prmt.b32 other, $29, $33, at; prmt.b32 high, high, other, side;
prmt.b32 $0, low, high, 0x5140; prmt.b32 $1, low, high, 0x7362;
shr.b32 at, at, 16; shr.b32 side, side, 16;
prmt.b32 low, $5, $9, at; prmt.b32 other, $21, $25, at; prmt.b32 low, low, other, side;
prmt.b32 high, $13, $17, at; prmt.b32 other, $29, $33, at; prmt.b32 high, high, other, side;
prmt.b32 $2, low, high, 0x5140; prmt.b32 $3, low, high, 0x7362;
}""")
WEAVE = tl.constexpr("prmt.b32 $0, $2, $3, 0x5410; prmt.b32 $1, $2, $3, 0x7632;")  # the low halves, and the high
_FOR_8_ENTRIES = tl.constexpr("=r,=r,=r,=r,r" + ",r" * 16)
_FOR_16_ENTRIES = tl.constexpr("=r,=r,=r,=r,r" + ",r" * 32)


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
def look_up(pointers: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """From a small table. Triton would load ahead, and so send every element through shared memory."""
    dtype: tl.constexpr = pointers.dtype.element_ty
    if NATIVE and dtype.primitive_bitwidth == 32:
        bits = tl.inline_asm_elementwise("ld.global.b32 $0, [$1];", "=r,l", [pointers], tl.int32, True, 1)
        return bits.to(dtype, bitcast=True)
    elif NATIVE and dtype.primitive_bitwidth == 16:
        bits = tl.inline_asm_elementwise("ld.global.b16 $0, [$1];", "=h,l", [pointers], tl.int16, True, 1)
        return bits.to(dtype, bitcast=True)
    else:
        return tl.load(pointers)


@triton.jit
def table(ENTRIES: tl.constexpr, dtype: tl.constexpr) -> tl.tuple:
    entries = ()
    for at in tl.static_range(len(ENTRIES)):
        entries += (tl.cast(ENTRIES[at], tl.float32).to(dtype),)  # type: ignore[assignment]
    return entries


@triton.jit
def load_table(pointer: tl.tensor, stride: tl.tensor, COUNT: tl.constexpr, dtype: tl.constexpr) -> tl.tuple:
    entries = ()
    for at in tl.static_range(COUNT):
        entries += (convert(tl.load(pointer + at * stride), dtype),)  # type: ignore[assignment]
    return entries


@triton.jit
def decode(
    words: tl.tensor,
    SHIFTS: tl.constexpr,
    BITS: tl.constexpr,
    INNER: tl.constexpr,
    entries: tl.tuple,
    NATIVE: tl.constexpr,
) -> tl.tensor:
    """`entries[unpack(...)]`, for up to 4 bits. With 8 entries, a fourth bit is the sign."""
    dtype: tl.constexpr = entries[0].dtype
    if NATIVE:
        is_reversed: tl.constexpr = len(SHIFTS) == 2 and SHIFTS[0] == SHIFTS[1] + 4
        codes = _bytes(words, (SHIFTS[1], SHIFTS[0]) if is_reversed else SHIFTS, BITS, 0, 2)
        if dtype == tl.float32:
            low = _picked(codes & 0x77 if len(entries) == 8 else codes, entries, 0)
            halves = [low, _picked(codes, entries, 16)]
            first, second = tl.inline_asm_elementwise(WEAVE, "=r,=r,r,r", halves, (tl.uint32, tl.uint32), True, 1)
        else:
            first, second = _halves(_picked(codes, entries, 0), NATIVE)
        bits = tl.join(second, first) if is_reversed else tl.join(first, second)
        return _in_order(bits, words, INNER).to(dtype, bitcast=True)
    else:
        codes = unpack(words, SHIFTS, BITS, INNER)
        bits = _chosen(codes, entries, 0, 1)
        if len(entries) < 1 << BITS:
            bits ^= (codes >> 3).to(tl.uint32) << dtype.primitive_bitwidth - 1
        return bits.to(tl.uint32 if dtype == tl.float32 else tl.uint16).to(dtype, bitcast=True)


@triton.jit
def half_subtract(a: tl.tensor, b: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    return a - b if NATIVE else (a.to(tl.float32) - b.to(tl.float32)).to(a.dtype)


@triton.jit
def half_multiply(a: tl.tensor, b: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """f32 holds the product of two 16-bit floats exactly, so either way it is rounded once."""
    return a * b if NATIVE else (a.to(tl.float32) * b.to(tl.float32)).to(a.dtype)


@triton.jit
def rounding_error(a: tl.tensor, b: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """What `half_multiply` rounds away."""
    rounded = half_multiply(a, b, NATIVE)
    if NATIVE:
        return tl.fma(a, b, rounded * tl.cast(-1, tl.float32).to(a.dtype))
    else:
        return (a.to(tl.float32) * b.to(tl.float32) - rounded.to(tl.float32)).to(a.dtype)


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
def _bytes(
    words: tl.tensor, SHIFTS: tl.constexpr, BITS: tl.constexpr, FIRST: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    """As `_pairs`, with the second field at bit 4 and no other bits."""
    if len(SHIFTS) > STEP:
        even = _bytes(words, SHIFTS, BITS, FIRST, 2 * STEP)
        return tl.join(even, _bytes(words, SHIFTS, BITS, FIRST + STEP, 2 * STEP))
    elif SHIFTS[FIRST + 1] == SHIFTS[FIRST] + 4 and BITS == 4:
        return (words >> SHIFTS[FIRST]).to(tl.uint8)
    else:
        mask: tl.constexpr = (1 << BITS) - 1
        return (words >> SHIFTS[FIRST] & mask | (words >> SHIFTS[FIRST + 1] & mask) << 4).to(tl.uint8)


@triton.jit
def _picked(codes: tl.tensor, entries: tl.tuple, SHIFT: tl.constexpr) -> tl.tensor:
    """16 bits of the entry for each half of each byte, side by side."""
    operands = (codes,)
    for first in tl.static_range(0, len(entries), 8):
        for shift in tl.static_range(SHIFT, SHIFT + 16, 8):
            operands += (_plane(entries, first, shift), _plane(entries, first + 4, shift))  # type: ignore[assignment]
    if len(entries) > 8:
        return tl.inline_asm_elementwise(PICK, _FOR_16_ENTRIES, operands, tl.uint32, True, 4)
    else:
        return tl.inline_asm_elementwise(PICK_SIGNED, _FOR_8_ENTRIES, operands, tl.uint32, True, 4)


@triton.jit
def _plane(entries: tl.tuple, FIRST: tl.constexpr, SHIFT: tl.constexpr) -> tl.tensor:
    """One byte from each of four entries."""
    word = tl.cast(0, tl.uint32)
    for at in tl.static_range(4):
        word |= (_bits_of(entries[(FIRST + at) % len(entries)]) >> SHIFT & 0xFF) << 8 * at
    return word


@triton.jit
def _chosen(codes: tl.tensor, entries: tl.tuple, FIRST: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """The bits of the entry that each code picks, among every `STEP`th from `FIRST`."""
    if len(entries) > STEP:
        even = _chosen(codes, entries, FIRST, 2 * STEP)
        return tl.where(codes & STEP == 0, even, _chosen(codes, entries, FIRST + STEP, 2 * STEP))
    else:
        return _bits_of(entries[FIRST])


@triton.jit
def _bits_of(x: tl.tensor) -> tl.tensor:
    return x.to(tl.uint32 if x.dtype == tl.float32 else tl.uint16, bitcast=True).to(tl.uint32)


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

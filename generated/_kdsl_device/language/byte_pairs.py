"""A dot's right operand of 8 bits, whose terms are rows in memory. `ldmatrix` transposes only elements of 16 bits.

So its columns are loaded in pairs, and the even ones and the odd ones each get a dot.
"""

import triton
import triton.language as tl

_UNWEAVE = tl.constexpr("prmt.b32 $0, $2, $3, 0x6420; prmt.b32 $1, $2, $3, 0x7531;")


@triton.jit
def load_even_and_odd(
    rows: tl.tensor, mask: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr, EVEN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """`rows` point to the first of `length` bytes, which is a multiple of 16."""
    pair = tl.arange(0, BLOCK // 2)[None, :]
    pairs = tl.load(rows.to(tl.pointer_type(tl.uint16)) + pair, mask & ((pair < length // 16 * 8) | EVEN), other=0)
    even, odd = tl.inline_asm_elementwise(_UNWEAVE, "=r,=r,r,r", [pairs], (tl.uint8, tl.uint8), is_pure=True, pack=4)
    return even.to(rows.dtype.element_ty, bitcast=True), odd.to(rows.dtype.element_ty, bitcast=True)


@triton.jit
def even_and_odd(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    even, odd = tile.reshape(tile.shape[0], tile.shape[1] // 2, 2).split()
    return even, odd

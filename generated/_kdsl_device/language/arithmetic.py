"""Types, casts and operators with the spec's meaning."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.constexpr_function
def lowest(dtype: tl.dtype) -> float:
    return float("-inf") if dtype.is_floating() else int(dtype.get_int_min_value())


@triton.constexpr_function
def highest(dtype: tl.dtype) -> float:
    return float("inf") if dtype.is_floating() else int(dtype.get_int_max_value())


@triton.constexpr_function
def widest(*dtypes: tl.dtype) -> tl.dtype:
    """The type of arithmetic on values loaded as these."""
    if any(dtype.is_floating() for dtype in dtypes):
        return tl.float32
    return tl.int64 if tl.int64 in dtypes or tl.uint32 in dtypes else tl.int32


@triton.jit
def widen(x: tl.tensor, INT: tl.constexpr) -> tl.tensor:
    return x.to(widest(x.dtype, INT))


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounds to nearest even, and NaN to the integer 0. A float saturates an integer, and an integer one of 8 bits."""
    if dtype == tl.int1:
        return x != 0
    elif dtype.is_floating():
        return x.to(tl.float32).to(dtype)
    elif x.dtype.is_floating() and dtype.primitive_bitwidth > 16:  # f32 does not hold the greatest integer
        x = tl.maximum(tl.where(x == x, libdevice.nearbyint(x), 0.0), lowest(dtype) * 1.0)
        return tl.where(x < highest(dtype) + 1.0, x.to(dtype), tl.full((), highest(dtype), dtype))
    else:
        saturates: tl.constexpr = x.dtype.is_floating() or (dtype.primitive_bitwidth == 8 and x.dtype != tl.int1)
        if x.dtype.is_floating():
            x = tl.where(x == x, libdevice.nearbyint(x), 0.0)
        if saturates:
            x = tl.minimum(tl.maximum(x, lowest(dtype)), highest(dtype))
        return x.to(dtype)


@triton.jit
def convert(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """`narrow` for a value as it was loaded."""
    if x.dtype == dtype or (x.dtype.is_fp8() and dtype.is_standard_floating()):
        return _exactly(x, dtype)
    else:
        return narrow(x.to(widest(x.dtype)), dtype)


@triton.jit
def _exactly(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """In a type that holds it. Hopper takes fp8 to bf16 four times as fast by way of f32."""
    return x.to(tl.float32).to(dtype) if x.dtype.is_fp8() and dtype.is_bf16() else x.to(dtype)


@triton.jit
def fast_tanh(x: tl.tensor, IN_HARDWARE: tl.constexpr) -> tl.tensor:
    if IN_HARDWARE:
        return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
    else:
        return libdevice.tanh(x)


@triton.jit
def fast_sigmoid(x: tl.tensor) -> tl.tensor:
    """In five instructions, where a division takes a dozen."""
    root = tl.rsqrt(1.0 + tl.exp2(x * -LOG2_E))
    return root * root


@triton.jit
def divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Multiplies by the reciprocal, then corrects by the remainder. Where lanes share `b`, that beats `div_rn`."""
    scale = tl.where(tl.abs(b) < 2.0**-100, 2.0**64, 1.0)  # or the reciprocal could overflow
    a, b = a * scale, b * scale
    reciprocal = 1.0 / b
    quotient = a * reciprocal
    corrected = tl.fma(tl.fma(-b, quotient, a), reciprocal, quotient)
    return tl.where(tl.abs(corrected) < float("inf"), corrected, quotient)


@triton.jit
def nonzero(divisor: tl.tensor) -> tl.tensor:
    """Once it has seen a division by an integer, the compiler drops any test of that integer for 0."""
    return tl.where(divisor == 0, 1, divisor)


@triton.jit
def floor_div(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Rounds down, where Triton's `//` rounds towards zero."""
    if (a + b).dtype.is_floating():
        return tl.floor(tl.div_rn(tl.cast(a, tl.float32) - floor_mod(a, b), tl.cast(b, tl.float32)) + 0.5)
    else:
        remainder = a % nonzero(b)
        return a // nonzero(b) - ((remainder != 0) & ((remainder ^ b) < 0)).to(remainder.dtype)


@triton.jit
def floor_mod(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Takes the sign of the divisor, where Triton's `%` takes that of the dividend."""
    floating: tl.constexpr = (a + b).dtype.is_floating()
    remainder = libdevice.fmod(tl.cast(a, tl.float32), tl.cast(b, tl.float32)) if floating else a % nonzero(b)
    return tl.where((remainder != 0) & ((remainder < 0) != (b < 0)), remainder + b, remainder)


@triton.jit
def ceil_div(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return floor_div(a, b) + (a % nonzero(b) != 0).to(tl.int32)  # negating `a` could wrap


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)

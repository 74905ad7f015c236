"""Types, casts and operators with the spec's meaning."""

import triton
import triton.language as tl


@triton.jit
def _exactly(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """In a type that holds it. Hopper takes fp8 to bf16 four times as fast by way of f32."""
    return x.to(tl.float32).to(dtype) if x.dtype.is_fp8() and dtype.is_bf16() else x.to(dtype)

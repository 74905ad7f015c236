"""The operands of dots, and what keeps NaN and infinity out of them."""

import triton
import triton.language as tl


@triton.jit
def wait_for_dot(total: tl.tensor, WAIT: tl.constexpr) -> tl.tensor:
    """With `WAIT`, the dot that gives `total` does not run on into the loop's next step."""
    if WAIT and total.shape[0] >= 64:  # it changes nothing, but any use of the sum makes the dot finish first
        total = tl.inline_asm_elementwise("// $0", "=r,0", [total], total.dtype, is_pure=True, pack=1)
    return total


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

"""`uniform`, as docs/language.md defines it. Its bits must never change."""

import triton
import triton.language as tl

_UNUSED_COUNTER = tl.constexpr(2**31)
_EXCESS_FACTOR = tl.constexpr(0x9E3779B97F4A7C15 - 2**64)


@triton.jit
def uniform(seed: tl.tensor, last: tl.tensor, others: tl.tuple) -> tl.tensor:
    """One Philox call for each element. `others` are the arguments between those two, the latest first."""
    first, second, third, fourth = _philox(seed, (last >> 2,) + others)  # noqa: RUF005
    is_even = (last & 1) == 0
    word = tl.where((last & 2) == 0, tl.where(is_even, first, second), tl.where(is_even, third, fourth))
    return _unit_interval(word)


@triton.jit
def uniform4x(seed: tl.tensor, last: tl.tensor, others: tl.tuple, AXIS: tl.constexpr) -> tl.tensor:
    """One call for each four lanes along an axis. In them `last` counts up from a multiple of 4, and the rest stay."""
    if AXIS is None or last.shape[AXIS] < 4:
        return uniform(seed, last, others)
    else:
        counter = (_every_fourth(last, AXIS) >> 2,)
        for at in tl.static_range(len(others)):
            counter += (_every_fourth(others[at], AXIS),)
        first, second, third, fourth = _philox(_every_fourth(seed, AXIS), counter)
        # Words are paired in 64 bits. A join of two joins would go through shared memory.
        high, low = _halves(_interleaved(_paired(first, second), _paired(third, fourth), AXIS))
        return _unit_interval(_interleaved(low, high, AXIS))


@triton.jit
def _philox(seed: tl.tensor, counter: tl.tuple) -> tl.tuple:
    """Philox4x32-10, with half the multiplications of `tl.philox`. A counter's excess over an i32 joins the key."""
    excess, words = tl.cast(0, tl.int64), ()
    for at in tl.static_range(len(counter)):
        if counter[at].dtype.primitive_bitwidth > 32:
            excess += (counter[at] + 2**31) >> 32
        excess *= _EXCESS_FACTOR
        words += (counter[at].to(tl.uint32),)
    for _ in tl.static_range(len(counter), 4):
        words += (tl.cast(_UNUSED_COUNTER, tl.uint32),)
    a, b, c, d = words
    key_high, key_low = _halves(seed.to(tl.int64) + excess)
    for _ in tl.static_range(10):
        a_high, a_low = _halves(a.to(tl.uint64) * 0xD2511F53)
        c_high, c_low = _halves(c.to(tl.uint64) * 0xCD9E8D57)
        a, b, c, d = c_high ^ b ^ key_low, c_low, a_high ^ d ^ key_high, a_low
        key_low, key_high = key_low + 0x9E3779B9, key_high + 0xBB67AE85
    return a, b, c, d


@triton.jit
def _halves(bits: tl.tensor) -> tl.tuple:
    return (bits >> 32).to(tl.uint32), bits.to(tl.uint32)


@triton.jit
def _unit_interval(word: tl.tensor) -> tl.tensor:
    """`((word >> 9) + 0.5) / 2**23`, exactly, and without a conversion, which is slow."""
    return ((word >> 9) | 0x3F800000).to(tl.float32, bitcast=True) - (1.0 - 2.0**-24)


@triton.jit
def _paired(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return low.to(tl.uint64) | (high.to(tl.uint64) << 32)


@triton.jit
def _interleaved(even: tl.tensor, odd: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    both = tl.join(tl.reshape(even, _around(even.shape, AXIS)), tl.reshape(odd, _around(odd.shape, AXIS)))
    return tl.reshape(tl.permute(both, 0, 2, 1), _scaled(even.shape, AXIS, 2))


@triton.jit
def _every_fourth(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    if len(x.shape) == 0 or x.shape[AXIS] == 1:
        return x
    else:
        SHAPE: tl.constexpr = _around(x.shape, AXIS)
        pairs = tl.permute(tl.reshape(x, SHAPE[0] // 4, 2, 2, SHAPE[1]), 0, 3, 1, 2)
        return tl.reshape(tl.split(tl.split(pairs)[0])[0], _scaled(x.shape, AXIS, 0.25))


@triton.constexpr_function
def _scaled(shape: tuple[int, ...], axis: int, factor: float) -> list[int]:
    return [int(int(extent) * factor) if at == axis else int(extent) for at, extent in enumerate(shape)]


@triton.constexpr_function
def _around(shape: tuple[int, ...], axis: int) -> list[int]:
    """The dimensions up to the axis as one, and those after it as another."""
    extents = [1, 1]
    for at, extent in enumerate(shape):
        extents[at > axis] *= int(extent)
    return extents

"""`uniform`, as docs/language.md defines it. Its bits must never change."""

# Triton builds a tuple by adding to it.
# mypy: disable-error-code="assignment, misc"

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
    if last.shape[AXIS] < 4:
        return uniform(seed, last, others)
    else:
        counter = (_every_fourth(last, AXIS) >> 2,)
        for at in tl.static_range(len(others)):
            counter += (_every_fourth(others[at], AXIS),)
        first, second, third, fourth = _philox(_every_fourth(seed, AXIS), counter)
        words = tl.join(tl.join(first, third), tl.join(second, fourth))
        words = tl.permute(words, _pairs_after(AXIS, len(first.shape)))
        return _unit_interval(tl.reshape(words, _scaled(first.shape, AXIS, 4)))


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
def _every_fourth(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    if len(x.shape) == 0 or x.shape[AXIS] == 1:
        return x
    else:
        pairs = tl.permute(tl.reshape(x, _in_pairs(x.shape, AXIS)), _pairs_last(AXIS, len(x.shape)))
        return tl.split(tl.split(pairs)[0])[0]


@triton.constexpr_function
def _scaled(shape: tuple[int, ...], axis: int, factor: int) -> list[int]:
    return [int(extent) * factor if at == axis else int(extent) for at, extent in enumerate(shape)]


@triton.constexpr_function
def _in_pairs(shape: tuple[int, ...], axis: int) -> list[int]:
    """With each four along the axis as two pairs."""
    extents = [int(extent) for extent in shape]
    return [*extents[:axis], extents[axis] // 4, 2, 2, *extents[axis + 1 :]]


@triton.constexpr_function
def _pairs_last(axis: int, rank: int) -> list[int]:
    return [*range(axis + 1), *range(axis + 3, rank + 2), axis + 1, axis + 2]


@triton.constexpr_function
def _pairs_after(axis: int, rank: int) -> list[int]:
    return [*range(axis + 1), rank, rank + 1, *range(axis + 1, rank)]

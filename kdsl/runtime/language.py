"""What generated kernels need beyond `triton.language`, mostly where its meaning is not the spec's."""

import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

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
    return tl.int64 if tl.int64 in dtypes else tl.int32


@triton.jit
def follow_previous_launch(OVERLAP: tl.constexpr) -> None:
    """An overlapped launch starts while the one before it still runs, and touches no memory until that has ended."""
    if OVERLAP != "none":
        gdc_wait()
    if OVERLAP == "early" or OVERLAP == "prefetch":
        gdc_launch_dependents()


@triton.jit
def prefetch(pointers: tl.tensor, mask: tl.tensor) -> None:
    """Into L2. Safe before the previous launch has ended, since what that writes goes through L2 as well."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; } // $0",
        "=r,l,r",
        [pointers, tl.cast(mask, tl.int32)],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def unfold(index: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """The offset of an index into leading dimensions. A tuple lists those that one stride cannot stand for."""
    if isinstance(stride, tl.tuple):
        offset = index * 0
        for level in tl.static_range(len(stride) // 2, 0, -1):
            offset += index % stride[2 * level - 1] * stride[2 * level]
            index = index // stride[2 * level - 1]
        return offset + index * stride[0]
    else:
        return index * stride


@triton.jit
def widen(x: tl.tensor, INT: tl.constexpr) -> tl.tensor:
    return x.to(widest(x.dtype, INT))


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounds to nearest even, saturating for 8-bit integers. NaN becomes the integer 0."""
    if dtype == tl.int1:
        return x != 0
    elif dtype.is_floating():
        return x.to(tl.float32).to(dtype)
    else:
        if x.dtype.is_floating():
            x = tl.where(x == x, libdevice.rint(x), 0.0)
        if dtype.primitive_bitwidth == 8 and x.dtype != tl.int1:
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
def _exactly(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """In a type that holds it. Hopper takes fp8 to bf16 four times as fast by way of f32."""
    return x.to(tl.float32).to(dtype) if x.dtype.is_fp8() and dtype.is_bf16() else x.to(dtype)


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
def weigh_scaled(
    weights: tl.tensor,
    scales: tl.tensor,
    values: tl.tensor,
    total: tl.tensor,
    PRECISION: tl.constexpr,
    MAY_ROUND: tl.constexpr,
) -> tl.tensor:
    """For values with a scale each. The scaled weights may be of any size, so f16 cannot hold them."""
    weights = tl.where(weights == 0, 0.0, weights * scales)
    if MAY_ROUND and (values.dtype.is_fp8() or values.dtype.is_bf16()):
        return dot(weights.to(tl.bfloat16), values, total, PRECISION)
    else:
        return _weigh_exactly(weights, values, total, PRECISION)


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


@triton.jit
def fast_tanh(x: tl.tensor, IN_HARDWARE: tl.constexpr) -> tl.tensor:
    if IN_HARDWARE:
        return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
    else:
        return libdevice.tanh(x)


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
    return -floor_div(-a, b)


@triton.jit
def power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    if (base + exponent).dtype.is_floating():
        return libdevice.pow(base.to(tl.float32), exponent.to(tl.float32))
    else:
        result = (base + exponent) * 0 + 1
        square = base.to(result.dtype)
        for bit in tl.static_range(6):  # a larger exponent overflows, unless the base is 0, 1 or -1
            result = tl.where((exponent >> bit) & 1 == 1, result * square, result)
            square *= square
        return tl.where(exponent >> 6 == 0, result, result * square)


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def sum(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    return tl.sum(x, axis, keep_dims=True)


@triton.jit
def as_scalar_if_one(x: tl.tensor) -> tl.tensor:
    """A tile of one element still has a layout, which Triton would force on every tile that it meets."""
    if x.numel == 1:
        return tl.broadcast_to(tl.sum(x), x.shape)
    else:
        return x


@triton.jit
def add_both(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return a + c, b + d


@triton.jit
def sum_both(a: tl.tensor, b: tl.tensor, axis: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Two sums for the barriers of one."""
    a, b = tl.broadcast(a, b)
    a, b = tl.reduce((a, b), axis, add_both, keep_dims=True)
    return a, b


@triton.jit
def max(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """Propagates NaN, which `tl.max` ignores."""
    return tl.reduce(x, axis, maximum, keep_dims=True)


@triton.jit
def min(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    return tl.reduce(x, axis, minimum, keep_dims=True)


@triton.jit
def finite_or_zero(x: tl.tensor) -> tl.tensor:
    """What to subtract before an exponential, so that an infinite maximum never gives inf - inf."""
    return tl.where(tl.abs(x) < float("inf"), x, 0.0)


@triton.jit
def softmax_step(peak: tl.tensor, tile_peak: tl.tensor, score: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The new running maximum, the factor that brings earlier sums in line with it, and this tile's weights."""
    new_peak = maximum(peak, tile_peak)
    shift = finite_or_zero(new_peak)
    drop = tl.minimum(peak - shift, 0.0)  # or an infinite peak would turn a sum of 0 into NaN
    return new_peak, tl.exp2(drop * LOG2_E), tl.exp2((score - shift) * LOG2_E)


@triton.jit
def size_of_scale(scale: tl.tensor) -> tl.tensor:
    return tl.where(scale == 0, 1.0, tl.abs(scale))


@triton.jit
def sign_and_rate(scale: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """`exp(scale * x)` is `exp2(sign * x * rate)`, with a rate above 0, which so leaves the maximum where it is."""
    sign = tl.where(scale == 0, 0.0, tl.where(scale < 0, -1.0, 1.0))
    return sign, size_of_scale(scale) * LOG2_E


@triton.jit
def softmax_tile(peak: tl.tensor, score: tl.tensor, rate: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`softmax_step` along the rows of `score * rate`, in base 2, with one multiply-add for each element."""
    new_peak = maximum(peak, tl.reduce(score, 1, maximum))
    shift = finite_or_zero(new_peak)
    rescale = tl.exp2(tl.minimum(peak - shift, 0.0) * rate)
    # Rounding a huge peak times the rate could alone overflow the exponential. Times a power of two, it is exact.
    power_of_two = (tl.cast(rate, tl.float32).to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    rates = tl.where(tl.abs(shift * rate) < 2.0**24, rate, power_of_two)
    return new_peak, rescale, tl.exp2(score * rates[:, None] - (shift * rates)[:, None])


@triton.jit
def keep_best(
    best: tl.tensor, first: tl.tensor, x: tl.tensor, at: tl.tensor, mask: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Each lane's greatest value so far and where it first came. NaN counts as greatest."""
    better = mask & ((first == highest(first.dtype)) | (x > best) | ((x != x) & (best == best)))
    return tl.where(better, x, best), tl.where(better, at.to(first.dtype), first)


@triton.jit
def first_best(best: tl.tensor, first: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    greatest = (best == max(best, axis)) | (best != best)
    return min(tl.where(greatest, first, highest(first.dtype)), axis)


@triton.jit
def find_segment(
    offsets: tl.tensor, stride: tl.tensor, count: tl.tensor, tile: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Which of `count` segments owns a tile, and the tile's number in it. Each step of the offsets is `ROWS` rows.

    Segment `b` owns the tiles from `offsets[b] * ROWS // BLOCK + b` on, of which the last may be empty.
    """
    low, first = tile * 0, tile * 0
    high = low + count
    while high - low > 1:
        middle = (low + high) // 2
        start = tl.load(offsets + middle * stride).to(tile.dtype) * ROWS // BLOCK + middle
        high = tl.where(start <= tile, high, middle)
        low, first = tl.where(start <= tile, middle, low), tl.where(start <= tile, start, first)
    return low, tile - first


@triton.jit
def deal(work: tl.tensor, tiles: tl.tensor, batch: tl.tensor, group: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A piece of work's tile and batch element. Each `group` of elements runs side by side, from the last tile down."""
    group = tl.minimum(group, batch)
    first = work // (group * tiles) * group
    within, width = work - first * tiles, tl.minimum(group, batch - first)
    return tiles - 1 - within // width, first + within % width


@triton.jit
def clipped_rows(
    view: tl.tensor_descriptor,
    offset: tl.tensor,
    stride: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    feature: tl.constexpr,
) -> tl.tuple:
    """Where a sliding view has the rows from `start`, with zeros from `end` on. Row 0 is `offset` elements in."""
    ROWS: tl.constexpr = view.block_shape[2]
    count = tl.minimum(tl.maximum(end - start, 0), ROWS)
    top = offset + tl.cast(start + count - ROWS, tl.int64) * stride
    steps = top >> (4 if view.dtype.primitive_bitwidth == 8 else 3 if view.dtype.primitive_bitwidth == 16 else 2)
    return (
        tl.cast(2**30, tl.int32),
        (steps + 2**30).to(tl.int32),
        (ROWS - count).to(tl.int32),
        tl.cast(feature, tl.int32),
    )


@triton.jit
def following(value: tl.tensor, source: tl.tensor, number: tl.tensor) -> tl.tensor:
    """`value`, for free. Triton gives two dots one layout only if it sees one feed the other, which an `if` hides."""
    return tl.where(number | 1 != 0, value, source)


@triton.jit
def least(x: tl.tensor) -> tl.tensor:
    return tl.min(tl.min(x, 1), 0)


@triton.jit
def greatest(x: tl.tensor) -> tl.tensor:
    return tl.max(tl.max(x, 1), 0)


@triton.jit
def any_row(seen: tl.tensor) -> tl.tensor:
    """Whether each column is seen, with the columns down."""
    return (tl.max(seen.to(tl.int32), 0) != 0)[:, None]


@triton.jit
def any_nan(tile: tl.tensor) -> tl.tensor:
    return greatest((tile != tile).to(tl.int32)) != 0


@triton.jit
def scan_columns(found: tl.tuple, column: tl.tensor, may_be_seen: tl.tensor, is_seen: tl.tensor) -> tl.tuple:
    """Takes more columns into (the first that may be seen, one past the last, how many every row surely sees)."""
    first, end, count = found
    return (
        tl.minimum(first, least(tl.where(may_be_seen, column, first))),
        tl.maximum(end, greatest(tl.where(may_be_seen, column + 1, end))),
        count + tl.sum(tl.sum(is_seen.to(count.dtype), 1), 0),
    )


@triton.jit
def some_and_every(some: tl.tensor, every: tl.tensor, holds: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Takes more rows into whether a condition has held in some row of each column, and in every one."""
    count = tl.sum(holds.to(tl.int32), 0)[None, :]
    return some | (count > 0), every & (count == holds.shape[0])


@triton.jit
def as_bits(flags: tl.tensor) -> tl.tensor:
    """A row of up to 64, the first lowest."""
    return tl.sum(flags.to(tl.uint64) << tl.arange(0, flags.shape[1]).to(tl.uint64)[None, :])


@triton.jit
def take_lowest(bits: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where the lowest bit is, and the others. As a float, it has its place for an exponent."""
    others = bits & (bits - 1)
    return ((bits ^ others).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127, others


@triton.jit
def narrowed(lo: tl.tensor, hi: tl.tensor, found: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    lo = tl.maximum(lo, found[0])
    return lo, tl.maximum(tl.minimum(hi, found[1]), lo)


@triton.jit
def loop_start(lo: tl.tensor, live: tl.tensor, INT: tl.constexpr) -> tl.tensor:
    """The least lower bound of the live lanes."""
    candidates = tl.where(live, tl.cast(lo, INT), highest(INT) // 2)
    return tl.min(candidates) if len(candidates.shape) else candidates


@triton.jit
def loop_end(start: tl.tensor, hi: tl.tensor, live: tl.tensor, INT: tl.constexpr) -> tl.tensor:
    """The greatest upper bound of the live lanes. With none, the loop is empty."""
    candidates = tl.cast(tl.where(live, tl.maximum(hi, start), start), INT)
    return tl.max(candidates) if len(candidates.shape) else candidates

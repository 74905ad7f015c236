"""How attention finds its rows, narrows its keys, takes in a tile of scores, and flags the tiles to do again."""

import triton
import triton.language as tl

from kdsl.device.language.arithmetic import LOG2_E, maximum
from kdsl.device.language.memory import any, clamp_offset
from kdsl.device.language.reducers import finite_or_zero

# Flags are never cleared beforehand. Memory that happens to hold this number costs a second pass, and nothing else.
_FLAG = tl.constexpr(0x7FC5A3E1)


@triton.jit
def multiples_of(FACTOR: tl.constexpr, numbers: tl.tuple) -> tl.tuple:
    """Numbers that are such multiples already, in a form that shows it. `tl.multiple_of` ignores an argument."""
    return [each // FACTOR * FACTOR for each in numbers]


@triton.jit
def size_of_scale(scale: tl.tensor) -> tl.tensor:
    """1 for a scale that is 0, infinite or NaN. That goes into the sign, which only the scores that are seen meet."""
    size = tl.abs(scale)
    return tl.where((size > 0) & (size < float("inf")), size, 1.0)


@triton.jit
def sign_and_rate(scale: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """`exp(scale * x)` is `exp2(sign * x * rate)`, with a rate above 0, which so leaves the maximum where it is."""
    size = size_of_scale(scale)
    return tl.where(scale == size, 1.0, tl.where(scale == -size, -1.0, scale)), size * LOG2_E


@triton.jit
def online_softmax_rows(
    row_max: tl.tensor, score: tl.tensor, rate: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`online_softmax` along the rows of `score * rate`, in base 2."""
    new_max = maximum(row_max, tl.reduce(score, 1, maximum))
    return new_max, softmax_rescale(row_max, new_max, rate), softmax_weights(score, new_max, rate)


@triton.jit
def softmax_rescale(old_max: tl.tensor, new_max: tl.tensor, rate: tl.tensor) -> tl.tensor:
    return tl.exp2(tl.minimum(old_max - finite_or_zero(new_max), 0.0) * rate)


@triton.jit
def softmax_weights(score: tl.tensor, row_max: tl.tensor, rate: tl.tensor) -> tl.tensor:
    """`exp2((score - row_max) * rate)`, with one multiply-add for each element."""
    shift = finite_or_zero(row_max)
    # Rounding a huge maximum times the rate could alone overflow the exponential. Times a power of two, it is exact.
    power_of_two = (tl.cast(rate, tl.float32).to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    rates = tl.where(tl.abs(shift * rate) < 2.0**24, rate, power_of_two)
    return tl.exp2(score * rates[:, None] - (shift * rates)[:, None])


@triton.jit
def find_segment(
    offsets: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    total: tl.tensor,
    tile: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    BY_TOKEN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Which of `count` segments owns a tile, and the tile's number in it. Each step of the offsets is `ROWS` rows.

    Segment `b` owns the tiles from `offsets[b] * ROWS // BLOCK + b` on, of which the last may be empty.
    `BY_TOKEN`, it has one for each step instead.
    """
    low, first = tile * 0, tile * 0
    high = low + count
    if BY_TOKEN:  # most often each segment has one, which spares the search its loads in turn
        own, after = tl.load(offsets + tile * stride), tl.load(offsets + (tile + 1) * stride)
        is_found = (own == tile) & (after > tile)
        low, first = tl.where(is_found, tile, low), tl.where(is_found, tile, first)
        high = tl.where(is_found, tile, high)
    while high - low > 1:
        middle = (low + high) // 2
        start = clamp_offset(tl.load(offsets + middle * stride), total).to(tile.dtype)
        if not BY_TOKEN:
            start = start * ROWS // BLOCK + middle
        high = tl.where(start <= tile, high, middle)
        low, first = tl.where(start <= tile, middle, low), tl.where(start <= tile, start, first)
    return low, tile - first


@triton.jit
def longest_first(work: tl.tensor, tiles: tl.tensor, batch: tl.tensor, group: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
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
def tma_load_rows(
    view: tl.tensor_descriptor,
    offset: tl.tensor,
    stride: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    feature: tl.constexpr,
) -> tl.tensor:
    tile = view.load(clipped_rows(view, offset, stride, start, end, feature))
    return tile.reshape(tile.shape[2], tile.shape[3])


@triton.jit
def repeat_words(words: tl.tensor, LENGTH: tl.constexpr) -> tl.tensor:
    """Repeats each column until there are `LENGTH`. Unlike a broadcast, a join leaves a word in its own thread."""
    for _ in tl.static_range(10):
        if words.shape[1] < LENGTH:
            words = tl.interleave(words, words)
    return words


@triton.jit
def depend_on(value: tl.tensor, source: tl.tensor, number: tl.tensor) -> tl.tensor:
    """`value`, for free. Triton gives two dots one layout only if it sees one feed the other, which an `if` hides."""
    return tl.where(number | 1 != 0, value, source)


@triton.jit
def rows_with_nan(sums: tl.tensor, row_max: tl.tensor = 0.0) -> tl.tensor:
    """Those with a NaN or both infinities, unless their maximum score is NaN, which no second pass could change."""
    total = tl.sum(sums, 1)  # a third of the instructions that testing each takes
    return (total != total) & (row_max == row_max)


@triton.jit
def end_of_run(row: tl.tensor, end: tl.tensor, RUN: tl.tensor) -> tl.tensor:
    """Each `RUN` rows in turn share a mask."""
    return tl.minimum((row // RUN + 1) * RUN, end).to(row.dtype)


@triton.jit
def has_leak(has_nan: tl.tensor, start: tl.tensor, end: tl.tensor, RUN: tl.tensor) -> tl.tensor:
    """Whether these rows have a NaN and several masks."""
    leaks = end < end
    if end_of_run(start, end, RUN) < end:
        leaks = any(has_nan.to(tl.int32)[:, None])
    return leaks


@triton.jit
def set_flag(place: tl.tensor, rows: tl.tensor) -> None:
    """If any of the rows is true."""
    tl.store(tl.broadcast_to(place, rows.shape), _FLAG, rows)


@triton.jit
def any_flagged(flags: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Among those that are this program's, in a grid-stride loop."""
    is_flagged, step = tl.zeros((128,), tl.int1), tl.num_programs(0)
    for first in range(tl.program_id(0), count, 128 * step):
        at = first + tl.arange(0, 128) * step
        is_flagged |= tl.load(flags + at, at < count, other=0) == _FLAG
    return any(is_flagged)


@triton.jit
def take_flag(place: tl.tensor) -> tl.tensor:
    is_flagged = tl.load(place) == _FLAG
    tl.debug_barrier()
    tl.store(place, 0, is_flagged)
    return is_flagged


@triton.jit
def extend_span(
    first: tl.tensor, end: tl.tensor, count: tl.tensor, column: tl.tensor, may_be_seen: tl.tensor, is_seen: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Takes later columns into the first that may be seen, one past the last, and how many every row surely sees.

    Those are scalars, or tiles with a result for each lane.
    """
    firsts, ends = tl.where(may_be_seen, tl.minimum(first, column), first), tl.where(may_be_seen, column + 1, end)
    if len(count.shape):
        return firsts, ends, count + is_seen.to(count.dtype)
    else:
        count += tl.sum(tl.sum(is_seen.to(count.dtype), 1), 0)
        return tl.min(tl.min(firsts, 1), 0), tl.max(tl.max(ends, 1), 0), count


@triton.jit
def some_and_every(some: tl.tensor, every: tl.tensor, holds: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Takes more rows into whether a condition has held in some row of each column, and in every one."""
    count = tl.sum(holds.to(tl.int32), 0)[None, :]
    return some | (count > 0), every & (count == holds.shape[0])


@triton.jit
def as_bits(flags: tl.tensor, places: tl.tensor) -> tl.tensor:
    """A row of up to 64."""
    return tl.sum(tl.sum(flags.to(tl.uint64) << places.to(tl.uint64), 1), 0)


@triton.jit
def take_lowest(bits: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where the lowest bit is, and the others. As a float, it has its place for an exponent."""
    others = bits & (bits - 1)
    return ((bits ^ others).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127, others

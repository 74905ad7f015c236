"""How a stream finds its rows, narrows its columns and takes in a tile of scores."""

import triton
import triton.language as tl

from ..._kdsl_device.language.arithmetic import LOG2_E, maximum
from ..._kdsl_device.language.memory import any_lane, clamp_offset
from ..._kdsl_device.language.reducers import finite_or_zero

# Marks are never cleared beforehand. Memory that happens to hold this number costs a second pass, and nothing else.
_MARK = tl.constexpr(0x7FC5A3E1)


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
def find_segment(
    offsets: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    tile: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    total: tl.tensor = 2**31 - 1,
    BY_TOKEN: tl.constexpr = False,
) -> tuple[tl.tensor, tl.tensor]:
    """Which of `count` segments owns a tile, and the tile's number in it. Each step of the offsets is `ROWS` rows.

    Segment `b` owns the tiles from `offsets[b] * ROWS // BLOCK + b` on, of which the last may be empty.
    `BY_TOKEN`, it has one for each step instead.
    """
    low, first = tile * 0, tile * 0
    high = low + count
    while high - low > 1:
        middle = (low + high) // 2
        start = clamp_offset(tl.load(offsets + middle * stride), total).to(tile.dtype)
        if not BY_TOKEN:
            start = start * ROWS // BLOCK + middle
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
def rows_with_nan(sums: tl.tensor, peak: tl.tensor = 0.0) -> tl.tensor:
    """Those with a NaN or both infinities, unless their maximum score is NaN, which no second pass could change."""
    total = tl.sum(sums, 1)  # a third of the instructions that testing each takes
    return (total != total) & (peak == peak)


@triton.jit
def any_of_rows(flags: tl.tensor) -> tl.tensor:
    """By way of two dimensions: for sm100, Triton 3.6 cannot reduce what one reduction leaves of a dot's result."""
    return tl.max(flags.to(tl.int32)[:, None]) != 0


@triton.jit
def end_of_run(row: tl.tensor, end: tl.tensor, RUN: tl.tensor) -> tl.tensor:
    """Each `RUN` rows in turn share a mask."""
    return tl.minimum((row // RUN + 1) * RUN, end).to(row.dtype)


@triton.jit
def has_leak(has_nan: tl.tensor, start: tl.tensor, end: tl.tensor, RUN: tl.tensor) -> tl.tensor:
    """Whether these rows have a NaN and several masks."""
    leaks = end < end
    if end_of_run(start, end, RUN) < end:
        leaks = any_of_rows(has_nan)
    return leaks


@triton.jit
def mark(place: tl.tensor, rows: tl.tensor) -> None:
    """If any of the rows is true."""
    tl.store(tl.broadcast_to(place, rows.shape), _MARK, rows)


@triton.jit
def any_marked(marks: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Among those that are this program's, when they are dealt out in turn."""
    is_marked, step = tl.zeros((128,), tl.int1), tl.num_programs(0)
    for first in range(tl.program_id(0), count, 128 * step):
        at = first + tl.arange(0, 128) * step
        is_marked |= tl.load(marks + at, at < count, other=0) == _MARK
    return any_lane(is_marked)


@triton.jit
def take_mark(place: tl.tensor) -> tl.tensor:
    is_marked = tl.load(place) == _MARK
    tl.debug_barrier()
    tl.store(place, 0, is_marked)
    return is_marked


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
def start_lanes(found: tl.tuple, BLOCK: tl.constexpr) -> tl.tuple:
    """For `scan_lanes`, which is quicker than `scan_columns` where there are registers for three tiles."""
    zeros = tl.zeros((1, BLOCK), found[2].dtype)
    return zeros + found[0], zeros + found[1], zeros + found[2]


@triton.jit
def scan_lanes(found: tl.tuple, column: tl.tensor, may_be_seen: tl.tensor, is_seen: tl.tensor) -> tl.tuple:
    """`scan_columns` for each lane by itself. Its columns must rise."""
    first, end, count = found
    first = tl.where(may_be_seen, tl.minimum(first, column), first)
    return first, tl.where(may_be_seen, column + 1, end), count + is_seen.to(count.dtype)


@triton.jit
def finish_lanes(found: tl.tuple) -> tl.tuple:
    return tl.min(found[0]), tl.max(found[1]), tl.sum(found[2])


@triton.jit
def narrowed(lo: tl.tensor, hi: tl.tensor, found: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    lo = tl.minimum(tl.maximum(lo, found[0]), hi)  # the minimum shows the compiler when there is one step at most
    return lo, tl.maximum(tl.minimum(hi, found[1]), lo)

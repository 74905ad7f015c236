"""Selection and sorting. All of it works on integer keys, where the lowest integer stands for no point."""

import triton
import triton.language as tl

from ..._kdsl_device.language.arithmetic import highest, lowest
from ..._kdsl_device.language.memory import any
from ..._kdsl_device.language.scan import running

INFINITY_BITS = tl.constexpr(0x7F800000)
MAGNITUDE_BITS = tl.constexpr(0x7FFFFFFF)
UNDER_A_HALF = tl.constexpr(0.5 - 2.0**-25)  # adding it and truncating rounds every float, where 0.5 would not
PROBES = tl.constexpr(32)  # of a search, which one warp adds up with no barrier
THREADS_SPAN = tl.constexpr(1024)  # the elements of a row that eight warps cover before the layout repeats


@triton.jit
def order_key(x: tl.tensor) -> tl.tensor:
    """An integer that is in the order of `x`. Both zeros have one key, and every NaN has the greatest."""
    if x.dtype.is_floating():
        bits = x.to(tl.int32, bitcast=True)
        magnitude = bits & MAGNITUDE_BITS
        return tl.where(magnitude > INFINITY_BITS, MAGNITUDE_BITS, tl.where(bits < 0, -magnitude, magnitude))
    else:
        return x


@triton.jit
def from_order_key(key: tl.tensor) -> tl.tensor:
    """The float that has this key, or -inf for a key below those of all floats."""
    key = tl.maximum(key, -INFINITY_BITS).to(tl.int32)
    return tl.where(key < 0, -key | lowest(tl.int32), key).to(tl.float32, bitcast=True)


@triton.jit
def fixed_point(weight: tl.tensor, mass: tl.tensor) -> tl.tensor:
    """A weight in units of 2^-32 of the mass's leading bit, up to the mass. Integers add up alike in any order.

    Any point reaches a mass of 0 or less, only an infinite weight an infinite one, and nothing NaN.
    """
    is_usual = (mass > 0) & (mass < float("inf"))
    boost = tl.where(is_usual, tl.where(mass < 2.0**-64, 2.0**64, 1.0), 2.0**-100)  # or the scale could overflow
    exponent = (mass * boost).to(tl.int32, bitcast=True) >> 23
    scale = tl.where(is_usual, ((2 * 127 + 32 - exponent) << 23).to(tl.float32, bitcast=True), 2.0**-100)
    least, most = (mass <= 0).to(tl.float32), tl.where(is_usual, mass * boost * scale, (mass == mass).to(tl.float32))
    share = weight * boost * scale + tl.maximum(least, UNDER_A_HALF)
    return tl.where(weight > 0, tl.minimum(share, most), least).to(tl.int64)


@triton.jit
def search_bits(keys: tl.tensor, rank: tl.tensor, axis: tl.constexpr, SHAPE: tl.constexpr) -> tl.tensor:
    """As `search`, a bit at a time. That takes more steps, but each is only one count."""
    BITS: tl.constexpr = keys.dtype.primitive_bitwidth
    found = tl.full(SHAPE, lowest(keys.dtype), keys.dtype)
    for step in range(BITS):
        pivot = found ^ (tl.full((), 1, keys.dtype) << (BITS - 1 - step))  # the first step clears the sign
        count = tl.sum((keys >= pivot).to(tl.int32), axis, keep_dims=True)
        found = tl.where((count > rank) & (rank >= 0), pivot, found)
    return found


@triton.jit
def search(keys: tl.tensor, weights: tl.tensor, rank: tl.tensor, axis: tl.constexpr, SHAPE: tl.constexpr) -> tl.tensor:
    """The greatest key such that the weights at or above it exceed the rank."""
    NONE: tl.constexpr = lowest(keys.dtype)
    low, high, surplus, deficit = whole_range(rank, SHAPE, keys.dtype)
    while any(low < high):
        is_above = keys >= next_pivot(low, high, surplus, deficit)
        weight = tl.sum(tl.where(is_above, weights, 0), axis, keep_dims=True)
        above = tl.min(tl.where(is_above, keys, highest(keys.dtype)), axis, keep_dims=True)
        below = tl.max(tl.where(is_above, NONE, keys), axis, keep_dims=True)
        low, high, surplus, deficit = narrowed_range(low, high, surplus, deficit, weight, rank, above, below)
    return low


@triton.jit
def whole_range(
    rank: tl.tensor, SHAPE: tl.constexpr, dtype: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Starts a search: the least and greatest that the key can be, and how far the weight at each is from the rank."""
    low, unknown = tl.full(SHAPE, lowest(dtype), dtype), tl.zeros(SHAPE, tl.float32)
    return low, tl.where(rank >= 0, tl.full(SHAPE, highest(dtype), dtype), low), unknown, unknown


@triton.jit
def next_pivot(low: tl.tensor, high: tl.tensor, surplus: tl.tensor, deficit: tl.tensor) -> tl.tensor:
    """By false position, but far enough from both ends that the range shrinks geometrically."""
    is_known = (surplus > 0) & (deficit > 0)
    share = tl.where(is_known, surplus, 1.0) / tl.where(is_known, surplus + deficit, 2.0)
    half = (high >> 1) - (low >> 1)  # the whole may overflow
    step = (half.to(tl.float32) * tl.minimum(tl.maximum(share, 1 / 16), 15 / 16)).to(low.dtype)
    return tl.minimum(tl.maximum(low + step + step, low + 1), high)


@triton.jit
def add_sides(
    weight: tl.tensor, above: tl.tensor, below: tl.tensor, keys: tl.tensor, weights: tl.tensor, pivot: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Takes in a tile: adds the weights at or above the pivot, and keeps the nearest key on each side of it."""
    is_above = keys >= pivot
    above = tl.where(is_above, tl.minimum(above, keys), above)
    below = tl.where(is_above, below, tl.maximum(below, keys))
    return weight + tl.where(is_above, weights, 0), above, below


@triton.jit
def narrowed_range(
    low: tl.tensor,
    high: tl.tensor,
    surplus: tl.tensor,
    deficit: tl.tensor,
    weight: tl.tensor,
    rank: tl.tensor,
    above: tl.tensor,
    below: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Moves one end to the key nearest the pivot. Ends that have met stay as they are, while other lanes go on.

    The other end counts for less, as in the Illinois method, so that the next pivots do not creep up from one side.
    """
    is_open, is_reached, excess = low < high, weight > rank, (weight - rank).to(tl.float32) - 0.5
    low, high = tl.where(is_open & is_reached, above, low), tl.where(is_open & ~is_reached, below, high)
    return low, high, tl.where(is_reached, excess, 0.7 * surplus), tl.where(is_reached, 0.7 * deficit, -excess)


@triton.jit
def extract(keys: tl.tensor, lanes: tl.tensor, rank: tl.tensor, axis: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """The key at each rank below COUNT, by taking the maximum so many times. Without `lanes`, keys must differ."""
    NONE: tl.constexpr = lowest(keys.dtype)
    best = tl.max(keys, axis, keep_dims=True)
    found = tl.where(rank == 0, best, NONE)
    for step in tl.static_range(1, COUNT):
        is_taken = keys == best
        if lanes is not None:
            is_taken &= lanes == tl.min(tl.where(is_taken, lanes, keys.shape[axis]), axis, keep_dims=True)
        keys = tl.where(is_taken, NONE, keys)
        best = tl.max(keys, axis, keep_dims=True)
        found = tl.where(rank == step, best, found)
    return found


@triton.constexpr_function
def _count(shape: tuple[int, ...], start: int, end: int) -> int:
    elements = 1
    for extent in tuple(shape)[start:end]:
        elements *= getattr(extent, "value", extent)
    return elements


@triton.jit
def _as_rows(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """A matrix that has the axis last, which is where Triton sorts."""
    OUTER: tl.constexpr = _count(x.shape, 0, axis)
    INNER: tl.constexpr = _count(x.shape, axis + 1, len(x.shape))
    return x.reshape(OUTER, x.shape[axis], INNER).permute(0, 2, 1).reshape(OUTER * INNER, x.shape[axis])


@triton.jit
def _from_rows(rows: tl.tensor, axis: tl.constexpr, SHAPE: tl.constexpr) -> tl.tensor:
    OUTER: tl.constexpr = _count(SHAPE, 0, axis)
    return rows.reshape(OUTER, rows.shape[0] // OUTER, rows.shape[1]).permute(0, 2, 1).reshape(SHAPE)


@triton.constexpr_function
def _log2(count: int) -> int:
    return count.bit_length() - 1


@triton.jit
def _merge_runs(rows: tl.tensor, RUN: tl.constexpr, RISING: tl.constexpr) -> tl.tensor:
    """Sorts bitonic runs, which then fall and rise in turn along each row. The first rises if RISING."""
    SHAPE: tl.constexpr = rows.shape
    for step in tl.static_range(_log2(RUN)):
        pairs = rows.reshape(rows.numel // (RUN >> step), 2, RUN >> step + 1)
        other = tl.sum(pairs, 1, keep_dims=True) - pairs  # the compiler leaves only the shuffle
        start = tl.arange(0, pairs.shape[0])[:, None, None] * (RUN >> step) % SHAPE[1]
        keeps_less = (tl.arange(0, 2)[None, :, None] != RISING) != ((start & RUN) != 0)
        rows = tl.where((other > pairs) != keeps_less, other, pairs).reshape(SHAPE)
    return rows


@triton.jit
def _best_of_rows(rows: tl.tensor, COUNT: tl.constexpr, RISING: tl.constexpr) -> tl.tensor:
    """A bitonic network. It sorts runs of COUNT, and then keeps the better half of each two until one is left."""
    if rows.shape[1] < COUNT:
        is_first = tl.arange(0, COUNT // rows.shape[1])[None, :, None] == 0
        rows = tl.where(is_first, rows[:, None, :], lowest(rows.dtype)).reshape(rows.shape[0], COUNT)
    if rows.shape[1] > THREADS_SPAN:
        # Any order will do, so a thread's own keys become neighbours, which the network compares most often.
        rows = (
            rows.reshape(rows.shape[0], rows.shape[1] // THREADS_SPAN, THREADS_SPAN)
            .permute(0, 2, 1)
            .reshape(rows.shape)
        )
    for stage in tl.static_range(_log2(COUNT)):
        rows = _merge_runs(rows, 2 << stage, RISING)
    for _ in tl.static_range(_log2(rows.shape[1] // COUNT)):
        better = tl.max(rows.reshape(rows.numel // (2 * COUNT), 2, COUNT), 1)
        rows = _merge_runs(better.reshape(rows.shape[0], rows.shape[1] // 2), COUNT, RISING)
    return rows


@triton.jit
def best_of(keys: tl.tensor, axis: tl.constexpr, SHAPE: tl.constexpr, to_axis: tl.constexpr) -> tl.tensor:
    """The greatest keys in descending order, as many as SHAPE has along `to_axis`."""
    return _from_rows(_best_of_rows(_as_rows(keys, axis), SHAPE[to_axis], 0), to_axis, SHAPE)


@triton.jit
def merge_best(best: tl.tensor, best_axis: tl.constexpr, keys: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """Takes in a tile. The greater of each pair of a falling and a rising row are the best of both, and bitonic."""
    COUNT: tl.constexpr = best.shape[best_axis]
    better = tl.maximum(_as_rows(best, best_axis), _best_of_rows(_as_rows(keys, axis), COUNT, 1))
    return _from_rows(_merge_runs(better, COUNT, 0), best_axis, best.shape)


@triton.jit
def at_rank(best: tl.tensor, rank: tl.tensor, axis: tl.constexpr, SHAPE: tl.constexpr) -> tl.tensor:
    """Looks up ranks of the given SHAPE in keys that are in order along the axis. None stands for each rank in turn."""
    if rank is None:
        return best
    else:
        is_inside = (rank >= 0) & (rank < best.shape[axis])
        lanes = _as_rows(tl.broadcast_to(tl.where(is_inside, rank, 0).to(tl.int32), SHAPE), axis)
        lanes += tl.arange(0, lanes.shape[0])[:, None] * best.shape[axis]
        # With more than one dimension, Triton gathers by shuffles, as many as the product of a thread's two shares.
        found = tl.gather(_as_rows(best, axis).reshape(best.numel), lanes.reshape(lanes.numel), 0)
        return tl.where(is_inside, _from_rows(found.reshape(lanes.shape), axis, SHAPE), lowest(best.dtype))


@triton.constexpr_function
def _longest_axis(shape: tuple[int, ...]) -> int:
    return max(range(len(shape)), key=lambda axis: _count(shape, axis, axis + 1))


@triton.jit
def sum_before(x: tl.tensor, lanes: tl.tensor) -> tl.tensor:
    """The sum of the earlier elements, along the axis that `lanes` has."""
    x, _ = tl.broadcast(x, lanes)
    return running(x, _longest_axis(lanes.shape), "+", False) - x


@triton.jit
def claim_slots(length: tl.tensor, counts: tl.tensor) -> tl.tensor:
    """Where each lane's slots start in a list, by one atomic addition to its length. The lanes are along one axis."""
    total = tl.sum(counts)
    start = tl.atomic_add(length, total, total > 0, sem="relaxed")
    return start + sum_before(counts, counts)


@triton.jit
def nth_set_bit(bits: tl.tensor, n: tl.tensor) -> tl.tensor:
    """Its position, counting both from 0. `n` is the same in every lane."""
    for _ in range(tl.max(n)):
        bits &= bits - 1
    return ((bits & -bits).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127


@triton.jit
def _merge_path(left: tl.tensor, lefts: tl.tensor, right: tl.tensor, rights: tl.tensor, taken: tl.tensor) -> tl.tensor:
    """How many of the `taken` greatest keys of two runs are in the left one. Each step has a probe for each lane."""
    low, high = tl.maximum(taken - rights, tl.minimum(taken, 0)), tl.minimum(taken, lefts)
    while low < high:
        step = tl.cdiv(high - low, PROBES)
        probe = low + tl.arange(0, PROBES) * step + (step - 1)
        is_taken = tl.load(left + probe, probe < high) >= tl.load(right + (taken - 1 - probe), probe < high)
        low += tl.sum((is_taken & (probe < high)).to(low.dtype)) * step
        high = tl.minimum(low + step - 1, high)
    return low


@triton.jit
def merged_key(
    row: tl.tensor,
    start: tl.tensor,
    lanes: tl.tensor,
    middle: tl.tensor,
    run: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
) -> tl.tensor:
    """A tile of the row, once the falling runs on each side of `middle` are merged. Only keys in `first..end` move."""
    TILE: tl.constexpr = lanes.numel
    NONE: tl.constexpr = lowest(row.dtype.element_ty)
    start, middle, first, end = _scalar(start), _scalar(middle), _scalar(first), _scalar(end)
    lefts, rights = tl.minimum(middle - first, run), tl.minimum(end - middle, run)
    taken = start - middle + lefts  # negative in the tile where the keys that move begin
    if (lefts > 0) & (rights > 0) & (taken > -TILE) & (start - middle < rights):
        right, lane = _scalar(row) + middle, tl.arange(0, TILE)
        from_left = _merge_path(right - lefts, lefts, right, rights, taken)
        at, back = from_left + lane, taken - from_left + (TILE - 1 - lane)
        falling = tl.load(right - lefts + at, (at >= 0) & (at < lefts), NONE)
        falling = tl.where(at < 0, highest(row.dtype.element_ty), falling)
        bitonic = tl.maximum(falling, tl.load(right + back, back < rights, NONE))
        stays = (taken + lane < 0) | (start - middle + lane >= rights)
        merged = _merge_runs(bitonic[None, :], TILE, 0).reshape(TILE)
        keys = tl.where(stays, tl.load(_scalar(row) + start + lane, stays), merged)
    else:
        keys = tl.load(_scalar(row) + start + tl.arange(0, TILE))
    return keys.reshape(lanes.shape)


@triton.jit
def _scalar(x: tl.tensor) -> tl.tensor:
    """Of a tile that has one element."""
    return x.item() if len(x.shape) else x

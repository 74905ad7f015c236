"""Selection and sorting. All of it works on integer keys, where the lowest integer stands for no point."""

import triton
import triton.language as tl

from ..._kdsl_device.language.arithmetic import lowest

INFINITY_BITS = tl.constexpr(0x7F800000)
MAGNITUDE_BITS = tl.constexpr(0x7FFFFFFF)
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
    """A weight in units of 2^-32 of the mass's leading bit, up to the mass. Integers add up alike in any order."""
    boost = tl.where(mass < 2.0**-64, 2.0**64, 1.0)  # or the scale could overflow
    exponent = (mass * boost).to(tl.int32, bitcast=True) >> 23
    scale = ((2 * 127 + 32 - exponent) << 23).to(tl.float32, bitcast=True)
    share = tl.where(weight > 0, tl.minimum(weight, mass), 0.0) * boost * scale
    is_usual = (mass > 0) & (mass < float("inf"))
    return tl.where(is_usual, tl.floor(share) + (share - tl.floor(share) >= 0.5), weight >= mass).to(tl.int64)


@triton.jit
def search(keys: tl.tensor, weights: tl.tensor, rank: tl.tensor, axis: tl.constexpr, SHAPE: tl.constexpr) -> tl.tensor:
    """The greatest key such that the weights at or above it exceed the rank, found a bit at a time."""
    BITS: tl.constexpr = keys.dtype.primitive_bitwidth
    found = tl.full(SHAPE, lowest(keys.dtype), keys.dtype)
    for step in range(BITS):
        pivot = found ^ (tl.full((), 1, keys.dtype) << (BITS - 1 - step))  # the first step clears the sign
        weight = tl.sum(tl.where(keys >= pivot, weights, 0), axis, True)
        found = tl.where((weight > rank) & (rank >= 0), pivot, found)
    return found


@triton.jit
def midpoint(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Rounded up, with no overflow."""
    return (low >> 1) + (high >> 1) + ((low | high) & 1)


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
def narrowed_bounds(
    low: tl.tensor, high: tl.tensor, is_reached: tl.tensor, above: tl.tensor, below: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """One step of a bisection. Bounds that have met stay as they are, while other lanes go on."""
    is_open = low < high
    return tl.where(is_open & is_reached, above, low), tl.where(is_open & ~is_reached, below, high)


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


@triton.jit
def _best_of_rows(rows: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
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
    if COUNT == 1:
        return tl.max(rows, 1, keep_dims=True)
    else:
        return tl.topk(rows, COUNT)


@triton.jit
def best_of(keys: tl.tensor, axis: tl.constexpr, SHAPE: tl.constexpr, to_axis: tl.constexpr) -> tl.tensor:
    """The greatest keys in descending order, as many as SHAPE has along `to_axis`, by a bitonic network."""
    return _from_rows(_best_of_rows(_as_rows(keys, axis), SHAPE[to_axis]), to_axis, SHAPE)


@triton.jit
def merge_best(best: tl.tensor, best_axis: tl.constexpr, keys: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """Takes in a tile. The greater of each pair of a falling and a rising row are the best of both, and bitonic."""
    COUNT: tl.constexpr = best.shape[best_axis]
    rows, more = _as_rows(best, best_axis), _best_of_rows(_as_rows(keys, axis), COUNT)
    if COUNT == 1:
        rows = tl.maximum(rows, more)
    else:
        rows = tl.bitonic_merge(tl.maximum(rows, tl.flip(more, 1)), descending=True)
    return _from_rows(rows, best_axis, best.shape)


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
    return tl.cumsum(x, _longest_axis(lanes.shape)) - x


@triton.jit
def merged_place(
    key: tl.tensor,
    pointers: tl.tensor,
    mask: tl.tensor,
    at: tl.tensor,
    length: tl.tensor,
    run_bits: tl.tensor,
    WAYS_BITS: tl.constexpr,
) -> tl.tensor:
    """Where a key goes when its run is merged with its neighbours, by a binary search of each. It is stable."""
    row, run = pointers - at, tl.full((), 1, at.dtype) << run_bits
    start = tl.broadcast_to(at >> run_bits >> WAYS_BITS << WAYS_BITS << run_bits, pointers.shape)
    place = start
    for _ in range(2**WAYS_BITS):
        keys, ahead = tl.minimum(run, length - start), tl.zeros_like(start)
        for step in range(run_bits + 1):
            probe = ahead + (run >> step)
            is_inside = mask & (probe <= keys)
            rival = tl.load(row + start + probe - 1, is_inside)
            is_ahead = (rival > key) | ((rival == key) & (start + probe <= at))
            ahead = tl.where(is_inside & is_ahead, probe, ahead)
        start, place = start + keys, place + ahead
    return place

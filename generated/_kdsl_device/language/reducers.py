"""The loop nest's reducers, and the bounds of their loops."""

import triton
import triton.language as tl

from ..._kdsl_device.language.arithmetic import LOG2_E, highest, maximum, minimum


@triton.jit
def as_scalar_if_one(x: tl.tensor) -> tl.tensor:
    """A tile of one element still has a layout, which Triton would force on every tile that it meets."""
    if x.numel == 1:
        return tl.broadcast_to(tl.sum(x), x.shape)
    else:
        return x


@triton.jit
def reduce_to_scalar(x: tl.tensor, axis: tl.constexpr, reduce: tl.constexpr) -> tl.tensor:
    """Where the other dimensions are 1. The terms keep a layout of their own, or else each thread would load all."""
    result = reduce(x, axis, keep_dims=True)
    if result.numel == 1:
        return tl.broadcast_to(reduce(x, None), result.shape)
    else:
        return result


@triton.jit
def at_once(result: tl.tensor, x: tl.tensor, reduce: tl.constexpr) -> tl.tensor:
    """A reduction of x over several axes. If it leaves one element, it takes one round of shuffles and not one each."""
    if result.numel == 1:
        return tl.broadcast_to(reduce(x, None), result.shape)
    else:
        return result


@triton.jit
def _add_both(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return a + c, b + d


@triton.jit
def sum_both(a: tl.tensor, b: tl.tensor, axis: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Two sums for the barriers of one."""
    a, b = tl.broadcast(a, b)
    a, b = tl.reduce((a, b), axis, _add_both, keep_dims=True)
    return a, b


@triton.jit
def max(x: tl.tensor, axis: tl.constexpr, keep_dims: tl.constexpr = False) -> tl.tensor:
    """Propagates NaN, which `tl.max` ignores."""
    return tl.reduce(x, axis, maximum, keep_dims=keep_dims)


@triton.jit
def min(x: tl.tensor, axis: tl.constexpr, keep_dims: tl.constexpr = False) -> tl.tensor:
    return tl.reduce(x, axis, minimum, keep_dims=keep_dims)


@triton.jit
def finite_or_zero(x: tl.tensor) -> tl.tensor:
    """What to subtract before an exponential, so that an infinite maximum never gives inf - inf."""
    return tl.where(tl.abs(x) < float("inf"), x, 0.0)


@triton.jit
def online_softmax(row_max: tl.tensor, tile_max: tl.tensor, score: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The new running maximum, the factor that brings earlier sums in line with it, and this tile's weights."""
    new_max = maximum(row_max, tile_max)
    shift = finite_or_zero(new_max)
    drop = tl.minimum(row_max - shift, 0.0)  # or an infinite maximum would turn a sum of 0 into NaN
    return new_max, tl.exp2(drop * LOG2_E), tl.exp2((score - shift) * LOG2_E)


@triton.jit
def rescaling(maxima: tl.tensor, row_max: tl.tensor) -> tl.tensor:
    """The factors that bring sums of exponentials in line with the greatest of their maxima."""
    return online_softmax(maxima, row_max, maxima)[1]


@triton.jit
def add_exponentials(maxima: tl.tensor, totals: tl.tensor, score: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Takes in a tile along its last axis. With a maximum for each run of four elements, no warp waits."""
    LAST: tl.constexpr = len(maxima.shape) - 1
    MAXIMA: tl.constexpr = maxima.shape[LAST]
    if MAXIMA == 1:
        maxima, rescale, weight = online_softmax(maxima, max(score, LAST, True), score)
        return maxima, totals * rescale + weight
    else:
        score, _ = tl.broadcast(score, max(maxima, LAST, True))
        runs = score.reshape(maxima.numel // MAXIMA, score.shape[LAST] // (4 * MAXIMA), MAXIMA, 4)
        before = maxima.reshape(runs.shape[0], 1, MAXIMA, 1)
        after, rescale, weight = online_softmax(before, max(max(runs, 3, True), 1, True), runs)
        totals = totals * rescale.reshape(maxima.shape) + tl.sum(tl.sum(weight, 3, True), 1, True).reshape(maxima.shape)
        return after.reshape(maxima.shape), totals


@triton.jit
def finish_exponentials(maxima: tl.tensor, totals: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each row's maximum, and its sum of exponentials in line with that."""
    LAST: tl.constexpr = len(maxima.shape) - 1
    if maxima.shape[LAST] == 1:
        return maxima, tl.sum(totals, LAST, True)
    else:
        row_max = max(maxima, LAST, True)
        _, rescale, _ = online_softmax(maxima, row_max, maxima)
        return row_max, tl.sum(totals * rescale, LAST, True)


@triton.jit
def add_deviations(
    count: tl.tensor, total: tl.tensor, squares: tl.tensor, more: tl.tensor, added: tl.tensor, own: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Chan's formula: a count, a sum and the squared deviations from the mean, with those of `more` points."""
    shift = added * (1 / tl.maximum(more, 1)) - total * (1 / tl.maximum(count, 1))
    weight = count * more / tl.maximum(count + more, 1)
    return count + more, total + added, squares + own + weight * shift * shift


@triton.jit
def keep_best(
    best: tl.tensor, first: tl.tensor, x: tl.tensor, at: tl.tensor, mask: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Each lane's greatest value so far and where it first came. NaN counts as greatest."""
    better = mask & ((first == highest(first.dtype)) | (x > best) | ((x != x) & (best == best)))
    return tl.where(better, x, best), tl.where(better, at.to(first.dtype), first)


@triton.jit
def first_best(best: tl.tensor, first: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    greatest = (best == max(best, axis, True)) | (best != best)
    return min(tl.where(greatest, first, highest(first.dtype)), axis, True)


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

"""The loop nest's reducers, and the bounds of their loops."""

import triton
import triton.language as tl

from ..._kdsl_device.language.arithmetic import LOG2_E, highest, lowest, maximum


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
def add_exponentials(peaks: tl.tensor, totals: tl.tensor, score: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Takes in a tile along its last axis. With a peak for each run of four in a thread, no warp waits for another."""
    LAST: tl.constexpr = len(peaks.shape) - 1
    PEAKS: tl.constexpr = peaks.shape[LAST]
    if PEAKS == 1:
        peaks, rescale, weight = softmax_step(peaks, max(score, LAST), score)
        return peaks, totals * rescale + weight
    else:
        score, _ = tl.broadcast(score, max(peaks, LAST))
        runs = score.reshape(peaks.numel // PEAKS, score.shape[LAST] // (4 * PEAKS), PEAKS, 4)
        before = peaks.reshape(runs.shape[0], 1, PEAKS, 1)
        after, rescale, weight = softmax_step(before, max(max(runs, 3), 1), runs)
        totals = totals * rescale.reshape(peaks.shape) + sum(sum(weight, 3), 1).reshape(peaks.shape)
        return after.reshape(peaks.shape), totals


@triton.jit
def finish_exponentials(peaks: tl.tensor, totals: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each row's maximum, and its sum of exponentials in line with that."""
    LAST: tl.constexpr = len(peaks.shape) - 1
    if peaks.shape[LAST] == 1:
        return peaks, sum(totals, LAST)
    else:
        peak = max(peaks, LAST)
        _, rescale, _ = softmax_step(peaks, peak, peaks)
        return peak, sum(totals * rescale, LAST)


@triton.jit
def loop_end(start: tl.tensor, hi: tl.tensor, live: tl.tensor, INT: tl.constexpr) -> tl.tensor:
    """The greatest upper bound of the live lanes. With none, the loop is empty."""
    candidates = tl.cast(tl.where(live, tl.maximum(hi, start), start), INT)
    return tl.max(candidates) if len(candidates.shape) else candidates

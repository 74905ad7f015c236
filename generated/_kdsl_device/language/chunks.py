"""The decays and triangular systems of a chunk of a matrix state's steps."""

import triton
import triton.language as tl

from ..._kdsl_device.language.arithmetic import LOG2_E, maximum, minimum
from ..._kdsl_device.language.dialects import any_dot, as_column, as_row, for_a_scan, for_several_dots, square

STEEPEST = tl.constexpr(200.0)  # 2 to the minus this is 0 in f32, so it stands for a decay of 0
WIDEST_RANGE = tl.constexpr(64.0)  # powers of 2 that a key may be scaled by, and stay well inside bf16
STEEPEST_DIVISOR = tl.constexpr(60.0)  # what a sum is multiplied by and then divided by must not flush it to 0
STEEPEST_CANCELLING = tl.constexpr(10.0)


@triton.jit
def log2_decays(logs: tl.tensor) -> tl.tensor:
    """Natural logarithms to base 2, and finite, so that sums of them can be subtracted."""
    return minimum(maximum(logs * LOG2_E, -STEEPEST), STEEPEST)


@triton.jit
def _sums_so_far(x: tl.tensor, LAG: tl.constexpr, REVERSE: tl.constexpr) -> tl.tensor:
    if REVERSE:
        return tl.sum(x, 0) - _sums_so_far(x, 1 - LAG, False)
    else:
        return tl.cumsum(x, 0) - x if LAG else tl.cumsum(x, 0)


@triton.jit
def _running_logs(logs: tl.tensor, LAG: tl.constexpr, REVERSE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A column's running sums, in two parts. The first is exact, so a steep decay costs later mild ones no digits."""
    column = for_a_scan(logs)
    coarse = tl.floor(column * 256) * (1 / 256)
    return _sums_so_far(coarse, LAG, REVERSE), _sums_so_far(column - coarse, LAG, REVERSE)


@triton.jit
def _steps(tile: tl.tensor, REVERSE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Their numbers in a chunk, whose rows are in the order of memory."""
    i, j = square(tile)
    return (i ^ (tile.shape[0] - 1), j ^ (tile.shape[0] - 1)) if REVERSE else (i, j)


@triton.jit
def _ones_between(
    first: tl.tensor, end: tl.tensor, tile: tl.tensor, dtype: tl.constexpr, REVERSE: tl.constexpr
) -> tl.tensor:
    _, j = _steps(tile, REVERSE)
    return tl.where((j >= first) & (j < end), tl.cast(1.0, dtype), tl.cast(0.0, dtype))


@triton.jit
def _weighted_logs(weights: tl.tensor, logs: tl.tensor) -> tl.tensor:
    """On the tensor cores. Two f16 hold 22 bits of a logarithm."""
    high = logs.to(tl.float16)
    return any_dot(weights, high, any_dot(weights, (logs - high.to(tl.float32)).to(tl.float16), None, None), None)


@triton.jit
def _sum_rows(first: tl.tensor, end: tl.tensor, logs: tl.tensor, REVERSE: tl.constexpr) -> tl.tensor:
    """For each step, the sum over a range of steps."""
    return _weighted_logs(_ones_between(first, end, logs, tl.float16, REVERSE), logs)


@triton.jit
def triangle(tile: tl.tensor, LAG: tl.constexpr, REVERSE: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Of ones, whose product with a tile is its running sums."""
    i, _ = _steps(tile, REVERSE)
    return _ones_between(0, i + 1 - LAG, tile, dtype, REVERSE)


@triton.jit
def decay_from_start(logs: tl.tensor, LAG: tl.constexpr, REVERSE: tl.constexpr) -> tl.tensor:
    """From a chunk's start to each step, or with a `LAG` of 1 to the step before."""
    if logs.shape[1] == 1:
        coarse, fine = _running_logs(logs, LAG, REVERSE)
        return as_column(tl.exp2(coarse + fine), logs)
    else:
        i, _ = _steps(logs, REVERSE)
        return tl.exp2(_sum_rows(0, i + 1 - LAG, logs, REVERSE))


@triton.jit
def decay_to_end(logs: tl.tensor, REVERSE: tl.constexpr) -> tl.tensor:
    return decay_from_start(logs, 1, not REVERSE)


@triton.jit
def only_seen(pairs: tl.tensor, LAG: tl.constexpr, REVERSE: tl.constexpr) -> tl.tensor:
    i, j = _steps(pairs, REVERSE)
    return tl.where(j <= i - LAG, pairs, 0.0)


@triton.jit
def decays_between(logs: tl.tensor, LAG: tl.constexpr, REVERSE: tl.constexpr) -> tl.tensor:
    """From each step that a row's sees to that one, or to `LAG` before it. The others get 0."""
    late_coarse, late_fine = _running_logs(logs, LAG, REVERSE)
    coarse, fine = _running_logs(logs, 0, REVERSE)
    exponents = as_column(late_coarse, logs) - as_row(coarse, logs)
    return only_seen(tl.exp2(exponents + (as_column(late_fine, logs) - as_row(fine, logs))), LAG, REVERSE)


@triton.jit
def with_range(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """As an operand of a dot whose others have that type. f16 has too little range for what is scaled by decays."""
    return x.to(tl.bfloat16 if dtype == tl.bfloat16 else tl.float32)


@triton.jit
def mild_block(logs: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """A power of two such that no feature decays too far over so many steps."""
    size = tl.cast(logs.shape[0], tl.int32)
    if tl.max(tl.sum(tl.abs(logs), 0)) > (WIDEST_RANGE if dtype == tl.float32 else 2 * WIDEST_RANGE):
        steepest = tl.max(tl.abs(logs))
        while (size - 1) * steepest > WIDEST_RANGE:
            size //= 2
    return size


@triton.jit
def split_decays(
    logs: tl.tensor,
    size: tl.tensor,
    is_whole: tl.tensor,
    ones: tl.tensor,
    LAG: tl.constexpr,
    REVERSE: tl.constexpr,
    dtype: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Scales for the later and the earlier of two steps in a mild block, and the decays from the start and to the end.

    A block is scaled from its first step. A whole chunk is scaled from half its decay, which gives the others too.
    """
    i, _ = _steps(logs, REVERSE)
    if dtype != tl.float32 and is_whole:
        middle = tl.sum(logs, 0, keep_dims=True) * 0.5
        so_far = _weighted_logs(ones, logs) - middle
        late, early = tl.exp2(so_far - logs if LAG else so_far), tl.exp2(-so_far)
        from_start, to_end = late * tl.exp2(middle), early * tl.exp2(middle)
    else:
        second = (i & -size) + 1
        late, early = (
            tl.exp2(_sum_rows(second, i + 1 - LAG, logs, REVERSE)),
            tl.exp2(-_sum_rows(second, i + 1, logs, REVERSE)),
        )
        from_start, to_end = decay_from_start(logs, LAG, REVERSE), decay_to_end(logs, REVERSE)
    return late, early, from_start, to_end


@triton.jit
def decays_to_middle(logs: tl.tensor, half: tl.tensor, LAG: tl.constexpr, REVERSE: tl.constexpr) -> tl.tensor:
    """For two steps in opposite halves of a block. Unlike a scale, these cannot overflow."""
    i, _ = _steps(logs, REVERSE)
    middle, is_late = (i & -half) | half, (i & half) != 0
    return tl.exp2(_sum_rows(tl.where(is_late, middle, i + 1), tl.where(is_late, i + 1 - LAG, middle), logs, REVERSE))


@triton.jit
def _are_in_blocks(tile: tl.tensor, size: tl.tensor, apart: tl.tensor) -> tl.tensor:
    """The pairs of steps in one block, or if they are `size` apart, in the two that make a larger one."""
    i, j = _steps(tile, False)
    return (j & -size) == ((i & -size) ^ apart)


@triton.jit
def scores_by_blocks(
    q: tl.tensor,
    k: tl.tensor,
    late: tl.tensor,
    early: tl.tensor,
    logs: tl.tensor,
    size: tl.tensor,
    LAG: tl.constexpr,
    REVERSE: tl.constexpr,
    dtype: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Each query times each key, with a decay for each feature, which has to be split between the two.

    It takes the mild blocks of `size` steps, and then the halves of each larger block. Unseen keys get junk.
    """
    scores = any_dot(with_range(q * late, dtype), with_range(k * early, dtype).T, None, PRECISION)
    while tl.condition(size < logs.shape[0], disable_licm=True):  # or it would hold the queries and keys in f32
        decays = decays_to_middle(logs, size, LAG, REVERSE)
        across = any_dot(with_range(q * decays, dtype), with_range(k * decays, dtype).T, None, PRECISION)
        scores = tl.where(_are_in_blocks(scores, size, 0), scores, across)
        size *= 2
    return scores


@triton.jit
def in_blocks(scores: tl.tensor, size: tl.tensor, apart: tl.tensor) -> tl.tensor:
    return tl.where(_are_in_blocks(scores, size, apart), scores, 0.0)


@triton.jit
def pairs_around(
    pairs: tl.tensor, since: tl.tensor, until: tl.tensor, dtype: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    """For each step, the sum of `pairs[i, j]` with `j` before it and `i` after it, each decayed to it."""
    later = any_dot(with_range(until, dtype), with_range(pairs, dtype), None, PRECISION)
    return tl.sum(later * since, 1, keep_dims=True)


@triton.jit
def _compose_and_all_but_last(
    a: tl.tensor, b: tl.tensor, _a: tl.tensor, _b: tl.tensor, c: tl.tensor, d: tl.tensor, e: tl.tensor, f: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    return a * c, b * c + d, a * e, b * e + f


@triton.jit
def decayed_before(terms: tl.tensor, first: tl.tensor, logs: tl.tensor, REVERSE: tl.constexpr) -> tl.tensor:
    """For each step, `first` and the terms before it, decayed to just before it."""
    a, b = for_a_scan(tl.exp2(logs)), for_a_scan(terms)
    _, _, decays, totals = tl.associative_scan((a, b, a * 0 + 1, a * 0), 0, _compose_and_all_but_last, REVERSE)
    return as_column(decays, terms) * first + as_column(totals, terms)


@triton.jit
def divisible_decays(logs: tl.tensor) -> tl.tensor:
    return maximum(logs, -STEEPEST_DIVISOR)


@triton.jit
def cancelling_block(logs: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """As `mild_block`, for sums in which terms cancel. What rounding leaves of those is then divided by a decay."""
    is_safe = (tl.min(logs) > -STEEPEST_CANCELLING) & (dtype != tl.float32)
    return tl.where(is_safe, mild_block(logs, dtype), 1)


@triton.jit
def add_rows(weights: tl.tensor, x: tl.tensor, total: tl.tensor) -> tl.tensor:
    """With weights of 0 or 1, on the tensor cores. Three bf16 hold all the bits of an f32."""
    for _ in tl.static_range(3):
        high = x.to(tl.int32, bitcast=True) & -65536  # cutting bits off is quicker than rounding them
        part = (high >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
        total, x = any_dot(weights, part, total, None), x - high.to(tl.float32, bitcast=True)
    return total


@triton.jit
def add_around(total: tl.tensor, pairs: tl.tensor, half: tl.tensor) -> tl.tensor:
    """Each row has the pairs that join its step to the other half of a block. Adds those that pass over each step."""
    i, _ = _steps(pairs, False)
    first, is_late = i & -half, (i & half) != 0
    bounds = tl.where(is_late, i + 1, first), tl.where(is_late, first + half, i)
    return add_rows(_ones_between(*bounds, pairs, tl.bfloat16, False), pairs, total)


@triton.jit
def invert_unit_triangular(a: tl.tensor, dtype: tl.constexpr, PRECISION: tl.constexpr) -> tl.tensor:
    """The inverse of `I - a`, for a triangular `a` whose diagonal counts as 0.

    It is forward substitution on blocks that double in size. Unlike a series in the powers of `a`, that forms
    nothing larger than the inverse.
    """
    OPERAND: tl.constexpr = tl.float32 if dtype == tl.float32 else tl.float16
    i, j = _steps(a, False)
    inverse, operand = tl.where(i == j, 1.0, tl.where(i == (j ^ 1), a, 0.0)), for_several_dots(a.to(OPERAND))
    for level in tl.static_range(1, 7):  # a loop inside the chunk's would keep that from being pipelined
        if (1 << level) < a.shape[0]:
            blocks = inverse.to(OPERAND)
            is_joined = (i >> level) == ((j >> level) ^ 1)
            coupled = tl.where(is_joined, any_dot(blocks, operand, None, PRECISION), 0.0)
            inverse = any_dot(coupled.to(OPERAND), blocks, inverse, PRECISION)
    return inverse


@triton.jit
def has_nonfinite(x: tl.tensor) -> tl.tensor:
    return ~(tl.abs(tl.sum(x)) < float("inf"))


@triton.jit
def are_all_zero(flags: tl.tensor, stride: tl.tensor, count: tl.tensor) -> tl.tensor:
    found = tl.zeros((256,), tl.int32)
    for first in range(0, count, 256):
        at = first + tl.arange(0, 256)
        found |= tl.load(flags + at * stride, at < count, other=0)
    return tl.max(found) == 0

"""Scans along a tile, and the decays and triangular systems of a chunk of a matrix state's steps."""

import triton
import triton.language as tl

from ..._kdsl_device.language.arithmetic import LOG2_E, maximum, minimum

STEEPEST = tl.constexpr(200.0)  # 2 to the minus this is 0 in f32, so it stands for a decay of 0
WIDEST_RANGE = tl.constexpr(64.0)  # powers of 2 that a key may be scaled by, and stay well inside bf16


@triton.constexpr_function
def only_along(shape: tuple[int, ...], axis: int) -> list[int]:
    return [int(each) if at == axis else 1 for at, each in enumerate(shape)]


@triton.constexpr_function
def joint(a: tuple[int, ...], b: tuple[int, ...], axis: int) -> list[int]:
    """The broadcast of two shapes, but with the first one's length along the axis."""
    return [int(x) if at == axis or int(y) == 1 else int(y) for at, (x, y) in enumerate(zip(a, b, strict=True))]


@triton.jit
def take(x: tl.tensor, at: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """A gather that broadcasts. A position that is out of range, which no result may use, wraps round."""
    at = tl.broadcast_to(at & (x.shape[axis] - 1), joint(at.shape, x.shape, axis))
    return tl.gather(tl.broadcast_to(x, joint(x.shape, at.shape, axis)), at, axis)


@triton.jit
def _lanes(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    return tl.reshape(tl.arange(0, x.shape[axis]), only_along(x.shape, axis))


@triton.jit
def last_step(x: tl.tensor, axis: tl.constexpr, REVERSE: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.where(_lanes(x, axis) == (0 if REVERSE else x.shape[axis] - 1), x, 0), axis, keep_dims=True)


@triton.jit
def steps_before(x: tl.tensor, first: tl.tensor, axis: tl.constexpr, REVERSE: tl.constexpr) -> tl.tensor:
    """Each step's previous value. `first` is that of the first step."""
    source = _lanes(x, axis) + (1 if REVERSE else -1)
    return tl.where((source >= 0) & (source < x.shape[axis]), take(x, source, axis), first)


@triton.jit
def _compose(a: tl.tensor, b: tl.tensor, next_a: tl.tensor, next_b: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return a * next_a, b * next_a + next_b


@triton.jit
def _has_left_range(values: tl.tensor, origins: tl.tensor) -> tl.tensor:
    has_left = ~(tl.abs(values) < float("inf")) & (tl.abs(origins) < float("inf"))
    return tl.max(has_left.to(tl.int32)) != 0


@triton.jit
def _step_by_step(
    before: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    keeps: tl.tensor,
    axis: tl.constexpr,
    REVERSE: tl.constexpr,
    PARTS: tl.constexpr,
) -> tl.tensor:
    """Slow, but it multiplies no decays together, which can overflow where the state does not.

    With `PARTS`, each `a` is such a product, and 0 wins over its overflow. A decay that was not finite shows in `b`.
    """
    values = tl.zeros_like(a * before + b)
    state = last_step(values, axis, REVERSE) + before
    for step in range(values.shape[axis]):
        is_now = _lanes(values, axis) == (values.shape[axis] - 1 - step if REVERSE else step)
        decays = tl.where((a != a) | (state == 0), 0.0, a) if PARTS else a
        values = tl.where(is_now, tl.where(keeps != 0, decays * state + b, b), values)
        state = tl.sum(tl.where(is_now, values, 0.0), axis, keep_dims=True)
    return values


@triton.jit
def scan_affine(
    before: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    axis: tl.constexpr,
    REVERSE: tl.constexpr,
    PARTS: tl.constexpr = False,
) -> tl.tensor:
    """The state after each of the steps `a * state + b`."""
    decays, terms = tl.associative_scan((a, b), axis, _compose, REVERSE)
    values = decays * before + terms
    if values.dtype.is_floating():  # noqa: SIM102 (this one is known when it compiles)
        if _has_left_range(values, before):
            values = _step_by_step(before, a, b, tl.full((), 1, tl.int32), axis, REVERSE, PARTS)
    return values


@triton.jit
def log2_decays(logs: tl.tensor) -> tl.tensor:
    """Natural logarithms to base 2, and finite, so that sums of them can be subtracted."""
    return minimum(maximum(logs * LOG2_E, -STEEPEST), STEEPEST)


@triton.jit
def _running_logs(logs: tl.tensor, LAG: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A column's running sums, in two parts. The first is exact, so a steep decay costs later mild ones no digits."""
    logs = tl.reshape(logs, (logs.shape[0],))
    coarse = tl.floor(logs * 256) * (1 / 256)
    fine = logs - coarse
    if LAG:
        return tl.cumsum(coarse, 0) - coarse, tl.cumsum(fine, 0) - fine
    else:
        return tl.cumsum(coarse, 0), tl.cumsum(fine, 0)


@triton.jit
def _sum_rows(weights: tl.tensor, logs: tl.tensor) -> tl.tensor:
    """Sums of whole rows, on the tensor cores. The weights are 0 or 1, and two f16 hold 22 bits of a logarithm."""
    weights, high = weights.to(tl.float16), logs.to(tl.float16)
    return tl.dot(weights, high, tl.dot(weights, (logs - high.to(tl.float32)).to(tl.float16)))


@triton.jit
def _steps(logs: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.arange(0, logs.shape[0])[:, None], tl.arange(0, logs.shape[0])[None, :]


@triton.jit
def decay_from_start(logs: tl.tensor, LAG: tl.constexpr) -> tl.tensor:
    """From a chunk's start to each step, or with a `LAG` of 1 to the step before."""
    if logs.shape[1] == 1:
        coarse, fine = _running_logs(logs, LAG)
        return tl.exp2(coarse + fine)[:, None]
    else:
        i, j = _steps(logs)
        return tl.exp2(_sum_rows(j <= i - LAG, logs))


@triton.jit
def decay_to_end(logs: tl.tensor) -> tl.tensor:
    if logs.shape[1] == 1:
        coarse, fine = _running_logs(logs, 0)
        return tl.exp2((last_step(coarse, 0, False) - coarse) + (last_step(fine, 0, False) - fine))[:, None]
    else:
        i, j = _steps(logs)
        return tl.exp2(_sum_rows(j > i, logs))


@triton.jit
def decayed_scores(
    q: tl.tensor, k: tl.tensor, logs: tl.tensor, LAG: tl.constexpr, dtype: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    """Each query times each key that it sees, decayed from the key's step to its own, or to `LAG` before that."""
    i, j = _steps(logs)
    coarse, fine = _running_logs(logs, LAG)
    key_coarse, key_fine = _running_logs(logs, 0)
    scores = tl.dot(q.to(dtype), k.to(dtype).T, input_precision=PRECISION)
    scores *= tl.exp2((coarse[:, None] - key_coarse[None, :]) + (fine[:, None] - key_fine[None, :]))
    return tl.where(j <= i - LAG, scores, 0.0)


@triton.jit
def mild_block(logs: tl.tensor) -> tl.tensor:
    """A power of two such that no feature decays too far over so many steps."""
    size = tl.full((), logs.shape[0], tl.int32)
    if tl.max(tl.sum(tl.abs(logs), 0)) > WIDEST_RANGE:
        steepest = tl.max(tl.abs(logs))
        while (size - 1) * steepest > WIDEST_RANGE:
            size //= 2
    return size


@triton.jit
def scores_by_blocks(
    q: tl.tensor,
    k: tl.tensor,
    logs: tl.tensor,
    size: tl.tensor,
    LAG: tl.constexpr,
    dtype: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """As `decayed_scores`, with a decay for each feature, which has to be split between the query and the key.

    Inside a mild block of `size` steps, both are scaled from its first step. Between the halves of a larger block, both
    are decayed to its middle, which cannot overflow.
    """
    OPERAND: tl.constexpr = tl.bfloat16 if dtype == tl.bfloat16 else tl.float32  # f16 has too little range
    i, j = _steps(logs)
    after_first = j > (i & -size)
    keys = (k * tl.exp2(-_sum_rows(after_first & (j <= i), logs))).to(OPERAND)
    queries = (q * tl.exp2(_sum_rows(after_first & (j <= i - LAG), logs))).to(OPERAND)
    scores = tl.dot(queries, keys.T, input_precision=PRECISION)
    while tl.condition(size < logs.shape[0], disable_licm=True):  # or it would hold the queries and keys in f32
        is_late, is_same_half = (i & size) != 0, (i ^ j) < size
        decays = tl.exp2(_sum_rows(is_same_half & tl.where(is_late, j <= i - LAG, j > i), logs))
        across = tl.dot((q * decays).to(OPERAND), (k * decays).to(OPERAND).T, input_precision=PRECISION)
        scores = tl.where(is_same_half, scores, across)
        size *= 2
    return tl.where(j <= i - LAG, scores, 0.0)


@triton.jit
def invert_unit_lower(a: tl.tensor, dtype: tl.constexpr, PRECISION: tl.constexpr) -> tl.tensor:
    """The inverse of `I - a`, for a lower `a` whose diagonal counts as 0.

    It is forward substitution on blocks that double in size. Unlike a series in the powers of `a`, that forms
    nothing larger than the inverse.
    """
    OPERAND: tl.constexpr = tl.float32 if dtype == tl.float32 else tl.float16
    i, j = _steps(a)
    inverse, a = tl.where(i == j, 1.0, tl.where(i == (j ^ 1), a, 0.0)), a.to(OPERAND)
    for level in tl.static_range(1, 7):  # a loop inside the chunk's would keep that from being pipelined
        if (1 << level) < a.shape[0]:
            blocks = inverse.to(OPERAND)
            is_joined = (i >> level) == ((j >> level) ^ 1)
            coupled = tl.where(is_joined, tl.dot(blocks, a, input_precision=PRECISION), 0.0)
            inverse = tl.dot(coupled.to(OPERAND), blocks, blocks.to(tl.float32), input_precision=PRECISION)
    return inverse


@triton.jit
def has_nonfinite(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return ~(tl.abs(tl.sum(a) + tl.sum(b)) < float("inf"))

"""Scans along a tile."""

import triton
import triton.language as tl

from ..._kdsl_device.language.arithmetic import maximum, minimum

LARGEST_SCANNED = tl.constexpr(2.0**64)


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


@triton.constexpr_function
def _without_ones(shape: tuple[int, ...], axis: int) -> list[int]:
    return [int(each) for at, each in enumerate(shape) if at == axis or int(each) > 1]


@triton.constexpr_function
def _place_among_others(shape: tuple[int, ...], axis: int) -> int:
    return sum(int(each) > 1 for at, each in enumerate(shape) if at < axis)


@triton.jit
def _squeezed(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """Triton 3.6 scans wrongly where several threads share a dimension of one element."""
    return tl.reshape(x, _without_ones(x.shape, axis))


@triton.jit
def running(x: tl.tensor, axis: tl.constexpr, MERGE: tl.constexpr, REVERSE: tl.constexpr) -> tl.tensor:
    AT: tl.constexpr = _place_among_others(x.shape, axis)
    own = _squeezed(x, axis)
    if MERGE == "+":
        own = tl.cumsum(own, AT, REVERSE)
    elif MERGE == "*":
        own = tl.cumprod(own, AT, REVERSE)
    elif MERGE == "maximum":
        own = tl.associative_scan(own, AT, maximum, REVERSE)
    else:
        own = tl.associative_scan(own, AT, minimum, REVERSE)
    return tl.reshape(own, x.shape)


@triton.jit
def _compose(a: tl.tensor, b: tl.tensor, next_a: tl.tensor, next_b: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return a * next_a, b * next_a + next_b


@triton.jit
def _has_left_range(values: tl.tensor, origins: tl.tensor) -> tl.tensor:
    """A product of decays may overflow where the state does not, or flush to 0 what a huge state would survive."""
    is_moderate = (tl.abs(values) < LARGEST_SCANNED) & (tl.abs(origins) < LARGEST_SCANNED)
    has_left = ~is_moderate & (tl.abs(origins) < float("inf"))
    return tl.max(has_left.to(tl.int32)) != 0


@triton.jit
def _power_of_2(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _frexp(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A fraction near 1, unless `x` is 0 or not finite, and an exponent. That is a float, so its sums never wrap."""
    exponent = tl.minimum((x.to(tl.int32, bitcast=True) >> 23) & 255, 253) - 127
    return x * _power_of_2(-exponent), exponent.to(tl.float32)


@triton.jit
def _times(x: tl.tensor, fraction: tl.tensor, exponent: tl.tensor | None) -> tl.tensor:
    """In thirds, which between them take any f32 to any other."""
    if exponent is None:
        return x * fraction
    else:
        whole = tl.clamp(exponent, -360.0, 360.0).to(tl.int32)
        third = _power_of_2(whole // 3)
        return x * third * fraction * third * _power_of_2(whole - whole // 3 * 2)


@triton.jit
def _multiply_apart(a: tl.tensor, a_power: tl.tensor, b: tl.tensor, b_power: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    fraction, exponent = _frexp(a * b)
    return fraction, a_power + b_power + exponent


@triton.jit
def wide_product(
    fraction: tl.tensor, exponent: tl.tensor, x: tl.tensor, axis: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Takes a tile's factors into a product that has an exponent of its own, and so cannot overflow."""
    own, own_exponent = tl.reduce(_frexp(x), axis, _multiply_apart, keep_dims=True)
    fraction, exponent = _multiply_apart(fraction, exponent, own, own_exponent)
    return fraction, exponent


@triton.jit
def _step_by_step(
    before: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    keeps: tl.tensor,
    axis: tl.constexpr,
    REVERSE: tl.constexpr,
    exponents: tl.tensor | None,
) -> tl.tensor:
    """Slow, but it multiplies no decays together."""
    values = tl.zeros_like(a * before + b)
    state = last_step(values, axis, REVERSE) + before
    for step in range(values.shape[axis]):
        is_now = _lanes(values, axis) == (values.shape[axis] - 1 - step if REVERSE else step)
        values = tl.where(is_now, tl.where(keeps != 0, _times(state, a, exponents) + b, b), values)
        state = tl.sum(tl.where(is_now, values, 0.0), axis, keep_dims=True)
    return values


@triton.jit
def scan_affine(
    before: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    axis: tl.constexpr,
    REVERSE: tl.constexpr,
    exponents: tl.tensor | None = None,
) -> tl.tensor:
    """The state after each of the steps `a * state + b`. With `exponents`, each `a` is a `wide_product`."""
    steps = _squeezed(_times(1, a, exponents), axis), _squeezed(b, axis)
    decays, terms = tl.associative_scan(steps, _place_among_others(b.shape, axis), _compose, REVERSE)
    values = decays.reshape(b.shape) * before + terms.reshape(b.shape)
    if values.dtype.is_floating():  # noqa: SIM102 (this one is known when it compiles)
        if _has_left_range(values, before):
            values = _step_by_step(before, a, b, tl.full((), 1, tl.int32), axis, REVERSE, exponents)
    return values

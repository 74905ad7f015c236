"""Operators and built-in functions, each with its error bound. docs/checking.md tabulates the bounds."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kdsl.reference.approx import (
    ROUNDOFF,
    SMALLEST_NORMAL,
    Approx,
    as_float,
    computed_in_f32,
    correctly_rounded,
    distance,
    enclose,
    greatest,
    nan_as_unknown,
    only_where,
    through_monotone,
    total,
    unknown_where,
)
from kdsl.reference.random import uniform

DIVISION_ROUNDOFFS = 6
TF32_ROUNDOFFS = 2.0**14  # tensor cores truncate to 10 bits of fraction
HARDWARE_TANH_ROUNDOFFS = 2.0**-10.9 / ROUNDOFF


@dataclass(frozen=True)
class Function:
    """The error is `(roundoffs + growth * |x|) * 2**-24` of the result, plus `absolute`."""

    compute: Callable[[Tensor], Tensor]
    roundoffs: float
    growth: float = 0
    absolute: float = SMALLEST_NORMAL


MONOTONE_FUNCTIONS = {
    "exp": Function(torch.exp, 8, growth=4),
    "exp2": Function(torch.exp2, 8),
    "expm1": Function(torch.expm1, 8),
    "log1p": Function(torch.log1p, 8),
    "log": Function(torch.log, 8, absolute=2.0**-21),
    "log2": Function(torch.log2, 8, absolute=2.0**-21),
    "sqrt": Function(torch.sqrt, 4),
    "rsqrt": Function(torch.rsqrt, 8),
    "tanh": Function(torch.tanh, 8, absolute=2.0**-20),
    "hardware_tanh": Function(torch.tanh, HARDWARE_TANH_ROUNDOFFS, absolute=2.0**-20),
    "erf": Function(torch.erf, 8, absolute=2.0**-21),
    "sigmoid": Function(torch.sigmoid, 16, growth=4),
    "tf32": Function(lambda x: x, TF32_ROUNDOFFS),
}
_COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}
_BITWISE = {"&": operator.and_, "|": operator.or_, "^": operator.xor, "<<": operator.lshift, ">>": operator.rshift}
DIVISIONS = ("//", "%", "cdiv", "exact_div")


def operate(name: str, *args: Approx) -> Approx:
    """Any operator but `and` and `or`. An integer divisor of zero gives an arbitrary result."""
    if name == "uniform":
        result = _exact_or_unknown(uniform(*(arg.value for arg in args)), *args)
    else:
        result = _unary(name, *args) if len(args) == 1 else _binary(name, *args)
    return result.with_faults(*(arg.fault for arg in args))


def both(left: Approx, right: Approx) -> Approx:
    error = greatest(only_where(right.possibly, left.error), only_where(left.possibly, right.error))
    return Approx(left.value & right.value, error, greatest(left.fault, only_where(left.value, right.fault)))


def negation(x: Approx) -> Approx:
    return replace(x, value=~x.value)


def select(condition: Approx, then: Approx, otherwise: Approx) -> Approx:
    if then.is_float or otherwise.is_float:
        then, otherwise = as_float(then), as_float(otherwise)
    taken = condition.value
    error = total(only_where(taken, then.error), only_where(~taken, otherwise.error))
    if condition.error is not None:
        other_side = distance(then.value, otherwise.value) + torch.where(taken, otherwise.radius, then.radius)
        error = greatest(error, only_where(condition.error > 0, other_side))
    fault = greatest(condition.fault, only_where(taken, then.fault), only_where(~taken, otherwise.fault))
    return Approx(torch.where(taken, then.value, otherwise.value), error, fault)


def _unary(name: str, x: Approx) -> Approx:
    match name:
        case "not":
            return negation(x)
        case "~":
            return Approx(~x.value, x.error)
        case "neg":
            return Approx(-x.value, x.error)
        case "abs":
            return Approx(x.value.abs(), x.error)
        case "int":
            return Approx(x.value.long(), x.error)
        case "float":
            return as_float(x)
        case "detach":
            return Approx(x.value.detach(), x.error)
        case "isnan":
            return Approx(x.value.isnan(), None if x.error is None else (x.error == math.inf).double())
        case "floor" | "ceil" | "round":
            return through_monotone(getattr(torch, name), x) if x.is_float else x
        case "sin" | "cos":
            exact = Approx(x.value.sin() if name == "sin" else x.value.cos(), x.error)
            return computed_in_f32(exact, 8, 2.0**-20 + 2 * ROUNDOFF * x.magnitude)
    function = MONOTONE_FUNCTIONS[name]
    roundoffs = function.roundoffs + function.growth * x.magnitude if function.growth else function.roundoffs
    return computed_in_f32(through_monotone(function.compute, x), roundoffs, function.absolute)


def _binary(name: str, a: Approx, b: Approx) -> Approx:
    if name == "**":
        return _power(a, b)
    if a.is_float or b.is_float:
        a, b = as_float(a), as_float(b)
    if name in _COMPARISONS:
        return _compare(name, a, b)
    if name in _BITWISE:
        return _exact_or_unknown(_BITWISE[name](a.value, b.value), a, b)
    if name in ("maximum", "minimum"):
        return _at_corners(torch.maximum if name == "maximum" else torch.minimum, a, b)
    if name == "/":
        return _divide(a, b)
    if name in DIVISIONS:
        return _divide_floats(name, a, b) if a.is_float else _divide_integers(name, a, b)
    if name == "*":
        exact = _multiply(a, b)
    else:
        exact = Approx(a.value + b.value if name == "+" else a.value - b.value, total(a.error, b.error))
    return correctly_rounded(exact) if exact.is_float else exact


def _multiply(a: Approx, b: Approx) -> Approx:
    from_a = None if a.error is None else a.error * (b.magnitude + b.radius)
    from_b = None if b.error is None else b.error * a.magnitude
    error = total(from_a, from_b)
    return Approx(a.value * b.value, None if error is None else nan_as_unknown(error))


def _compare(name: str, a: Approx, b: Approx) -> Approx:
    value, margin = _COMPARISONS[name](a.value, b.value), total(a.error, b.error)
    if margin is None:
        return Approx(value)
    close = (a.value.double() - b.value.double()).abs() <= margin
    return Approx(value, ((close & (margin > 0)) | (margin == math.inf)).double())


def _exact_or_unknown(value: Tensor, *operands: Approx) -> Approx:
    error = total(*(each.error for each in operands))
    return Approx(value, error if error is None or value.dtype == torch.bool else unknown_where(error > 0))


def _at_corners(function: Callable[[Tensor, Tensor], Tensor], a: Approx, b: Approx) -> Approx:
    """Applies a function that is monotone in each operand, so that its extremes lie at the corners."""
    value = function(a.value, b.value)
    if (margin := total(a.error, b.error)) is None:
        return Approx(value)
    a_ends, b_ends = ([x.value.double()] if x.error is None else [x.low, x.high] for x in (a, b))
    corners = [function(x, y) for x in a_ends for y in b_ends]
    return Approx(value, only_where(margin > 0, enclose(value, corners, a, b)))


def _may_be_zero(x: Approx) -> Tensor:
    """Where rounding decides on which side of a pole the operand falls."""
    return (x.radius > 0) & (x.value.abs() <= x.radius)


def _divide(a: Approx, b: Approx) -> Approx:
    exact = Approx(a.value / b.value)
    if a.error is not None or b.error is not None:
        error = (a.radius + exact.magnitude * b.radius) / (b.value.abs() - b.radius)
        error = torch.where(_may_be_zero(b) | (a.radius == math.inf), math.inf, error.nan_to_num(0.0, math.inf))
        exact = Approx(exact.value, error)
    # Even an approximate reciprocal is exact for a power of two.
    by_power_of_two = torch.frexp(b.value).mantissa.abs() == 0.5
    approximate = computed_in_f32(exact, DIVISION_ROUNDOFFS)
    return Approx(exact.value, torch.where(by_power_of_two, correctly_rounded(exact).radius, approximate.radius))


def _divide_floats(name: str, a: Approx, b: Approx) -> Approx:
    quotient = _unary("floor", _divide(a, b))
    unsettled = unknown_where(a.value.isinf() | b.value.isinf())  # libraries disagree about these
    if name == "//":
        return Approx(quotient.value, quotient.radius + unsettled)
    remainder = _binary("-", a, _binary("*", quotient, b))
    return Approx(torch.remainder(a.value, b.value), remainder.radius + unsettled)


def _divide_integers(name: str, a: Approx, b: Approx) -> Approx:
    # Dead points hold anything, and the processor traps on 0, and on -1 under the least integer.
    divisor = torch.where((b.value == 0) | (b.value == -1), 1, b.value)
    if name == "%":
        return _exact_or_unknown(a.value % divisor, a, b)
    dividend = torch.where(b.value == -1, -a.value, a.value)
    return _exact_or_unknown(-(-dividend // divisor) if name == "cdiv" else dividend // divisor, a, b)


def _power(base: Approx, exponent: Approx) -> Approx:
    if not base.is_float and not exponent.is_float:
        return _exact_or_unknown(base.value**exponent.value, base, exponent)
    base = as_float(base)
    exact = _at_corners(torch.pow, base, exponent)
    if base.error is not None:
        exact = Approx(exact.value, exact.radius + unknown_where(_may_be_zero(base) & (exponent.value < 0)))
    if not exponent.is_float:
        return computed_in_f32(exact, 2 * exponent.magnitude + DIVISION_ROUNDOFFS)
    logarithm = Approx(base.magnitude.log()).magnitude
    return computed_in_f32(exact, 8 + 8 * exponent.magnitude * (1 + logarithm))

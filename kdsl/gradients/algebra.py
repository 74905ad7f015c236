"""Sums and products of adjoints, with constants folded and common factors taken out."""

import functools
import math
from collections import Counter
from collections.abc import Iterable

from kdsl.semantics import build
from kdsl.semantics.expr import Const, Expr, Op, loads_in, reduces

NOTHING: Expr = Const(0.0)
UNIT: Expr = Const(1.0)
_MOST_FACTORS = 12  # shared values could double their number with each multiplication


def factors_of(node: Expr) -> tuple[float, list[Expr]]:
    """A product's constant, and its other factors in order."""
    constant, found, pending = 1.0, list[Expr](), [node]
    while pending:
        match node := pending.pop():
            case Const(float(value)) if math.isfinite(value):
                constant *= value
            case Op("neg", (value,)):
                constant = -constant
                pending.append(value)
            case Op("*", (left, right)) if len(found) + len(pending) < _MOST_FACTORS and not node.is_integer:
                pending += (right, left)
            case _:
                found.append(node)
    return constant, found


def product(factors: Iterable[Expr], constant: float = 1.0) -> Expr:
    leading = [Const(abs(constant))] if abs(constant) != 1 else []
    result = functools.reduce(times, (*leading, *factors), UNIT)
    return negated(result) if constant < 0 else result


def times(left: Expr, right: Expr) -> Expr:
    if left is UNIT or right is UNIT:
        return build.as_float(right if left is UNIT else left)
    if (positive := _without_sign(left)) is not None:
        return negated(times(positive, right))
    if (positive := _without_sign(right)) is not None:
        return negated(times(left, positive))
    return build.op("*", left, right)


def over(dividend: Expr, divisor: Expr) -> Expr:
    """A uniform divisor becomes a factor, which can move out of a sum, or cancel."""
    if not divisor.axes:
        constant, factors = factors_of(dividend)
        if divisor in factors:
            factors.remove(divisor)
            return product(factors, constant)
        return times(dividend, build.op("/", UNIT, divisor))
    positive = _without_sign(dividend)
    return build.op("/", dividend, divisor) if positive is None else negated(over(positive, divisor))


def negated(node: Expr) -> Expr:
    return _without_sign(node) or build.op("neg", node)


def plus(left: Expr, right: Expr) -> Expr:
    """`p * a + p * b` is `p * (a + b)`, which is the form that a softmax's gradient should have."""
    if left is NOTHING or right is NOTHING:
        return right if left is NOTHING else left
    (first, ours), (second, theirs) = factors_of(left), factors_of(right)
    if common := Counter(ours) & Counter(theirs):
        rests = ((Counter(each) - common).elements() for each in (ours, theirs))
        total = plus(*map(product, rests, (first, second)))
        return times(product(common.elements()), total)
    if (positive := _without_sign(right)) is not None:
        return build.op("-", left, positive)
    positive = _without_sign(left)
    return build.op("+", left, right) if positive is None else build.op("-", right, positive)


def is_scale(node: Expr) -> bool:
    """Whether it is one number for the whole call, which takes no load to work out."""
    return not node.axes and not loads_in(node) and not reduces(node)


def _without_sign(node: Expr) -> Expr | None:
    return node.args[0] if isinstance(node, Op) and node.op == "neg" else None

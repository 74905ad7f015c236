"""Recognises the spellings of `log1p` and `expm1`, which avoid catastrophic cancellation."""

import math

from kdsl.semantics import build
from kdsl.semantics.expr import F32, Const, Expr, Op

_ZERO, _ONE, _MINUS_ONE = Const(0.0), Const(1.0), Const(-1.0)
_MOST_TERMS = 6


def without_cancellation(node: Expr) -> Expr:
    """`log(1 + e)` and `exp(e) - 1`, however they are spelt, in the forms that keep their digits for a small `e`."""
    match node:
        case Op("log", (argument,)):
            return _logarithm(argument) or node
        case Op("log2", (argument,)) if (natural := _logarithm(argument)) is not None:
            return build.op("*", natural, Const(1 / math.log(2)))
        case Op("+" | "-") if node.types == F32:
            for term, constant in _orders(node):
                match term:
                    case Op("exp", (power,)) if constant is _MINUS_ONE:
                        return build.op("expm1", power)
                    case Op("neg", (Op("exp", (power,)),)) if constant is _ONE:
                        return build.op("-", _ZERO, build.op("expm1", power))  # 1 - exp(0) is 0, not -0
    return node


def _logarithm(argument: Expr) -> Expr | None:
    if (excess := _less_one(argument)) is None:
        return None
    near_one = build.op("log1p", excess)
    if _ONE in argument.children:
        return near_one
    # Near 0 it is the argument as written that has the digits, as in 1 - p + eps or 1 - exp(e).
    return build.select(build.op(">", excess, Const(-0.5)), near_one, build.op("log", argument))


def _less_one(node: Expr, depth: int = _MOST_TERMS) -> Expr | None:
    """The other terms of a sum that has a term of 1."""
    match node:
        case Op("-", (zero, Op("expm1", (power,)))) if zero is _ZERO:
            return build.op("neg", build.op("exp", power))
        case Op("+" | "-") if node.types == F32 and depth:
            for first, second in _orders(node):
                if first is _ONE:
                    return second
            for first, second in _orders(node):
                if (rest := _less_one(first, depth - 1)) is not None:
                    return build.op("+", rest, second)
    return None


def _orders(node: Op) -> tuple[tuple[Expr, Expr], ...]:
    """The two terms that a sum or difference adds, either way round."""
    left, right = node.args
    right = build.op("neg", right) if node.op == "-" else right
    return (left, right), (right, left)

"""The derivative of each op: the adjoint of an operand, given that of the result."""

import math
from collections.abc import Callable

from kdsl.gradients.algebra import NOTHING, UNIT, negated, over, product, times
from kdsl.semantics import build
from kdsl.semantics.build import op
from kdsl.semantics.expr import ZERO, Const, Expr, Op
from kdsl.semantics.ops import ROUNDINGS

# Each takes the result's adjoint, the result and then the operands.
_Rule = Callable[..., Expr]


def _base_of_power(g: Expr, _: Expr, base: Expr, exponent: Expr) -> Expr:
    lower = exponent - 1
    slope = times(exponent, base if isinstance(lower, Const) and lower.value == 1 else op("**", base, lower))
    return times(g, build.select(op("==", exponent, ZERO), NOTHING, slope))


def _exponent_of_power(g: Expr, y: Expr, base: Expr, _: Expr) -> Expr:
    return times(g, build.select(op("==", base, ZERO), NOTHING, y * op("log", base)))


RULES: dict[str, tuple[_Rule, ...]] = {
    "+": (lambda g, *_: g, lambda g, *_: g),
    "-": (lambda g, *_: g, lambda g, *_: negated(g)),
    "neg": (lambda g, *_: negated(g),),
    "*": (lambda g, y, a, b: times(g, b), lambda g, y, a, b: times(g, a)),
    "/": (lambda g, y, a, b: over(g, b), lambda g, y, a, b: negated(over(times(g, y), b))),
    "%": (lambda g, *_: g, lambda g, y, a, b: negated(times(g, a // b))),
    "**": (_base_of_power, _exponent_of_power),
    "exp": (lambda g, y, x: times(g, y),),
    "exp2": (lambda g, y, x: product((g, y), math.log(2)),),
    "expm1": (lambda g, y, x: times(g, op("exp", x)),),
    "log": (lambda g, y, x: over(g, x),),
    "log2": (lambda g, y, x: over(product((g,), 1 / math.log(2)), x),),
    "log1p": (lambda g, y, x: over(g, UNIT + x),),
    "sqrt": (lambda g, y, x: over(product((g,), 0.5), y),),
    "rsqrt": (lambda g, y, x: product((g, y, y, y), -0.5),),
    "sin": (lambda g, y, x: times(g, op("cos", x)),),
    "cos": (lambda g, y, x: negated(times(g, op("sin", x))),),
    "tanh": (lambda g, y, x: times(g, UNIT - y * y),),
    "erf": (lambda g, y, x: product((g, op("exp", -(x * x))), 2 / math.sqrt(math.pi)),),
    "sigmoid": (lambda g, y, x: product((g, y, UNIT - y)),),
    "abs": (lambda g, y, x: build.select(x > 0, g, build.select(x < 0, negated(g), NOTHING)),),
    "tf32": (lambda g, *_: g,),
    "float": (lambda g, *_: g,),  # of a value that is an integer for some types
}
FLAT = (*ROUNDINGS, "//", "detach")  # no gradient passes through these


def picks_first(node: Op, prefers_second: bool) -> Expr:
    """Whether a `maximum` or `minimum` takes its first operand."""
    first, second = node.args if node.op == "maximum" else node.args[::-1]
    return first > second if prefers_second else first >= second

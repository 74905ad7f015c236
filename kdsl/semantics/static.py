"""Works out static expressions: those of sizes, types and options alone."""

import math
import operator
from collections.abc import Callable, Collection, Mapping
from typing import Any

from kdsl.semantics.expr import Const, Expr, Given, Op, Select, Variable

_MOST_BITS = 256


def _exact_div(a: int, b: int) -> int:
    if a % b:
        raise ArithmeticError(f"{a} is not a multiple of {b}")
    return a // b


def _bounded(grow: Callable[[Any, Any], Any], bits: Callable[[int, int], int]) -> Callable[[Any, Any], Any]:
    """Python would spend hours on 9 ** 9 ** 9. `bits` gives roughly the length of an integer result."""

    def apply(a: Any, b: Any) -> Any:
        if isinstance(a, int) and isinstance(b, int) and bits(a, b) > _MOST_BITS:
            raise OverflowError("the result does not fit in 64 bits")
        return grow(a, b)

    return apply


OPERATIONS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": _bounded(operator.mul, lambda a, b: a.bit_length() + b.bit_length()),
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": _bounded(
        lambda a, b: math.pow(a, b) if isinstance(a, float) else a**b, lambda a, b: (a.bit_length() - 1) * b
    ),
    "<<": _bounded(operator.lshift, lambda a, b: b),
    ">>": operator.rshift,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "neg": operator.neg,
    "~": operator.invert,
    "not": operator.not_,
    "exact_div": _exact_div,
    "cdiv": lambda a, b: -(-a // b),
    "maximum": max,
    "minimum": min,
    "abs": abs,
    "float": float,
    **dict.fromkeys(("int", "wide", "saturate"), int),
    "floor": lambda x: float(math.floor(x)),
    "ceil": lambda x: float(math.ceil(x)),
    "round": lambda x: float(round(x)),
    "expm1": math.expm1,
    "log1p": math.log1p,
    "rsqrt": lambda x: 1 / math.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + math.exp(-x)),
    "tf32": float,
    **{name: getattr(math, name) for name in ("exp", "exp2", "log", "log2", "sqrt", "sin", "cos", "tanh", "erf")},
}


def evaluate(
    node: Expr,
    values: Mapping[str, Any],
    given: Collection[str] = (),
    rounded: Callable[[Expr, Any], Any] = lambda _, value: value,
) -> Any:
    """Raises ArithmeticError or ValueError where Python would, and for a shape's `/` that is not exact.

    `rounded` gets each step with its result, and gives the value to go on with.
    """
    done: dict[Expr, Any] = {}

    def visit(part: Expr) -> Any:
        if part not in done:
            done[part] = rounded(part, compute(part))
        return done[part]

    def compute(part: Expr) -> Any:
        match part:
            case Const(value):
                return value
            case Variable(name):
                return values[name]
            case Given(name):
                return name in given
            case Select(condition, then, otherwise):
                return visit(then if visit(condition) else otherwise)
            case Op("and", (left, right)):
                return visit(left) and visit(right)
            case Op("or", (left, right)):
                return visit(left) or visit(right)
            case Op(op, args):
                return OPERATIONS[op](*map(visit, args))
        raise TypeError(f"{type(part).__name__} is not static")

    return visit(node)

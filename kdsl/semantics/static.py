"""Evaluates static expressions: those of sizes, types and options alone."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from kdsl.semantics.expr import Const, Expr, Given, Op, Select, Variable
from kdsl.semantics.ops import apply_on_host

_Values = Mapping[str, Any]
_Rounding = Callable[[Expr, Any], Any]


def evaluate(node: Expr, values: _Values, given: Collection[str] = (), rounded: _Rounding | None = None) -> Any:
    """The node's value. Raises ArithmeticError or ValueError where Python would, and for an inexact `/` of a shape.

    `rounded` gets each step with its result, and gives the value to go on with.
    """
    done: dict[Expr, Any] = {}

    def visit(part: Expr) -> Any:
        if part not in done:
            done[part] = rounded(part, compute(part)) if rounded else compute(part)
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
                return apply_on_host(op, *map(visit, args))
        raise TypeError(f"{type(part).__name__} is not static")

    return visit(node)


def evaluate_or(otherwise: Any, node: Expr, values: _Values, given: Collection[str] = ()) -> Any:
    """`otherwise` where the expression has no value."""
    try:
        return evaluate(node, values, given)
    except (ArithmeticError, ValueError):
        return otherwise

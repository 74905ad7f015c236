"""The values that an integer can take, from its types and constants alone."""

import math

from kdsl.semantics.dtypes import DTYPES
from kdsl.semantics.expr import BOOL, Cast, Const, Expr, Load, Op, Select, Tensor, cached_on_node

Limits = tuple[float, float]
_ANY = (-math.inf, math.inf)


@cached_on_node
def limits(node: Expr) -> Limits:
    """The least and the greatest value of an integer."""
    if not node.is_integer:
        return (0, 1) if node.types == BOOL else _ANY
    match node:
        case Const(int(value)):
            return value, value
        case Load(Tensor(element=element)) | Cast(element):
            types = [DTYPES[choice] for choice in element.choices]
            return min(each.min for each in types), max(each.max for each in types)
        case Select(_, then, otherwise):
            (a, b), (c, d) = limits(then), limits(otherwise)
            return min(a, c), max(b, d)
        case Op("int", (value,)):
            return limits(value)
        case Op("neg", (value,)):
            return _combined("-", 0, 0, *limits(value))
        case Op(op, (left, right)):
            return _combined(op, *limits(left), *limits(right))
    return getattr(node, "limits", _ANY)  # a schedule's own nodes say what they hold


def is_within(node: Expr, least: float, greatest: float) -> bool:
    low, high = limits(node)
    return least <= low and high <= greatest


def _combined(op: str, a: float, b: float, c: float, d: float) -> Limits:
    """The limits of an operator's result, for operands within [a, b] and [c, d]."""
    is_finite = math.isfinite(b - a + d - c)
    match op:
        case "+":
            return a + c, b + d
        case "-":
            return a - d, b - c
        case "*" if is_finite:
            corners = (a * c, a * d, b * c, b * d)
            return min(corners), max(corners)
        case "&" if a >= 0 or c >= 0:
            return 0, min(b if a >= 0 else math.inf, d if c >= 0 else math.inf)
        case "|" | "^" if is_finite and a >= 0 and c >= 0:
            return 0, 2 ** int(max(b, d)).bit_length() - 1
        case ">>" if is_finite and c == d and 0 <= c < 32:
            return int(a) >> int(c), int(b) >> int(c)
        case ">>" | "//" if a >= 0 and c >= (op == "//"):
            return 0, b
        case "%" if c > 0:
            return 0, d - 1
    return _ANY

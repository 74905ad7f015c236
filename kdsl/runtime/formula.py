"""Formulas: arithmetic on sizes, options and knobs in Python's syntax. They are interpreted, never executed.

`/` between integers must be exact, as in a shape. A dotted name, such as `tile.m`, is one variable.
"""

import ast
import functools
import inspect
import math
import operator
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

from kdsl.runtime.dtypes import TORCH_TYPES, TRITON_TYPES

Values = Mapping[str, Any]
_Evaluator = Callable[[Values], Any]
NOMINAL = "sizes.nominal"  # set among values whose sizes are no call's, so that `/` rounds up and need not be exact
_EXACT = (ast.Add, ast.Sub, ast.Mult, ast.Div)


def _divide(a: Any, b: Any, may_round: bool) -> Any:
    if not isinstance(a, int) or not isinstance(b, int):
        return a / b
    if a % b and not may_round:
        raise ArithmeticError(f"{a} is not a multiple of {b}")
    return _cdiv(a, b)


def _cdiv(a: int, b: int) -> int:
    return -(-a // b)


def _next_power_of_2(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def _main_tile(length: int, least: int) -> int:
    """The larger of two powers of two that cover a length, such as 64 for 80, or the one that wastes little."""
    whole = _next_power_of_2(length)
    return max(whole // 2 if length <= whole * 3 // 4 and whole >= 4 * least else whole, least)


def _rest_tile(length: int, least: int) -> int:
    rest = length - _main_tile(length, least)
    return max(_next_power_of_2(rest), least) if rest > 0 else 0


_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: lambda a, b: a**b if isinstance(a, int) and isinstance(b, int) and b <= 64 else math.pow(a, b),
    ast.LShift: lambda a, b: a << min(b, 128),
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.USub: operator.neg,
    ast.Invert: operator.invert,
    ast.Not: operator.not_,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: each for name, each in vars(math).items() if inspect.isbuiltin(each)},  # so a new built-in needs no entry
    **{each.__name__: each for each in (min, max, abs, int, float)},
    "floor": lambda x: float(math.floor(x)),
    "ceil": lambda x: float(math.ceil(x)),
    "round": lambda x: float(round(x)),
    "rsqrt": lambda x: 1 / math.sqrt(x),
    "sigmoid": lambda x: (1 + math.tanh(x / 2)) / 2,
    "cdiv": _cdiv,
    "next_power_of_2": _next_power_of_2,
    "main_tile": _main_tile,
    "rest_tile": _rest_tile,
    "overlapped": lambda *times: sum(each**4 for each in times) ** 0.25,
    "dtype": TRITON_TYPES.__getitem__,
    "bytes_of": lambda name: TORCH_TYPES[name].itemsize,
    # Whether TMA can step along an outer dimension.
    "describable": lambda length, stride, size: (
        length == 1 or (1 < length < 2**31 and stride > 0 == stride * size % 16)
    ),
    # How many tiles cover a range, and whether they do so with no lane to spare.
    "tiles": lambda length, tile: _cdiv(max(length, 0), tile),
    "divides": lambda tile, length: length > 0 and length % tile == 0,
    # The power of two that covers a length, or the largest within a limit if that is smaller.
    "fit": lambda length, limit: min(_next_power_of_2(length), 1 << (max(limit, 1).bit_length() - 1)),
}


def evaluate(formula: str, values: Values) -> Any:
    return _compiled(formula)(values)


@functools.cache
def variables(formula: str) -> tuple[str, ...]:
    nodes = list(ast.walk(ast.parse(formula, mode="eval")))
    parts = {
        id(node.func if isinstance(node, ast.Call) else node.value)
        for node in nodes
        if isinstance(node, ast.Call | ast.Attribute)
    }
    return tuple(
        dict.fromkeys(ast.unparse(n) for n in nodes if isinstance(n, ast.Name | ast.Attribute) and id(n) not in parts)
    )


def solve(formula: str, unknown: str, result: int, values: Values) -> Fraction | None:
    """The unknown's value, where the formula is a * x + b or a / x + b. None if the result leaves it open."""
    if unknown not in _solvable(formula):
        return None
    try:
        one, two, three = (evaluate(formula, {**values, unknown: Fraction(x)}) for x in (1, 2, 3))
    except ZeroDivisionError:
        return None
    if one == two:
        return None
    if three - two == two - one:
        return Fraction(1 + (result - one) / (two - one))
    scale = 2 * (one - two)
    rest = one - scale
    if three != scale / 3 + rest:
        return None
    return Fraction(scale / (result - rest) if result != rest else -1)


@functools.cache
def _solvable(formula: str) -> frozenset[str]:
    """A name under a rounding operation is checked, but never solved."""
    hidden: set[str] = set()
    for node in ast.walk(ast.parse(formula, mode="eval")):
        if isinstance(node, ast.Call | ast.IfExp) or (isinstance(node, ast.BinOp) and not isinstance(node.op, _EXACT)):
            hidden.update(variables(ast.unparse(node)))
    return frozenset(variables(formula)) - hidden


@functools.cache
def _compiled(formula: str) -> _Evaluator:
    return _compile(ast.parse(formula, mode="eval").body)


def _compile(node: ast.expr) -> _Evaluator:
    match node:
        case ast.Constant(value):
            return lambda _: value
        case ast.Name() | ast.Attribute():
            return operator.itemgetter(ast.unparse(node))
        case ast.BinOp(left, ast.Div(), right):
            first, second = _compile(left), _compile(right)
            return lambda values: _divide(first(values), second(values), NOMINAL in values)
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            apply, first, second = _OPERATORS[type(op)], _compile(left), _compile(right)
            return lambda values: apply(first(values), second(values))
        case ast.UnaryOp(op, operand):
            apply, first = _OPERATORS[type(op)], _compile(operand)
            return lambda values: apply(first(values))
        case ast.BoolOp(op, operands):
            combine, parts = all if isinstance(op, ast.And) else any, list(map(_compile, operands))
            return lambda values: combine(part(values) for part in parts)
        case ast.IfExp(test, body, orelse):
            condition, then, otherwise = map(_compile, (test, body, orelse))
            return lambda values: then(values) if condition(values) else otherwise(values)
        case ast.Call(ast.Name(name), args, []):
            apply, parts = _FUNCTIONS[name], list(map(_compile, args))
            return lambda values: apply(*[part(values) for part in parts])
    raise ValueError(f"not a formula: {ast.unparse(node)}")

"""Formulas: arithmetic on sizes, options and knobs in Python's syntax. Their text is parsed, and never executed.

`/` between integers must be exact, as in a shape. A dotted name, such as `tile.m`, is one variable.
"""

import ast
import functools
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

from kdsl.runtime.transcription import Code, Transcriber

Values = Mapping[str, Any]
NOMINAL = "sizes.nominal"  # set among values whose sizes are no call's, so that `/` rounds up and need not be exact
TRACE = "call.trace"  # set among values that may be symbols, to the trace that records what becomes of them
_EXACT = (ast.Add, ast.Sub, ast.Mult, ast.Div)


def evaluate(formula: str, values: Values) -> Any:
    return values[TRACE].evaluate(formula, values) if TRACE in values else _compiled(formula)(values)


@functools.cache
def parse(formula: str) -> ast.expr:
    return ast.parse(formula, mode="eval").body


@functools.cache
def variables(formula: str) -> tuple[str, ...]:
    nodes = list(ast.walk(parse(formula)))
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
    for node in ast.walk(parse(formula)):
        if isinstance(node, ast.Call | ast.IfExp) or (isinstance(node, ast.BinOp) and not isinstance(node.op, _EXACT)):
            hidden.update(variables(ast.unparse(node)))
    return frozenset(variables(formula)) - hidden


class _Lookups(Transcriber):
    def variable(self, name: str) -> Code:
        return Code(f"values[{name!r}]")

    def may_round(self) -> Code:
        return Code(f"({NOMINAL!r} in values)")


@functools.cache
def _compiled(formula: str) -> Callable[[Values], Any]:
    writer = _Lookups()
    return writer.define("values", [f"return {writer.transcribe(parse(formula)).text}"])

"""Lets the writers of this folder, which work in text, put formulas in f-strings and get formulas back."""

import ast
import functools

from kdsl.semantics import build
from kdsl.semantics.expr import Const, Expr, Index, Op, Select, Term
from kdsl.semantics.formula import Formula, host_call
from kdsl.semantics.formula import text as formula

__all__ = ["extent", "formula", "operand", "parsed"]

_OPERATORS: dict[type, str] = {
    ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "exact_div", ast.FloorDiv: "//", ast.Mod: "%", ast.Pow: "**",
    ast.LShift: "<<", ast.RShift: ">>", ast.BitAnd: "&", ast.BitOr: "|", ast.BitXor: "^", ast.Lt: "<", ast.LtE: "<=",
    ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!=", ast.USub: "neg", ast.Invert: "~", ast.Not: "not",
    ast.And: "and", ast.Or: "or",
}  # fmt: skip


def operand(node: Expr, _spec: str = "") -> str:
    return f"({formula(node)})"


Expr.__format__ = operand  # type: ignore[method-assign, assignment]


def extent(index: Index) -> str:
    return formula(build.length(index))


@functools.cache
def parsed(value: Formula | str) -> Formula:
    return _parsed(ast.parse(value, mode="eval").body) if isinstance(value, str) else value


def _parsed(node: ast.expr) -> Formula:
    match node:
        case ast.Constant(bool() | int() | float() | str() as value):
            return Const(value)
        case ast.Name(name):
            return Term(name)
        case ast.Attribute(ast.Name(prefix), name):
            return Term(f"{prefix}.{name}")
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            return Op(_OPERATORS[type(op)], (_parsed(left), _parsed(right)))
        case ast.UnaryOp(op, value):
            return Op(_OPERATORS[type(op)], (_parsed(value),))
        case ast.BoolOp(op, parts):
            return functools.reduce(lambda a, b: Op(_OPERATORS[type(op)], (a, b)), map(_parsed, parts))
        case ast.IfExp(test, then, otherwise):
            return Select(_parsed(test), _parsed(then), _parsed(otherwise))
        case ast.Call(ast.Name(name), args):
            return host_call(name, *map(_parsed, args))
    raise ValueError(f"not a formula: {ast.unparse(node)}")

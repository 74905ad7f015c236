"""Constructors that keep the graph well typed: they insert conversions and fold constants.

They are also the operators of `Expr`: `a + 1` is `op("+", a, ONE)`.
"""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from kdsl.semantics import expr
from kdsl.semantics.dtypes import ValueType
from kdsl.semantics.expr import BOOL, CHOICE, F32, FALSE, ONE, TRUE, ZERO, Const, Expr, Op, Reduce, Select, promote
from kdsl.semantics.index_width import estimate, magnitude
from kdsl.semantics.ops import OPS, ROUNDINGS, Rule, apply_on_host
from kdsl.semantics.primitives import GROWING, PICKS

_LARGE_SIZE = 2**24
_NEARLY_64_BITS = Const(2.0**62)
_OPPOSITE = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "==": "!=", "!=": "=="}
_METHODS = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "neg": "neg",
    "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "and": "and", "or": "or", "invert": "not",
}  # fmt: skip
_RIGHT_IDENTITY = {"+": ZERO, "-": ZERO, "*": ONE, "//": ONE, "cdiv": ONE, "exact_div": ONE}


def op(name: str, *args: Expr) -> Expr:
    if name in ("and", "or"):
        return _logical(name, *args)
    if name == "not":
        return negate(args[0])
    if name == "**" and isinstance(args[1], Const) and args[1].is_integer:
        base = as_number(args[0])
        args = (base if int(args[1].value) >= 0 else as_float(base), args[1])
    elif OPS[name].rule is Rule.FLOAT:
        args = tuple(map(as_float, args))
    elif not (name in ("&", "|", "^", "==", "!=") and promote(arg.types for arg in args) in (BOOL, CHOICE)):
        args = _unify(*map(as_number, args))
    if name in ROUNDINGS and args[0].is_integer:
        return args[0]
    if args[-1] is _RIGHT_IDENTITY.get(name) and args[0].is_integer:
        return args[0]
    if name in ("+", "*") and args[0] is _RIGHT_IDENTITY[name]:
        return args[1]
    return _fold(Op(name, args))


@functools.lru_cache(maxsize=2**14, typed=True)  # kernels have most of their formulas in common
def apply(name: str, *args: expr.Operand) -> Expr:
    operands = tuple(map(as_node, args))
    if name == "*" and ZERO in operands and all(each.is_static and each.is_integer for each in operands):
        return ZERO
    return op(name, *operands)


def as_node(value: expr.Operand) -> Expr:
    return value if isinstance(value, Expr) else Const(value)


def select(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    if then.types != otherwise.types:
        then, otherwise = _unify(as_number(then), as_number(otherwise))
    if isinstance(condition, Const):
        return then if condition.value else otherwise
    return then if then is otherwise else Select(condition, then, otherwise)


def negate(condition: Expr) -> Expr:
    match condition:
        case Const(value):
            return Const(not value)
        case Op("not", (inner,)):
            return inner
        case Op(name, (left, right)) if name in _OPPOSITE and ValueType.F32 not in left.types | right.types:
            return Op(_OPPOSITE[name], (left, right))  # not for floats, where NaN fails both
    return Op("not", (condition,))


def all_of(conditions: Iterable[Expr]) -> Expr:
    return _chain("and", dict.fromkeys(conditions), TRUE)


def any_of(conditions: Iterable[Expr]) -> Expr:
    parts = dict.fromkeys(conditions)
    is_certain = any(each.is_static and negate(each) in parts for each in parts)
    return TRUE if is_certain else _chain("or", parts, FALSE)


def product(factors: Iterable[Expr]) -> Expr:
    return _chain("*", factors, ONE)


def total(terms: Iterable[Expr]) -> Expr:
    return _chain("+", terms, ZERO)


def length(index: expr.Index) -> Expr:
    """`hi - lo`, which is negative for some empty ranges."""
    return op("-", index.hi, index.lo)


def refolded(root: Expr, changes: Mapping[Any, Expr]) -> Expr:
    """The root with some nodes replaced, and with integer and logical constants folded again."""

    def step(old: Expr, new: Expr) -> Expr:
        if old in changes or new is old:
            return changes.get(old, old)
        if isinstance(new, Select):
            return select(*new.children)
        return op(new.op, *new.args) if isinstance(new, Op) and new.types != F32 else new

    return expr.rewrite(root, step)


def as_number(value: Expr) -> Expr:
    return _fold(Op("int", (value,))) if value.types == BOOL else value


def as_float(value: Expr) -> Expr:
    match value:
        case _ if value.types == F32:
            return value
        case Reduce(kind) if kind in PICKS:  # so that an empty domain gives an infinity
            return replace(value, body=as_float(value.body))
        case Op("**", (base, exponent)):  # so that 10 ** i need not fit an integer
            return op("**", as_float(base), exponent)
        case Select(condition, then, otherwise) if type(then) is type(otherwise) is Const or _is_extreme(value):
            return Select(condition, as_float(then), as_float(otherwise))
    exact = _fold(Op("float", (value,)))
    if not value.is_integer or _is_for_the_host(value) or not _may_pass_64_bits(value):
        return exact
    rough = _in_floats(value)
    return Select(Op(">=", (Op("abs", (rough,)), _NEARLY_64_BITS)), rough, exact)


def converted_from(value: Expr) -> Expr | None:
    """The integer that `as_float` made this of."""
    if isinstance(value, Select) and _NEARLY_64_BITS in value.condition.children:
        value = value.otherwise
    return value.args[0] if isinstance(value, Op) and value.op == "float" and value.args[0].is_integer else None


@functools.lru_cache(maxsize=1024)  # terms share values
def _in_floats(value: Expr) -> Expr:
    """An integer, with the steps that could pass 64 bits done in floats."""
    if estimate(magnitude(value), _LARGE_SIZE) >= 2**63:
        match value:
            case Op("+" | "-" | "*" | "neg" | "abs" as name, args):
                return op(name, *map(_in_floats, args))
            case Op("maximum" | "minimum" as name, args) if any(map(_may_pass_64_bits, args)):
                return op(name, *map(_in_floats, args))
            case Op("**", (base, exponent)):
                return op("**", _in_floats(base), exponent)
            case Op("<<", (base, bits)):
                return op("*", _in_floats(base), op("exp2", bits))
            case Select(condition, then, otherwise) if any(map(_may_pass_64_bits, (then, otherwise))):
                return Select(condition, _in_floats(then), _in_floats(otherwise))
            case Reduce(kind, indices, predicate, body) if kind in GROWING:
                return Reduce(kind, indices, predicate, _in_floats(body))
    return _fold(Op("float", (value,)))


def _may_pass_64_bits(value: Expr) -> bool:
    return _in_floats(value) is not _fold(Op("float", (value,)))


@expr.cached_on_node
def _is_for_the_host(value: Expr) -> bool:
    """Whether it is a formula that no spec could write. The host's integers have no limit."""
    return value.is_static and (value.IS_HOST_ONLY or any(map(_is_for_the_host, value.children)))


def _is_extreme(value: Expr, depth: int = 4) -> bool:
    if isinstance(value, Select) and depth:
        return _is_extreme(value.then, depth - 1) or _is_extreme(value.otherwise, depth - 1)
    return isinstance(value, Reduce) and value.kind in PICKS


def _chain(name: str, operands: Iterable[Expr], neutral: Expr) -> Expr:
    return functools.reduce(functools.partial(op, name), operands, neutral)


def _unify(*values: Expr) -> tuple[Expr, ...]:
    return tuple(map(as_float, values)) if promote(value.types for value in values) == F32 else values


def _logical(name: str, left: Expr, right: Expr) -> Expr:
    neutral, decisive = (TRUE, FALSE) if name == "and" else (FALSE, TRUE)
    if left is neutral or right is decisive:
        return right
    return left if right is neutral or left is decisive else Op(name, (left, right))


def _fold(node: Op) -> Expr:
    values = [arg.value for arg in node.args if isinstance(arg, Const)]
    if len(values) < len(node.args) or not node.is_static or any(value != value for value in values):
        return node
    try:
        result = apply_on_host(node.op, *values)
    except (ArithmeticError, ValueError):
        return node  # log(0) and the like keep their IEEE meaning
    return node if isinstance(result, int) and not -(2**63) <= result < 2**63 else Const(result)


def _truth(node: Expr) -> bool:
    """Code may test an optional expression for None, but not a condition on knobs and terms."""
    is_condition = isinstance(node, expr.Term) or (node.is_static and node.types == BOOL)
    if is_condition and any(isinstance(each, expr.Knob | expr.Term) for each in expr.walk(node)):
        raise TypeError("only a call gives this condition a value; use &, |, ~ and select")
    return True


def _overload(method: str, name: str) -> None:
    setattr(Expr, f"__{method}__", lambda *args: apply(name, *args))
    if name in (*_RIGHT_IDENTITY, "/"):
        setattr(Expr, f"__r{method}__", lambda right, left: apply(name, left, right))


for _method, _name in _METHODS.items():
    _overload(_method, _name)
Expr.__bool__ = _truth  # type: ignore[attr-defined]  # hidden, so that mypy reports any other truth test

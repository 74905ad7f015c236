"""Formulas: static expressions that the host evaluates for each new call, such as a grid or a knob's default.

They are built with the operators of `Expr` and the functions here, and printed last. kdsl/runtime/formula.py evaluates
the text.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

from kdsl.semantics import build, expr, printing
from kdsl.semantics.dtypes import DTYPES, Element, ValueType
from kdsl.semantics.expr import ONE, Const, Expr, Given, Knob, Op, Operand, Option, Select, Size, Term, Types, walk
from kdsl.semantics.limits import MOST_WRITTEN_OUT, check_written_out
from kdsl.semantics.names import python_name
from kdsl.semantics.ops import OPS
from kdsl.semantics.printing import Text

Formula = Expr  # one that is static
Substitution = Mapping[Any, Formula]  # by knob or term

_IDEMPOTENT = ("and", "or", "maximum", "minimum")
_LONG_TEXT = 100_000  # characters


class HostCall(Expr):
    """A function that formulas have and specs do not."""

    IS_HOST_ONLY = True
    function: str
    args: tuple[Formula, ...]
    type: ValueType

    @cached_property
    def types(self) -> Types:
        return frozenset({self.type})


class Terms:
    """The terms under one prefix, as attributes."""

    def __init__(self, prefix: str, type: ValueType = ValueType.INT) -> None:
        self._prefix, self._type = prefix, type

    def __getattr__(self, name: str) -> Term:
        return Term(f"{self._prefix}.{name}", self._type)


class _Knobs:
    def __getattr__(self, name: str) -> Knob:
        return Knob(name, ValueType.INT)


gpu, config = Terms("gpu"), _Knobs()
NONE = Term("None")  # as the value of a compiler option, it leaves the option out


def equal(left: Operand, right: Operand) -> Formula:
    return Const(True) if left is right else build.apply("==", left, right)


def where(condition: Formula, then: Operand, otherwise: Operand) -> Formula:
    return build.select(condition, build.as_node(then), build.as_node(otherwise))


def minimum(*values: Operand) -> Formula:
    return functools.reduce(functools.partial(build.apply, "minimum"), dict.fromkeys(map(build.as_node, values)))


def maximum(*values: Operand) -> Formula:
    return functools.reduce(functools.partial(build.apply, "maximum"), dict.fromkeys(map(build.as_node, values)))


def largest(values: Iterable[Operand]) -> Formula:
    """1 if there are none."""
    return maximum(*list(values) or [ONE])


def cdiv(dividend: Operand, divisor: Operand) -> Formula:
    return build.apply("cdiv", dividend, divisor)


def next_power_of_2(count: Operand) -> Formula:
    return host_call("next_power_of_2", count)


def fit(length: Operand, limit: Operand) -> Formula:
    """The power of two that covers a length, or the largest within a limit if that is smaller."""
    return host_call("fit", length, limit)


def num_tiles(length: Operand, tile: Operand) -> Formula:
    """`cdiv`, but 0 for a negative length."""
    return host_call("tiles", length, tile)


def divides(tile: Operand, length: Operand) -> Formula:
    """Whether one or more tiles cover a length with no lane to spare."""
    return host_call("divides", tile, length, type=ValueType.BOOL)


def dtype(name: Operand) -> Formula:
    """Triton's type of that name."""
    return host_call("dtype", name, type=ValueType.CHOICE)


def type_name(element: Element) -> Formula:
    return Const(element.name) if element.is_fixed else Option(element.name, ValueType.CHOICE)


def type_bytes(element: Element) -> Formula:
    sizes = {DTYPES[choice].size for choice in element.choices}
    return Const(*sizes) if len(sizes) == 1 else host_call("bytes_of", type_name(element))


def host_call(function: str, *args: Operand, type: ValueType = ValueType.INT) -> Formula:
    return HostCall(function, tuple(map(build.as_node, args)), type)


def replaced(formula: Formula, changes: Substitution) -> Formula:
    """With other formulas in place of some knobs and terms. A knob and a term of one name are the same variable."""
    by_name = {text(variable): new for variable, new in changes.items()}
    variables = (each for each in walk(formula) if isinstance(each, Knob | Term | Size)) if changes else ()
    found = {each: by_name[text(each)] for each in variables if text(each) in by_name}
    return build.refolded(formula, found) if found else formula


def dotted_name(name: str) -> str:
    """A knob's or term's name as Python sees it."""
    return ".".join(map(python_name, name.split(".")))


def text(formula: Formula) -> str:
    return _printed(formula).text


@functools.lru_cache(maxsize=2**14)
def _printed(node: Formula) -> Text:
    printed = _print(node)
    if len(printed.text) > _LONG_TEXT:  # a shared part is written again at each use
        check_written_out(node)
    return printed


def _print(node: Formula) -> Text:
    match node:
        case Const(float(value)) if not math.isfinite(value):
            return Text(f"float('{value}')")
        case Const(value):
            return printing.literal(repr(value))
        case Term(name):
            return Text(name if node is NONE else dotted_name(name))
        case Knob(name):  # a dot keeps it apart from any name in a spec
            return Text(dotted_name(name if "." in name else f"config.{name}"))
        case expr.Variable(name):
            return Text(python_name(name))
        case Given(name):
            return Text(f"given.{python_name(name)}")
        case Select():
            return printing.conditional(*map(_printed, node.children))
        case HostCall(function, args):
            return printing.call(function, *map(_printed, args))
        case Op(name, (value,)) if OPS[name].formula == "":
            return _printed(value)
        case Op("maximum" | "minimum" as name) if node.is_integer:
            first, *others = map(_printed, dict.fromkeys(_chain(node)))
            return printing.call(OPS[name].formula or name, first, *others) if others else first
        case Op(name) if name in ("and", "or") or (name in ("+", "*") and node.is_integer):
            operands = dict.fromkeys(_chain(node)) if name in _IDEMPOTENT else _chain(node)
            return functools.reduce(functools.partial(printing.apply, name), map(_printed, operands))
        case Op(name, args):
            return printing.apply(OPS[name].formula or name, *map(_printed, args))
    raise TypeError(f"{type(node).__name__} is not static")


def _chain(root: Op) -> Iterator[Formula]:
    """The operands of an associative operator, however they are bracketed."""
    pending, steps = list(reversed(root.args)), itertools.count()
    while pending:
        node = pending.pop()
        if isinstance(node, Op) and node.op == root.op and next(steps) < MOST_WRITTEN_OUT:  # shared parts multiply
            pending += reversed(node.args)
        else:
            yield node

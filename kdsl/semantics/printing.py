"""Expressions as text, with Python's precedence and no spare brackets."""

from collections.abc import Callable
from typing import NamedTuple

from kdsl.semantics.expr import TRUE, ZERO, Bitcast, Cast, Const, Expr, Given, Index, Load, Op, Reduce, Select, Variable
from kdsl.semantics.ops import BUILTINS, COMPARISONS, OPS

_LEVELS = (
    ("if",), ("or",), ("and",), ("not",), COMPARISONS, ("|",), ("^",), ("&",), ("<<", ">>"), ("+", "-"),
    ("*", "/", "//", "%"), ("neg", "~"), ("**",), ("atom",),
)  # fmt: skip
PRECEDENCE = {name: level for level, names in enumerate(_LEVELS) for name in names}


class Text(NamedTuple):
    """Source text, and how tightly its outermost operator binds."""

    text: str
    precedence: int = PRECEDENCE["atom"]

    def __str__(self) -> str:
        return self.text

    def at_least(self, precedence: int) -> str:
        return self.text if self.precedence >= precedence else f"({self.text})"


def literal(text: str) -> Text:
    return Text(text, PRECEDENCE["neg" if text.startswith("-") else "atom"])


def call(function: str, *args: Text | str) -> Text:
    return Text(f"{function}({', '.join(map(str, args))})")


def apply(name: str, *args: Text) -> Text:
    """An operator with its operands, or else a call."""
    if name not in PRECEDENCE:
        return call(name, *args)
    level = PRECEDENCE[name]
    if len(args) == 1:
        return Text({"neg": "-", "not": "not "}.get(name, name) + args[0].at_least(level + (name != "not")), level)
    left = args[0].at_least(level + (name == "**" or name in COMPARISONS))
    right = args[1].at_least(PRECEDENCE["neg"] if name == "**" else level + 1)
    return Text(f"{left} {name} {right}", level)


def conditional(condition: Text, then: Text, otherwise: Text) -> Text:
    return Text(f"{then.at_least(1)} if {condition.at_least(1)} else {otherwise}", PRECEDENCE["if"])


def show(node: Expr, depth: int = 12) -> str:
    """The expression as a spec would write it, cut short below `depth`."""
    return _show(node, depth).text


def show_domain(indices: tuple[Index, ...], predicate: Expr = TRUE) -> str:
    ranges = (
        f"{i.name} < {show(i.hi)}" if i.lo is ZERO else f"{i.name} in {show(i.lo)}..{show(i.hi)}" for i in indices
    )
    return ", ".join(ranges) + ("" if predicate is TRUE else f" if {show(predicate)}")


def _show(node: Expr, depth: int) -> Text:
    return Text("...") if depth == 0 and not _is_a_word(node) else spelled(node, lambda each: _show(each, depth - 1))


def _is_a_word(node: Expr) -> bool:
    return isinstance(node, Const | Variable | Index | Given)


def spelled(node: Expr, inner: Callable[[Expr], Text]) -> Text:
    """One node, given the text of its children."""
    match node:
        case Const(value):
            return literal(str(value).lower() if isinstance(value, bool) else str(value))
        case Variable(name) | Index(name):
            return Text(name)
        case Given(name):
            return call("given", name)
        case Load(tensor, subscripts):
            return Text(f"{tensor.name}[{', '.join(str(inner(each)) for each in subscripts)}]")
        case Op("float" | "int" | "wide" | "saturate", (value,)):
            return inner(value)
        case Op(name, args):
            return apply(name if name in BUILTINS else OPS[name].formula or name, *map(inner, args))
        case Cast(element, value):
            return call(element.name, inner(value))
        case Bitcast(element, _, value):
            return call("bitcast", inner(value), element.name)
        case Select(condition, then, otherwise):
            return conditional(inner(condition), inner(then), inner(otherwise))
        case Reduce(kind, indices):
            return Text(f"{kind}({', '.join(index.name for index in indices)}: ...)")
    raise TypeError(type(node).__name__)

"""Static expressions as the formulas that generated packages carry."""

import math
import re
from collections.abc import Iterable, Mapping

from kdsl.semantics import build, printing
from kdsl.semantics.expr import Const, Expr, Given, Index, Knob, Op, Select, Variable
from kdsl.semantics.limits import check_written_out
from kdsl.semantics.names import python_name
from kdsl.semantics.ops import OPS
from kdsl.semantics.printing import Text

_ATOM = printing.PRECEDENCE["atom"]


def formula(node: Expr) -> str:
    return _text(node).text


def operand(node: Expr) -> str:
    """A formula that can stand beside any operator."""
    return _text(node).at_least(_ATOM)


def extent(index: Index) -> str:
    return formula(build.length(index))


def knob_name(name: str) -> str:
    return ".".join(map(python_name, name.split(".")))


def knob_variable(name: str) -> str:
    """A dot keeps a knob apart from any name in a spec."""
    return knob_name(name) if "." in name else f"config.{knob_name(name)}"


def renamed(text: str, changes: Mapping[str, str]) -> str:
    """With other formulas in place of some variables."""
    return re.sub(r"[\w.]+", lambda name: changes.get(name[0], name[0]), text) if changes else text


def times(factors: Iterable[str]) -> str:
    """Each factor is a name, a call, or in brackets, which are dropped where they hold only a name."""
    return " * ".join(re.sub(r"^\((\w+)\)$", r"\1", factor) for factor in factors if factor != "1") or "1"


def largest(values: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(values))
    return f"max({', '.join(distinct)})" if len(distinct) > 1 else (distinct or ["1"])[0]


def _text(node: Expr) -> Text:
    check_written_out(node)
    match node:
        case Const(float(value)) if not math.isfinite(value):
            return Text(f"float('{value}')")
        case Const(value):
            return printing.literal(repr(value))
        case Knob(name):
            return Text(knob_variable(name))
        case Variable(name):
            return Text(python_name(name))
        case Given(name):
            return Text(f"given.{python_name(name)}")
        case Select(condition, then, otherwise):
            return printing.conditional(_text(condition), _text(then), _text(otherwise))
        case Op(name, (value,)) if OPS[name].formula == "":
            return _text(value)
        case Op(name, args):
            return printing.apply(OPS[name].formula or name, *map(_text, args))
    raise TypeError(f"{type(node).__name__} is not static")

"""What a name can stand for, besides a value."""

from __future__ import annotations

import keyword
import unicodedata
from collections import ChainMap
from dataclasses import dataclass, field

from kdsl.diagnostics import error
from kdsl.semantics.dtypes import Element
from kdsl.semantics.expr import Expr, Option, Tensor
from kdsl.syntax import tree


@dataclass(frozen=True)
class Builtin:
    name: str


@dataclass(frozen=True, eq=False)
class Def:
    node: tree.Function
    scope: Scope = field(repr=False)


@dataclass(frozen=True)
class Ambiguous:
    """A name that two used files both define."""

    first: Def
    second: Def


@dataclass(frozen=True, eq=False)
class Let:
    node: tree.Let
    scope: Scope = field(repr=False)


@dataclass(frozen=True)
class FunctionChoice:
    option: Option
    functions: tuple[tuple[str, Def | Builtin], ...]


Callee = Element | Builtin | Def | FunctionChoice
Meaning = Expr | Tensor | Callee | Ambiguous | Let
Scope = ChainMap[str, Meaning]


def python_name(name: str) -> str:
    """The name as Python sees it."""
    name = unicodedata.normalize("NFKC", name)
    return f"{name}_" if keyword.iskeyword(name) or name == "__debug__" else name


def check_distinct(names: list[tree.Name], what: str) -> None:
    seen: dict[str, tree.Name] = {}
    for name in names:
        in_python = python_name(name.text)
        if not in_python.isidentifier():
            raise error(f"'{name.text}' cannot be a name", name.span, "use letters, digits and underscores")
        if (first := seen.setdefault(in_python, name)) is not name:
            hint = f"the first is at {first.span}; rename one of them"
            raise error(f"there are two {what} named '{in_python}'", name.span, hint)

"""Name resolution: what a name means where it is used, or why it cannot be used so."""

from __future__ import annotations

import keyword
import math
import unicodedata
from collections import ChainMap
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from kdsl.diagnostics import SpecError, error, suggest
from kdsl.semantics.dtypes import DTYPES, TYPE_CLASSES, Element
from kdsl.semantics.expr import FALSE, TRUE, Const, Expr, Index, Option, Tensor
from kdsl.semantics.ops import BUILTINS
from kdsl.semantics.primitives import EXTREMES
from kdsl.semantics.reducers import REDUCERS
from kdsl.semantics.states import State
from kdsl.syntax import habits, tree

CONSTANTS = {"true": TRUE, "false": FALSE, "inf": Const(math.inf)}
NUMBERS = {"pi": Const(math.pi)}  # unlike the constants, these give way to any name of the spec's own
PYTHON_CONSTANTS = ("True", "False", "None")  # never taken for indices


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


@dataclass(frozen=True)
class Place:
    """Where an expression stands. Names are found where it was written, and indices where it is used."""

    scope: Scope
    indices: tuple[Index, ...] = ()
    # Gives the range of an index that has no bounds. None where an unknown name cannot be an index.
    range_of: Callable[[tree.Name], Expr] | None = None
    # Indices that the arguments of a def carry in, which its own must not capture.
    hidden: frozenset[Index] = frozenset()
    # The names that are whole subscripts in the kernel. As indices, they hide the built-ins of those names.
    subscripts: frozenset[str] = frozenset()
    # The subscripts of the lets being read, each with the value that it is read at. They hide indices of those names.
    read_at: tuple[tuple[str, Expr], ...] = ()

    def reading_at(self, values: dict[str, Expr]) -> Place:
        return replace(self, read_at=tuple((dict(self.read_at) | values).items()))

    def without_subscript(self, name: str) -> Place:
        return replace(self, read_at=tuple(each for each in self.read_at if each[0] != name))

    def index_named(self, name: str) -> Index | None:
        return next((index for index in reversed(self.indices) if index.name == name), None)

    def meaning(self, name: tree.Name) -> Meaning | None:
        found = dict(self.read_at).get(name.text) or self.index_named(name.text) or self.scope.get(name.text)
        if found is not None:
            return _unambiguous(found, name)
        if name.text in CONSTANTS or name.text in self.subscripts:
            return CONSTANTS.get(name.text)
        return Element.fixed(name.text) if name.text in DTYPES else NUMBERS.get(name.text)

    def function_or_type(self, node: tree.Node) -> Callee | None:
        """What the node stands for, if it is the bare name of a function or type."""
        if not isinstance(node, tree.Name):
            return None
        found = self.meaning(node)
        if found is None and node.text in BUILTINS and node.text not in self.subscripts:
            return Builtin(node.text)
        return found if isinstance(found, Callee) else None

    def callee(self, name: tree.Name) -> Callee:
        """The function or type of this name. Values are skipped, so that `let cos = cos(a)` finds the built-in."""
        found = self.meaning(name)
        if isinstance(found, Tensor) and found.role != "output":
            raise error(f"'{name.text}' is not a function", name.span, f"subscript a tensor: {name.text}[...]")
        for names in self.scope.maps:
            if name.text in names and isinstance(outer := _unambiguous(names[name.text], name), Callee):
                return outer
        if name.text in BUILTINS:
            return Builtin(name.text)
        if name.text in DTYPES:
            return Element.fixed(name.text)
        raise self._uncallable(name, found)

    def readable(self, name: tree.Name) -> Tensor:
        found = self.meaning(name)
        if isinstance(found, Tensor) and found.role == "output":
            hint = "name its value with let, and use that; for an earlier element, write "
            hint += f"state s[t] = s[t - 1] + ... and then {name.text}[t] = s[t]"
            raise error(f"output '{name.text}' cannot be read", name.span, hint)
        if isinstance(found, Tensor):
            return found
        if found is None:
            hint = suggest(name.text, self._tensors(), "add it to the signature")
            raise error(f"unknown tensor '{name.text}'", name.span, hint)
        raise error(f"'{name.text}' takes no subscripts", name.span, "only a tensor or a let can have them")

    def writable(self, name: tree.Name) -> Tensor:
        if name.text in (tensors := self._tensors(but="input")):
            return tensors[name.text]
        if isinstance(self.scope.get(name.text), State):
            hint = "its state line gives every step, and 'from' its start"
            raise error(f"'{name.text}' is a state, so no equation can write it", name.span, hint)
        if name.text in self._tensors():
            message = f"'{name.text}' is an input, so it cannot be written"
            raise error(message, name.span, "mark it inout, or add an output")
        hint = suggest(name.text, tensors, f"to name a value, write let {name.text} = ...")
        raise error(f"'{name.text}' is not an output or an inout", name.span, hint)

    def parameter(self, name: tree.Name) -> Tensor:
        if name.text in (tensors := self._tensors(but="output")):
            return tensors[name.text]
        hint = suggest(name.text, tensors, f"the kernel takes {', '.join(tensors)}")
        raise error(f"'{name.text}' is not a tensor parameter", name.span, hint)

    def _tensors(self, but: str = "") -> dict[str, Tensor]:
        tensors = {name: each for name, each in self.scope.items() if isinstance(each, Tensor)}
        return {name: each for name, each in tensors.items() if each.role not in (but, "state")}

    def is_free(self, name: str) -> bool:
        """Whether a let or an index may take this name."""
        return name not in CONSTANTS and isinstance(self.scope.get(name), Def | Ambiguous | None)

    def unknown(self, name: tree.Name) -> SpecError:
        otherwise = "it is not a parameter, size or option that is known here"
        hint = habits.for_value(name.text) or suggest(name.text, [*self.scope, *CONSTANTS, *NUMBERS], otherwise)
        return error(f"unknown name '{name.text}'", name.span, hint)

    def _uncallable(self, name: tree.Name, found: Meaning | None) -> SpecError:
        text = name.text
        if text in REDUCERS:
            also = f", or {text}imum(a, b) for two values" if text in EXTREMES else ""
            return error(f"'{text}' needs the indices to reduce", name.span, f"write {text}(k: ...){also}")
        if isinstance(found, Let) and found.node.subscripts:
            return error(f"'{text}' is not a function", name.span, f"read it with brackets: {text}[...]")
        if found is not None:
            return error(f"'{text}' is not a function", name.span, "remove the call, or multiply with *")
        if text in TYPE_CLASSES and text != "int":
            hint = f"use one of {', '.join(TYPE_CLASSES[text])}, or a type variable"
            return error(f"'{text}' is a class of types, not a type", name.span, hint)
        functions = [each for each, meaning in self.scope.items() if isinstance(meaning, Callee)]
        hint = suggest(text, [*BUILTINS, *DTYPES, *functions], f"define it: def {text}(x) = ...")
        return error(f"unknown function '{text}'", name.span, habits.for_function(text, BUILTINS) or hint)


def _unambiguous(found: Meaning, name: tree.Name) -> Meaning:
    if isinstance(found, Ambiguous):
        where = f"{found.first.node.span} and {found.second.node.span}"
        raise error(f"'{name.text}' is defined in two used files", name.span, f"see {where}; rename one")
    return found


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

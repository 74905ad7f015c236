"""Gives a name to each piece of a launch description that its variants share, so that it is printed once.

A piece is a knob, a launch, a tensor, a formula, a call or a bracket in a formula, or the terms that the same variants
have. Importing the statements gives the description that was put in, but for the order of each variant's terms.
"""

import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from kdsl.ir.names import Namer
from kdsl.package.printing import Call, Name, interpolated
from kdsl.runtime import description

_WORTH_A_NAME = 48  # characters
_BRACKET = re.compile(r"\w*\(|\)")
_Statement = tuple[str, object]  # a name and its value


def with_shared_pieces(variants: list[Call], reserved: Iterable[str]) -> tuple[list[_Statement], list[Name]]:
    """Statements that define the variants, and the variants' names."""
    sharing = _Sharing(reserved)
    groups = _term_groups(variants)
    bare = [each.including(terms=()) for each in variants]
    for value in (*bare, *(text for terms in groups.values() for text in terms.values())):
        sharing.count(value)
    group_names: dict[tuple[str, ...], Name] = {}
    names = []
    for variant in bare:
        own, wanted = str(variant.keywords["name"]), []
        for owners in (each for each in groups if own in each):
            if owners not in group_names:
                terms = {name: sharing.printed(text, name) for name, text in groups[owners].items()}
                group_names[owners] = sharing.define(f"{own}_terms" if len(owners) == 1 else "shared_terms", terms)
            wanted.append(Name(f"*{group_names[owners]}.items()"))
        names.append(sharing.define(own, sharing.printed(variant, own).including(terms=tuple(wanted))))
    return sharing.statements, names


def _term_groups(variants: list[Call]) -> dict[tuple[str, ...], dict[str, str]]:
    """Terms, by the variants that have them."""
    owners: dict[tuple[str, str], list[str]] = {}
    for variant in variants:
        fields: dict[str, Any] = {"terms": [], **variant.keywords}
        for term in dict(fields["terms"]).items():
            owners.setdefault(term, []).append(fields["name"])
    groups: dict[tuple[str, ...], dict[str, str]] = {}
    for (name, text), own in owners.items():
        groups.setdefault(tuple(own), {})[name] = text
    return groups


class _Sharing:
    """Every value is counted before any is printed."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self.statements: list[_Statement] = []
        self._namer = Namer(reserved)
        self._uses = Counter[str]()  # a use within a piece counts once, however often that piece is used
        self._segments: dict[str, list[str]] = {}  # of a long formula: its long brackets, each between two texts
        self._printed: dict[str, Any] = {}

    def define(self, wanted: str, value: object) -> Name:
        name = self._namer.claim(wanted.replace(".", "_").upper())
        self.statements.append((name, value))
        return Name(name)

    def count(self, value: object) -> None:
        key = _key(value)
        self._uses[key] += 1
        if self._uses[key] > 1:
            return
        if isinstance(value, Call):
            parts: Iterable[object] = (each for _, each in value.arguments)
        elif isinstance(value, str):
            parts = self._split(value)[1::2]
        else:
            parts = value if isinstance(value, tuple | list) else ()
        for part in parts:
            self.count(part)

    def printed(self, value: Any, label: str) -> Any:
        """With names in place of its shared pieces. `label` says what it is, where it is first used."""
        key = _key(value)
        if key not in self._printed:
            if isinstance(value, Call) and value.args:
                label = f"{value.args[0]}.{_kind(value)}"
            result = self._with_printed_parts(value, label)
            is_shared = self._uses[key] > 1 and len(repr(result)) >= _WORTH_A_NAME
            self._printed[key] = self.define(label, result) if is_shared else result
        return self._printed[key]

    def _with_printed_parts(self, value: Any, label: str) -> Any:
        if isinstance(value, Call):
            pairs = zip(value.args, dataclasses.fields(getattr(description, _kind(value))), strict=False)
            args = tuple(self.printed(each, f"{value.args[0]}.{field.name}") for each, field in pairs)
            return Call(value.function, args, {key: self.printed(each, key) for key, each in value.keywords.items()})
        if isinstance(value, tuple | list):
            return type(value)(self.printed(each, label.removesuffix("s")) for each in value)
        if not isinstance(value, str) or value not in self._segments:
            return value
        segments: list[Any] = list(self._segments[value])
        segments[1::2] = (self.printed(each, _function_of(each)) for each in segments[1::2])
        return interpolated(segments)

    def _split(self, formula: str) -> list[str]:
        """It notes the segments of every bracket within it too."""
        if len(formula) < _WORTH_A_NAME:
            return []
        if formula not in self._segments:
            opened: list[tuple[int, list[int]]] = [(0, [])]  # each one's start, and the ends of its long brackets
            for found in _BRACKET.finditer(formula):
                if found[0] != ")":
                    opened.append((found.start(), []))
                elif len(opened) > 1:
                    start, cuts = opened.pop()
                    if found.end() - start >= _WORTH_A_NAME:
                        self._note(formula, [start, *cuts, found.end()])
                        opened[-1][1].extend((start, found.end()))
            self._note(formula, [0, *opened[0][1], len(formula)])
        return self._segments[formula]

    def _note(self, formula: str, cuts: list[int]) -> None:
        segments = [formula[start:end] for start, end in itertools.pairwise(cuts)]
        self._segments.setdefault(formula[cuts[0] : cuts[-1]], segments)


def _key(value: object) -> str:
    """Unlike equality, it tells 1 from True."""
    return f"'{value}" if isinstance(value, str) else repr(value)


def _kind(call: Call) -> str:
    return call.function.removeprefix("runtime.")


def _function_of(bracket: str) -> str:
    return bracket.partition("(")[0] or "part"

"""Parses spec files, following `use`, and gives each file its defs."""

import os
from collections import ChainMap
from pathlib import Path

from kdsl.diagnostics import ErrorList, Source, error, suggest
from kdsl.semantics.names import Ambiguous, Def, Place, Scope, check_distinct
from kdsl.semantics.ops import BUILTINS
from kdsl.syntax import find_path, parse, read_source, tree

MOST_USE_DEPTH = 32


class Loader:
    """Parses each file once, however many others use it."""

    def __init__(self, errors: ErrorList) -> None:
        """Errors in defs go into `errors`, so that the kernels beside them are still checked."""
        self.uses: dict[Path, list[tuple[tree.Use, Path]]] = {}
        self._errors = errors
        self._loaded: dict[str, tuple[tree.File, Scope]] = {}
        self._loading: list[str] = []

    @property
    def sources(self) -> tuple[Source, ...]:
        return tuple(file.source for file, _ in self._loaded.values())

    def load(self, source: Source) -> tuple[tree.File, Scope]:
        key = os.path.realpath(source.path)
        if key not in self._loaded:
            self._loading.append(key)
            try:
                file = parse(source)
                self._loaded[key] = file, _with_own_defs(file, self._used_defs(file), self._errors)
            finally:
                self._loading.pop()
        return self._loaded[key]

    def _used_defs(self, file: tree.File) -> Scope:
        used: Scope = ChainMap()
        seen: set[str] = set()
        uses = self.uses[file.source.path] = []
        for use in (item for item in file.items if isinstance(item, tree.Use)):
            if Path(use.path).is_absolute():
                raise error("a used file's path must be relative", use.span, "give it from this file's folder")
            if len(self._loading) > MOST_USE_DEPTH:
                raise error(f"files use one another more than {MOST_USE_DEPTH} deep", use.span, "merge some of them")
            path = find_path(file.source.path.parent, use.path)
            key = "" if "\0" in use.path else os.path.realpath(path)
            if key in self._loading:
                raise error(f"'{use.path}' uses this file in turn", use.span, "move the shared defs to a third file")
            other, scope = self._loaded.get(key) or self.load(read_source(path, use.span))
            uses.append((use, other.source.path))
            if key in seen:
                continue
            seen.add(key)
            for name, definition in scope.maps[0].items():
                first = used.setdefault(name, definition)
                if isinstance(first, Def) and isinstance(definition, Def) and first is not definition:
                    used[name] = Ambiguous(first, definition)
        return used


def _with_own_defs(file: tree.File, used: Scope, errors: ErrorList) -> Scope:
    scope = used.new_child()
    functions = [item for item in file.items if isinstance(item, tree.Function)]
    check_distinct([function.name for function in functions], "defs")
    scope.update({function.name.text: Def(function, scope) for function in functions})
    for function in functions:
        with errors.attempt(function.span):
            _check_def(function, Place(scope))
    return scope


def _check_def(function: tree.Function, place: Place) -> None:
    """Finds the unknown names in a def, even one that nothing calls. Its types are checked at each call."""
    check_distinct(list(function.parameters), "parameters")
    parts = tree.descendants(function.body)
    parameters = {name.text for name in function.parameters}
    local = parameters | {part.index.text for part in parts if isinstance(part, tree.Binder)}
    checked = set()
    for part in parts:
        match part:
            case tree.Call(_, name) if name.text not in parameters:
                place.callee(name)
                if name.text == function.name.text:
                    raise error(f"'{name.text}' is defined in terms of itself", name.span, "a def cannot be recursive")
            case tree.Reduction(_, name) | tree.Attribute(_, _, name):
                checked.add(name)
            case tree.Name(span, text) if part not in checked and text not in local and text not in BUILTINS:
                if place.meaning(part) is None:
                    hint = suggest(text, local, "a def sees only its parameters; pass the value in")
                    raise error(f"unknown name '{text}'", span, hint)

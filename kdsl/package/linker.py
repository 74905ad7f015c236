"""Follows the globals of generated Triton into `kdsl/device/`, and copies the helpers that they reach.

It reads the helpers' source, and never imports them: a build does not wait for Triton.
"""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import kdsl
from kdsl.codegen.wrapping import WIDTH, wrap
from kdsl.package.normal_form import NormalForm, normal_form

DEVICE = "_kdsl_device"  # a package's copy
_ROOT, _FOLDER = "kdsl.device", Path(kdsl.__file__).parent / "device"
_PRELUDE = f"{_ROOT}.prelude"
_NAME = re.compile(r"[^\W\d][\w.]*")

Global = tuple[str, str]  # a module, and a name in it


class Linked(NamedTuple):
    text: str  # in normal form, with its locals and its callees numbered
    callees: list[Definition]  # the constants that it uses too
    globals: set[Global]  # with each import on the way to a callee


class Definition:
    """A function or a constant. `text` gives its source, with a line for each statement."""

    def __init__(self, source: Source, name: str, text: Callable[[], str]) -> None:
        self._source, self._name, self._text = source, name, text

    @functools.cached_property
    def _form(self) -> NormalForm:
        return normal_form(self._text(), self._name)

    @functools.cached_property
    def linked(self) -> Linked:
        form, used, callees = self._form, set[Global](), list[Definition]()
        unique = dict.fromkeys(form.words)
        words = {name: f"%{number}" for number, name in enumerate(each for each in unique if each in form.bound)}

        def resolved(name: str) -> str:
            first, *members = name.split(".")
            if first in form.bound:
                return ".".join([words[first], *members])
            found = self._source.find(first, used)
            while isinstance(found, Source):
                found = found.find(members.pop(0), used)
                assert found is not None, f"there is no helper {name}"
            if isinstance(found, Definition):
                callees.append(found)
                found = f"@{len(callees)}"
            return ".".join([found or first, *members])

        words |= {each: resolved(each) for each in unique if each not in words and _NAME.fullmatch(each)}
        # A keyword goes by its place among the parameters of each callee that has it.
        for keyword in (each for each in unique if each[-1] == "="):
            places = [each._form.parameters.get(keyword[:-1]) for each in callees]
            words[keyword] = f"{places}=" if any(places) else keyword
        return Linked(" ".join([form.text, *map(words.get, form.words, form.words)]), callees, used)


class Source:
    """A module's top level."""

    def __init__(self, name: str, text: str, is_package: bool = False) -> None:
        self.name, self.is_package = name, is_package
        self._lines, self._tree = text.split("\n"), ast.parse(text)
        self.definitions: dict[str, Definition] = {}
        self._imports: dict[str, tuple[str, str]] = {}  # the module, and the member if it is one
        self._stars: list[str] = []
        for node in self._tree.body:
            if isinstance(node, ast.ImportFrom) and node.names[0].name == "*":
                self._stars.insert(0, node.module or "")
            elif isinstance(node, ast.ImportFrom):
                self._imports |= {_bound_by(each): (node.module or "", each.name) for each in node.names}
            elif isinstance(node, ast.Import):
                self._imports |= {_bound_by(each): (each.name, "") for each in node.names}
            else:
                unparsed = functools.partial(ast.unparse, node)
                self.definitions |= {each: Definition(self, each, unparsed) for each in _defined_by(node)}

    def find(self, name: str, used: set[Global]) -> Definition | Source | str | None:
        """What a global is: for one from outside `kdsl.device`, its full name. Adds each step of the way to `used`."""
        found: Definition | Source | str | None = self.definitions.get(name)
        if found is None and name in self._imports:
            module, member = self._imports[name]
            if (origin := _helper_module(module)) is None:
                found = f"{module}.{member}".rstrip(".")
            else:
                found = _helper_module(f"{module}.{member}") or origin.find(member, used)
        if found is not None:
            used.add((self.name, name))
            return found
        for star in filter(None, map(_helper_module, self._stars)):
            if name in star.definitions and not name.startswith("_"):
                used |= {(self.name, name), (self.name, star.name), (star.name, name)}
                return star.definitions[name]
        return None

    def imports(self, names: Collection[str], dots: int) -> Iterator[tuple[ast.stmt, str]]:
        """The import statements that bind these names, with `kdsl.device` as the copy that many levels up."""
        for node in self._tree.body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                module = getattr(node, "module", "")
                kept = [each for each in node.names if (module if each.name == "*" else _bound_by(each)) in names]
                if kept or module == "__future__":
                    yield node, _import_statement(module, kept or node.names, dots)

    def pruned(self, names: Collection[str]) -> str:
        """With its docstring, and just these globals, each with the comments that come before it."""
        imports = dict(self.imports(names, self.name.count(".") + self.is_package))
        text, end, gap = "", 0, 0
        for node in self._tree.body:
            lines, end = self._lines[end : node.end_lineno], node.end_lineno or 0
            own = "\n".join(lines).lstrip("\n")
            gap = max(gap, len(lines) - 1 - own.count("\n"))
            if isinstance(node, ast.Expr) or node in imports or any(each in names for each in _defined_by(node)):
                text += "\n" * gap * bool(text) + imports.get(node, own) + "\n"
                gap = 0
        return text


def kernel_source(functions: Iterable[str]) -> Source:
    """Of functions as they are printed, before their lines are wrapped. They are too long to parse."""
    source = Source(_PRELUDE, _path_of(_PRELUDE).read_text(encoding="utf-8"))
    for text in functions:
        name = text.partition("def ")[2].partition("(")[0]
        source.definitions[name] = Definition(source, name, functools.partial(str, text))
    return source


@functools.cache
def reserved_names() -> list[str]:
    """The globals that generated Triton may use."""
    return list(kernel_source([])._imports)


def reached(roots: Iterable[Definition]) -> list[Definition]:
    """Each once, in an order that does not depend on their names."""
    found = list(dict.fromkeys(roots))
    for definition in found:
        found += [each for each in dict.fromkeys(definition.linked.callees) if each not in found]
    return found


def helper_files(used: Iterable[Global]) -> dict[str, str]:
    names: dict[str, set[str]] = {}
    for module, name in used:
        if module != _PRELUDE:
            names.setdefault(module, set()).add(name)
            while (module := module.rpartition(".")[0]).startswith(_ROOT):
                names.setdefault(module, set())
    sources = filter(None, map(_helper_module, sorted(names)))
    return {f"{DEVICE}/{_path_of(e.name).relative_to(_FOLDER).as_posix()}": e.pruned(names[e.name]) for e in sources}


@functools.cache
def _helper_module(name: str) -> Source | None:
    if not f"{name}.".startswith(f"{_ROOT}.") or not (path := _path_of(name)).is_file():
        return None
    return Source(name, path.read_text(encoding="utf-8"), path.name == "__init__.py")


def _path_of(module: str) -> Path:
    path = _FOLDER.joinpath(*module.split(".")[2:])
    return path / "__init__.py" if (path / "__init__.py").is_file() else path.with_suffix(".py")


def _import_statement(module: str, aliases: list[ast.alias], dots: int) -> str:
    names = ", ".join(map(ast.unparse, aliases))
    if _helper_module(module):
        module = "." * dots + DEVICE + module.removeprefix(_ROOT)
    start = f"from {module} import " if module else "import "
    return start + names if len(start + names) <= WIDTH else wrap(f"{start}({names},)")


def _bound_by(alias: ast.alias) -> str:
    return alias.asname or alias.name


def _defined_by(node: ast.stmt) -> list[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return [node.name]
    return [each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)]

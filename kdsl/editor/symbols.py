"""What each name in a document refers to. It needs only syntax, so it works while a kernel has errors."""

from __future__ import annotations

import re
from collections import ChainMap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from kdsl.diagnostics import Source, Span
from kdsl.editor.document import Document, Item
from kdsl.editor.vocabulary import BUILT_IN, CONSTANT_WORDS
from kdsl.semantics.dtypes import DTYPES
from kdsl.semantics.names import CONSTANTS
from kdsl.syntax import read_source, tree

_KINDS = {
    tree.Function: "def",
    tree.Kernel: "kernel",
    tree.TypeVariable: "type variable",
    tree.Argument: "parameter",
    tree.Option: "option",
    tree.Output: "output",
    tree.Let: "let",
    tree.State: "state",
}


@dataclass(frozen=True)
class Symbol:
    """All the indices of one name in a kernel are one symbol, since a `let` is bound where it is used."""

    kind: str
    name: str
    file: str
    start: int
    span: Span = field(compare=False)  # of its name, where it is introduced
    node: tree.Node = field(compare=False)  # that introduces it
    is_callable: bool = field(compare=False)


Scope = ChainMap[str, Symbol]


class Mention(NamedTuple):
    start: int
    end: int
    symbol: Symbol


class _Names(NamedTuple):
    values: list[tree.Name]
    callees: list[tree.Name]  # functions and types


class Symbols:
    def __init__(self, document: Document, read: Callable[[Path], Source] = read_source) -> None:
        self.document = document
        self.mentions: list[Mention] = []
        self.kernels: dict[str, Symbol] = {}
        self._bodies: dict[str, Scope] = {}  # by kernel: its indices and states, inside its signature
        self._regions: list[tuple[int, Scope]] = []  # each scope, from the offset at which it starts to apply
        self.defs: Scope = ChainMap()
        for each in (*document.used(read), document):
            for item in each.items_of("def"):
                functions = (node for node in item.parsed.nodes if isinstance(node, tree.Function))
                self.defs |= {node.name.text: _symbol(each, item, node.name, node) for node in functions}
        for item in document.items_of("kernel"):
            kernels = (node for node in item.parsed.nodes if isinstance(node, tree.Kernel))
            self.kernels |= {node.name.text: _symbol(document, item, node.name, node) for node in kernels}
        for item in sorted(document.items, key=lambda each: each.keyword != "kernel"):
            self._item = item
            self._regions.append((item.start, self._bodies.get(document.kernel_of(item) or "", self.defs).parents))
            for node in item.parsed.nodes:
                self._read_item(node)

    def at(self, offset: int) -> Mention | None:
        return next((each for each in self.mentions if each.start <= offset <= each.end), None)

    def visible_at(self, offset: int) -> Scope:
        before = [region for region in self._regions if region[0] <= offset]
        return ChainMap(*max(reversed(before), key=lambda region: region[0])[1].maps, *self.defs.maps)

    def indices_of(self, kernel: str | None) -> dict[str, Symbol]:
        own = self._bodies[kernel].maps[0] if kernel in self._bodies else {}
        return {name: each for name, each in own.items() if each.kind == "index"}

    def _read_item(self, node: tree.Node) -> None:
        match node:
            case tree.Function():
                self._mention(node.name, self.defs)
                scope = self.defs.new_child()
                self._declare(scope, node.parameters, "parameter", is_callable=True)
                self._declare_indices(scope, [node.body], only_bound=True)
                self._read([*node.parameters, node.body], self._entered(scope))
            case tree.Kernel():
                self._kernel(node)
            case tree.Workload() | tree.Tune() | tree.Grad() | tree.Derive():
                self._addition(node)

    def _kernel(self, node: tree.Kernel) -> None:
        self._mention(node.name, self.kernels)
        signature = self.defs.new_child()
        declarations = (*node.type_variables, *node.parameters, *node.outputs)
        signature |= {each.name.text: self._symbol(each.name, each) for each in declarations}
        shapes = [size for each in node.parameters if isinstance(each, tree.Argument) for size in each.shape or ()]
        sizes = (name for name in _names(shapes).values if name.text not in CONSTANTS and name.text not in DTYPES)
        self._declare(signature, sizes, "size")
        for each in declarations:
            self._mention(each.name, signature)
            # An option's choices are those of the file, even if the kernel has the same names.
            self._read([each], self.defs if isinstance(each, tree.Option) else signature, but=each.name)
        body = self._bodies[node.name.text] = self._entered(signature.new_child())
        parts = tree.descendants(*node.body)
        body |= {each.name.text: self._symbol(each.name, each) for each in parts if isinstance(each, tree.State)}
        self._declare_indices(body, node.body)
        self._block(node.body, body)

    def _block(self, statements: Sequence[tree.Node], outer: Scope) -> None:
        lets = {each.name.text: self._symbol(each.name, each) for each in statements if isinstance(each, tree.Let)}
        scope = outer.new_child(lets)
        for statement in statements:
            self._regions.append((self._item.start + statement.span.start - statement.span.column + 1, scope))
            self._read([statement.domain if isinstance(statement, tree.For) else statement], scope)
            if isinstance(statement, tree.For):
                self._block(statement.body, scope)

    def _addition(self, node: tree.Workload | tree.Tune | tree.Grad | tree.Derive) -> None:
        if (kernel := self.document.kernel_of(self._item)) not in self._bodies:
            return
        self._add(node.kernel.span.start, self.kernels[kernel])
        signature = self._bodies[kernel].parents
        scope = self._entered(signature.new_child())
        if isinstance(node, tree.Tune):
            self._tune(node, scope, self.indices_of(kernel))
        elif isinstance(node, tree.Workload):
            names = (line.name for line in node.lines if isinstance(line, tree.Setting))
            self._declare(scope, (name for name in names if name.text not in signature.maps[0]), "setting")
            self._declare_indices(scope, [line for line in node.lines if isinstance(line, tree.Equation)])
            self._read(node.lines, scope)
        elif isinstance(node, tree.Derive):
            self._read(node.inputs or (), scope)
        else:
            self._declare(scope, node.upstream, "gradient")
            backward = node.backward.function if isinstance(node.backward, tree.Call) else None
            self._read([*node.upstream, *node.inputs, node.backward], scope, but=backward)
            if backward is not None:
                self._mention(backward, self.kernels)

    def _tune(self, node: tree.Tune, scope: Scope, indices: dict[str, Symbol]) -> None:
        """A knob may end in an index, in two that were made one, or in either with a stage: `tile.h_w_1`."""
        self._read([line for line in node.lines if isinstance(line, tree.Require)], scope)
        for part in tree.descendants(*node.lines):
            if isinstance(part, tree.Attribute):
                text, start = part.member.text, part.member.span.start
            elif isinstance(part, tree.Setting) and (text := part.name.text.partition(".")[2]):
                start = self._item.text.index(text, part.name.span.end)
            else:
                continue
            names = "|".join(sorted(indices, key=len, reverse=True))
            for found in re.finditer(rf"(?<![^_])(?:{names})(?![^_])", text) if names else ():
                self._add(start + found.start(), indices[found[0]])

    def _read(self, nodes: Iterable[tree.Node], scope: Scope, but: tree.Name | None = None) -> None:
        values, callees = _names(list(nodes))
        for name in (each for each in values if each is not but):
            self._mention(name, scope)
        for name in (each for each in callees if each is not but):
            # A value cannot be called, so `let cos = cos(a)` looks past the let.
            meanings = (names[name.text] for names in scope.maps if name.text in names)
            if callee := next((each for each in meanings if each.is_callable), None):
                self._add(name.span.start, callee)

    def _declare_indices(self, scope: Scope, nodes: Sequence[tree.Node], only_bound: bool = False) -> None:
        """Any name that means nothing else is an index. A bound one also hides a def or a built-in."""
        parts = tree.descendants(*nodes)
        self._declare(scope, (part.index for part in parts if isinstance(part, tree.Binder)), "index")
        if only_bound:
            return
        accesses = (part for part in parts if isinstance(part, tree.Subscript | tree.Equation | tree.Let | tree.State))
        subscripts = {each.span.text for part in accesses for each in part.subscripts} - CONSTANTS.keys()
        taken = {
            *scope,
            *(part.name.text for part in parts if isinstance(part, tree.Let)),
            *BUILT_IN.keys() - subscripts,
        }
        self._declare(scope, (name for name in _names(nodes).values if name.text not in taken), "index")

    def _declare(self, scope: Scope, names: Iterable[tree.Name], kind: str, is_callable: bool = False) -> None:
        for name in (each for each in names if each.text not in scope.maps[0]):
            scope[name.text] = _symbol(self.document, self._item, name, name, kind, is_callable)

    def _symbol(self, name: tree.Name, node: tree.Node) -> Symbol:
        return _symbol(self.document, self._item, name, node)

    def _entered(self, scope: Scope) -> Scope:
        self._regions.append((self._item.start, scope))
        return scope

    def _mention(self, name: tree.Name, scope: Scope | dict[str, Symbol]) -> None:
        if name.text in scope:
            self._add(name.span.start, scope[name.text])

    def _add(self, start: int, symbol: Symbol) -> None:
        start += self._item.start
        if self.document.source.text.startswith(symbol.name, start):  # a repaired line has names of its own
            self.mentions.append(Mention(start, start + len(symbol.name), symbol))


def _symbol(
    document: Document, item: Item, name: tree.Name, node: tree.Node, kind: str = "", is_callable: bool = False
) -> Symbol:
    choices = node.choices or () if isinstance(node, tree.Option) else ()
    is_callable |= isinstance(node, tree.Function | tree.TypeVariable)
    is_callable |= any(isinstance(each, tree.Name) and each.text not in CONSTANT_WORDS for each in choices)
    span = document.span(item.start + name.span.start, item.start + name.span.end)
    return Symbol(kind or _KINDS[type(node)], name.text, document.identity, span.start, span, node, is_callable)


def _names(nodes: Sequence[tree.Node]) -> _Names:
    """Reducers, members and a type variable's choices are left out, since a spec cannot define those."""
    parts, callees, built_in = tree.descendants(*nodes), list[tree.Name](), set[tree.Name]()
    for part in parts:
        match part:
            case tree.Call(function=name) | tree.Argument(element=name) | tree.Output(element=name):
                callees.append(name)
            case tree.Reduction(reducer=name) | tree.Attribute(member=name):
                built_in.add(name)
            case tree.TypeVariable():
                built_in.update(part.choices)
    others = built_in.union(callees)
    return _Names([part for part in parts if isinstance(part, tree.Name) and part not in others], callees)

"""Checks a document one kernel at a time, and remembers the results by the text that they came from."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

from kdsl.diagnostics import Diagnostic, Source, SpecError, suggest
from kdsl.editor.document import Document, Item
from kdsl.semantics import Kernel, Program, load_text
from kdsl.syntax.parser import blank


class UnitText(NamedTuple):
    """All that checking and planning a unit depend on."""

    text: str
    path: Path
    used: tuple[Source, ...]


@dataclass(frozen=True)
class Unit:
    """A kernel with its workloads, knobs and gradients, and what they call. Without a kernel, a file's defs."""

    document: Document
    name: str | None
    items: tuple[Item, ...]
    used: tuple[Source, ...]

    @cached_property
    def text(self) -> UnitText:
        """Its items end to end, so an edit elsewhere does not change it."""
        return UnitText("".join(item.text for item in self.items), self.document.source.path, self.used)

    @property
    def kernel(self) -> Kernel | None:
        checked = check(self.text)
        return checked.kernel(self.name) if isinstance(checked, Program) and self.name else None

    def errors(self) -> Iterator[Diagnostic]:
        """From the text in place, since a message may name a line, and with every def, since a hint may offer one."""
        if isinstance(check(self.text), Program):
            return
        kept = {*self.items, *(item for item in self.document.items_of("def") if item.parsed.is_whole)}
        end = max(each.end for each in kept)
        items = (item for item in self.document.items if item.start < end)
        text = "".join(item.text if item in kept else blank(item.text) for item in items)
        checked = check(self.text._replace(text=text))
        yield from (self._in_this_file(each) for each in (() if isinstance(checked, Program) else checked))

    def without(self, keyword: str) -> "Unit":
        return replace(self, items=tuple(item for item in self.items if item.keyword != keyword))

    def to_document(self, offset: int) -> int:
        for item in self.items[:-1]:
            if offset < len(item.text):
                return item.start + offset
            offset -= len(item.text)
        return self.items[-1].start + offset

    def from_document(self, offset: int) -> int:
        return sum(min(offset, item.end) - item.start for item in self.items if item.start <= offset)

    def _in_this_file(self, error: Diagnostic) -> Diagnostic:
        """A fault of a used file is shown at the `use`."""
        span, path = error.span, self.document.source.path
        if span is not None and span.source.path == path:
            return replace(error, span=self.document.span(span.start, span.end))
        uses = self.document.items_of("use") if span else []
        naming = (item for item in uses if span and span.source.path.name in item.text)
        item = next(naming, (*uses, *self.items)[0])
        message = f"{span}: {error.message}" if span else error.message
        return replace(error, message=message, span=self.document.span(item.start, item.end))


@lru_cache(512)
def check(unit: UnitText) -> Program | tuple[Diagnostic, ...]:
    try:
        return load_text(unit.text, unit.path)
    except SpecError as failure:
        return failure.diagnostics


def units_of(document: Document) -> list[Unit]:
    used = tuple(_used_sources(document, {document.identity}))
    additions: dict[str | None, list[Item]] = {name: [] for name in (None, *document.kernel_names)}
    for item in document.items:
        additions[document.kernel_of(item)].append(item)
    shared = [item for item in additions.pop(None) if not item.names_a_kernel]
    units = [Unit(document, None, tuple(shared), used)]
    return units + [Unit(document, name, _with_callees(document, own), used) for name, own in additions.items()]


def errors_of(units: list[Unit]) -> list[Diagnostic]:
    found = (*(error for unit in units for error in unit.errors()), *_stray_errors(units[0].document))
    return list({(each.message, each.span and each.span.start): each for each in found}.values())


def _stray_errors(document: Document) -> Iterator[Diagnostic]:
    """An unknown kernel is not reported while an item does not parse, since that may be the kernel."""
    for item in (each for each in document.items if each.names_a_kernel and document.kernel_of(each) is None):
        if not item.parsed.is_whole or all(each.parsed.is_whole for each in document.items):
            for error in Unit(document, None, (item,), ()).errors():
                is_unknown = item.parsed.is_whole and error.span is not None and error.span.text == item.subject
                hint = suggest(item.subject, document.kernel_names, error.hint or "") if is_unknown else error.hint
                yield replace(error, hint=hint)


def _with_callees(document: Document, own: Iterable[Item]) -> tuple[Item, ...]:
    found, pending = set(document.items_of("use")), list(own)
    while pending:
        if (item := pending.pop()) not in found:
            found.add(item)
            callees = document.items_of("def", "kernel") if item.keyword == "grad" else document.items_of("def")
            pending += (each for each in callees if each.subject in item.words)
    return tuple(sorted(found, key=lambda item: item.start))


def _used_sources(document: Document, seen: set[str]) -> Iterator[Source]:
    for used in document.used():
        if used.identity not in seen:
            seen.add(used.identity)
            yield used.source
            yield from _used_sources(used, seen)

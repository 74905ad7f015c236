"""A spec cut into its top-level items, so that an edit or an error in one leaves the others as they were."""

from __future__ import annotations

import bisect
import contextlib
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

from kdsl.diagnostics import Source, Span, SpecError
from kdsl.editor.vocabulary import COMMENT, NAME, STRING
from kdsl.syntax import find_path, parse, read_source, tree
from kdsl.syntax.parser import ITEM_KEYWORDS

_ITEM_START = re.compile(
    rf"""{STRING}|{COMMENT}|^(?P<keyword>{"|".join(ITEM_KEYWORDS)})\b[ \t]*(?:(?P<subject>{NAME})|(?=["']|$))""", re.M
)
_WORD = re.compile(rf"{STRING}|{COMMENT}|\b(?P<word>{NAME})")
_MOST_REPAIRS = 3
_MOST_REMEMBERED = 1024  # texts of items


class _Parsed(NamedTuple):
    nodes: tuple[tree.Node, ...]  # their spans count from the item's start
    is_whole: bool  # no line was left out


@dataclass(frozen=True)
class Item:
    """It runs up to the next item. What comes before the first has no keyword."""

    keyword: str
    subject: str  # the name after the keyword
    text: str
    start: int

    @property
    def end(self) -> int:
        return self.start + len(self.text)

    @property
    def names_a_kernel(self) -> bool:
        return self.keyword not in ("", "use", "def")

    @property
    def words(self) -> frozenset[str]:
        """Those outside its strings and comments."""
        return _words(self.text)

    @property
    def parsed(self) -> _Parsed:
        return _parse(self.text)


@dataclass(frozen=True)
class Document:
    source: Source

    @cached_property
    def items(self) -> list[Item]:
        text = self.source.text
        heads = [(0, "", "")]
        heads += [(m.start(), m["keyword"], m["subject"] or "") for m in _ITEM_START.finditer(text) if m["keyword"]]
        ends = [*(start for start, *_ in heads[1:]), len(text)]
        return [Item(keyword, name, text[at:end], at) for (at, keyword, name), end in zip(heads, ends, strict=True)]

    @cached_property
    def kernel_names(self) -> list[str]:
        return list(dict.fromkeys(item.subject for item in self.items_of("kernel")))

    @cached_property
    def identity(self) -> str:
        return os.path.realpath(self.source.path)

    def items_of(self, *keywords: str) -> list[Item]:
        return [item for item in self.items if item.keyword in keywords]

    def item_at(self, offset: int) -> Item:
        return self.items[bisect.bisect_right(self.items, offset, key=lambda item: item.start) - 1]

    def kernel_of(self, item: Item) -> str | None:
        """The kernel that an item is, or adds to."""
        return item.subject if item.names_a_kernel and item.subject in self.kernel_names else None

    def span(self, start: int, end: int) -> Span:
        at = Span.at(self.source, start)
        return Span(self.source, at.line, at.column, start, end)

    def used(self, read: Callable[[Path], Source] = read_source) -> Iterator[Document]:
        """The files that its `use` lines name, if they can be read."""
        for use in (node for item in self.items_of("use") for node in item.parsed.nodes if isinstance(node, tree.Use)):
            if "\0" not in use.path and os.path.isfile(path := find_path(self.source.path.parent, use.path)):
                with contextlib.suppress(SpecError):
                    yield Document(read(path))


@lru_cache(_MOST_REMEMBERED)
def _words(text: str) -> frozenset[str]:
    return frozenset(filter(None, (found["word"] for found in _WORD.finditer(text))))


@lru_cache(_MOST_REMEMBERED)
def _parse(text: str) -> _Parsed:
    """A line that does not parse is replaced, so that the item's other names can still be found."""
    for repairs in range(_MOST_REPAIRS + 1):
        try:
            return _Parsed(parse(Source(Path(), text)).items, repairs == 0)
        except SpecError as failure:
            span = failure.diagnostics[0].span
            if span is None or span.line == 1:
                break
            text = _without_line(span)
    return _Parsed((), False)


def _without_line(span: Span) -> str:
    """In its place goes a line that any block takes, of the same length if there is room."""
    lines = list(span.source.lines)
    line = lines[span.line - 1]
    indent = line[: len(line) - len(line.lstrip())]
    stand_in = "for _:" if line.lstrip().startswith("for ") else "_=0"
    lines[span.line - 1] = (indent + stand_in).ljust(len(line))
    return "\n".join(lines)

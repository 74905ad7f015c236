"""Renames a symbol, unless that could change what any name means."""

import re
import unicodedata
from collections.abc import Iterable, Iterator

from kdsl.diagnostics import Span, error
from kdsl.editor.document import Document, Item
from kdsl.editor.symbols import Symbol, Symbols
from kdsl.editor.vocabulary import NAME, OPERATOR_WORDS
from kdsl.semantics.dtypes import DTYPES
from kdsl.semantics.names import CONSTANTS, PYTHON_CONSTANTS, python_name
from kdsl.syntax.builder import LONGEST_NAME


def mentions_of(symbol: Symbol, files: Iterable[Symbols]) -> Iterator[Span]:
    for symbols in files:
        yield from (symbols.document.span(start, end) for start, end, each in symbols.mentions if each == symbol)


def check_rename(symbol: Symbol, new_name: str, files: Iterable[Symbols]) -> None:
    """`files` are those that can see the symbol."""
    name = unicodedata.normalize("NFC", new_name)
    if not (re.fullmatch(NAME, name) and name.isidentifier()) or len(name) > LONGEST_NAME:
        raise error(f"'{name}' cannot be a name", None, "use letters, digits and underscores")
    if name in (*CONSTANTS, *PYTHON_CONSTANTS, *DTYPES, *OPERATOR_WORDS):
        raise error(f"'{name}' is a word of the language", None, "pick another name")
    for symbols in files if name != symbol.name else ():
        document = symbols.document
        for item in _items_that_see(symbol, document):
            where = document.span(item.start, item.end)
            if not item.parsed.is_whole:
                raise error(f"the item at {where} does not parse", None, "correct it first, or a use might be missed")
            if python_name(name) in map(python_name, _rivals(symbol, item)):
                raise error(f"'{name}' is already used by the item at {where}", None, "pick another name")


def _items_that_see(symbol: Symbol, document: Document) -> list[Item]:
    if symbol.kind in ("def", "kernel"):
        return document.items
    home = document.item_at(symbol.start)
    if home.keyword != "kernel":
        return [home]
    return [item for item in document.items if document.kernel_of(item) == home.subject]


def _rivals(symbol: Symbol, item: Item) -> Iterable[str]:
    """The names that the new one must differ from. A kernel's name can clash only with another kernel's."""
    if symbol.kind == "kernel":
        return [item.subject] if item.keyword == "kernel" else []
    return item.words

"""The files of an editing session, and places in them as the editor counts them."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from lsprotocol import types
from pygls import uris
from pygls.workspace import PositionCodec, Workspace

from kdsl.diagnostics import Source, Span, SpecError
from kdsl.editor.document import Document
from kdsl.editor.symbols import Symbol, Symbols
from kdsl.package.spec_files import package_of_copy, specs_in
from kdsl.syntax import make_source
from kdsl.syntax.source import BOM, LINE_END, read_saved, saved_column, source_column


@dataclass(frozen=True)
class File:
    """A source has its accents composed and one kind of line ending. The editor's text may not."""

    uri: str
    path: Path
    text: str
    codec: PositionCodec

    @cached_property
    def document(self) -> Document:
        return Document(make_source(self.path, self.text))

    @cached_property
    def _lines(self) -> list[str]:
        return LINE_END.split(self.text)

    def offset(self, position: types.Position) -> int:
        line = min(position.line, len(self._lines) - 1)
        column = self.codec.position_from_client_units(
            [self._lines[line] + "\n"], types.Position(0, position.character)
        )
        lines_before = self.document.source.lines[:line]
        return sum(map(len, lines_before)) + line + source_column(self._lines[line], column.character)

    def range(self, span: Span) -> types.Range:
        """Of its first line, without a comment, since a whole kernel underlined would hide its other errors."""
        width = len(span.text.partition("\n")[0].partition("#")[0].rstrip())
        return types.Range(*(self._position(span.line - 1, span.column - 1 + each) for each in (0, width)))

    def whole(self) -> types.Range:
        return types.Range(types.Position(0, 0), self._position(len(self._lines) - 1, len(self.text)))

    def _position(self, line: int, column: int) -> types.Position:
        text = self._lines[line := min(line, len(self._lines) - 1)]
        return types.Position(line, self.codec.client_num_units(text[: saved_column(text, column)]))


@dataclass(frozen=True)
class Files:
    """Those that are open as the editor has them, and the others as they are saved."""

    workspace: Workspace

    def opened(self, uri: str) -> File:
        document = self.workspace.get_text_document(uri)
        return File(uri, Path(document.path), document.source, self.workspace.position_codec)

    def at(self, path: Path) -> File:
        for document in self.workspace.text_documents.values():
            if os.path.realpath(document.path) == os.path.realpath(path):
                return self.opened(document.uri)
        uri = uris.from_fs_path(os.path.realpath(path)) or ""
        return File(uri, path, read_saved(path)[0].removeprefix(BOM), self.workspace.position_codec)

    def symbols(self, file: File) -> Symbols:
        return Symbols(file.document, self._source)

    def location(self, span: Span) -> types.Location:
        file = self.at(span.source.path)
        return types.Location(file.uri, file.range(span))

    def seeing(self, symbol: Symbol) -> Iterator[Symbols]:
        """The symbol's file and, for a def, each file that uses it and is open, beside it or in the workspace."""
        yield self.symbols(home := self.at(symbol.span.source.path))
        for path in self._specs_around(home.path) if symbol.kind == "def" else ():
            with contextlib.suppress(SpecError):  # it cannot be read
                file = self.at(path)
                if symbol.file in (each.identity for each in file.document.used(self._source)):
                    yield self.symbols(file)

    def _specs_around(self, home: Path) -> list[Path]:
        folders = map(uris.to_fs_path, self.workspace.folders)
        roots = set(map(Path, filter(None, (self.workspace.root_path, *folders))))
        found = (*home.parent.glob("*.kspec"), *(path for root in roots for path in specs_in(root)))
        saved = (path for path in found if package_of_copy(path) is None)
        opened = (Path(each.path) for each in self.workspace.text_documents.values())
        return sorted({path.resolve() for path in (*saved, *opened)} - {home.resolve()})

    def _source(self, path: Path) -> Source:
        return self.at(path).document.source

"""`kdsl lsp`: the language server."""

import asyncio
import gc

from lsprotocol import types
from pygls.exceptions import JsonRpcException
from pygls.lsp.server import LanguageServer

from kdsl import __version__
from kdsl.diagnostics import Diagnostic, SpecError
from kdsl.editor import hover, renaming
from kdsl.editor.completion import completions
from kdsl.editor.files import File, Files
from kdsl.editor.formatting import format_text
from kdsl.editor.planning import Planned, Planner
from kdsl.editor.symbols import Mention
from kdsl.editor.units import Unit, errors_of, units_of

_BEFORE_CHECKING = 0.005  # seconds; edits that have queued up are taken as one
_BEFORE_PLANNING = 0.3  # a pause in the typing
_SEVERITIES = {"error": types.DiagnosticSeverity.Error, "warning": types.DiagnosticSeverity.Warning}
_COMPLETION_KINDS = {
    **dict.fromkeys(("def", "kernel", "function", "reducer"), types.CompletionItemKind.Function),
    **dict.fromkeys(("type", "type variable"), types.CompletionItemKind.TypeParameter),
    **dict.fromkeys(("constant", "size", "option"), types.CompletionItemKind.Constant),
    "keyword": types.CompletionItemKind.Keyword,
    "knob": types.CompletionItemKind.Property,
}
_AtPosition = (
    types.HoverParams | types.DefinitionParams | types.ReferenceParams | types.PrepareRenameParams | types.RenameParams
)


class Server(LanguageServer):
    def __init__(self) -> None:
        # Whole texts, because pygls applies a partial edit by Python's lines, and those also end at a form feed.
        super().__init__("kdsl", __version__, types.TextDocumentSyncKind.Full)
        self.planner = Planner()
        self._units: dict[str, list[Unit]] = {}
        self._checks: dict[str, asyncio.Task[None]] = {}

    @property
    def files(self) -> Files:
        return Files(self.workspace)

    def check_soon(self, uri: str) -> None:
        self.stop_checking(uri)
        self._checks[uri] = asyncio.create_task(self._check(uri))

    def stop_checking(self, uri: str) -> None:
        self._units.pop(uri, None)
        if (earlier := self._checks.pop(uri, None)) is not None:
            earlier.cancel()

    def mention_at(self, params: _AtPosition) -> tuple[File, Mention | None]:
        file = self.files.opened(params.text_document.uri)
        return file, self.files.symbols(file).at(file.offset(params.position))

    async def _check(self, uri: str) -> None:
        """Errors go out at once, with the warnings of the kernels that have not changed. The others' follow."""
        await asyncio.sleep(_BEFORE_CHECKING)
        file = self.files.opened(uri)
        units = self._units[uri] = units_of(file.document)
        errors = errors_of(units)
        shown = self._publish(file, errors, units, None)
        await asyncio.sleep(_BEFORE_PLANNING)
        self.planner.keep_only([unit for each in self._units.values() for unit in each])
        for unit in (each for each in units if each.kernel is not None):
            await self.planner.plan(unit)
            shown = self._publish(file, errors, units, shown)

    def _publish(
        self, file: File, errors: list[Diagnostic], units: list[Unit], shown: list[Diagnostic] | None
    ) -> list[Diagnostic]:
        found = [*errors, *(each for unit in units for each in self.planner.diagnostics(unit))]
        if found != shown:
            diagnostics = [
                types.Diagnostic(file.range(each.span), _message(each), _SEVERITIES[each.severity], source="kdsl")
                for each in found
                if each.span is not None
            ]
            version = self.workspace.get_text_document(file.uri).version
            self.text_document_publish_diagnostics(types.PublishDiagnosticsParams(file.uri, diagnostics, version))
        return found


server = Server()


def serve() -> None:
    gc.freeze()  # or a collection in the middle of an edit would go through all that was imported
    try:
        server.start_io()
    finally:
        server.planner.close()


@server.feature(types.TEXT_DOCUMENT_DID_OPEN)
def _opened(params: types.DidOpenTextDocumentParams) -> None:
    server.check_soon(params.text_document.uri)


@server.feature(types.TEXT_DOCUMENT_DID_CHANGE)
def _changed(params: types.DidChangeTextDocumentParams) -> None:
    server.check_soon(params.text_document.uri)


@server.feature(types.TEXT_DOCUMENT_DID_SAVE)
def _saved(_: types.DidSaveTextDocumentParams) -> None:
    _check_all()


@server.feature(types.WORKSPACE_DID_CHANGE_WATCHED_FILES)
def _changed_on_disk(_: types.DidChangeWatchedFilesParams) -> None:
    _check_all()


def _check_all() -> None:
    """Any of them may use the file that changed."""
    for document in server.workspace.text_documents.values():
        server.check_soon(document.uri)


@server.feature(types.TEXT_DOCUMENT_DID_CLOSE)
def _closed(params: types.DidCloseTextDocumentParams) -> None:
    server.stop_checking(params.text_document.uri)
    server.text_document_publish_diagnostics(types.PublishDiagnosticsParams(params.text_document.uri, []))


@server.feature(types.TEXT_DOCUMENT_HOVER)
async def _hover(params: types.HoverParams) -> types.Hover | None:
    file, mention = server.mention_at(params)
    offset = file.offset(params.position)
    symbol = mention.symbol if mention is not None and offset < mention.end else None
    unit, planned = _unit_at(file, offset), Planned()
    if symbol is not None and symbol.kind == "kernel" and (own := _unit_at(file, symbol.start)).kernel is not None:
        planned = await server.planner.plan(own)
    text = hover.describe(unit, offset, symbol, planned.summary)
    return types.Hover(types.MarkupContent(types.MarkupKind.Markdown, text)) if text else None


@server.feature(types.TEXT_DOCUMENT_COMPLETION, types.CompletionOptions(trigger_characters=["."]))
async def _complete(params: types.CompletionParams) -> list[types.CompletionItem]:
    file = server.files.opened(params.text_document.uri)
    offset, symbols, planned = file.offset(params.position), server.files.symbols(file), Planned()
    if file.document.item_at(offset).keyword == "tune" and (unit := _unit_at(file, offset).without("tune")).kernel:
        planned = await server.planner.plan(unit)
    return [
        types.CompletionItem(word, kind=_COMPLETION_KINDS.get(kind, types.CompletionItemKind.Variable), detail=detail)
        for word, kind, detail in completions(symbols, offset, planned)
    ]


@server.feature(types.TEXT_DOCUMENT_DEFINITION)
def _definition(params: types.DefinitionParams) -> types.Location | None:
    _, mention = server.mention_at(params)
    return None if mention is None else server.files.location(mention.symbol.span)


@server.feature(types.TEXT_DOCUMENT_REFERENCES)
def _references(params: types.ReferenceParams) -> list[types.Location] | None:
    if (mention := server.mention_at(params)[1]) is None:
        return None
    spans = renaming.mentions_of(mention.symbol, server.files.seeing(mention.symbol))
    wanted = (each for each in spans if params.context.include_declaration or each != mention.symbol.span)
    return list(map(server.files.location, wanted))


@server.feature(types.TEXT_DOCUMENT_PREPARE_RENAME)
def _prepare_rename(params: types.PrepareRenameParams) -> types.Range | None:
    file, mention = server.mention_at(params)
    return None if mention is None else file.range(file.document.span(mention.start, mention.end))


@server.feature(types.TEXT_DOCUMENT_RENAME)
def _rename(params: types.RenameParams) -> types.WorkspaceEdit | None:
    if (mention := server.mention_at(params)[1]) is None:
        return None
    seeing = list(server.files.seeing(mention.symbol))
    try:
        renaming.check_rename(mention.symbol, params.new_name, seeing)
    except SpecError as refusal:
        raise JsonRpcException(_message(refusal.diagnostics[0]), types.LSPErrorCodes.RequestFailed.value) from None
    changes: dict[str, list[types.TextEdit]] = {}
    for location in map(server.files.location, renaming.mentions_of(mention.symbol, seeing)):
        changes.setdefault(location.uri, []).append(types.TextEdit(location.range, params.new_name))
    return types.WorkspaceEdit(changes)


@server.feature(types.TEXT_DOCUMENT_FORMATTING)
def _format(params: types.DocumentFormattingParams) -> list[types.TextEdit] | None:
    file = server.files.opened(params.text_document.uri)
    try:
        formatted = format_text(file.text, file.path)
    except SpecError:  # the errors are on show already
        return None
    return [] if formatted == file.text else [types.TextEdit(file.whole(), formatted)]


def _unit_at(file: File, offset: int) -> Unit:
    name = file.document.kernel_of(file.document.item_at(offset))
    return next(unit for unit in units_of(file.document) if unit.name == name)


def _message(diagnostic: Diagnostic) -> str:
    return diagnostic.message + (f"\nhelp: {diagnostic.hint}" if diagnostic.hint else "")

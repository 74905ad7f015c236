"""Drives `kdsl lsp` as an editor does: pygls's client, over the server's standard input and output."""

import asyncio
import os
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from lsprotocol import types
from pygls.lsp.client import LanguageClient

Diagnostics = list[types.Diagnostic]
_PATIENCE = 60  # seconds


class _Client(LanguageClient):
    @property
    def process(self) -> asyncio.subprocess.Process:
        assert self._server is not None
        return self._server


class Editor:
    """Each method waits for the server's answer."""

    def __init__(self, root: Path) -> None:
        self._loop, self._client = asyncio.new_event_loop(), _Client("editor", "1")
        self._published: asyncio.Queue[types.PublishDiagnosticsParams] = asyncio.Queue()
        self._versions: dict[str, int] = {}
        self._client.feature(types.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)(lambda params: self._published.put_nowait(params))
        self._wait(self._client.start_io(sys.executable, "-m", "kdsl", "lsp"))
        self.request(types.INITIALIZE, types.InitializeParams(types.ClientCapabilities(), root_uri=root.as_uri()))
        self._client.initialized(types.InitializedParams())

    def request(self, method: str, params: object) -> Any:
        async def send() -> Any:
            return await self._client.protocol.send_request_async(method, params)

        return self._wait(send())

    def notify(self, method: str, params: object) -> None:
        self._client.protocol.notify(method, params)

    def edit(self, path: Path, text: str) -> Diagnostics:
        """Opens the file or changes its text, and returns the first diagnostics for that text."""
        uri = path.as_uri()
        version = self._versions[uri] = self._versions.get(uri, 0) + 1
        if version == 1:
            opened = types.DidOpenTextDocumentParams(types.TextDocumentItem(uri, "kspec", version, text))
            self._client.text_document_did_open(opened)
        else:
            document = types.VersionedTextDocumentIdentifier(version, uri)
            change = types.TextDocumentContentChangeWholeDocument(text)
            self._client.text_document_did_change(types.DidChangeTextDocumentParams(document, [change]))
        return self.diagnostics(path)

    def diagnostics(self, path: Path, are_awaited: Callable[[Diagnostics], object] = lambda _: True) -> Diagnostics:
        while True:
            published = self._wait(self._published.get())
            is_current = (published.uri, published.version) == (path.as_uri(), self._versions[path.as_uri()])
            if is_current and are_awaited(found := list(published.diagnostics)):
                return found

    def cpu_seconds(self) -> float:
        """That the server has used, without its planning process."""
        fields = Path(f"/proc/{self._client.process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def close(self) -> int | None:
        """Returns the server's exit status."""
        self.request(types.SHUTDOWN, None)
        self._client.exit(None)
        self._wait(self._client.stop())
        self._loop.close()
        return self._client.process.returncode

    def _wait(self, result: Awaitable[Any]) -> Any:
        return self._loop.run_until_complete(asyncio.wait_for(result, _PATIENCE))

"""Bytes on disk to text, however the editor saved them."""

import codecs
import unicodedata
from pathlib import Path

from kdsl.diagnostics import Source, Span, error


def read_source(path: Path, wanted_at: Span | None = None) -> Source:
    try:
        data = path.read_bytes()
    except (OSError, ValueError) as failure:
        reason = getattr(failure, "strerror", None) or failure
        hint = "the path is relative to the file that uses it" if wanted_at else "check the path"
        raise error(f"cannot read {path}: {reason}", wanted_at, hint) from None
    try:
        text = data.decode(_encoding(data))
    except UnicodeDecodeError as failure:
        readable = make_source(path, data.decode(failure.encoding, "replace"))
        span = Span.at(readable, max(readable.text.find("\ufffd"), 0))
        raise error(f"this file is not valid {failure.encoding.upper()}", span, "save it as UTF-8") from None
    return make_source(path, text)


def make_source(path: Path, text: str) -> Source:
    text = unicodedata.normalize("NFC", text.removeprefix("\ufeff")).replace("\r\n", "\n").replace("\r", "\n")
    return Source(path, text if text.endswith("\n") else text + "\n")


def _encoding(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if data[1:2] == b"\0":
        return "utf-16-le"
    return "utf-16-be" if data[:1] == b"\0" else "utf-8"

"""Bytes on disk to text, however the editor saved them."""

import contextlib
import os
import unicodedata
from pathlib import Path

from kdsl.diagnostics import Source, Span, error

MOST_BYTES = 1 << 20


def read_source(path: Path, wanted_at: Span | None = None) -> Source:
    try:
        if wanted_at is not None and path.exists() and not path.is_file():
            raise ValueError("it is not an ordinary file")  # a pipe or a device might never end
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except (OSError, ValueError) as failure:
        reason = getattr(failure, "strerror", None) or failure
        hint = "the path is relative to the file that uses it" if wanted_at else "check the path"
        raise error(f"cannot read {path}: {reason}", wanted_at, hint) from None
    if len(data) > MOST_BYTES:
        raise error(f"{path} is larger than {MOST_BYTES >> 20} MiB", wanted_at, "split it into several files")
    encodings = _encodings(data)
    for encoding in encodings:
        with contextlib.suppress(UnicodeDecodeError):
            return make_source(path, data.decode(encoding))
    readable = make_source(path, data.decode(encodings[0], "replace"))
    span = Span.at(readable, max(readable.text.find("\ufffd"), 0))
    raise error(f"this file is not valid {encodings[0].upper()}", span, "save it as UTF-8")


def make_source(path: Path, text: str) -> Source:
    text = unicodedata.normalize("NFC", text.removeprefix("\ufeff")).replace("\r\n", "\n").replace("\r", "\n")
    return Source(path, text if text.endswith("\n") else text + "\n")


def find_path(folder: Path, written: str) -> Path:
    """A spec's text has its accents composed, and the names on disk may not."""
    for part in Path(written).parts:
        name = part
        if not part.isascii() and not os.path.lexists(folder / part):
            with contextlib.suppress(OSError, ValueError):
                name = next((each for each in os.listdir(folder) if unicodedata.normalize("NFC", each) == part), part)
        folder /= name
    return folder


def _encodings(data: bytes) -> tuple[str, ...]:
    """Those to try, likeliest first."""
    for encoding in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8"):
        if data.startswith("\ufeff".encode(encoding)):
            return (encoding,)
    if data[1:2] == b"\0":
        return ("utf-16-le",)
    return ("utf-16-be",) if data[:1] == b"\0" else ("utf-8", "cp1252")

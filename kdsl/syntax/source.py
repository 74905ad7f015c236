"""Reads a spec's file as normalised text."""

import bisect
import contextlib
import os
import re
import unicodedata
from pathlib import Path

import chardet

from kdsl.diagnostics import Source, Span, error

MOST_BYTES = 1 << 20
BOM = "\ufeff"
LINE_END = re.compile(r"\r\n?|\n")
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_NOT_TEXT = re.compile("[\ufffd\x00-\x08\x0e-\x1f]")


def read_source(path: Path, wanted_at: Span | None = None) -> Source:
    return make_source(path, read_saved(path, wanted_at)[0])


def read_saved(path: Path, wanted_at: Span | None = None) -> tuple[str, str]:
    """The text as it was saved, and the encoding that turns it back into the file's bytes."""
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
    if encoding := chardet.detect(data, include_encodings=_ENCODINGS, max_bytes=MOST_BYTES)["encoding"]:
        with contextlib.suppress(UnicodeDecodeError):
            text = data.decode(encoding)
            # Python's codecs read either byte order after a BOM, but write only this machine's.
            return (text, encoding) if text.encode(encoding) == data else (BOM + text, f"{encoding}-be")
    shown = make_source(path, data.decode(errors="replace"))
    span = Span.at(shown, found.start() if (found := _NOT_TEXT.search(shown.text)) else 0)
    hint = "save it as UTF-8, with no control characters such as a terminal's colour codes"
    raise error("this file is not valid UTF-8, UTF-16 or Windows-1252 text", span, hint)


def make_source(path: Path, text: str) -> Source:
    text = unicodedata.normalize("NFC", LINE_END.sub("\n", text.removeprefix(BOM)))
    return Source(path, text if text.endswith("\n") else text + "\n")


def saved_column(line: str, column: int) -> int:
    """Where a column of a source's line is in that line as it was saved, perhaps with separate accents. From 0."""
    if line.isascii():
        return min(column, len(line))
    return bisect.bisect_right(range(len(line) + 1), column, key=lambda end: source_column(line, end)) - 1


def source_column(line: str, column: int) -> int:
    """The inverse of `saved_column`."""
    return len(unicodedata.normalize("NFC", line[:column].removeprefix(BOM)))


def find_path(folder: Path, written: str) -> Path:
    """The path that a `use` names. A spec's text has its accents composed, and the names on disk may not."""
    for part in Path(written).parts:
        name = part
        if not part.isascii() and not os.path.lexists(folder / part):
            with contextlib.suppress(OSError, ValueError):
                name = next((each for each in os.listdir(folder) if unicodedata.normalize("NFC", each) == part), part)
        folder /= name
    return folder

"""Files that commands write for people to read. Each ends in its own digest, so that no edit is ever overwritten."""

from pathlib import Path

from kdsl.diagnostics import error
from kdsl.package.manifest import digest_of

_STAMP = "Written by kdsl, which replaces this file only while it has the digest "


def write_output(path: Path, text: str, comment: str) -> None:
    """`comment` formats a line of comment."""
    old = path.read_bytes() if path.is_file() else b""
    body = old[: old.rstrip().rfind(b"\n") + 1]
    if old and digest_of(old) != digest_of(_stamped(body, comment)):
        reason = "was edited after kdsl wrote it" if _STAMP.encode() in old else "does not have kdsl's digest"
        raise error(f"will not overwrite {path}, which {reason}", None, "move it, or give another path")
    path.write_bytes(_stamped(text.removesuffix("\n").encode() + b"\n", comment))


def _stamped(body: bytes, comment: str) -> bytes:
    return body + comment.format(_STAMP + digest_of(body)).encode() + b"\n"

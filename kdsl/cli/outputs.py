"""Files that commands write for people to read. Each ends in its own digest, so that no edit is ever overwritten."""

import itertools
import re
import sys
from pathlib import Path

from kdsl.diagnostics import error
from kdsl.package.manifest import digest_of

_STAMP = "Written by kdsl, which replaces this file only while it has the digest "


def write_output(path: Path, text: str, comment: str, unstamped: bytes) -> None:
    """`comment` formats a line of comment. `unstamped` matches what kdsl wrote before there were digests."""
    old = path.read_bytes() if path.is_file() else b""
    body = old[: old.rstrip().rfind(b"\n") + 1]
    if old and digest_of(old) != digest_of(_stamped(body, comment)):
        is_stamped = _STAMP.encode() in old
        if is_stamped or not re.search(unstamped, old):
            reason = "was edited after kdsl wrote it" if is_stamped else "kdsl did not write"
            raise error(f"will not overwrite {path}, which {reason}", None, "move it, or give another path")
        names = (path.with_name(f"{path.name}.~{number}~") for number in itertools.count(1))
        backup = next(each for each in names if not each.exists())
        with backup.open("xb") as file:
            file.write(old)
        print(f"kept the previous {path} as {backup}, in case it was edited", file=sys.stderr)
    path.write_bytes(_stamped(text.removesuffix("\n").encode() + b"\n", comment))


def _stamped(body: bytes, comment: str) -> bytes:
    return body + comment.format(_STAMP + digest_of(body)).encode() + b"\n"

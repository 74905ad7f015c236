"""A package's record of its kernels, and of the files that a build wrote."""

import hashlib
import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from kdsl.diagnostics import error

MANIFEST = "kdsl-package.json"
PACKAGE_FORMAT = 2
_ENTRY_KEYS = ("module", "spec")


@dataclass(frozen=True)
class Manifest:
    kernels: dict[str, dict[str, str]]
    files: tuple[str, ...]
    # Of each file as it was written. During a build, the old and the new with a space between. kdsl 0.1.0 kept none.
    digests: dict[str, str] = field(default_factory=dict)

    def text(self) -> str:
        return json.dumps({"format": PACKAGE_FORMAT, **asdict(self)}, indent=2) + "\n"


def digest_of(data: bytes) -> str:
    """Line endings do not count, since git may change them in a checkout."""
    return hashlib.sha256(data.replace(b"\r\n", b"\n")).hexdigest()[:16]


def read_manifest(folder: Path) -> Manifest | None:
    path = folder / MANIFEST
    if not os.path.exists(path):
        return None
    try:
        data: dict[str, Any] = json.loads(path.read_bytes())
        if data["format"] > PACKAGE_FORMAT:
            raise error(f"{folder} has package format {data['format']}", None, "it needs a newer kdsl")
        manifest = Manifest(dict(data["kernels"]), tuple(data["files"]), dict(data.get("digests", {})))
        if not all(isinstance(entry[key], str) for entry in manifest.kernels.values() for key in _ENTRY_KEYS):
            raise ValueError(f"each kernel's {', '.join(_ENTRY_KEYS)} must be text")
        if not all(isinstance(each, str) for each in manifest.digests.values()):
            raise ValueError("each digest must be text")
        if any(Path(name).is_absolute() or ".." in Path(name).parts or "\0" in name for name in manifest.files):
            raise ValueError("it lists a file outside the package")
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as failure:
        raise error(f"{path} is damaged: {failure}", None, "restore it, or build into an empty folder") from None
    return manifest

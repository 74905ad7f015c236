"""Puts a package on disk, touching only files that a build wrote."""

import contextlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kdsl.diagnostics import error
from kdsl.emit.module import PACKAGE_FORMAT
from kdsl.emit.package import MANIFEST, Package
from kdsl.emit.standalone import RUNTIME


@dataclass(frozen=True)
class Manifest:
    kernels: dict[str, dict[str, str]]
    files: tuple[str, ...]


def read_manifest(folder: Path) -> Manifest | None:
    path = folder / MANIFEST
    if not path.exists():
        return None
    try:
        data: dict[str, Any] = json.loads(path.read_text(encoding="utf-8"))
        version, manifest = data["format"], Manifest(dict(data["kernels"]), tuple(data["files"]))
        if any(Path(name).is_absolute() or ".." in Path(name).parts for name in manifest.files):
            raise ValueError("it lists a file outside the package")
    except (OSError, ValueError, KeyError, TypeError) as failure:
        raise error(f"{path} is damaged: {failure}", None, "restore it, or build into an empty folder") from None
    if version != PACKAGE_FORMAT:
        raise error(f"{folder} has package format {version}", None, "it needs a newer kdsl")
    return manifest


def write_package(package: Package, folder: Path, may_drop_runtime: bool = False) -> None:
    """Nothing is replaced until every new file is written. Tuned tables are left as they are."""
    previous = read_manifest(folder)
    ours = {MANIFEST, *(previous.files if previous else ())}
    if f"{RUNTIME}/__init__.py" in ours - package.files.keys() and not may_drop_runtime:
        hint = "build it without --standalone, run this command, then build it with --standalone again"
        raise error(f"{folder} is a standalone package, which kdsl's tools cannot drive", None, hint)
    changed = {name: text.encode() for name, text in package.files.items()}
    staged: dict[Path, Path] = {}
    try:
        changed = {name: data for name, data in changed.items() if not _holds(folder / name, data)}
        for name in changed:
            if name not in ours and (folder / name).exists():
                hint = "move it, or give -o a folder of its own"
                raise error(f"will not overwrite {folder / name}, which no build wrote", None, hint)
        for name, data in changed.items():
            target = folder / name
            target.parent.mkdir(parents=True, exist_ok=True)
            staged[target] = target.with_name(f".{target.name}.{os.getpid()}.tmp")
            staged[target].write_bytes(data)
        for target, temporary in staged.items():
            temporary.replace(target)
            _forget_bytecode(target)
        for name in ours - package.files.keys():
            (folder / name).unlink(missing_ok=True)
            _forget_bytecode(folder / name)
            _remove_if_empty(folder, Path(name).parent)
    except OSError as failure:
        raise error(
            f"cannot write to {folder}: {failure.strerror}", None, "give -o a folder that you can write"
        ) from None
    finally:
        for temporary in staged.values():
            with contextlib.suppress(OSError):
                temporary.unlink()


def _holds(path: Path, data: bytes) -> bool:
    return path.is_file() and path.read_bytes() == data


def _forget_bytecode(path: Path) -> None:
    """Python would trust it if the new file had the same size and second."""
    if path.suffix == ".py":
        for cached in path.parent.glob(f"__pycache__/{path.stem}.*.pyc"):
            cached.unlink(missing_ok=True)


def _remove_if_empty(folder: Path, inner: Path) -> None:
    for each in (inner / "__pycache__", inner, *inner.parents)[:-1]:
        with contextlib.suppress(OSError):
            (folder / each).rmdir()

"""Puts a package on disk, touching only files that a build wrote."""

import contextlib
import fcntl
import json
import os
import shutil
import signal
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kdsl.diagnostics import error
from kdsl.emit.module import PACKAGE_FORMAT
from kdsl.emit.package import MANIFEST, Package
from kdsl.emit.standalone import RUNTIME

_STAGING = ".kdsl-staging"
_ENTRY_KEYS = ("module", "spec", "code")
_Step = tuple[str, bytes | None]  # a file, and what it is to hold, or None to remove it


@dataclass(frozen=True)
class Manifest:
    kernels: dict[str, dict[str, str]]
    files: tuple[str, ...]


def read_manifest(folder: Path) -> Manifest | None:
    path = folder / MANIFEST
    if not os.path.exists(path):
        return None
    try:
        data: dict[str, Any] = json.loads(path.read_text(encoding="utf-8"))
        if data["format"] != PACKAGE_FORMAT:
            raise error(f"{folder} has package format {data['format']}", None, "it needs a newer kdsl")
        manifest = Manifest(dict(data["kernels"]), tuple(data["files"]))
        if not all(isinstance(entry[key], str) for entry in manifest.kernels.values() for key in _ENTRY_KEYS):
            raise ValueError(f"each kernel's {', '.join(_ENTRY_KEYS)} must be text")
        if any(Path(name).is_absolute() or ".." in Path(name).parts or "\0" in name for name in manifest.files):
            raise ValueError("it lists a file outside the package")
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as failure:
        raise error(f"{path} is damaged: {failure}", None, "restore it, or build into an empty folder") from None
    return manifest


def refuse_standalone(manifest: Manifest, folder: Path) -> None:
    if f"{RUNTIME}/__init__.py" in manifest.files:
        hint = "build it without --standalone, run this command, then build it with --standalone again"
        raise error(f"{folder} is a standalone package, which kdsl's tools cannot drive", None, hint)


def write_package(package: Package, folder: Path, may_drop_runtime: bool = False) -> None:
    """Changes every file or none. Tuned tables are left as they are."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _locked(folder):
            _write(package, folder, may_drop_runtime)
    except OSError as failure:
        hint = "give -o a folder that you can write"
        raise error(f"cannot write to {failure.filename2 or folder}: {failure.strerror}", None, hint) from None


def _write(package: Package, folder: Path, may_drop_runtime: bool) -> None:
    shutil.rmtree(folder / _STAGING, ignore_errors=True)  # what a killed build left
    previous = read_manifest(folder) or Manifest({}, ())
    stale = [name for name in previous.files if name not in package.files]
    if f"{RUNTIME}/__init__.py" in stale and not may_drop_runtime:
        refuse_standalone(previous, folder)
    ours = {MANIFEST, *previous.files}
    added = [name for name in package.files if name not in ours]
    for name in added:
        # Even one with the right bytes, such as the spec itself: a later build would remove it.
        if os.path.lexists(folder / name):
            hint = "move it, or give -o a folder of its own"
            raise error(f"will not overwrite {folder / name}, which no build wrote", None, hint)
    # In this order, a build that is killed at any step leaves a package that imports, and that the next can mend.
    files = {name: text.encode() for name, text in package.files.items()}
    manifest = files.pop(MANIFEST)
    claim = {"format": PACKAGE_FORMAT, "kernels": previous.kernels, "files": [*previous.files, *added]}
    steps: list[_Step] = [(MANIFEST, json.dumps(claim).encode())] if added else []
    for name in sorted(files, key=lambda name: (not name.startswith(f"{RUNTIME}/"), name == "__init__.py")):
        steps += [] if _holds(folder / name, files[name]) else [(name, files[name])]
    steps += [(name, None) for name in stale]
    if steps or not _holds(folder / MANIFEST, manifest):
        _apply([*steps, (MANIFEST, manifest)], folder)


def _apply(steps: list[_Step], folder: Path) -> None:
    """Writes the new files, and copies of the old, to one side. After that, each step and its undoing is a rename."""
    staging = folder / _STAGING
    staging.mkdir()
    try:
        for number, (name, data) in enumerate(steps):
            if data is not None:
                (staging / f"new{number}").write_bytes(data)
            if (folder / name).is_file():
                shutil.copyfile(folder / name, staging / f"old{number}")
        with _signals_deferred(), contextlib.ExitStack() as undo:
            for number, (name, _) in enumerate(steps):
                undo.callback(_put_back, staging / f"old{number}", folder, name)
                _put(staging / f"new{number}", folder, name)
            undo.pop_all()
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _put(staged: Path, folder: Path, name: str) -> None:
    """Where nothing is staged, the file is removed."""
    target = folder / name
    _forget_bytecode(target)
    if staged.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        staged.replace(target)
    else:
        target.unlink(missing_ok=True)
        _remove_if_empty(folder, Path(name).parent)


def _put_back(staged: Path, folder: Path, name: str) -> None:
    with contextlib.suppress(OSError):  # the first failure is the one to report
        _put(staged, folder, name)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Builds into one folder take turns."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some cluster file systems have no locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _signals_deferred() -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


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

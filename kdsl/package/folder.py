"""Puts a package on disk, touching only files that a build wrote and that nobody has changed since."""

import contextlib
import fcntl
import os
import shutil
import signal
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from kdsl.diagnostics import error
from kdsl.package import edits
from kdsl.package.manifest import MANIFEST, Manifest, digest_of, read_manifest
from kdsl.package.package import Package
from kdsl.package.standalone import RUNTIME

_STAGING = ".kdsl-staging"
_Step = tuple[str, bytes | None]  # a file, and what it is to hold, or None to remove it


def refuse_standalone(manifest: Manifest, folder: Path) -> None:
    if f"{RUNTIME}/__init__.py" in manifest.files:
        hint = "build it without --standalone, run this command, then build it with --standalone again"
        raise error(f"{folder} is a standalone package, which kdsl's tools cannot drive", None, hint)


def write_package(package: Package, folder: Path, may_drop_runtime: bool = False, backup: bool = False) -> Path | None:
    """Changes every file or none. Tuned tables are left as they are.

    An edited file stops it, unless `backup` is set. Returns the folder of backups, if it made any.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _locked(folder):
            return _write(package, folder, may_drop_runtime, backup)
    except OSError as failure:
        hint = "give -o a folder that you can write"
        raise error(f"cannot write to {failure.filename2 or folder}: {failure.strerror}", None, hint) from None


def write_cached(package: Package, folder: Path) -> None:
    """Into a folder that is for this package alone. It appears whole, however many processes write it at once."""
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as staging:
            write_package(package, Path(staging) / "package")
            with contextlib.suppress(OSError):  # another was first
                (Path(staging) / "package").rename(folder)
    write_package(package, folder, backup=True)  # changes nothing, unless a file was damaged


def _write(package: Package, folder: Path, may_drop_runtime: bool, backup: bool) -> Path | None:
    shutil.rmtree(folder / _STAGING, ignore_errors=True)  # what a killed build left
    previous = read_manifest(folder) or Manifest({}, ())
    stale = [name for name in previous.files if name not in package.files]
    if f"{RUNTIME}/__init__.py" in stale and not may_drop_runtime:
        refuse_standalone(previous, folder)
    added = [name for name in package.files if name not in {MANIFEST, *previous.files}]
    for name in added:
        # Even one with the right bytes, such as the spec itself: a later build would remove it.
        if os.path.lexists(folder / name):
            hint = "move it, or give -o a folder of its own"
            raise error(f"will not overwrite {folder / name}, which no build wrote", None, hint)
    files = {name: text.encode() for name, text in package.files.items() if name != MANIFEST}
    # In this order, a build that is killed at any step leaves nothing that names a missing file.
    order = sorted(files, key=lambda name: ("/" not in name, name == "__init__.py"))
    steps: list[_Step] = [(name, files[name]) for name in order if not _holds(folder / name, files[name])]
    steps += [(name, None) for name in stale]
    kept = _keep_edits([name for name, _ in steps], package, folder, previous, backup)
    manifest = _final_manifest(package, folder, previous)
    if steps:
        steps.insert(0, (MANIFEST, _interim_manifest(previous, manifest, added).text().encode()))
    if steps or not _holds(folder / MANIFEST, manifest.text().encode()):
        _apply([*steps, (MANIFEST, manifest.text().encode())], folder)
    return kept


def _keep_edits(names: list[str], package: Package, folder: Path, previous: Manifest, backup: bool) -> Path | None:
    """Of these files that are to change, refuses those that were edited, and backs up those that may have been."""
    doubtful = [n for n in names if os.path.lexists(folder / n) and not edits.is_as_built(folder, n, previous)]
    edited = [name for name in doubtful if name in previous.digests]
    if edited and not backup:
        others = f", as were {', '.join(edited[1:])}" if edited[1:] else ""
        original = package.originals.get(edited[0], "the spec that the package is built from")
        hint = f"make the change in {original} and remove this file, or run kdsl build with --backup to set it aside"
        raise error(f"will not overwrite {folder / edited[0]}, which was edited after the build{others}", None, hint)
    return edits.back_up(folder, doubtful) if doubtful else None


def _final_manifest(package: Package, folder: Path, previous: Manifest) -> Manifest:
    """An edited copy of a spec may be built from, but it stays an edit, which a build from the original must keep."""
    manifest = package.manifest
    own = [name for name in previous.files if edits.is_own_original(folder, name, package)]
    digests = manifest.digests | {name: previous.digests.get(name, "") for name in own}
    return replace(manifest, digests={name: digest for name, digest in digests.items() if digest})


def _interim_manifest(previous: Manifest, final: Manifest, added: list[str]) -> Manifest:
    """Owns both the old files and the new."""
    digests = {name: f"{digest} {final.digests.get(name, '')}" for name, digest in previous.digests.items()}
    digests |= {name: final.digests[name] for name in added}
    return Manifest(previous.kernels, (*previous.files, *added), digests)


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
    return path.is_file() and digest_of(path.read_bytes()) == digest_of(data)


def _forget_bytecode(path: Path) -> None:
    """Python would trust it if the new file had the same size and second."""
    if path.suffix == ".py":
        for cached in path.parent.glob(f"__pycache__/{path.stem}.*.pyc"):
            cached.unlink(missing_ok=True)


def _remove_if_empty(folder: Path, inner: Path) -> None:
    for each in (inner / "__pycache__", inner, *inner.parents)[:-1]:
        with contextlib.suppress(OSError):
            (folder / each).rmdir()

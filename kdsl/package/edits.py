"""Tells what a build wrote from what someone has changed since, and keeps backups."""

import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

from kdsl.package.manifest import MANIFEST, Manifest, digest_of
from kdsl.package.package import Package


def is_as_built(folder: Path, name: str, previous: Manifest) -> bool:
    """A build makes no links, so a file that is reached through one is someone else's."""
    path = folder / name
    is_direct = Path(os.path.realpath(path)) == folder.resolve() / name
    return is_direct and path.is_file() and digest_of(path.read_bytes()) in previous.digests.get(name, "").split()


def seems_edited(folder: Path, name: str, package: Package) -> bool:
    """For a file with no digest: a spec's copy that differs from the spec, and is the later of the two."""
    if name not in package.originals or not package.originals[name].exists():
        return False
    saved = (each.stat().st_mtime_ns for each in (package.originals[name], folder / MANIFEST))
    return (folder / name).exists() and (folder / name).stat().st_mtime_ns > max(saved)


def is_own_original(folder: Path, name: str, package: Package) -> bool:
    """Whether the package is being built from this copy of a spec."""
    return name in package.originals and package.originals[name].resolve() == (folder / name).resolve()


def back_up(folder: Path, names: Iterable[str]) -> Path:
    """Into a new folder, which git, imports and the search for specs all pass over."""
    backup = Path(tempfile.mkdtemp(prefix=".kdsl-backup-", dir=folder))
    (backup / ".gitignore").write_text("*\n", encoding="utf-8")
    for name in names:
        (backup / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(folder / name, backup / name, follow_symlinks=False)
    return backup

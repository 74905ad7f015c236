"""Tells what a build wrote from what someone has changed since, and keeps backups."""

import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

from kdsl.package.manifest import Manifest, digest_of
from kdsl.package.package import Package


def is_as_built(folder: Path, name: str, previous: Manifest) -> bool:
    """A build makes no links, so a file that is reached through one is someone else's."""
    return Path(os.path.realpath(folder / name)) == folder.resolve() / name and is_unchanged(folder, name, previous)


def is_unchanged(folder: Path, name: str, previous: Manifest) -> bool:
    path = folder / name
    return path.is_file() and digest_of(path.read_bytes()) in previous.digests.get(name, "").split()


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

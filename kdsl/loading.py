"""`kdsl.load()`: from spec files to a module, with no build step."""

import contextlib
import hashlib
import os
import tempfile
import warnings
from pathlib import Path
from types import ModuleType

from kdsl import loaded
from kdsl.diagnostics import error
from kdsl.package import Package, render_package, write_package
from kdsl.semantics import load_files


def load(path: str | os.PathLike[str], /, *more: str | os.PathLike[str]) -> ModuleType:
    """Builds spec files into a cache, and returns the package. An edit gives a new one, with the same tables."""
    paths = [Path(each) for each in (path, *more)]
    program = load_files(paths)
    if not program.kernels:
        raise error(f"there is no kernel in {', '.join(map(str, paths))}", None, "start one with the word 'kernel'")
    package = render_package(program)
    for warning in package.warnings:
        warnings.warn(str(warning), stacklevel=2)
    # Each version has a folder of its own, since another process may still be using an earlier one.
    versions = loaded.cache() / _digest(sorted({os.path.realpath(each) for each in paths}))
    folder = versions / _digest(package.files)
    try:
        (versions / "tuned").mkdir(parents=True, exist_ok=True)
        if not folder.exists():
            _publish(package, folder)
    except OSError as failure:
        hint = "set KDSL_HOME to a folder that you can write"
        raise error(f"cannot write to {versions.parent}: {failure.strerror}", None, hint) from None
    write_package(package, folder, backup=True)  # changes nothing, unless a file was damaged
    return loaded.import_folder(folder)


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def _publish(package: Package, folder: Path) -> None:
    """The folder appears whole, however many processes load the same specs at once."""
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as staging:
        write_package(package, Path(staging) / "package")
        with contextlib.suppress(OSError):  # on a file system with no links, each version keeps its own tables
            (Path(staging) / "package/tuned").symlink_to("../tuned")
        with contextlib.suppress(OSError):  # another was first
            (Path(staging) / "package").rename(folder)

"""`kdsl.load()`: from spec files to a module, with no build step."""

import contextlib
import hashlib
import os
import warnings
from pathlib import Path
from types import ModuleType

from kdsl import loaded
from kdsl.diagnostics import error
from kdsl.package import render_package
from kdsl.package.folder import write_cached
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
        write_cached(package, folder)
    except OSError as failure:
        hint = "set KDSL_HOME to a folder that you can write"
        raise error(f"cannot write to {versions.parent}: {failure.strerror}", None, hint) from None
    with contextlib.suppress(OSError):  # it is there already, or there are no links and each version has its own tables
        (folder / "tuned").symlink_to("../tuned")
    return loaded.import_folder(folder)


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]

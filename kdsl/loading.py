"""`kdsl.load()` and `kdsl.loads()`: from specs to a module, with no build step."""

import contextlib
import hashlib
import os
import textwrap
import warnings
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from kdsl import loaded
from kdsl.diagnostics import Diagnostic, error
from kdsl.package import render_package
from kdsl.package.folder import write_cached
from kdsl.semantics import Program, load_files, load_text
from kdsl.syntax import make_source


class Built(NamedTuple):
    module: ModuleType
    warnings: tuple[Diagnostic, ...]


def load(path: str | os.PathLike[str], /, *more: str | os.PathLike[str]) -> ModuleType:
    """Builds spec files into a cache, and returns the package. An edit gives a new one, with the same tables."""
    if isinstance(path, str) and "\n" in path and not os.path.exists(path):
        raise ValueError("kdsl.load takes a path, but this has several lines; kdsl.loads takes a spec's text")
    paths = [Path(each) for each in (path, *more)]
    places = sorted({os.path.realpath(each) for each in paths})
    return _warned(_build(load_files(paths), ", ".join(map(str, paths)), places))


def loads(text: str, /) -> ModuleType:
    """Builds the text of a spec, which may be indented, and returns the package. A `use` starts from this folder."""
    if not isinstance(text, str):
        raise TypeError(f"kdsl.loads takes a spec's text, got {type(text).__name__}; kdsl.load takes a path")
    return _warned(build_text(text, "<string>"))


def build_text(text: str, name: str) -> Built:
    """`name` stands for the file in errors. Texts that define the same kernels share their tables."""
    program = load_text(textwrap.dedent(make_source(Path(name), text).text), Path(name))
    return _build(program, name, sorted(kernel.name for kernel in program.kernels))


def _warned(built: Built) -> ModuleType:
    for warning in built.warnings:
        warnings.warn(str(warning), stacklevel=3)
    return built.module


def _build(program: Program, origin: str, lineage: list[str]) -> Built:
    """Builds with the same `lineage` are versions of one package."""
    if not program.kernels:
        raise error(f"there is no kernel in {origin}", None, "start one with the word 'kernel'")
    package = render_package(program)
    # Each version has a folder of its own, since another process may still be using an earlier one.
    versions = loaded.cache() / _digest(lineage)
    folder = versions / _digest(package.files)
    try:
        (versions / "tuned").mkdir(parents=True, exist_ok=True)
        write_cached(package, folder)
    except OSError as failure:
        hint = "set KDSL_HOME to a folder that you can write"
        raise error(f"cannot write to {versions.parent}: {failure.strerror}", None, hint) from None
    with contextlib.suppress(OSError):  # it is there already, or there are no links and each version has its own tables
        (folder / "tuned").symlink_to("../tuned")
    return Built(loaded.import_folder(folder), package.warnings)


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]

"""From the paths and names on a command line to kernels."""

import sys
from collections.abc import Iterable
from pathlib import Path

from kdsl.diagnostics import Diagnostic, error
from kdsl.package import read_manifest
from kdsl.semantics import Kernel, Program, load_files


def load(paths: list[Path], names: list[str] | None) -> tuple[Program, tuple[Kernel, ...]]:
    program = load_files([file for path in paths for file in (_specs_in(path) if path.is_dir() else [path])])
    if not program.kernels:
        raise error(f"there is no kernel in {', '.join(map(str, paths))}", None, "a spec file ends in .kspec")
    return program, tuple(map(program.kernel, dict.fromkeys(names))) if names else program.kernels


def _specs_in(folder: Path) -> list[Path]:
    """A package's copies of its specs count only if the folder is that package, or inside it, and has no others."""
    packages = {path: _package_of_copy(path) for path in _spec_files(folder)}
    originals = [path for path, package in packages.items() if package is None]
    return originals or [path for path, package in packages.items() if folder.resolve().is_relative_to(package or "")]


def _spec_files(folder: Path) -> list[Path]:
    """Hidden files and folders are passed over."""
    found = sorted(folder.glob("[!.]*.kspec"))
    for inner in sorted(folder.glob("[!.]*/")):
        if inner.is_dir() and not inner.is_symlink():
            found += _spec_files(inner)
    return found


def _package_of_copy(spec: Path) -> Path | None:
    spec = spec.parent.resolve() / spec.name
    for package in (each.parent for each in spec.parents if each.name == "specs"):
        if (manifest := read_manifest(package)) and spec.relative_to(package).as_posix() in manifest.files:
            return package
    return None


def report(warnings: Iterable[Diagnostic]) -> None:
    for warning in warnings:
        print(warning, end="\n\n", file=sys.stderr)

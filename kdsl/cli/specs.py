"""From the paths and names on a command line to kernels."""

import sys
from collections.abc import Iterable
from pathlib import Path

from kdsl.diagnostics import Diagnostic, error
from kdsl.emit import MANIFEST
from kdsl.semantics import Kernel, Program, load_files


def load(paths: list[Path], names: list[str] | None) -> tuple[Program, tuple[Kernel, ...]]:
    program = load_files([file for path in paths for file in (_specs_in(path) if path.is_dir() else [path])])
    if not program.kernels:
        raise error(f"there is no kernel in {', '.join(map(str, paths))}", None, "a spec file ends in .kspec")
    return program, tuple(map(program.kernel, dict.fromkeys(names))) if names else program.kernels


def _specs_in(folder: Path) -> list[Path]:
    """Hidden folders are passed over, and so are generated packages, which hold copies of their specs."""
    found = sorted(folder.glob("*.kspec"))
    for inner in sorted(folder.glob("[!.]*/")):
        if inner.is_dir() and not inner.is_symlink() and not (inner / MANIFEST).exists():
            found += _specs_in(inner)
    return [path for path in found if not path.name.startswith(".")]


def report(warnings: Iterable[Diagnostic]) -> None:
    for warning in warnings:
        print(warning, end="\n\n", file=sys.stderr)

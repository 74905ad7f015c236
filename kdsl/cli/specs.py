"""From the paths and names on a command line to kernels."""

import sys
from collections.abc import Iterable
from pathlib import Path

from kdsl.diagnostics import Diagnostic, error
from kdsl.gradients import with_gradients
from kdsl.package.spec_files import specs_in
from kdsl.semantics import Kernel, Program, load_files


def load(paths: list[Path], names: list[str] | None) -> tuple[Program, tuple[Kernel, ...]]:
    program = with_gradients(load_files([file for path in paths for file in specs_in(path)]), names or None)
    if not program.kernels:
        raise error(f"there is no kernel in {', '.join(map(str, paths))}", None, "a spec file ends in .kspec")
    return program, tuple(map(program.kernel, dict.fromkeys(names))) if names else program.kernels


def report(warnings: Iterable[Diagnostic]) -> None:
    for warning in warnings:
        print(warning, end="\n\n", file=sys.stderr)

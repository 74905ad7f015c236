"""`kdsl build`."""

import sys
from pathlib import Path

from kdsl.cli import specs
from kdsl.diagnostics import count
from kdsl.package import Package, render_package, write_package


def run(
    paths: list[Path], names: list[str] | None, output: Path, standalone: bool = False, backup: bool = False
) -> None:
    package = render_package(*specs.load(paths, names), standalone=standalone, may_fork=True)
    write(package, output, may_drop_runtime=True, backup=backup)
    specs.report(package.warnings)
    print(f"built {count(len(package.kernels), 'kernel')} in {output}")


def write(package: Package, output: Path, may_drop_runtime: bool = False, backup: bool = False) -> None:
    if (kept := write_package(package, output, may_drop_runtime, backup)) is not None:
        print(f"kept the files that may have been edited in {output / kept.name}", file=sys.stderr)

"""`kdsl build`."""

from pathlib import Path

from kdsl.cli import specs
from kdsl.emit import render_package, write_package


def run(paths: list[Path], names: list[str] | None, output: Path, standalone: bool = False) -> None:
    package = render_package(*specs.load(paths, names), standalone=standalone, may_fork=True)
    write_package(package, output, may_drop_runtime=True)
    specs.report(package.warnings)
    print(f"built {len(package.kernels)} kernel{'s' * (len(package.kernels) != 1)} in {output}")

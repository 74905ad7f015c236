"""`kdsl tune`."""

from pathlib import Path

from kdsl.cli import specs
from kdsl.cli.progress import tune_with_progress
from kdsl.cli.workloads import require_gpu, with_workloads
from kdsl.diagnostics import error
from kdsl.emit import read_manifest, render_package, write_package
from kdsl.semantics import Kernel, Program
from kdsl.tuning.driver import Settings
from kdsl.tuning.jobs import Job


def run(
    paths: list[Path], names: list[str] | None, output: Path, settings: Settings, ray_address: str | None, as_json: bool
) -> None:
    program, kernels = specs.load(paths, names)
    kernels = with_workloads(kernels, "tune")
    if ray_address is None:
        require_gpu("tune")
    ensure_built(program, kernels, output)
    jobs = [
        Job((kernel.span.source.path.absolute(),), output.absolute(), kernel.name, case.label)
        for kernel in kernels
        for case in kernel.cases
    ]
    tune_with_progress(jobs, settings, ray_address, as_json)


def ensure_built(program: Program, kernels: tuple[Kernel, ...], output: Path) -> None:
    """Builds the package if it is missing or out of date, unless that would drop kernels from it."""
    manifest = read_manifest(output)
    held = {name: entry["code"] for name, entry in manifest.kernels.items()} if manifest else {}
    package = render_package(program)
    others = sorted(held.keys() - package.codes.keys())
    if not others:
        write_package(package, output)
    elif stale := [kernel.name for kernel in kernels if held.get(kernel.name) != package.codes[kernel.name]]:
        hint = f"it also holds {others[0]}, from other specs: run kdsl build on them all, or give -o another folder"
        raise error(f"{output} does not hold the current '{stale[0]}'", None, hint)

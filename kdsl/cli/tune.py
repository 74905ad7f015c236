"""`kdsl tune`."""

from pathlib import Path

from kdsl.cli import build, specs
from kdsl.cli.progress import tune_with_progress
from kdsl.cli.workloads import require_gpu, with_workloads
from kdsl.diagnostics import SpecError, error
from kdsl.emit import Package, read_manifest, render_package
from kdsl.emit.folder import refuse_standalone
from kdsl.emit.manifest import Manifest
from kdsl.semantics import Kernel, Program, load_files
from kdsl.tuning.driver import Settings
from kdsl.tuning.jobs import Job


def run(
    paths: list[Path], names: list[str] | None, output: Path, settings: Settings, ray_address: str | None, as_json: bool
) -> None:
    program, asked = specs.load(paths, names)
    kernels = with_workloads(asked, "tune")
    if ray_address is None:
        require_gpu("tune")
    ensure_built(program, asked, output)
    jobs = [
        Job((kernel.span.source.path.absolute(),), output.absolute(), kernel.name, case.label)
        for kernel in kernels
        for case in kernel.cases
    ]
    tune_with_progress(jobs, settings, ray_address, as_json)


def ensure_built(program: Program, kernels: tuple[Kernel, ...], output: Path) -> None:
    """Brings the package up to date, with these kernels beside its own, unless that would drop any from it."""
    manifest = read_manifest(output) or Manifest({}, ())
    refuse_standalone(manifest, output)
    held = tuple(kernel for kernel in program.kernels if kernel.name in manifest.kernels)
    others = sorted(manifest.kernels.keys() - {kernel.name for kernel in held})
    if not others:
        build.write(render_package(program, kernels + held), output)
        return
    package = render_package(program, kernels)
    for kernel in kernels:
        if kernel.cases and not _is_current(kernel, package, manifest, output):
            hint = f"it also holds {others[0]}, from other specs: run kdsl build on them all, or give -o another folder"
            raise error(f"{output} does not hold the current '{kernel.name}'", None, hint)


def _is_current(kernel: Kernel, package: Package, manifest: Manifest, output: Path) -> bool:
    """Its module has the knobs, and its specs have the workloads that a cluster's nodes read."""
    if (entry := manifest.kernels.get(kernel.name)) is None:
        return False
    module = package.kernels[kernel.name]["module"]
    try:
        held = (output / f"{entry['module']}.py").read_bytes()
        copied = load_files([output / entry["spec"]])
    except (OSError, SpecError):
        return False
    # The first line has the spec's path, which depends on what else was built.
    if held.partition(b"\n")[2] != package.files[f"{module}.py"].encode().partition(b"\n")[2]:
        return False
    own = load_files([kernel.span.source.path])
    return {source.text for source in copied.sources} == {source.text for source in own.sources}

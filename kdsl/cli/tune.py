"""`kdsl tune`."""

from pathlib import Path

from kdsl.cli import build, specs
from kdsl.cli.prerequisites import require_gpu, with_workloads
from kdsl.cli.progress import tune_with_progress
from kdsl.diagnostics import SpecError, error
from kdsl.package import Package, read_manifest, render_package
from kdsl.package.folder import refuse_standalone
from kdsl.package.manifest import Manifest
from kdsl.runtime.places import installed_name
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
    """Brings the package up to date, with these kernels beside its own, unless it is installed or would lose some."""
    manifest = read_manifest(output) or Manifest({}, ())
    refuse_standalone(manifest, output)
    held = tuple(kernel for kernel in program.kernels if kernel.name in manifest.kernels)
    others = sorted(manifest.kernels.keys() - {kernel.name for kernel in held})
    if manifest.kernels and installed_name(output.absolute()):
        outdated = [each for each in kernels if not _has_specs(each, manifest, output)]
        hint = "it is installed, so kdsl does not build it: tune it on its own specs, or give -o another folder"
    elif others:
        package = render_package(program, kernels)
        copied = [each for each in kernels if _has_specs(each, manifest, output)]
        outdated = [k for k in kernels if k not in copied or not _has_description(k, package, manifest, output)]
        hint = f"it also holds {others[0]}, from other specs: run kdsl build on them all, or give -o another folder"
    else:
        build.write(render_package(program, kernels + held), output)
        return
    for kernel in (each for each in outdated if each.cases):
        raise error(f"{output} does not hold the current '{kernel.name}'", None, hint)


def _has_specs(kernel: Kernel, manifest: Manifest, output: Path) -> bool:
    """The copies have the workloads that a cluster's nodes read."""
    try:
        copied = load_files([output / manifest.kernels[kernel.name]["spec"]])
    except (KeyError, SpecError):
        return False
    own = load_files([kernel.span.source.path])
    return {source.text for source in copied.sources} == {source.text for source in own.sources}


def _has_description(kernel: Kernel, package: Package, manifest: Manifest, output: Path) -> bool:
    """The launch description has the knobs, and the digests of the Triton."""
    try:
        held = (output / f"{manifest.kernels[kernel.name]['description']}.py").read_text(encoding="utf-8")
    except (KeyError, OSError, ValueError):
        return False
    current = package.files[f"{package.kernels[kernel.name]['description']}.py"]
    # The header has the spec's path, which depends on what else was built.
    return held.partition('\n"""')[2] == current.partition('\n"""')[2]

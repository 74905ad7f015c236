"""`kdsl tune`."""

import time
from pathlib import Path

import torch
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from kdsl import reference, runtime
from kdsl.cli import specs
from kdsl.cli.display import console, show_config
from kdsl.cli.workloads import with_workloads
from kdsl.diagnostics import error
from kdsl.emit import read_manifest, render_package, write_package
from kdsl.runtime import tables
from kdsl.runtime.internals import gpu
from kdsl.semantics import Case, Kernel, Program
from kdsl.tuning import tuner
from kdsl.tuning.packages import built_kernel
from kdsl.tuning.pool import CompilePool
from kdsl.tuning.trial import Trial
from kdsl.tuning.work import work_of

_SHOWN_REJECTIONS = 3


def run(paths: list[Path], names: list[str] | None, output: Path) -> None:
    program, kernels = specs.load(paths, names)
    kernels = with_workloads(kernels, "tune")
    ensure_built(program, kernels, output)
    device = gpu.describe(torch.device("cuda", torch.cuda.current_device()))
    path = tables.table_path(output, device.name)
    console.print(f"Tuning on {device.name}.")
    with CompilePool(device.target) as pool:
        for kernel in kernels:
            built = built_kernel(output, kernel.name)
            for case in kernel.cases:
                entry = _tune_case(kernel, built, case, pool, _read(path).get(built.name, []))
                table = _read(path)  # again, since another process may have written meanwhile
                table[built.name] = [*(each for each in table.get(built.name, ()) if each.shape != entry.shape), entry]
                try:
                    tables.write_table(path, device.name, table)
                except OSError as failure:
                    raise error(
                        f"cannot write {path}: {failure.strerror}", None, "give -o a folder that you can write"
                    ) from None
                torch.cuda.empty_cache()
    console.print(f"Wrote {path}", soft_wrap=True)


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


def _read(path: Path) -> tables.Table:
    try:
        return tables.read_table(path)
    except tables.DamagedTable as failure:
        raise error(str(failure), None, "restore the file, or remove it to tune afresh") from None


def _tune_case(
    kernel: Kernel, built: runtime.Kernel, case: Case, pool: CompilePool, known: list[tables.Entry]
) -> tables.Entry:
    started, title = time.monotonic(), f"{kernel.name} {case.label}"
    trial = Trial(kernel, built, reference.make_inputs(kernel, case, "cuda"))
    columns = (
        SpinnerColumn(),
        TextColumn("{task.description}: {task.completed} tried", markup=False),
        TimeElapsedColumn(),
    )
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task(title, total=None)
        seeds = [entry.config for entry in known]
        result = tuner.tune(trial, work_of(kernel, case, trial.binding), pool, seeds, lambda: progress.advance(task))
    default = "failed" if result.default_microseconds is None else f"{result.default_microseconds:.2f} µs"
    effort = f"{len(result.tried)} timed in {time.monotonic() - started:.1f} s"
    best = f"{result.entry.microseconds:.2f} µs (default {default}; {effort})"
    console.print(f"{title}: {best}  {show_config(result.entry.config)}", soft_wrap=True)
    for outcome in result.rejected[:_SHOWN_REJECTIONS]:
        console.print(f"  rejected {show_config(outcome.config)}: {outcome.fault}", style="yellow", soft_wrap=True)
    if len(result.rejected) > _SHOWN_REJECTIONS:
        console.print(f"  and {len(result.rejected) - _SHOWN_REJECTIONS} more", style="yellow")
    return result.entry

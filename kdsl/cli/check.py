"""`kdsl check`."""

import functools
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import torch
import typer
from rich.progress import track

from kdsl import runtime
from kdsl.cli import specs
from kdsl.cli.display import console, error_console, show_config
from kdsl.package import render_package
from kdsl.runtime import configs
from kdsl.schedules import plan_kernel
from kdsl.schedules.plan import Plan
from kdsl.tuning.gradients import gradient_faults
from kdsl.tuning.packages import built_kernel, temporary_folder
from kdsl.tuning.pool import DEFAULT_DEADLINE, CompilePool
from kdsl.tuning.probes import Probes
from kdsl.tuning.results import Verdict

_MOST_SHOWN = 8  # faults of one kernel


def run(paths: list[Path], names: list[str] | None, is_quick: bool = False) -> None:
    program, kernels = specs.load(paths, names)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    where = torch.cuda.get_device_name() if device == "cuda" else "Triton's interpreter, since there is no GPU"
    scope = " Only small shapes are run, and only the variants that serve them." * is_quick
    console.print(f"Checking on {where}.{scope}", soft_wrap=True)
    planner = functools.cache(plan_kernel)
    with temporary_folder(render_package(program, kernels, planner=planner)) as folder, closing(CompilePool()) as pool:
        passed = [_check(planner(kernel), folder, device, pool, is_quick) for kernel in kernels]
    if not all(passed):
        raise typer.Exit(1)


def _check(plan: Plan, folder: Path, device: str, pool: CompilePool, is_quick: bool) -> bool:
    kernel, built = plan.kernel, built_kernel(folder, plan.kernel.name)
    probes = Probes(plan, built, device, is_quick)
    compiled = () if is_quick else _compile_the_rest(probes, built, pool)
    ran, shapes, faults = set(), set(), []
    is_quiet = not error_console.is_terminal
    for runs in track(probes.by_case(), kernel.name, console=error_console, transient=True, disable=is_quiet):
        for each, fault in probes.outcomes(runs):
            ran.add(each.config["variant"])
            shapes.add(each.case.label)
            if fault is not None:
                addresses = "; 64-bit addresses" * each.is_wide
                faults.append(f"  {each.case.label}; {show_config(each.config)}{addresses}\n    {fault}")
    faults += [] if ran else ["  its tune block allows no configuration for these shapes"]
    checked = f"{', '.join(each.name for each in built.variants if each.name in ran)} on {len(shapes)} shapes"
    if kernel.gradient_inputs:
        found = gradient_faults(kernel, built.function, device, probes.small_cases)
        faults += [f"  {case.label}\n    {fault}" for case, fault in found]
        checked += f", and the gradients of {', '.join(kernel.gradient_inputs)}"
    summary = f"{'FAILED' if faults else 'ok'}  {kernel.name}: {checked}"
    more = [f"  and {len(faults) - _MOST_SHOWN} more"] * (len(faults) > _MOST_SHOWN)
    console.print("\n".join([summary, *faults[:_MOST_SHOWN], *more]), style="red" if faults else None, soft_wrap=True)
    for omission in dict.fromkeys((*probes.omissions, *compiled)):
        console.print(f"  not run: {omission}", soft_wrap=True)
    return not faults


def _compile_the_rest(probes: Probes, built: runtime.Kernel, pool: CompilePool) -> Iterator[str]:
    """They compile in other processes while this one runs the other variants."""
    started = []
    for variant, binding in probes.to_compile():
        config = binding and configs.variant_default(variant, binding.known)
        steps = built.launches(binding, config).steps if binding and config else ()
        started.append((variant, [pool.submit(s.request, binding.gpu, DEFAULT_DEADLINE) for s in steps if binding]))

    def verdicts() -> Iterator[str]:
        for variant, futures in started:
            failures = (each for future in futures if (each := future.result()) and each.verdict == Verdict.NO_COMPILE)
            failure = next(failures, None)
            verdict = (
                f"it {failure}" if failure else "it compiles" if futures else "no call was found to compile it for"
            )
            yield f"{variant.name}, since it needs a Hopper GPU and has no interpreter; {verdict}"

    return verdicts()

"""`kdsl check`."""

from pathlib import Path

import torch
import typer
from rich.progress import track

from kdsl import reference
from kdsl.cli import specs
from kdsl.cli.display import console, error_console, show_config
from kdsl.semantics.names import python_name
from kdsl.tuning.checking import check_variants
from kdsl.tuning.gradients import gradient_faults
from kdsl.tuning.packages import built_kernel, import_package, temporary_package
from kdsl.tuning.trial import Trial


def run(paths: list[Path], names: list[str] | None) -> None:
    program, kernels = specs.load(paths, names)
    on_gpu = torch.cuda.is_available()
    device = "cuda" if on_gpu else "cpu"
    where = (
        torch.cuda.get_device_name() if on_gpu else "Triton's interpreter, at small sizes only, since there is no GPU"
    )
    console.print(f"Checking on {where}.", soft_wrap=True)
    failures = 0
    with temporary_package(program, kernels) as folder:
        for kernel in kernels:
            built = built_kernel(folder, kernel.name)
            cases = [*reference.small_cases(kernel), *(kernel.cases if on_gpu else ())]
            variants: dict[object, None] = {}
            faults = []
            is_quiet = not error_console.is_terminal
            for case in track(cases, kernel.name, console=error_console, transient=True, disable=is_quiet):
                trial = Trial(kernel, built, reference.make_inputs(kernel, case, device))
                for outcome in check_variants(trial):
                    variants[outcome.config["variant"]] = None
                    if outcome.fault is not None:
                        faults.append(f"  {case.label}; {show_config(outcome.config)}\n    {outcome.fault}")
            faults += [] if variants else ["  its tune block allows no configuration for these shapes"]
            checked = f"{', '.join(map(str, variants))} on {len(cases)} shapes"
            if kernel.gradients:
                function = getattr(import_package(folder), python_name(kernel.name))
                faults += [f"  {case.label}\n    {fault}" for case, fault in gradient_faults(kernel, function, device)]
                checked += f", and the gradients of {', '.join(n for each in kernel.gradients for n in each.inputs)}"
            failures += bool(faults)
            summary = f"{'FAILED' if faults else 'ok'}  {kernel.name}: {checked}"
            console.print("\n".join([summary, *faults]), style="red" if faults else None, soft_wrap=True)
    if failures:
        raise typer.Exit(1)

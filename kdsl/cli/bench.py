"""`kdsl bench`."""

import shutil
from pathlib import Path

import torch

from kdsl import reference, runtime
from kdsl.cli import specs
from kdsl.cli.display import console, show_config, table
from kdsl.cli.workloads import require_gpu, with_workloads
from kdsl.diagnostics import error
from kdsl.runtime import tables
from kdsl.semantics import Case, Kernel
from kdsl.tuning import timing
from kdsl.tuning.checking import fault_of
from kdsl.tuning.executor import Stopwatch
from kdsl.tuning.packages import built_kernel, temporary_package
from kdsl.tuning.trial import Trial
from kdsl.tuning.work import work_of

_ROUNDS = 7
_PRODUCT_SIZE = 4096


def run(paths: list[Path], names: list[str] | None, output: Path) -> None:
    program, kernels = specs.load(paths, names)
    kernels = with_workloads(kernels, "bench")
    require_gpu("bench")
    product_rate = _product_rate()
    results = table("kernel", "workload", ">µs", ">GB/s", ">TFLOP/s", ">of limit", "configuration")
    with temporary_package(program, kernels) as folder:
        (folder / "tuned").mkdir()
        for number, path in enumerate(tables.table_paths(output)):
            shutil.copyfile(path, folder / "tuned" / f"{number}-{path.name}")
        for kernel in kernels:
            for case in kernel.cases:
                results.add_row(
                    kernel.name, case.label, *_measure(kernel, built_kernel(folder, kernel.name), case, product_rate)
                )
                torch.cuda.empty_cache()
    console.print(results)
    limit = f"a copy of as many bytes, or as much arithmetic at the {product_rate / 1e6:.0f} TFLOP/s of a bf16 product"
    console.print(f"On {torch.cuda.get_device_name()}. The limit is the slower of {limit}.")


def _measure(kernel: Kernel, built: runtime.Kernel, case: Case, product_rate: float) -> list[str]:
    trial = Trial(kernel, built, reference.make_inputs(kernel, case, "cuda"))
    choice, work = built.choose(trial.binding), work_of(kernel, case, trial.binding)
    if (fault := fault_of(trial, choice.config)) is not None:
        raise error(f"'{kernel.name}' is wrong on {case.label}: {fault}", kernel.span, "run kdsl check on it")
    stopwatch = Stopwatch(trial, work)
    copies = timing.copy_replays(stopwatch.recorder, work.moved, len(stopwatch.sets))
    times = timing.race({"kernel": stopwatch.replay(choice.config), **copies}, _ROUNDS)
    taken, limit = times["kernel"], max(min(times[name] for name in copies), (work.operations or 0) / product_rate)
    return [
        f"{taken:.2f}",
        f"{work.moved / taken / 1e3:.0f}",
        "" if work.operations is None else f"{work.operations / taken / 1e6:.1f}",
        f"{limit / taken:.0%}",
        f"{choice.source}: {show_config(choice.config)}",
    ]


def _product_rate() -> float:
    """Operations a microsecond in PyTorch's own matrix product."""
    matrices = [torch.randn(_PRODUCT_SIZE, _PRODUCT_SIZE, dtype=torch.bfloat16, device="cuda") for _ in range(2)]
    replay = timing.Recorder().record(lambda matrix: matrix @ matrix.T, matrices)
    return 2 * _PRODUCT_SIZE**3 / timing.race({"product": replay}, _ROUNDS)["product"]

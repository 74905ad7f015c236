"""`kdsl bench`."""

import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from kdsl import reference, runtime
from kdsl.cli import specs
from kdsl.cli.display import console, print_json, show_config, table
from kdsl.cli.prerequisites import require_gpu, with_workloads
from kdsl.cost.roofline import traffic_of
from kdsl.diagnostics import error
from kdsl.runtime import tables
from kdsl.runtime.configs import Config
from kdsl.semantics import Case, Kernel, Program
from kdsl.tuning import timing
from kdsl.tuning.checking import fault_of
from kdsl.tuning.executor import Stopwatch
from kdsl.tuning.keys import problem_of
from kdsl.tuning.packages import built_kernel, temporary_package
from kdsl.tuning.store import ROOFLINE, Comparison, Store
from kdsl.tuning.trial import Trial
from kdsl.tuning.work import operations_of

ROUNDS, SECONDS = 7, 0.5
_GEMM_SIZE = 4096


@dataclass(frozen=True)
class _Timed:
    kernel: str
    workload: str
    microseconds: float
    limit_microseconds: float
    bytes: int
    operations: int | None
    source: str
    config: Config


def run(paths: list[Path], names: list[str] | None, output: Path, store_path: Path | None, as_json: bool) -> None:
    program, kernels = specs.load(paths, names)
    kernels = with_workloads(kernels, "bench")
    require_gpu("bench")
    gemm_rate, results = _gemm_rate(), []
    with tuned_package(program, kernels, output) as folder, closing(Store(store_path)) as store:
        for kernel in kernels:
            for case in kernel.cases:
                results.append(_measure(kernel, built_kernel(folder, kernel.name), case, gemm_rate, store))
                torch.cuda.empty_cache()
    if as_json:
        print_json(gpu=torch.cuda.get_device_name(), timed=list(map(asdict, results)))
        return
    rows = table("kernel", "workload", ">µs", ">GB/s", ">TFLOP/s", ">of limit", "configuration")
    for each in results:
        rows.add_row(each.kernel, each.workload, *_figures(each), f"{each.source}: {show_config(each.config)}")
    console.print(rows)
    limit = f"a copy of as many bytes, or as much arithmetic at the {gemm_rate / 1e6:.0f} TFLOP/s of a bf16 GEMM"
    console.print(f"On {torch.cuda.get_device_name()}. The limit is the slower of {limit}.")


@contextmanager
def tuned_package(program: Program, kernels: tuple[Kernel, ...], output: Path) -> Iterator[Path]:
    """A temporary build of the specs as they are now, with the tables of the package in `output`."""
    with temporary_package(program, kernels) as folder:
        (folder / "tuned").mkdir()
        for number, path in enumerate(tables.table_paths(output)):
            shutil.copyfile(path, folder / "tuned" / f"{number:04}-{path.name}")
        yield folder


def _measure(kernel: Kernel, built: runtime.Kernel, case: Case, gemm_rate: float, store: Store) -> _Timed:
    trial = Trial(kernel, built, reference.make_inputs(kernel, case, "cuda"))
    choice, work = built.settle(trial.binding), traffic_of(kernel, case)
    operations = operations_of(kernel, trial.inputs)
    if (fault := fault_of(trial, choice.config)) is not None:
        raise error(f"'{kernel.name}' is wrong on {case.label}: {fault}", kernel.span, "run kdsl check on it")
    stopwatch = Stopwatch(trial, work)
    copies = timing.copy_replays(stopwatch.recorder, work.moved, len(stopwatch.sets))
    times = timing.race({"kernel": stopwatch.replay(choice.config), **copies}, ROUNDS, SECONDS)
    taken, limit = times["kernel"], max(min(times[name] for name in copies), (operations or 0) / gemm_rate)
    store.add_comparison(problem_of(built, trial.binding), Comparison(ROOFLINE, limit, taken))
    return _Timed(kernel.name, case.label, taken, limit, work.moved, operations, choice.source, choice.config)


def _figures(timed: _Timed) -> list[str]:
    taken = timed.microseconds
    arithmetic = "" if timed.operations is None else f"{timed.operations / taken / 1e6:.1f}"
    return [f"{taken:.2f}", f"{timed.bytes / taken / 1e3:.0f}", arithmetic, f"{timed.limit_microseconds / taken:.0%}"]


def _gemm_rate() -> float:
    """Operations a microsecond in PyTorch's own GEMM."""
    matrices = [torch.randn(_GEMM_SIZE, _GEMM_SIZE, dtype=torch.bfloat16, device="cuda") for _ in range(2)]
    replay = timing.Recorder().record(lambda matrix: matrix @ matrix.T, matrices)
    return 2 * _GEMM_SIZE**3 / timing.race({"GEMM": replay}, ROUNDS)["GEMM"]

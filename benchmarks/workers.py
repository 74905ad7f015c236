"""Compiles cases in parallel, and times them in turn, each in the process that compiled it."""

import functools
import gc
import importlib
import os
import re
import subprocess
import sys
import tempfile
import time
import traceback
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch
import torch._inductor.config
from torch._inductor.runtime.benchmarking import benchmarker

import kdsl
from benchmarks.contest import OURS, Case, synchronize
from benchmarks.gpu_lock import gpu_shared, gpu_to_itself
from benchmarks.results import Results
from kdsl.runtime import tables
from kdsl.runtime.configs import Config
from kdsl.tuning.child import Child, Lost
from kdsl.tuning.results import describe_failure

_MOST_WORKERS = 16  # each has a CUDA context of its own
_RECOMPILES = 1024
_EXPERIMENT_DEADLINE = 1800  # seconds
_TUNED_SHAPES = 20  # more than any case has

Task = tuple[str, int]  # a part's module, and a place among its cases


@dataclass(frozen=True)
class Settings:
    device: str
    store: Path
    tune: float | None = None  # seconds for each shape
    out: Path | None = None  # gets the stock table's entries, as measured again
    only: str = ""  # a regular expression that a case's group or label must contain
    workers: int = min(len(os.sched_getaffinity(0)), _MOST_WORKERS)
    deadline: float = 150.0  # seconds to compile a case, and again to time it


@functools.cache
def cases_of(module: str) -> list[Case]:
    return list(importlib.import_module(module).cases())


def _tasks_of(module: str, only: str) -> dict[Task, Case]:
    numbered = enumerate(cases_of(module))
    return {(module, place): case for place, case in numbered if re.search(only, f"{case.group}: {case.label}")}


def run_parts(modules: Sequence[str], settings: Settings) -> Iterator[list[Results]]:
    """Gives each part's rows as it ends. A case that fails, crashes or hangs costs only its own row."""
    tasks = {module: _tasks_of(module, settings.only) for module in modules}
    with (
        ThreadPoolExecutor() as background,  # on the cores that are idle while a case is timed
        tempfile.TemporaryDirectory(prefix="kdsl-") as folder,
        closing(_Pool([task for own in tasks.values() for task in own], settings, Path(folder))) as pool,
    ):
        searches = {module: background.submit(_search, module, own.values()) for module, own in tasks.items()}
        started = time.monotonic()
        for module, own in tasks.items():
            pool.compile(own)
            found = searches[module].result()
            print(f"{module}: compiled at {time.monotonic() - started:.0f} s", flush=True)
            rows = []
            for task, case in own.items():
                if case.on_host:
                    wait(searches.values())
                rows.append(pool.measure(task, found.get(case.label)))
            yield rows


def _search(module: str, cases: Collection[Case]) -> dict[str, Config]:
    """The tuned configurations of a part that searches for them, by label."""
    search = getattr(importlib.import_module(module), "search", None)
    try:
        return dict(search([case.label for case in cases])) if search and cases else {}
    except Exception:  # the part's cases then have no tuned figures, and the later parts go on
        traceback.print_exc()
        return {}


def run_alone(function: str, out: Path) -> bool:
    """Whether `module:function` succeeded. It gets a new process, since it may need cold caches, crash or hang."""
    script = f"import pathlib, pkgutil; pkgutil.resolve_name({function!r})(pathlib.Path({str(out)!r}))"
    try:
        return subprocess.run([sys.executable, "-c", script], timeout=_EXPERIMENT_DEADLINE).returncode == 0
    except subprocess.TimeoutExpired:
        return False


class _Pool:
    def __init__(self, tasks: Sequence[Task], settings: Settings, folder: Path) -> None:
        self._settings = settings
        self._waiting = deque(tasks)
        self._children = [Child(functools.partial(Worker, settings, folder)) for _ in range(settings.workers)]
        self._compiled: dict[Task, Child | Lost] = {}

    def close(self) -> None:
        for child in self._children:
            child.close()

    def compile(self, tasks: Collection[Task]) -> None:
        """Until the part's last case is done, idle workers go on to later parts. None is busy when this returns."""

        def work(child: Child) -> None:
            while not all(task in self._compiled for task in tasks):
                try:
                    task = self._waiting.popleft()
                except IndexError:
                    return
                try:
                    child.call(self._settings.deadline, "compile", task)
                    self._compiled[task] = child
                except Lost as lost:
                    self._compiled[task] = lost

        with ThreadPoolExecutor(len(self._children)) as threads:
            try:
                list(threads.map(work, self._children))
            except BaseException:  # an interrupt must not wait for the compiles in hand
                for child in self._children:
                    child.stop()
                raise

    def measure(self, task: Task, found: Config | None) -> Results:
        case, child = cases_of(task[0])[task[1]], self._compiled[task]
        try:
            if isinstance(child, Lost):
                raise child
            deadline = self._settings.deadline + _TUNED_SHAPES * (self._settings.tune or 0)
            outcome = child.call(deadline, "measure", task, found)
        except Lost as lost:
            outcome = {"failure": str(lost.result)}
        shown = outcome.get("failure") or f"{outcome['microseconds'][OURS]:.1f} µs"
        print(f"  {case.label}: {shown}", flush=True)
        return {"label": case.label, "group": case.group, "against": case.against, **outcome}


def _search_convolutions(is_alone: bool) -> None:
    """cuDNN times its algorithms only on an idle GPU. It keeps its earlier picks apart, as deterministic ones."""
    torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic = is_alone, not is_alone


class Worker:
    """Keeps what it has compiled but no tensors, so that the case being timed has the GPU's memory to itself."""

    def __init__(self, settings: Settings, folder: Path) -> None:
        self._settings, self._checked = settings, set[Task]()
        mock.patch.object(tables, "table_paths", return_value=[]).start()  # so every call is an untuned one
        # The user's own caches stay out of the figures, and the workers already fill the cores.
        os.environ |= {"KDSL_HOME": str(folder), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        torch.set_num_threads(1)
        torch._inductor.config.compile_threads = 1
        # One function is compiled for many shapes and settings, and each result must stay until its turn.
        torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = _RECOMPILES
        # Inductor's autotuner would pick worse kernels if others' work disturbed its timings.
        benchmarker.benchmark_gpu = gpu_to_itself()(benchmarker.benchmark_gpu)  # type: ignore[method-assign]

    def compile(self, task: Task) -> None:
        """What fails here is tried again in its turn, since the others may have taken the memory that it needed."""
        _search_convolutions(False)
        self._attempt(functools.partial(self._compile, task))

    def measure(self, task: Task, found: Config | None) -> Results:
        _search_convolutions(True)
        with gpu_to_itself():
            return self._attempt(functools.partial(self._measure, task, found))

    def _compile(self, task: Task) -> Results:
        case = cases_of(task[0])[task[1]]
        with gpu_shared():
            contest = (case.stand_in or case.build)(self._settings.device)
        contest.enter_tuned(None)
        contest.warm_up()
        with gpu_shared():
            contest.check()
        if not case.stand_in and not self._settings.tune:
            self._checked.add(task)  # the same seed gives its turn the same inputs
        return {}

    def _measure(self, task: Task, found: Config | None) -> Results:
        case = cases_of(task[0])[task[1]]
        if self._settings.tune:
            with kdsl.autotune(self._settings.tune):
                case.build(self._settings.device).run(OURS)
                gc.collect()
        contest = case.build(self._settings.device)
        contest.enter_tuned(found)
        contest.warm_up()
        if task not in self._checked:
            contest.check()
        figures = contest.figures()
        times = contest.race_on_host() if case.on_host else contest.race()
        if not case.on_host:
            contest.keep(times, self._settings.store, self._settings.out)
        rounded = {name: round(taken, 3) for name, taken in times.items()}
        return {"microseconds": rounded, "not_run": contest.not_run, "figures": figures, "note": contest.note()}

    def _attempt(self, step: Callable[[], Results]) -> Results:
        try:
            outcome: Results = step()
        except Exception as failure:
            traceback.print_exc(limit=-3)
            outcome = {"failure": describe_failure(failure)}
        gc.collect()
        gc.freeze()  # or each collection would take tenths of a second over PyTorch's own objects
        synchronize(self._settings.device)  # raises after an illegal access, which gets this process replaced
        torch.cuda.empty_cache()
        return outcome

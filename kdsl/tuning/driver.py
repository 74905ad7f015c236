"""Tunes many shapes on every GPU. GPUs of one model share the shapes out, and each model gets a table."""

from __future__ import annotations

import functools
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

import torch

from kdsl.diagnostics import SpecError, error
from kdsl.runtime import tables
from kdsl.runtime.internals import gpu
from kdsl.semantics.names import python_name
from kdsl.tuning.executor import Executor, GpuExecutor
from kdsl.tuning.jobs import Job
from kdsl.tuning.pool import CompilePool
from kdsl.tuning.store import Store, default_store
from kdsl.tuning.tuner import Tuned, Tuner, Workshop
from kdsl.tuning.worker import CANDIDATE_DEADLINE, Stopped, Worker

# Seconds of search. A kernel's first shape pays for most of its compiles, and later ones start from its winner.
FIRST_BUDGET, FURTHER_BUDGET = 20.0, 4.0


@dataclass(frozen=True)
class Settings:
    strategy: str = "model"
    budget: float | None = None
    store: Path = field(default_factory=default_store)
    deadline: float = CANDIDATE_DEADLINE
    compiles_ahead: bool = True


class Listener:
    """Hears from several threads."""

    def planned(self, shapes: int) -> None:
        pass

    def progressed(self, job: Job, device: gpu.Device, tried: int, best: float) -> None:
        pass

    def finished(self, job: Job, device: gpu.Device, tuned: Tuned, table: Path) -> None:
        pass


def visible_gpus() -> list[Callable[[], Executor]]:
    return [functools.partial(GpuExecutor, index) for index in range(torch.cuda.device_count())]


def tune_jobs(
    jobs: Sequence[Job], executors: Sequence[Callable[[], Executor]], settings: Settings, listener: Listener
) -> None:
    """A shape that cannot be tuned does not stop the others. Its error is raised at the end."""
    Store(settings.store).close()
    with ExitStack() as stack:
        workers = [stack.enter_context(closing(Worker(each, settings.deadline))) for each in executors]
        threads = stack.enter_context(ThreadPoolExecutor(len(executors)))
        for worker in workers:
            stack.callback(worker.stop)
        pool = stack.enter_context(closing(CompilePool())) if settings.compiles_ahead else None
        driver = _Driver(settings, listener, pool)
        stack.callback(driver.stopping.set)
        devices = list(threads.map(Worker.describe, workers))
        queues = {device.name: deque(jobs) for device in devices}
        listener.planned(len(jobs) * len(queues))
        list(threads.map(driver.work_through, workers, devices, [queues[device.name] for device in devices]))
    if driver.failures:
        raise SpecError(*dict.fromkeys(each for failure in driver.failures for each in failure.diagnostics))


class _Driver:
    def __init__(self, settings: Settings, listener: Listener, pool: CompilePool | None) -> None:
        self._settings, self._listener, self._pool = settings, listener, pool
        self._warmed: set[tuple[Path, str, str]] = set()
        self.failures: list[SpecError] = []
        self.stopping = threading.Event()

    def work_through(self, worker: Worker, device: gpu.Device, queue: deque[Job]) -> None:
        with closing(Store(self._settings.store)) as store, closing(worker):
            while not self.stopping.is_set():
                try:
                    job = queue.popleft()
                except IndexError:
                    return
                try:
                    self._tune(job, worker, device, store)
                except SpecError as failure:
                    self.failures.append(failure)

    def _tune(self, job: Job, worker: Worker, device: gpu.Device, store: Store) -> None:
        def on_progress(tried: int, best: float) -> None:
            if self.stopping.is_set():
                raise Stopped
            self._listener.progressed(job, device, tried, best)

        name, warmth = python_name(job.kernel), (job.package, job.kernel, device.name)
        home = job.package if _is_writable(job.package) else tables.stand_in(job.package)
        known = _known_entries(job.package, name, own=tables.table_path(home, device.name))
        budget = self._settings.budget
        if budget is None:
            usual = FURTHER_BUDGET if warmth in self._warmed else FIRST_BUDGET
            budget = math.inf if self._settings.strategy == "exhaustive" else usual
        tuned = Tuner(job, Workshop(worker, self._pool, store), self._settings.strategy, known, on_progress).tune(
            budget
        )
        self._warmed.add(warmth)
        try:
            path = tables.add_entry(home, device, name, tuned.entry)
        except (OSError, tables.DamagedTable) as failure:
            raise error(
                f"cannot keep the result for '{job}': {failure}", None, "its measurements are in the store"
            ) from None
        self._listener.finished(job, device, tuned, path)


def _is_writable(package: Path) -> bool:
    return os.access(package / "tuned" if (package / "tuned").exists() else package, os.W_OK)


def _known_entries(package: Path, kernel: str, own: Path) -> list[tables.Entry]:
    """What won on any shape and GPU. The table that is about to be rewritten must be whole."""
    entries = []
    for path in tables.table_paths(package):
        try:
            entries += tables.read_table(path).kernels.get(kernel, [])
        except tables.DamagedTable as failure:
            if path == own:
                raise error(str(failure), None, "restore the file, or remove it to tune afresh") from None
    return entries

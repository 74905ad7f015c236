"""Tunes many shapes on every GPU. GPUs of one model share the shapes out, and each model gets a table."""

import math
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from kdsl.diagnostics import SpecError, error
from kdsl.runtime import places, tables
from kdsl.runtime.internals import gpu
from kdsl.semantics.names import python_name
from kdsl.tuning.child import Stopped
from kdsl.tuning.cover import cover
from kdsl.tuning.devices import Device, Disconnected
from kdsl.tuning.jobs import Job
from kdsl.tuning.results import describe_failure
from kdsl.tuning.search import SEARCHES
from kdsl.tuning.store import Store, default_store
from kdsl.tuning.tuner import Tuned, Tuner, Workshop

# Seconds of search. A kernel's first shape pays for most of its compiles, and later ones start from its winner.
FIRST_BUDGET, FURTHER_BUDGET = 20.0, 4.0
_SEEDS_FROM_TIES = 3


@dataclass(frozen=True)
class Settings:
    strategy: str = "model"
    budget: float | None = None
    first_budget: float | None = None  # for a kernel's first shape, if other than `budget`
    store: Path = field(default_factory=default_store)

    def seconds(self, is_first: bool) -> float:
        usual = math.inf if self.strategy == "exhaustive" else FIRST_BUDGET if is_first else FURTHER_BUDGET
        return next(each for each in (self.first_budget if is_first else None, self.budget, usual) if each is not None)


class Listener:
    """Hears from several threads."""

    def planned(self, shapes: int) -> None:
        pass

    def progressed(self, job: Job, device: gpu.Device, tried: int, best: float) -> None:
        pass

    def finished(self, job: Job, device: gpu.Device, tuned: Tuned, table: Path) -> None:
        pass


def tune_jobs(jobs: Sequence[Job], devices: Sequence[Device], settings: Settings, listener: Listener) -> None:
    """A shape that cannot be tuned does not stop the others. Its error is raised at the end."""
    Store(settings.store).close()
    driver = _Driver(settings, listener)
    with ThreadPoolExecutor(max(len(devices), 1)) as threads, ExitStack() as ending:
        for device in devices:
            ending.callback(device.stop)
        ending.callback(driver.stopping.set)
        starting = threads.map(_model_of, devices)
        SEARCHES[settings.strategy].import_ahead()
        models = {at: model for at, model in enumerate(starting) if model is not None}
        if not models:
            raise error("none of the GPUs could be reached", None, "they may be in use, or lack kdsl")
        queues = {model.name: deque(jobs) for model in models.values()}
        listener.planned(len(jobs) * len(queues))
        # A device that is lost hands its shape back, perhaps after the others have run out of work.
        while busy := {at: model for at, model in models.items() if queues[model.name]}:
            shifts = {
                at: threads.submit(driver.work_through, devices[at], model, queues[model.name])
                for at, model in busy.items()
            }
            models = {at: model for at, model in models.items() if at not in shifts or shifts[at].result()}
    for name, queue in queues.items():
        if queue:
            hint = "run the same command again; it resumes from the store"
            driver.failures.append(error(f"every {name} was lost before '{queue[0]}' was tuned", None, hint))
    if driver.failures:
        raise SpecError(*dict.fromkeys(each for failure in driver.failures for each in failure.diagnostics))


def _model_of(device: Device) -> gpu.Device | None:
    while device.connect():
        with suppress(Disconnected):
            return device.executor.describe()
    return None


class _Driver:
    def __init__(self, settings: Settings, listener: Listener) -> None:
        self._settings, self._listener = settings, listener
        self._ties: dict[tuple[Path, str, str], list[list[tables.Entry]]] = {}  # of each shape tuned so far
        self._writing = threading.Lock()
        self.failures: list[SpecError] = []
        self.stopping = threading.Event()

    def work_through(self, device: Device, model: gpu.Device, queue: deque[Job]) -> bool:
        """False if the device was lost for good."""
        with closing(Store(self._settings.store)) as store:
            while not self.stopping.is_set():
                try:
                    job = queue.popleft()
                except IndexError:
                    break
                try:
                    self._tune(job, Workshop(device.executor, device.pool, store), model)
                except Stopped:
                    raise
                except Disconnected:
                    queue.appendleft(job)
                    if _model_of(device) != model:
                        return False
                except Exception as failure:
                    self.failures.append(_failure_of(job, failure))
        device.rest()
        return True

    def _tune(self, job: Job, workshop: Workshop, model: gpu.Device) -> None:
        def on_progress(tried: int, best: float) -> None:
            if self.stopping.is_set():
                raise Stopped
            self._listener.progressed(job, model, tried, best)

        name, own_entries = python_name(job.kernel), []
        home = places.folder_to_write(job.package)
        ties = self._ties.setdefault((job.package, job.kernel, model.name), [])
        known = [entry for tied in ties for entry in tied[:_SEEDS_FROM_TIES]]
        readable, damaged = tables.read_tables(job.package)
        if damage := damaged.get(tables.table_path(home, model.name)):  # it is about to be rewritten
            raise error(damage, None, "restore the file, or remove it to tune afresh")
        for table in readable:
            known = table.kernels.get(name, []) + known
            own_entries += table.kernels.get(name, []) if table.gpu == model.name else []
        tuner = Tuner(job, workshop, self._settings.strategy, known, on_progress)
        tuned = tuner.tune(self._settings.seconds(is_first=not ties))
        with self._writing:
            ties.append(tuned.tied)
            entries = cover(ties, own_entries)
            try:
                path = tables.add_entry(home, model, name, *entries)
            except (OSError, tables.DamagedTable) as failure:
                message = f"cannot keep the result for '{job}': {failure}"
                raise error(message, None, "its measurements are in the store") from None
        self._listener.finished(job, model, replace(tuned, entry=entries[-1]), path)


def _failure_of(job: Job, failure: Exception) -> SpecError:
    if isinstance(failure, SpecError):
        return failure
    return error(f"cannot tune '{job}': {describe_failure(failure)}", None, "the other shapes' results are kept")

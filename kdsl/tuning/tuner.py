"""Tunes one shape. Candidates compile in the pool while the worker checks and times those that are ready."""

import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass

import triton

from kdsl.diagnostics import error
from kdsl.runtime import tables
from kdsl.runtime.configs import Config
from kdsl.runtime.internals.compiler import Request
from kdsl.tuning.executor import Executor
from kdsl.tuning.jobs import Job
from kdsl.tuning.keys import problem_of
from kdsl.tuning.packages import built_kernel
from kdsl.tuning.pool import COMPILE_DEADLINE, DEFAULT_DEADLINE, CompilePool
from kdsl.tuning.results import Result, Verdict
from kdsl.tuning.search import SEARCHES
from kdsl.tuning.space import Space, key_of
from kdsl.tuning.store import DEFAULT, Comparison, Store

_BATCH = 16
_POLL = 0.1  # seconds between looks at the clock, while nothing is ready
_FINALISTS, _FAMILIAR = 8, 3
_CONTENDER = 1.15  # times the best; a finalist any slower cannot owe that to noise
_HOPELESS = 1.5  # times the best
_TIE = 0.01


@dataclass(frozen=True)
class Tuned:
    entry: tables.Entry  # the fastest, until the driver has picked among the tied
    tied: list[tables.Entry]
    default_microseconds: float | None
    measured: int
    recalled: int  # from the store
    rejected: list[tuple[Config, Result]]
    seconds: float


@dataclass(frozen=True)
class Workshop:
    """What a shape is tuned with. With no pool, candidates are compiled by whatever runs them."""

    executor: Executor
    pool: CompilePool | None
    store: Store


@dataclass(frozen=True, eq=False)
class _Candidate:
    config: Config
    requests: list[Request]
    deadline: float  # for each compile
    compiles: list[Future[Result | None]]


class Tuner:
    def __init__(
        self,
        job: Job,
        workshop: Workshop,
        strategy: str,
        known: Sequence[tables.Entry],
        on_progress: Callable[[int, float], None],
    ) -> None:
        self._started = time.monotonic()
        self._job, self._workshop, self._on_progress = job, workshop, on_progress
        self._built = built_kernel(job.package, job.kernel)
        opened = workshop.executor.open(job)
        self._binding, self._shape = opened.binding, self._built.shape(opened.binding)
        self._problem = problem_of(self._built, opened.binding, opened.data_digest)
        self._space = Space(self._built.variants, opened.binding.known, opened.binding.gpu)
        self._seeds = self._usable(sorted(known, key=lambda each: self._shape.distance(each.shape)))
        self._incumbents = self._usable([each for each in known if not self._shape.distance(each.shape)])[:_FAMILIAR]
        self._search = SEARCHES[strategy](self._space, self._seeds[:_BATCH])
        self._rejected: list[tuple[Config, Result]] = []
        self._waiting: list[_Candidate] = []

    def tune(self, budget: float) -> Tuned:
        """The final race comes after the budget, which the search overruns until it has tried what calls get today."""
        for code, config, result in self._workshop.store.measured(self._problem):
            if config in self._space and code == self._digest(config):
                self._note(config, result)
        recalled = len(self._search.times)
        try:
            self._top_up()  # these compile while the reference is worked out
            self._workshop.executor.settle()
            # Making inputs and a reference comes out of the budget, but no more than half of it.
            self._explore(max(self._started + budget, time.monotonic() + budget / 2))
        finally:
            for future in (future for candidate in self._waiting for future in candidate.compiles):
                future.cancel()
        tied, default = self._final()
        measured = len(self._search.times) - recalled
        return Tuned(tied[0], tied, default, measured, recalled, self._rejected, time.monotonic() - self._started)

    def _digest(self, config: Config) -> str:
        return self._built.digests[str(config["variant"])]

    def _usable(self, entries: Sequence[tables.Entry]) -> list[Config]:
        adapted = (self._space.adapted(each.config) for each in entries)
        return list({key_of(config): config for config in adapted if config in self._space}.values())

    def _explore(self, deadline: float) -> None:
        def goes_on() -> bool:
            # These may be the slowest to compile, and a table must never hold something worse.
            knows_enough = all(key_of(each) in self._search.times for each in self._search.required + self._incumbents)
            return time.monotonic() < deadline or not knows_enough or self._search.best == math.inf

        while goes_on() and self._top_up():
            pending = [[future for future in each.compiles if not future.done()] for each in self._waiting]
            ready = [candidate for candidate, own in zip(self._waiting, pending, strict=True) if not own]
            if not ready:
                wait([future for own in pending for future in own], _POLL, FIRST_COMPLETED)
            for candidate in ready[:_BATCH]:
                if goes_on():
                    self._waiting.remove(candidate)
                    self._try(candidate)

    def _top_up(self) -> bool:
        """Keeps more candidates in hand than the pool can compile at once. False if there are none at all."""
        pool, device = self._workshop.pool, self._binding.gpu
        if len(self._waiting) <= (pool.size if pool else 0):
            for config in self._search.ask(_BATCH):
                steps = self._built.launches(self._binding, config).steps if pool else ()
                deadline = DEFAULT_DEADLINE if config in self._space.defaults else COMPILE_DEADLINE
                compiles = [pool.submit(step.request, device, deadline) for step in steps if pool]
                self._waiting.append(_Candidate(config, [step.request for step in steps], deadline, compiles))
        return bool(self._waiting)

    def _try(self, candidate: _Candidate) -> None:
        executor, pool, store = self._workshop.executor, self._workshop.pool, self._workshop.store
        config, code = candidate.config, self._digest(candidate.config)
        result = store.find(self._problem, code, config)  # another process may be tuning this too
        if result is None:
            faults = (pool.outcome(each, self._binding.gpu, candidate.deadline) for each in candidate.requests if pool)
            result = next(filter(None, faults), None) or executor.measure(config, _HOPELESS * self._search.best)
            if result.verdict != Verdict.NO_MEMORY:
                store.add(self._problem, code, config, result)
        self._note(config, result)

    def _note(self, config: Config, result: Result) -> None:
        self._search.tell(config, result.microseconds)
        if result.verdict != Verdict.TIMED:
            self._rejected.append((config, result))
        self._on_progress(len(self._search.times), self._search.best)

    def _final(self) -> tuple[list[tables.Entry], float | None]:
        """The finalists that tie for first place, the fastest first, and the default's time in the same race."""
        timed = self._search.ranked()
        if not timed:
            reason = self._rejected[0][1] if self._rejected else "its tune block allows none"
            raise error(f"no configuration of '{self._job}' works: {reason}", None, "run kdsl check on the kernel")
        ranked = [config for config, taken in timed if taken <= _CONTENDER * self._search.best]
        familiar = [config for config in ranked[: 4 * _FINALISTS] if config in self._seeds][:_FAMILIAR]
        default = [config for config, _ in timed if config == self._space.default]
        incumbents = [config for config in ranked if config in self._incumbents]
        finalists = {key_of(config): config for config in (*ranked[:_FINALISTS], *familiar, *incumbents, *default)}
        times = dict(zip(finalists, self._workshop.executor.race(list(finalists.values())), strict=True))
        best, default_time = min(times.values()), times[key_of(default[0])] if default else None
        if default_time is not None:
            self._workshop.store.add_comparison(self._problem, Comparison(DEFAULT, default_time, best))
        tied = (key for key in sorted(times, key=times.__getitem__) if times[key] <= (1 + _TIE) * best)
        return [self._entry(finalists[key], times[key]) for key in tied], default_time

    def _entry(self, config: Config, microseconds: float) -> tables.Entry:
        values, sizes = self._binding.values, self._built.signature.sizes
        return tables.Entry(
            self._shape,
            dict(self._space.adapted(config)),
            round(microseconds, 2),
            self._digest(config),
            triton.__version__,
            {size: values[size] for size in sizes if size not in self._shape.sizes},
        )

"""Tunes one shape. Candidates compile in the pool while the worker checks and times those that are ready."""

from __future__ import annotations

import functools
import hashlib
import json
import math
import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, replace
from pathlib import Path

import triton

from kdsl import runtime
from kdsl.diagnostics import error
from kdsl.runtime import configs, tables
from kdsl.runtime.configs import Config
from kdsl.runtime.internals.compiler import Request
from kdsl.tuning.executor import Executor, Opened
from kdsl.tuning.jobs import Job
from kdsl.tuning.packages import built_kernel
from kdsl.tuning.pool import COMPILE_DEADLINE, DEFAULT_DEADLINE, CompilePool
from kdsl.tuning.results import Result, Verdict
from kdsl.tuning.search import SEARCHES
from kdsl.tuning.space import Space, key_of
from kdsl.tuning.store import Problem, Store

_BATCH = 16
_POLL = 0.1  # seconds between looks at the clock, while nothing is ready
_FINALISTS = 8
_CONTENDER = 1.15  # times the best; a finalist any slower cannot owe that to noise
_HOPELESS = 1.5  # times the best
_TIE = 0.005  # within this, a configuration that a table already has wins, so that it holds few


@dataclass(frozen=True)
class Tuned:
    entry: tables.Entry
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
        self._problem = Problem(self._built.name, opened.binding.gpu.name, triton.__version__, _call_key(opened))
        self._codes: dict[object, str] = {variant.name: _code_of(variant) for variant in self._built.variants}
        self._space = Space(self._built.variants, opened.binding.known)
        self._seeds = [entry.config for entry in sorted(known, key=lambda entry: self._shape.distance(entry.shape))]
        self._search = SEARCHES[strategy](self._space, self._seeds[:_BATCH])
        self._rejected: list[tuple[Config, Result]] = []
        self._waiting: list[_Candidate] = []

    def tune(self, budget: float) -> Tuned:
        """The budget is for the search. It is overrun only until the defaults are tried and something has worked."""
        for code, config, result in self._workshop.store.measured(self._problem):
            if config in self._space and code == self._codes[config["variant"]]:
                self._note(config, result)
        recalled = len(self._search.times)
        try:
            self._top_up()  # these compile while the reference is worked out
            self._workshop.executor.settle()
            self._explore(time.monotonic() + budget)
        finally:
            for future in (future for candidate in self._waiting for future in candidate.compiles):
                future.cancel()
        entry, default = self._final()
        measured = len(self._search.times) - recalled
        return Tuned(entry, default, measured, recalled, self._rejected, time.monotonic() - self._started)

    def _explore(self, deadline: float) -> None:
        def goes_on() -> bool:
            # The default may be the slowest to compile, and a table must never hold something worse.
            knows_defaults = all(key_of(each) in self._search.times for each in self._space.defaults)
            return time.monotonic() < deadline or not knows_defaults or self._search.best == math.inf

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
                deadline = DEFAULT_DEADLINE if config == self._space.default else COMPILE_DEADLINE
                compiles = [pool.submit(step.request, device, deadline) for step in steps if pool]
                self._waiting.append(_Candidate(config, [step.request for step in steps], deadline, compiles))
        return bool(self._waiting)

    def _try(self, candidate: _Candidate) -> None:
        executor, pool, store = self._workshop.executor, self._workshop.pool, self._workshop.store
        config, code = candidate.config, self._codes[candidate.config["variant"]]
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

    def _final(self) -> tuple[tables.Entry, float | None]:
        """The winner among the finalists, and the default's time in the same race."""
        ranked = [config for config, taken in self._search.ranked() if taken <= _CONTENDER * self._search.best]
        if not ranked:
            reason = self._rejected[0][1] if self._rejected else "its tune block allows none"
            raise error(f"no configuration of '{self._job}' works: {reason}", None, "run kdsl check on the kernel")
        familiar = [config for config in ranked[: 4 * _FINALISTS] if config in self._seeds][:2]
        default = [config for config, _ in self._search.ranked() if config == self._space.default]
        finalists = {key_of(config): config for config in (*ranked[:_FINALISTS], *familiar, *default)}
        times = dict(zip(finalists, self._workshop.executor.race(list(finalists.values())), strict=True))
        best = min(times, key=lambda key: times[key] * (1 - _TIE * (finalists[key] in familiar)))
        variant = configs.variant_of(finalists[best], self._built.variants)
        assert variant is not None
        values, sizes = self._binding.values, self._built.signature.sizes
        entry = tables.Entry(
            self._shape,
            dict(configs.with_defaults(variant, finalists[best], self._binding.known)),  # in the knobs' own order
            round(times[best], 2),
            self._built.code,
            triton.__version__,
            {size: values[size] for size in sizes if size not in self._shape.sizes},
        )
        return entry, times[key_of(default[0])] if default else None


def _call_key(opened: Opened) -> str:
    binding = opened.binding
    layouts = {
        name: [str(each.dtype), each.shape, each.strides, each.aligned] for name, each in binding.layouts.items()
    }
    return json.dumps({"values": binding.values, "layouts": layouts, "data": opened.data_digest}, sort_keys=True)


def _code_of(variant: runtime.Variant) -> str:
    """Changes with what runs, but not with comments or the ranges of knobs, so a wider space keeps its measurements."""
    launches = [replace(each, function=re.sub(r"\n\s*#.*", "", each.function.src)) for each in variant.launches]
    return hashlib.sha256(repr((launches, variant.scratch, _helpers())).encode()).hexdigest()[:12]


@functools.cache
def _helpers() -> list[str]:
    """The runtime's own Triton, which kernels call."""
    texts = (path.read_text(encoding="utf-8") for path in sorted(Path(runtime.__file__).parent.rglob("*.py")))
    return [text for text in texts if ".jit\n" in text]

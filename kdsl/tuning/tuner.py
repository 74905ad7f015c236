"""Tunes one shape. Candidates compile in the pool while the worker checks and times those that are ready."""

from __future__ import annotations

import functools
import hashlib
import json
import math
import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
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
from kdsl.tuning.pool import CompilePool
from kdsl.tuning.results import Result, Verdict
from kdsl.tuning.search import SEARCHES
from kdsl.tuning.space import Space, key_of
from kdsl.tuning.store import Problem, Store

_BATCH = 16
_FINALISTS = 8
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

    def tune(self, budget: float) -> Tuned:
        """The budget is for the search. It is overrun only until the defaults are tried and something has worked."""
        for code, config, result in self._workshop.store.measured(self._problem):
            if config in self._space and code == self._codes[config["variant"]]:
                self._note(config, result)
        recalled = len(self._search.times)
        self._explore(time.monotonic() + budget)
        entry, default = self._final()
        measured = len(self._search.times) - recalled
        return Tuned(entry, default, measured, recalled, self._rejected, time.monotonic() - self._started)

    def _explore(self, deadline: float) -> None:
        def goes_on() -> bool:
            # The default may be the slowest to compile, and a table must never hold something worse.
            knows_defaults = all(key_of(each) in self._search.times for each in self._space.defaults)
            return time.monotonic() < deadline or not knows_defaults or self._search.best == math.inf

        pool = self._workshop.pool
        waiting: list[tuple[Config, list[Request]]] = []
        while goes_on():
            if len(waiting) <= (pool.size if pool else 0):
                waiting += [(config, self._requests(config)) for config in self._search.ask(_BATCH)]
            if not waiting:
                return
            compiles = [[pool.submit(each, self._binding.gpu) for each in own if pool] for _, own in waiting]
            ready = [each for each, own in zip(waiting, compiles, strict=True) if all(f.done() for f in own)]
            if not ready:
                wait([future for own in compiles for future in own if not future.done()], 0.5, FIRST_COMPLETED)
            for candidate in ready[:_BATCH]:
                waiting.remove(candidate)
                if goes_on():
                    self._try(*candidate)

    def _requests(self, config: Config) -> list[Request]:
        return [step.request for step in self._built.launches(self._binding, config).steps]

    def _try(self, config: Config, requests: list[Request]) -> None:
        executor, pool, store = self._workshop.executor, self._workshop.pool, self._workshop.store
        code = self._codes[config["variant"]]
        result = store.find(self._problem, code, config)  # another process may be tuning this too
        if result is None:
            faults = (pool.outcome(request, self._binding.gpu) for request in requests if pool)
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
        ranked = [config for config, _ in self._search.ranked()]
        if not ranked:
            reason = self._rejected[0][1] if self._rejected else "its tune block allows none"
            raise error(f"no configuration of '{self._job}' works: {reason}", None, "run kdsl check on the kernel")
        familiar = [config for config in ranked[: 4 * _FINALISTS] if config in self._seeds][:2]
        default = [config for config in ranked if config == self._space.default]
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

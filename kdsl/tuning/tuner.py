"""Tunes one shape. Candidates compile in the pool while the worker checks and times those that are ready."""

from __future__ import annotations

import hashlib
import json
import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from dataclasses import dataclass, field
from pathlib import Path

import triton

from kdsl import runtime
from kdsl.diagnostics import error
from kdsl.runtime import language, tables
from kdsl.runtime.configs import Config
from kdsl.runtime.description import Value
from kdsl.runtime.internals.compiler import Request
from kdsl.tuning.executor import Executor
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
_TIE = 0.005  # within this, a configuration that the table already has wins, so that it holds few


@dataclass(frozen=True)
class Tuned:
    entry: tables.Entry
    default_microseconds: float | None
    measured: int
    recalled: int  # from the store
    rejected: list[tuple[Config, Result]]
    seconds: float


@dataclass
class Tuner:
    """With no pool, candidates are compiled by whatever runs them."""

    job: Job
    executor: Executor
    pool: CompilePool | None
    store: Store
    on_progress: Callable[[int, float], None] = field(default=lambda _tried, _best: None)

    def __post_init__(self) -> None:
        self._started = time.monotonic()
        self._built = built_kernel(self.job.package, self.job.kernel)
        opened = self.executor.open(self.job)
        self._binding = opened.binding
        self._codes = {variant.name: _code_of(variant) for variant in self._built.variants}
        layouts = {
            name: [str(each.dtype), each.shape, each.strides, each.aligned]
            for name, each in opened.binding.layouts.items()
        }
        call = json.dumps(
            {"values": opened.binding.values, "layouts": layouts, "data": opened.data_digest}, sort_keys=True
        )
        self._problem = Problem(self._built.name, opened.binding.gpu.name, triton.__version__, call)
        self._space = Space(self._built.variants, opened.binding.known)
        self._rejected: list[tuple[Config, Result]] = []

    def tune(self, strategy: str, budget: float, known: Sequence[tables.Entry]) -> Tuned:
        """The budget is for the search. It is overrun only until some candidate has worked."""
        shape = self._built.shape(self._binding)
        seeds = [entry.config for entry in sorted(known, key=lambda entry: shape.distance(entry.shape))]
        self._search = SEARCHES[strategy](self._space, seeds[:_BATCH])
        stored = [
            (config, result)
            for code, config, result in self.store.measured(self._problem)
            if config in self._space and code == self._codes[str(config["variant"])]
        ]
        for config, result in stored:
            self._note(config, result)
        self._explore(time.monotonic() + budget)
        ranked = [config for config, _ in self._search.ranked()]
        if not ranked:
            reason = self._rejected[0][1] if self._rejected else "its tune block allows none"
            raise error(f"no configuration of '{self.job}' works: {reason}", None, "run kdsl check on the kernel")
        familiar = [config for config in ranked[: 4 * _FINALISTS] if config in seeds][:2]
        chosen = (*ranked[:_FINALISTS], *familiar, *(config for config in ranked if config == self._space.default))
        finalists = list({key_of(config): config for config in chosen}.values())
        times = self.executor.race(finalists)
        winner, best = min(
            zip(finalists, times, strict=True), key=lambda pair: pair[1] * (1 - _TIE * (pair[0] in familiar))
        )
        others = {size: self._binding.values[size] for size in self._built.signature.sizes if size not in shape.sizes}
        entry = tables.Entry(
            shape, self._in_order(winner), round(best, 2), self._built.code, triton.__version__, others
        )
        default = next(
            (each for config, each in zip(finalists, times, strict=True) if config == self._space.default), None
        )
        return Tuned(
            entry,
            default,
            len(self._search.times) - len(stored),
            len(stored),
            self._rejected,
            time.monotonic() - self._started,
        )

    def _explore(self, deadline: float) -> None:
        waiting: list[tuple[Config, list[Request]]] = []
        device, ahead = self._binding.gpu, self.pool.size if self.pool else 0
        while time.monotonic() < deadline or not self._search.ranked():
            if len(waiting) <= ahead:
                waiting += [(config, self._requests(config)) for config in self._search.ask(_BATCH)]
            if not waiting:
                return
            compiles = [[self.pool.submit(each, device) for each in own] if self.pool else [] for _, own in waiting]
            ready = [at for at, own in enumerate(compiles) if all(future.done() for future in own)]
            if not ready:
                wait([future for own in compiles for future in own if not future.done()], 0.5, FIRST_COMPLETED)
            batch = [waiting[at] for at in ready[:_BATCH]]
            waiting = [each for each in waiting if each not in batch]
            for config, requests in batch:
                if time.monotonic() < deadline or not self._search.ranked():
                    self._try(config, requests)

    def _requests(self, config: Config) -> list[Request]:
        return [step.request for step in self._built.launches(self._binding, config).steps] if self.pool else []

    def _try(self, config: Config, requests: list[Request]) -> None:
        code = self._codes[str(config["variant"])]
        result = self.store.find(self._problem, code, config)  # another process may be tuning this too
        if result is None:
            faults = (self.pool.outcome(request, self._binding.gpu) for request in requests if self.pool)
            result = next(filter(None, faults), None) or self.executor.measure(config, _HOPELESS * self._search.best)
            if result.verdict != Verdict.NO_MEMORY:
                self.store.add(self._problem, code, config, result)
        self._note(config, result)

    def _note(self, config: Config, result: Result) -> None:
        self._search.tell(config, result.microseconds)
        if result.verdict != Verdict.TIMED:
            self._rejected.append((config, result))
        self.on_progress(len(self._search.times), self._search.best)

    def _in_order(self, config: Config) -> dict[str, Value]:
        variant = next(variant for variant in self._built.variants if variant.name == config["variant"])
        return {name: config[name] for name in ("variant", *(knob.name for knob in variant.knobs))}


def _code_of(variant: runtime.Variant) -> str:
    """Changes with what runs, but not with comments or the ranges of knobs, so a wider space keeps its measurements."""
    launches = [
        (re.sub(r"\n\s*#.*", "", each.function.src), each.programs, each.warps, each.values)
        for each in variant.launches
    ]
    helpers = Path(language.__file__).read_text(encoding="utf-8")
    return hashlib.sha256(repr((launches, variant.scratch, helpers)).encode()).hexdigest()[:12]

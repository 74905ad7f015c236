"""Tunes one shape: compiles candidates in parallel, checks each against the reference, then times it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import triton

from kdsl.diagnostics import error
from kdsl.runtime import configs, tables
from kdsl.runtime.configs import Config
from kdsl.tuning import timing
from kdsl.tuning.checking import Outcome, fault_of
from kdsl.tuning.pool import CompilePool
from kdsl.tuning.search import search
from kdsl.tuning.trial import Trial
from kdsl.tuning.work import Work

_FINALISTS = 8
_FINAL_ROUNDS = 9


@dataclass(frozen=True)
class Tuned:
    entry: tables.Entry
    default_microseconds: float | None
    tried: list[tuple[Config, float]]
    rejected: list[Outcome]


class Stopwatch:
    """Records a trial's configurations over one rotation of inputs."""

    def __init__(self, trial: Trial, work: Work) -> None:
        self._trial = trial
        self.recorder = timing.Recorder()
        self.sets = [trial.arrange(inputs) for inputs in timing.input_sets(trial.inputs, work.read)]

    def replay(self, config: Config) -> timing.Replay:
        call = self._trial.prepare(config)
        return self.recorder.record(lambda arguments: call(*arguments[:2]), self.sets)


def tune(trial: Trial, work: Work, pool: CompilePool, seeds: Iterable[Config], on_tried: Callable[[], None]) -> Tuned:
    built, binding = trial.built, trial.binding
    stopwatch = Stopwatch(trial, work)
    rejected: list[Outcome] = []

    def measure(batch: Sequence[Config]) -> list[float]:
        requests = [[step.request for step in built.launches(binding, config).steps] for config in batch]
        for request in (request for each in requests for request in each):
            pool.submit(request)
        times = []
        for config, own in zip(batch, requests, strict=True):
            fault = next(filter(None, map(pool.fault, own)), None) or fault_of(trial, config)
            if fault is not None:
                rejected.append(Outcome(config, fault))
            times.append(stopwatch.replay(config).microseconds() if fault is None else math.inf)
            on_tried()
        return times

    values = built.values(binding)
    tried = [pair for pair in search(built.variants, values, seeds, measure) if pair[1] < math.inf]
    if not tried:
        reason = rejected[0].fault if rejected else "its tune block allows none"
        raise error(f"no configuration of '{built.name}' works: {reason}", trial.kernel.span, "run kdsl check on it")
    default = configs.default_config(built.variants, values)
    finalists = [config for at, (config, _) in enumerate(tried) if at < _FINALISTS or config == default]
    times = timing.race(dict(enumerate(map(stopwatch.replay, finalists))), _FINAL_ROUNDS)
    best = min(times, key=times.__getitem__)
    entry = tables.Entry(
        built.shape(binding), dict(finalists[best]), round(times[best], 2), built.code, triton.__version__
    )
    return Tuned(entry, times[finalists.index(default)] if default in finalists else None, tried, rejected)

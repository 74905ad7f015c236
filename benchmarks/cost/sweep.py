"""Times many configurations of many shapes. A pool compiles them, while one process at a time has the GPU."""

import itertools
import math
import operator
import pkgutil
import random
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import triton

from benchmarks.contest import difference
from benchmarks.cost.subjects import Subject, Swept
from benchmarks.gpu_lock import gpu_to_itself
from kdsl import reference
from kdsl.cost.roofline import traffic_of
from kdsl.runtime import configs
from kdsl.runtime.configs import Config
from kdsl.runtime.internals import gpu
from kdsl.tuning import timing
from kdsl.tuning.child import Child, Lost
from kdsl.tuning.executor import Stopwatch
from kdsl.tuning.offline import case_binding
from kdsl.tuning.pool import CompilePool
from kdsl.tuning.results import describe_failure
from kdsl.tuning.space import Space, key_of
from kdsl.tuning.trial import Trial

_SHAPES_AT_ONCE, _TIMERS = 8, 2
_DEADLINE = 120.0  # seconds for a batch of configurations, waiting for the GPU included
_HOPELESS, _LONG = 4, 1000.0  # one call will do for what is this many times slower than another, and this long
_TOLERANCE = 0.05


@dataclass(frozen=True)
class Effort:
    candidates: int = 24  # of those that the estimate picks among, the best first
    draws: int = 0  # random ones
    climbs: int = 1  # rounds of the best one's neighbours
    extra: Callable[[Subject], Iterable[Config]] = lambda _: ()  # knobs that these leave out take their defaults
    checks: bool = False  # the default against the reference; the others are always compared with the default


def sweep(subjects: Sequence[Subject], out: Path, seconds: float, effort: Effort, cores: int | None = None) -> None:
    """Appends a line to `out` for each shape, in about the order given, until the time is up."""
    timers = [(Child(_Timer), threading.Lock()) for _ in range(_TIMERS)]
    deadline, turns, writing = time.monotonic() + seconds, itertools.cycle(timers), threading.Lock()
    device = timers[0][0].call(_DEADLINE, "describe")
    for subject in subjects:
        subject.load()  # builds each package once, before the threads need it

    def run(subject: Subject) -> None:
        if time.monotonic() < deadline:
            swept = _Sweeper(subject, device, pool, *next(turns)).run(effort, deadline)
            with writing, out.open("a", encoding="utf-8") as file:
                print(swept.line(), file=file)

    with closing(CompilePool(cores)) as pool, ThreadPoolExecutor(_SHAPES_AT_ONCE) as threads:
        for subject, future in [(each, threads.submit(run, each)) for each in subjects]:
            if (failure := future.exception()) is not None:
                print(f"{subject}: {failure!r}", flush=True)
    for child, _ in timers:
        child.close()


class _Sweeper:
    def __init__(self, subject: Subject, device: gpu.Device, pool: CompilePool, timer: Child, lock: Any) -> None:
        kernel, case, self._built = subject.load()
        self._binding, self._pool = case_binding(kernel, self._built, case, device), pool
        self._timer, self._timer_lock = timer, lock
        self._space = Space(self._built.variants, self._binding.known)
        self._swept, self._tried = Swept(subject, device.name, triton.__version__), set[object]()

    def run(self, effort: Effort, deadline: float) -> Swept:
        self._measure(self._first(effort), effort.checks)
        for _ in range(effort.climbs):
            if self._swept.times and time.monotonic() < deadline:
                self._measure(self._space.neighbours(min(self._swept.times, key=operator.itemgetter(1))[0]), False)
        return self._swept

    def _first(self, effort: Effort) -> Iterator[Config]:
        variants, known, rng = self._built.variants, self._binding.known, random.Random(str(self._swept.subject))
        yield from self._space.defaults[: max(effort.candidates, 1)]
        rated = [(configs.estimate(v, each, known), each) for v in variants for each in configs.candidates(v, known)]
        yield from (each for _, each in sorted(rated, key=operator.itemgetter(0))[: effort.candidates])
        yield from filter(None, (self._space.draw(rng) for _ in range(effort.draws)))
        for partial in effort.extra(self._swept.subject):
            variant = configs.variant_of(partial, variants)
            if variant is not None and configs.applies(variant, known):
                config = configs.with_defaults(variant, partial, known)
                yield from [config] if configs.is_legal(variant, config, known) else []

    def _measure(self, wanted: Iterable[Config], checks: bool) -> None:
        fresh = {key: each for each in wanted if (key := key_of(each)) not in self._tried}
        is_first, swept, device = not self._tried, self._swept, self._binding.gpu
        self._tried |= fresh.keys()
        steps = [(each, self._built.launches(self._binding, each).steps) for each in fresh.values()]
        ready: list[Config] = []
        for config, futures in [(c, [self._pool.submit(each.request, device) for each in own]) for c, own in steps]:
            if (fault := next(filter(None, (each.result() for each in futures)), None)) is None:
                ready.append(config)
            else:
                swept.faults.append((config, str(fault)[:300]))
        # The first is timed again in each batch, which takes out the drift of the clock between them.
        anchor = swept.times[:1]
        try:
            with self._timer_lock:
                batch = [config for config, _ in anchor] + ready
                outcomes = (
                    self._timer.call(_DEADLINE, "measure", swept.subject, batch, checks, is_first) if ready else {}
                )
        except Lost as lost:
            swept.faults.append(({}, str(lost.result)[:300]))
            return
        scale = anchor[0][1] / outcomes.pop(0) if anchor and ready else 1.0
        for key, outcome in outcomes.items():
            if isinstance(outcome, str):
                swept.faults.append((batch[key] if isinstance(key, int) else {"peer": key}, outcome))
            elif isinstance(key, int):
                swept.times.append((batch[key], scale * outcome))
            else:
                swept.peers[key] = outcome


class _Timer:
    def describe(self) -> gpu.Device:
        return gpu.describe(torch.device("cuda", 0))

    def measure(self, subject: Subject, batch: list[Config], checks: bool, with_peers: bool) -> dict[Any, Any]:
        """Microseconds or a fault, by a configuration's place or a peer's name."""
        kernel, case, built = subject.load()
        binding = case_binding(kernel, built, case, self.describe())
        for step in (step for config in batch for step in built.launches(binding, config).steps):
            gpu.launchers([step.request], torch.device("cuda", 0))  # loads it, while another has the GPU
        with gpu_to_itself():
            trial = Trial(kernel, built, reference.make_inputs(kernel, case, "cuda"))
            watch = Stopwatch(trial, traffic_of(kernel, case))
            outcomes: dict[Any, Any] = dict(_faults(trial, batch, checks))
            replays: dict[Any, timing.Replay] = {}
            best = math.inf
            for place, config in (each for each in enumerate(batch) if each[0] not in outcomes):
                best = min(best, rough := watch.queued(config))
                if rough > max(_HOPELESS * best, _LONG):
                    outcomes[place] = rough
                else:
                    replays[place] = watch.replay(config)
            if with_peers and subject.peers:
                sets = timing.input_sets(trial.inputs, traffic_of(kernel, case).read)
                for name, contender in pkgutil.resolve_name(subject.peers).items():
                    try:
                        replays[name] = watch.recorder.record(operator.call, [contender(each) for each in sets])
                    except Exception as failure:
                        outcomes[name] = describe_failure(failure)[:300]
            outcomes = timing.race(replays, 3) | outcomes  # those that were raced come first, to be the anchor
            del trial, watch, replays
            torch.cuda.empty_cache()
        return outcomes


def _faults(trial: Trial, batch: list[Config], checks: bool) -> Iterator[tuple[int, str]]:
    if checks and (mismatch := trial.mismatch(batch[0])) is not None:
        yield 0, f"wrong: {mismatch}"
    first = _results(trial, batch[0])
    for place, config in enumerate(batch[1:], 1):
        if (error := difference(_results(trial, config), first)) > _TOLERANCE:
            yield place, f"wrong: it differs from the first by {error:.3g}"


def _results(trial: Trial, config: Config) -> list[torch.Tensor]:
    """A sample of each, in which a NaN or an infinity is a number that stands out."""
    samples = (each.flatten()[:: each.numel() >> 18 | 1] for each in trial.run(config).values())
    return [each.float().nan_to_num(1e3, 1e3, -1e3) if each.is_floating_point() else each for each in samples]

"""The part that needs a GPU: tunes each shape, then races its winner with the rivals and with others' winners."""

import itertools
import random
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
import triton

from benchmarks.study.subjects import Inputs, Study
from benchmarks.subjects import Subject, caption
from kdsl import reference
from kdsl.runtime import configs
from kdsl.runtime.configs import Config
from kdsl.runtime.formula import Values
from kdsl.runtime.internals import gpu
from kdsl.runtime.internals.compiler import Request
from kdsl.semantics import Case
from kdsl.tuning import driver, timing
from kdsl.tuning.checking import fault_of
from kdsl.tuning.executor import Stopwatch
from kdsl.tuning.keys import problem_of
from kdsl.tuning.pool import CompilePool
from kdsl.tuning.results import describe_failure
from kdsl.tuning.space import key_of
from kdsl.tuning.stations import local_stations, visible_gpus
from kdsl.tuning.store import Comparison, Store
from kdsl.tuning.trial import Trial
from kdsl.tuning.work import operations_of, work_of

Results = dict[str, Any]  # of one kernel on one GPU
DEVICE = "cuda"
_FIXED, _DRAWS = 5, 60
_ROUNDS, _SECONDS = 9, 1.0


def tune(subjects: list[Subject], settings: driver.Settings) -> None:
    jobs = [subject.job(shape) for subject in subjects for shape in subject.cases]
    with local_stations(visible_gpus()[:1]) as stations:
        driver.tune_jobs(jobs, stations, settings, driver.Listener())


def own_winners(subject: Subject) -> dict[str, Config]:
    device = gpu.describe(torch.device(DEVICE))
    return {caption(s): subject.built.choose(subject.binding(case, device)).config for s, case in subject.cases.items()}


def race(study: Study, subject: Subject, winners: dict[str, Config], others: list[Config], store: Path) -> Results:
    """`others` are the winners of other GPUs."""
    device = gpu.describe(torch.device(DEVICE))
    with closing(CompilePool()) as pool:
        fixed = _fixed(subject, device, pool)
        entrants = list({key_of(each): each for each in (*winners.values(), *others, *fixed)}.values())
        compiles = [each for config in entrants for each in _requests(subject, device, config)]
        for future in [pool.submit(request, device) for request in compiles]:
            future.result()
    shapes = {}
    for shape, case in subject.cases.items():
        trial = Trial(subject.kernel, subject.built, reference.make_inputs(subject.kernel, case, DEVICE))
        shapes[caption(shape)] = found = _race_shape(study, trial, case, winners[caption(shape)], entrants)
        ours = next(taken for config, taken in found["times"] if config == found["winner"])
        with closing(Store(store)) as opened:
            comparisons = (Comparison(name, taken, ours) for name, taken in found["rivals"].items())
            opened.add_comparison(problem_of(subject.built, trial.binding), *comparisons)
        print(study.kernel, caption(shape), f"{ours:.2f} µs", found["rivals"], found["skipped"] or "", flush=True)
    versions = {"torch": torch.__version__, "triton": triton.__version__, "code": subject.built.code}
    return {**versions, "fixed": fixed, "shapes": shapes}


def _requests(subject: Subject, device: gpu.Device, config: Config) -> Iterator[Request]:
    """For each shape on which it is legal."""
    for binding in (subject.binding(case, device) for case in subject.cases.values()):
        if _is_legal(subject, config, binding.known):
            yield from (step.request for step in subject.built.launches(binding, config).steps)


def _is_legal(subject: Subject, config: Config, values: Values) -> bool:
    variant = configs.variant_of(config, subject.built.variants)
    return variant is not None and configs.is_legal(variant, config, values)


def _fixed(subject: Subject, device: gpu.Device, pool: CompilePool) -> list[Config]:
    """The first five, of those drawn from the first shape's space, that are legal on every shape and fit."""
    bindings = [subject.binding(case, device) for case in subject.cases.values()]
    space, rng = subject.space(bindings[0]), random.Random(0)
    drawn = {key_of(config): config for _ in range(_DRAWS) if (config := space.draw(rng))}.values()
    legal = [c for c in drawn if all(_is_legal(subject, c, each.known) for each in bindings)][: 3 * _FIXED]
    compiles = [[pool.submit(request, device) for request in _requests(subject, device, each)] for each in legal]
    fitting = (config for config, own in zip(legal, compiles, strict=True) if not any(each.result() for each in own))
    return list(itertools.islice(fitting, _FIXED))


def _race_shape(study: Study, trial: Trial, case: Case, winner: Config, entrants: list[Config]) -> dict[str, Any]:
    work = work_of(trial.kernel, case, trial.binding)
    stopwatch, working = Stopwatch(trial, work), [each for each in entrants if fault_of(trial, each) is None]
    replays: dict[Any, timing.Replay] = {number: stopwatch.replay(config) for number, config in enumerate(working)}
    known = study.prepare(dict(trial.inputs))
    sets: list[Inputs] = [{**inputs, **known} for inputs in timing.input_sets(trial.inputs, work.read)]
    expected, skipped = next(iter(trial.run(winner).values())).flatten().float(), {}
    for name, rival in study.rivals.items():
        try:
            copies = {k: v.clone() if isinstance(v, torch.Tensor) else v for k, v in trial.inputs.items()}
            got = torch.cat([piece.flatten() for piece in rival(copies | known)])
            if not (got - expected).norm() <= 0.03 * expected.norm():
                raise ValueError("its result differs")
            replays[name] = stopwatch.recorder.record(rival, sets)
        except (RuntimeError, ValueError) as failure:
            skipped[name] = describe_failure(failure)
    times = timing.race(replays, _ROUNDS, _SECONDS)
    return {
        "winner": winner,
        "times": [(config, round(times[number], 2)) for number, config in enumerate(working)],
        "rivals": {name: round(times[name], 2) for name in study.rivals if name in times},
        "skipped": skipped,
        "bytes": work.moved,
        "operations": operations_of(trial.kernel, trial.inputs),
    }

"""The part that needs a GPU: tunes each shape, then races its winner with the rivals and with others' winners."""

import itertools
import random
import traceback
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import triton

from benchmarks.kernel_contest import keep_comparisons
from benchmarks.results import Results
from benchmarks.study.subjects import Inputs, Study
from benchmarks.subjects import Subject, caption
from kdsl import reference
from kdsl.cost.roofline import traffic_of
from kdsl.diagnostics import SpecError
from kdsl.runtime import configs
from kdsl.runtime.configs import Config
from kdsl.runtime.formula import Values
from kdsl.runtime.internals import gpu
from kdsl.runtime.internals.compiler import Request
from kdsl.semantics import Case
from kdsl.tuning import driver, timing
from kdsl.tuning.checking import fault_of
from kdsl.tuning.devices import local_devices, visible_gpus
from kdsl.tuning.executor import Stopwatch
from kdsl.tuning.jobs import Job
from kdsl.tuning.pool import CompilePool
from kdsl.tuning.results import describe_failure
from kdsl.tuning.space import key_of
from kdsl.tuning.trial import Trial
from kdsl.tuning.tuner import Tuned
from kdsl.tuning.work import operations_of

Keep = Callable[[str, Results], None]  # is given a kernel's name and its results so far, after each shape
DEVICE = "cuda"
_FIXED, _DRAWS = 5, 60
_ROUNDS, _SECONDS = 9, 1.0


@dataclass
class _Keeper(driver.Listener):
    subjects: list[Subject]
    settings: driver.Settings
    keep: Keep
    tuned: set[Job] = field(default_factory=set)

    def finished(self, job: Job, device: gpu.Device, tuned: Tuned, table: Path) -> None:
        self.tuned.add(job)
        subject = next(each for each in self.subjects if each.kernel.name == job.kernel)
        subject.built.choose_afresh()  # a later shape may change which of its ties an earlier one gets
        winners = {
            caption(shape): subject.built.choose(subject.binding(case, device)).config
            for shape, case in subject.cases.items()
            if subject.job(shape) in self.tuned
        }
        budgets = {"first": self.settings.seconds(is_first=True), "further": self.settings.seconds(is_first=False)}
        versions = {"torch": torch.__version__, "triton": triton.__version__, "code": subject.built.digests}
        unraced: Results = {"fixed": [], "shapes": {}, "failures": {}}
        self.keep(job.kernel, {**versions, "budgets": budgets, "winners": winners, **unraced})
        print(f"Tuned {job} in {tuned.seconds:.0f} s, with {tuned.measured} tried", flush=True)


def tune(subjects: list[Subject], settings: driver.Settings, keep: Keep) -> None:
    jobs = [subject.job(shape) for subject in subjects for shape in subject.cases]
    try:
        with local_devices(visible_gpus()[:1]) as devices:
            driver.tune_jobs(jobs, devices, settings, _Keeper(subjects, settings, keep))
    except SpecError as failure:  # the shapes that were tuned can still race
        print(failure, flush=True)


def race(study: Study, subject: Subject, results: Results, others: list[Config], store: Path, keep: Keep) -> None:
    """Adds to the results that tuning began. `others` are the winners of other GPUs."""
    device, winners = gpu.describe(torch.device(DEVICE)), results["winners"]
    with closing(CompilePool()) as pool:
        results["fixed"] = fixed = _fixed(subject, device, pool)
        entrants = list({key_of(each): each for each in (*winners.values(), *others, *fixed)}.values())
        compiles = [each for config in entrants for each in _requests(subject, device, config)]
        for future in [pool.submit(request, device) for request in compiles]:
            future.result()
    print(study.kernel, f"has {len(fixed)} fixed configurations, of {_FIXED} wanted", flush=True)
    for label, case in zip(map(caption, subject.cases), subject.cases.values(), strict=True):
        try:
            if label not in winners:
                raise ValueError("it was not tuned")
            results["shapes"][label] = found = _race_shape(study, subject, case, winners[label], entrants, store)
        except Exception as failure:  # one shape must not cost the rest
            traceback.print_exception(failure)
            results["failures"][label] = describe_failure(failure)
        else:
            results["failures"].pop(label, None)
            print(study.kernel, label, f"{found['tuned']} µs", found["rivals"], found["skipped"] or "", flush=True)
        keep(study.kernel, results)


def _requests(subject: Subject, device: gpu.Device, config: Config) -> Iterator[Request]:
    """For each shape on which it is legal."""
    for binding in (subject.binding(case, device) for case in subject.cases.values()):
        if _is_legal(subject, config, binding.known):
            yield from (step.request for step in subject.built.launches(binding, config).steps)


def _is_legal(subject: Subject, config: Config, values: Values) -> bool:
    variant = configs.variant_of(config, subject.built.variants)
    return variant is not None and configs.is_legal(variant, config, values)


def _fixed(subject: Subject, device: gpu.Device, pool: CompilePool) -> list[Config]:
    """Up to five, of those drawn from the first shape's space, that are legal on every shape and fit."""
    bindings = [subject.binding(case, device) for case in subject.cases.values()]
    space, rng = subject.space(bindings[0]), random.Random(0)
    drawn = {key_of(config): config for _ in range(_DRAWS) if (config := space.draw(rng))}.values()
    legal = [c for c in drawn if all(_is_legal(subject, c, each.known) for each in bindings)][: 3 * _FIXED]
    compiles = [[pool.submit(request, device) for request in _requests(subject, device, each)] for each in legal]
    fitting = (config for config, own in zip(legal, compiles, strict=True) if not any(each.result() for each in own))
    return list(itertools.islice(fitting, _FIXED))


def _race_shape(
    study: Study, subject: Subject, case: Case, winner: Config, entrants: list[Config], store: Path
) -> dict[str, Any]:
    trial = Trial(subject.kernel, subject.built, reference.make_inputs(subject.kernel, case, DEVICE))
    working, faults, illegal = [], [], []
    for config in entrants:
        if not _is_legal(subject, config, trial.binding.known):
            illegal.append(config)
        elif (fault := fault_of(trial, config)) is None:
            working.append(config)
        else:
            faults.append((config, fault))
            print(study.kernel, case.label, config, f"faults: {fault}", flush=True)
    if winner not in working:
        reason = next((fault for config, fault in faults if config == winner), "it is not legal")
        raise ValueError(f"its winner cannot run: {reason}")
    work = traffic_of(trial.kernel, case)
    stopwatch = Stopwatch(trial, work)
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
        except Exception as failure:
            skipped[name] = describe_failure(failure)
    times = {key: round(taken, 2) for key, taken in timing.race(replays, _ROUNDS, _SECONDS).items()}
    ours, rivals = times[working.index(winner)], {name: times[name] for name in study.rivals if name in times}
    keep_comparisons(trial, ours, rivals, store)
    return {
        "winner": winner,
        "tuned": ours,
        "times": [(config, times[number]) for number, config in enumerate(working)],
        "faults": faults,
        "illegal": illegal,
        "rivals": rivals,
        "skipped": skipped,
        "bytes": work.moved,
        "operations": operations_of(trial.kernel, trial.inputs),
    }

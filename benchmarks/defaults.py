"""Each stock kernel's default against the best that a short search finds, on shapes drawn from real models."""

import functools
import operator
import os
import tempfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from benchmarks import entries, models
from benchmarks.contest import TUNED, Case
from benchmarks.cost import subjects
from benchmarks.cost.subjects import Subject
from benchmarks.cost.sweep import Effort, sweep
from benchmarks.kernel_contest import STOCK, KernelContest, caption
from kdsl.runtime.configs import Config

_GROUP = "Each stock kernel, on shapes drawn from real models"
_SHAPES_OF_EACH = 2
_SECONDS = 270  # after which no further shape is started
_CORES = max(len(os.sched_getaffinity(0)) * 3 // 4, 1)  # since the other parts are timed meanwhile
_NEAREST_ENTRIES = 4


def _nearest_entries(subject: Subject) -> list[Config]:
    """The stock table's winners, which longer searches found."""
    _, case, _ = subject.load()
    found = entries.read(STOCK.glob("tuned/*.json"), subject.kernel)
    found.sort(key=lambda each: entries.distance(each, case))
    return [each.config for each in found[:_NEAREST_ENTRIES]]


_EFFORT = Effort(candidates=8, draws=3, climbs=1, extra=_nearest_entries)


@functools.cache
def _subjects() -> dict[str, Subject]:
    drawn = (models.drawn(kernel, number) for number in range(_SHAPES_OF_EACH) for kernel in models.KERNELS)
    return {caption(*each.load()[:2]): each for each in drawn}


def search(labels: Collection[str]) -> dict[str, Config]:
    return winners({label: _subjects()[label] for label in labels}, _EFFORT)


def winners(wanted: Mapping[str, Subject], effort: Effort) -> dict[str, Config]:
    """The race that follows times each winner afresh, so the luck that made it win is not counted."""
    with tempfile.TemporaryDirectory(prefix="kdsl-") as folder:
        (path := Path(folder, "sweep.jsonl")).touch()
        sweep(list(wanted.values()), path, _SECONDS, effort, _CORES)
        times = {str(each.subject): each.times for each in subjects.read([path])}
    found = {label: times.get(str(subject)) for label, subject in wanted.items()}
    return {label: min(timed, key=operator.itemgetter(1))[0] for label, timed in found.items() if timed}


def cases() -> Iterator[Case]:
    for label, subject in _subjects().items():
        yield Case(label, _GROUP, (TUNED,), functools.partial(KernelContest, *subject.load()[:2]))

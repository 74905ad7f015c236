"""Sorts what a store holds about one kernel by GPU and shape."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypeVar

from kdsl import runtime
from kdsl.runtime import tables
from kdsl.runtime.configs import Config
from kdsl.tuning.keys import stored_binding
from kdsl.tuning.results import Footprint
from kdsl.tuning.space import Key, key_of
from kdsl.tuning.store import Comparison, Problem, Store

Figure = TypeVar("Figure")
_USUAL = 2 / 3  # of the shapes


@dataclass
class Run:
    """One shape on one GPU."""

    gpu: str
    shape: tables.Shape
    label: str = ""
    times: dict[Key, float] = field(default_factory=dict)  # in the order tried; a failure took for ever
    rivals: dict[str, Comparison] = field(default_factory=dict)

    @property
    def best(self) -> float:
        return min(self.times.values(), default=math.inf)

    @property
    def winner(self) -> Key:
        return min(self.times, key=self.times.__getitem__)

    @property
    def speeds(self) -> list[float]:
        """Of each configuration tried, as a share of the best. A failure's is 0."""
        best = self.best
        return [best / taken for taken in self.times.values()]


@dataclass
class Build:
    """One shape's space, compiled for one target."""

    target: str
    shape: tables.Shape
    label: str = ""
    footprints: list[Footprint] = field(default_factory=list)


@dataclass(frozen=True)
class Evidence:
    runs: list[Run]
    builds: list[Build]
    usual: str  # the sizes and options that the labels leave out
    is_stale: bool  # some of it is of code that the package no longer has

    @property
    def searched(self) -> list[Run]:
        return [run for run in self.runs if run.best < math.inf]


def gather(built: runtime.Kernel, store: Store) -> Evidence:
    """Calls that share a table's entry count as one shape, with the figures of the latest."""
    measurements, footprints = _latest(store.measurements_of(built.name)), _latest(store.footprints_of(built.name))
    runs: dict[tuple[str, str], Run] = {}
    builds: dict[tuple[str, str], Build] = {}
    for problem, rows in measurements.items():
        if (shape := _shape(built, problem)) is not None:
            times = {key_of(config): result.microseconds for _, config, result in rows}
            runs[problem.gpu, repr(shape)] = Run(problem.gpu, shape, times=times)
    for problem, comparison in store.comparisons_of(built.name):
        if (shape := _shape(built, problem)) is not None:
            runs.setdefault((problem.gpu, repr(shape)), Run(problem.gpu, shape)).rivals[comparison.rival] = comparison
    for problem, compiled in footprints.items():
        if (shape := _shape(built, problem)) is not None:
            builds[problem.gpu, repr(shape)] = Build(problem.gpu, shape, footprints=[each for _, _, each in compiled])
    usual = _label([*runs.values(), *builds.values()])
    codes = {code for found in (measurements, footprints) for rows in found.values() for code, _, _ in rows}
    return Evidence(
        sorted(runs.values(), key=lambda run: (run.gpu, _size(run.shape))),
        sorted(builds.values(), key=lambda build: (build.target, _size(build.shape))),
        usual,
        not codes <= set(built.digests.values()),
    )


def _latest(rows: Iterable[tuple[Problem, str, Config, Figure]]) -> dict[Problem, list[tuple[str, Config, Figure]]]:
    """Each variant's figures on the last code that it was tried with. The problem that was last added to is last."""
    grouped: dict[Problem, list[tuple[str, Config, Figure]]] = {}
    for problem, code, config, figure in rows:
        grouped[problem] = grouped.pop(problem, [])
        grouped[problem].append((code, config, figure))
    for own in grouped.values():
        last = {config.get("variant"): code for code, config, _ in own}
        own[:] = [row for row in own if row[0] == last[row[1].get("variant")]]
    return grouped


def _shape(built: runtime.Kernel, problem: Problem) -> tables.Shape | None:
    try:
        return built.shape(stored_binding(problem.call))
    except (KeyError, AttributeError, TypeError, ValueError):  # another kernel of the same name
        return None


def _size(shape: tables.Shape) -> tuple[int, list[int]]:
    return math.prod(shape.sizes.values()), list(shape.sizes.values())


def _label(things: list[Run | Build]) -> str:
    """Labels each by what sets it apart. Returns what they have otherwise."""
    shapes = {repr(each.shape): _facts(each.shape) for each in things}
    counts = Counter(fact for facts in shapes.values() for fact in facts)
    usual = [fact for fact, count in counts.items() if count > _USUAL * len(shapes)]
    for thing in things:
        own = shapes[repr(thing.shape)]
        thing.label = " ".join(fact for fact in own if fact not in usual) or "as usual"
    return " ".join(usual)


def _facts(shape: tables.Shape) -> list[str]:
    values = {**shape.sizes, **shape.options} | {f"{name}.strided": True for name in shape.strided}
    return [f"{name}={str(value).lower() if isinstance(value, bool) else value}" for name, value in values.items()]

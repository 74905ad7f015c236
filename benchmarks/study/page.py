"""Writes the study's page and plots from its results."""

import itertools
import re
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2

from benchmarks.study.subjects import STUDIES, UNFUSED
from kdsl.report import plots
from kdsl.report.evidence import Build, Run
from kdsl.runtime.tables import Shape
from kdsl.tuning.results import Footprint
from kdsl.tuning.space import Key, key_of
from kdsl.tuning.store import Comparison

_UNUSED = Shape({}, {}, [])
BEST_FIXED, WORST_FIXED = "best fixed", "worst fixed"


@dataclass
class Raced(Run):
    """A run whose winner is what tuning chose, even if another was a little faster in the race."""

    chosen: Key = ()
    refused: set[Key] = field(default_factory=set)  # illegal on this shape and GPU, or faulty

    @property
    def winner(self) -> Key:
        return self.chosen

    @property
    def best(self) -> float:
        return self.times[self.chosen]

    @property
    def against_libraries(self) -> float | None:
        others = (UNFUSED, BEST_FIXED, WORST_FIXED)
        return min((each.slowness for name, each in self.rivals.items() if name not in others), default=None)


@dataclass(frozen=True)
class Loans:
    """What became of winners that were given to other shapes or another GPU."""

    shares: list[float]  # of the receiver's own speed
    refused: int
    untried: int  # with any, a mean would favour the winners that both had found


def _loans(pairs: list[tuple[Key, Raced | None]]) -> Loans:
    """Each pair is a winner and its receiver, which is None if that shape was not raced."""
    shares = [run.best / run.times[winner] for winner, run in pairs if run and winner in run.times]
    refused = sum(winner in run.refused for winner, run in pairs if run)
    return Loans(shares, refused, len(pairs) - len(shares) - refused)


def _runs(gpu: str, results: dict[str, Any]) -> list[Raced]:
    runs = []
    for label, found in results["shapes"].items():
        times = {key_of(config): taken for config, taken in found["times"]}
        runs.append(run := Raced(gpu, _UNUSED, label, times, chosen=key_of(found["winner"])))
        run.refused |= {*map(key_of, found["illegal"]), *(key_of(config) for config, _ in found["faults"])}
        run.rivals |= {name: Comparison(name, taken, run.best) for name, taken in found["rivals"].items()}
    # A configuration is fixed for every shape, so the best is the one with the best mean.
    fixed = _fixed_that_ran(results, runs)
    fixed.sort(key=lambda key: statistics.geometric_mean(run.times[key] for run in runs))
    for run in runs if fixed else ():
        for name, key in ((BEST_FIXED, fixed[0]), (WORST_FIXED, fixed[-1])):
            run.rivals[name] = Comparison(name, run.times[key], run.best)
    return runs


def _fixed_that_ran(results: dict[str, Any], runs: list[Raced]) -> list[Key]:
    return [key for key in map(key_of, results["fixed"]) if runs and all(key in run.times for run in runs)]


def _transfers(results: dict[str, dict[str, Any]], by_gpu: dict[str, list[Raced]]) -> dict[str, Loans]:
    """Between the shapes on each GPU, and in each direction between GPUs. Both arguments are by GPU."""
    found = {}
    for gpu, runs in by_gpu.items():
        pairs = itertools.permutations(runs, 2)
        found[f"Another shape's, on {gpu}"] = _loans([(donor.winner, run) for donor, run in pairs])
    for donor, receiver in itertools.permutations(by_gpu, 2):
        by_label, winners = {run.label: run for run in by_gpu[receiver]}, results[donor]["winners"]
        loans = _loans([(key_of(winner), by_label.get(label)) for label, winner in winners.items()])
        found[f"{donor}'s, on {receiver}"] = loans
    return found


def write_page(timed: dict[str, dict[str, Any]], code: dict[str, Any], page: Path) -> None:
    """`timed` is by GPU and kernel, and `code` by kernel."""

    def picture(name: str, svg: str) -> str:
        path = page.with_suffix("") / f"{re.sub(r'[^a-z0-9]+', '-', name.lower())}.svg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(svg, encoding="utf-8")
        return f"![{name}]({path.relative_to(page.parent)})"

    kernels = []
    for name in (study.kernel for study in STUDIES):
        results = {gpu: each[name] for gpu, each in timed.items() if name in each}
        by_gpu = {gpu: _runs(gpu, each) for gpu, each in results.items()}
        runs = [run for own in by_gpu.values() for run in own]
        targets = code[name]["targets"] if name in code else {}
        builds = [Build(t, _UNUSED, "", [Footprint(**f) for f in each["footprints"]]) for t, each in targets.items()]
        kernels.append(
            {
                "name": name,
                "by_gpu": by_gpu,
                "runs": runs,
                "ratios": [run.against_libraries for run in runs if run.against_libraries],
                "results": results,
                "fixed": {gpu: len(_fixed_that_ran(results[gpu], own)) for gpu, own in by_gpu.items()},
                "transfers": _transfers(results, by_gpu),
                "code": code.get(name),
                "builds": builds,
            }
        )
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    environment.filters |= {"mean": statistics.mean, "percent": "{:.0%}".format, "grouped": "{:,}".format}
    text = environment.get_template("page.md.jinja").render(kernels=kernels, timed=timed, plots=plots, picture=picture)
    page.write_text(re.sub(r"\n{3,}", "\n\n", text).strip() + "\n", encoding="utf-8")

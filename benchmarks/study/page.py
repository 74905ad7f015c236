"""Writes the study's page and plots from its results."""

import re
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from benchmarks.study.subjects import STUDIES, UNFUSED
from kdsl.report import analysis, plots
from kdsl.report.evidence import Build, Run
from kdsl.runtime.tables import Shape
from kdsl.tuning.results import Footprint
from kdsl.tuning.space import Key, key_of
from kdsl.tuning.store import Comparison

_UNUSED = Shape({}, {}, [])
BEST_FIXED, WORST_FIXED = "best of five fixed", "worst of five fixed"


@dataclass
class Raced(Run):
    """A run whose winner is what tuning chose, even if another was a little faster in the race."""

    chosen: Key = ()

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


def _runs(gpu: str, results: dict[str, Any]) -> list[Raced]:
    runs = []
    for label, found in results["shapes"].items():
        times = {key_of(config): taken for config, taken in found["times"]}
        runs.append(run := Raced(gpu, _UNUSED, label, times, chosen=key_of(found["winner"])))
        run.rivals |= {name: Comparison(name, taken, run.best) for name, taken in found["rivals"].items()}
    # A configuration is fixed for every shape, so the best is the one with the best mean.
    fixed = [key for key in map(key_of, results["fixed"]) if all(key in run.times for run in runs)]
    fixed.sort(key=lambda key: statistics.geometric_mean(run.times[key] for run in runs))
    for run in runs if fixed else ():
        for name, key in ((BEST_FIXED, fixed[0]), (WORST_FIXED, fixed[-1])):
            run.rivals[name] = Comparison(name, run.times[key], run.best)
    return runs


def _kept(runs: list[Raced], across_gpus: bool) -> list[float]:
    """The shares of speed kept with the winner of the same shape on another GPU, or of another shape on the same."""
    return [
        share
        for run, row in zip(runs, analysis.transfer(list(runs)), strict=True)
        for donor, share in zip(runs, row, strict=True)
        if share and (run.gpu != donor.gpu, run.label == donor.label) == (across_gpus, across_gpus)
    ]


def write_page(timed: dict[str, dict[str, Any]], code: dict[str, Any], page: Path) -> None:
    """`timed` is by GPU and kernel, and `code` by kernel."""

    def picture(name: str, svg: str) -> str:
        path = page.with_suffix("") / f"{re.sub(r'[^a-z0-9]+', '-', name.lower())}.svg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(svg, encoding="utf-8")
        return f"![{name}]({path.relative_to(page.parent)})"

    kernels = []
    for name in (study.kernel for study in STUDIES):
        by_gpu = {gpu: _runs(gpu, results[name]) for gpu, results in timed.items() if name in results}
        runs = [run for own in by_gpu.values() for run in own]
        targets = code[name]["targets"] if name in code else {}
        builds = [Build(t, _UNUSED, "", [Footprint(**f) for f in each["footprints"]]) for t, each in targets.items()]
        kernels.append(
            {
                "name": name,
                "by_gpu": by_gpu,
                "runs": runs,
                "ratios": [run.against_libraries for run in runs if run.against_libraries],
                "kept": {"another shape": _kept(runs, False), "the other card": _kept(runs, True)},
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

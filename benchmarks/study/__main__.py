"""Repeats the portability study on the GPU at hand, and writes docs/portability.md from the results of every card.

python -m benchmarks.study          # every stage
python -m benchmarks.study tune     # tunes and races, and tries the winners of the cards that came before
python -m benchmarks.study race     # races again without tuning, to try the winners of a card that came later
python -m benchmarks.study code     # compiles for three targets; needs no GPU
python -m benchmarks.study page     # needs no GPU
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import torch

from benchmarks.study import code, measure
from benchmarks.study.subjects import STUDIES
from benchmarks.subjects import Subject
from kdsl.runtime import tables
from kdsl.runtime.internals import gpu
from kdsl.tuning import driver
from kdsl.tuning.child import start_server
from kdsl.tuning.store import default_store

_HERE = Path(__file__).parent
_STAGES = ("tune", "race", "code", "page")
_FURTHER_BUDGET = 6.0  # seconds; its shapes are further apart than a workload's


def _read(folder: Path) -> dict[str, Any]:
    """By GPU, then kernel."""
    found = (json.loads(path.read_text(encoding="utf-8")) for path in sorted(folder.glob("timed-*.json")))
    return {each["gpu"]: each["kernels"] for each in found}


def _write(path: Path, data: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(".part")  # so that being killed now spoils nothing
    unfinished.write_text(json.dumps(data) + "\n", encoding="utf-8")
    unfinished.replace(path)


def _time(subjects: list[Subject], tunes: bool, arguments: argparse.Namespace) -> None:
    name, timed = gpu.describe(torch.device(measure.DEVICE)).name, _read(arguments.results)
    own = timed.pop(name, {})

    def keep(kernel: str, results: measure.Results) -> None:
        own[kernel] = results
        _write(arguments.results / f"timed-{tables.table_path(Path(), name).name}", {"gpu": name, "kernels": own})

    if tunes:
        settings = driver.Settings("model", arguments.budget, arguments.first_budget, arguments.store)
        measure.tune(subjects, settings, keep)
    if not own:
        raise SystemExit(f"there are no winners to race for {name}; run the tune stage first")
    for study, subject in zip(STUDIES, subjects, strict=True):
        theirs = (results[study.kernel]["winners"] for results in timed.values() if study.kernel in results)
        others = [config for winners in theirs for config in winners.values()]
        if study.kernel in own:
            measure.race(study, subject, own[study.kernel], others, arguments.store, keep)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=", ".join(_STAGES))
    parser.add_argument("--first-budget", type=float, default=driver.FIRST_BUDGET, help="as for kdsl tune")
    parser.add_argument("--budget", type=float, default=_FURTHER_BUDGET, help="for each further shape")
    parser.add_argument("--sample", type=int, default=64, help="configurations to compile for each target")
    parser.add_argument("--store", type=Path, default=default_store())
    parser.add_argument("--results", type=Path, default=_HERE / "results")
    parser.add_argument("--page", type=Path, default=_HERE.parents[1] / "docs/portability.md")
    arguments = parser.parse_args()
    stages = set(arguments.stages or _STAGES)
    if not stages <= set(_STAGES):
        parser.error(f"the stages are {', '.join(_STAGES)}")
    if arguments.sample < 1:
        parser.error("--sample must be 1 or more")
    if stages & {"tune", "race"} and not torch.cuda.is_available():
        parser.error("tune and race need a GPU; code and page do not")
    if stages != {"page"}:
        start_server()
        with tempfile.TemporaryDirectory(prefix="kdsl-") as room:
            subjects = [Subject(Path(room, each.kernel), each.kernel, each.common, each.shapes) for each in STUDIES]
            if stages & {"tune", "race"}:
                _time(subjects, "tune" in stages, arguments)
            if "code" in stages:
                surveys = {each.kernel.name: code.survey(each, arguments.sample) for each in subjects}
                _write(arguments.results / "code.json", surveys)
    if "page" in stages:
        from benchmarks.study.page import write_page  # so that the other stages need no matplotlib

        path = arguments.results / "code.json"
        write_page(_read(arguments.results), json.loads(path.read_text()) if path.exists() else {}, arguments.page)


if __name__ == "__main__":
    main()

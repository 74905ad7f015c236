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


def _read(folder: Path) -> dict[str, Any]:
    """By GPU, then kernel."""
    found = (json.loads(path.read_text(encoding="utf-8")) for path in sorted(folder.glob("timed-*.json")))
    return {each["gpu"]: each["kernels"] for each in found}


def _write(path: Path, data: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(data) + "\n", encoding="utf-8")


def _time(subjects: list[Subject], tunes: bool, arguments: argparse.Namespace) -> None:
    name, timed = gpu.describe(torch.device(measure.DEVICE)).name, _read(arguments.results)
    if tunes:
        measure.tune(subjects, driver.Settings("model", arguments.budget, arguments.first_budget, arguments.store))
    elif name not in timed:
        raise SystemExit(f"there are no winners to race for {name}; run the tune stage first")
    own = timed.pop(name, {})
    for study, subject in zip(STUDIES, subjects, strict=True):
        earlier = {shape: found["winner"] for shape, found in own.get(study.kernel, {}).get("shapes", {}).items()}
        theirs = (results[study.kernel]["shapes"] for results in timed.values() if study.kernel in results)
        others = [found["winner"] for shapes in theirs for found in shapes.values()]
        winners = measure.own_winners(subject) if tunes else earlier
        own[study.kernel] = measure.race(study, subject, winners, others, arguments.store)
        _write(arguments.results / f"timed-{tables.table_path(Path(), name).name}", {"gpu": name, "kernels": own})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=", ".join(_STAGES))
    parser.add_argument("--first-budget", type=float, help="as for kdsl tune")
    parser.add_argument("--budget", type=float, help="for each further shape")
    parser.add_argument("--sample", type=int, default=64, help="configurations to compile for each target")
    parser.add_argument("--store", type=Path, default=default_store())
    parser.add_argument("--results", type=Path, default=_HERE / "results")
    parser.add_argument("--page", type=Path, default=_HERE.parents[1] / "docs/portability.md")
    arguments = parser.parse_args()
    stages = set(arguments.stages or _STAGES)
    if not stages <= set(_STAGES):
        parser.error(f"the stages are {', '.join(_STAGES)}")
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

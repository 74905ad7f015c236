"""The portability study's three parts."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from benchmarks import results
from benchmarks.study import code, measure
from benchmarks.study.subjects import STUDIES, read_timed
from benchmarks.subjects import Subject
from kdsl.tuning import driver
from kdsl.tuning.child import start_server

_FURTHER_BUDGET = 6.0  # seconds; its shapes are further apart than a workload's
_SAMPLE = 64  # configurations to compile for each target


@contextmanager
def _subjects() -> Iterator[list[Subject]]:
    start_server()
    with tempfile.TemporaryDirectory(prefix="kdsl-") as room:
        yield [Subject(Path(room, each.kernel), each.kernel, each.common, each.shapes) for each in STUDIES]


def run(out: Path, tunes: bool = True) -> None:
    """Tunes and races on this card, and tries the winners of the cards that came before."""
    card, timed = torch.cuda.get_device_name(), read_timed(results.FOLDER) | read_timed(out)
    stored = timed.pop(card, {})
    own = {} if tunes else stored

    def keep(kernel: str, found: results.Results) -> None:
        own[kernel] = found
        results.write(out, "study", card, {"gpu": card, "kernels": own})

    settings = driver.Settings("model", _FURTHER_BUDGET, driver.FIRST_BUDGET)
    with _subjects() as subjects:
        if tunes:
            measure.tune(subjects, settings, keep)
        if not own:
            raise SystemExit(f"there are no winners to race for {card}; run the part 'study' first")
        for study, subject in zip(STUDIES, subjects, strict=True):
            theirs = (found[study.kernel]["winners"] for found in timed.values() if study.kernel in found)
            others = [config for winners in theirs for config in winners.values()]
            if study.kernel in own:
                measure.race(study, subject, own[study.kernel], others, settings.store, keep)


def race_again(out: Path) -> None:
    """Without tuning, to try the winners of a card that came later."""
    run(out, tunes=False)


def survey_code(out: Path) -> None:
    with _subjects() as subjects:
        results.write(out, "code", results.CPU, {each.kernel.name: code.survey(each, _SAMPLE) for each in subjects})

"""Puts peers' times where `kdsl report` finds them."""

import sys
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

from kdsl.diagnostics import SpecError
from kdsl.tuning.keys import problem_of
from kdsl.tuning.store import Comparison, Store, default_store
from kdsl.tuning.trial import Trial


def keep_comparisons(trial: Trial, ours: float, peers: Mapping[str, float | None], store: Path | None = None) -> None:
    """The times are microseconds from one race. A peer that did not run has None."""
    comparisons = (Comparison(name, taken, ours) for name, taken in peers.items() if taken is not None)
    try:
        with closing(Store(store or default_store())) as opened:
            opened.add_comparison(problem_of(trial.built, trial.binding), *comparisons)
    except SpecError as failure:  # the caller still has its times to print
        print(failure, file=sys.stderr)

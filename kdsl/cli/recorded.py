"""Tunes the calls that `kdsl.autotune()` recorded. It runs this module, and sends them to its standard input."""

import pickle
import sys

from kdsl.cli.progress import tune_with_progress
from kdsl.diagnostics import SpecError
from kdsl.processes import end_when_closed
from kdsl.tuning.driver import Settings

if __name__ == "__main__":
    jobs, budget = pickle.load(sys.stdin.buffer)
    end_when_closed(sys.stdin.fileno())
    try:
        tune_with_progress(jobs, Settings(budget=budget))
    except SpecError as failure:
        sys.exit(str(failure))
    except KeyboardInterrupt:  # the program that is being tuned reports it
        sys.exit(130)

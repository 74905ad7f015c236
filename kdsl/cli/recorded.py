"""Tunes the calls that `kdsl.autotune()` recorded. It runs this module, with the file that it wrote them to."""

import pickle
import sys
from pathlib import Path

from kdsl.cli.progress import tune_with_progress
from kdsl.diagnostics import SpecError
from kdsl.tuning.driver import Settings

if __name__ == "__main__":
    jobs, budget = pickle.loads(Path(sys.argv[1]).read_bytes())
    try:
        tune_with_progress(jobs, Settings(budget=budget))
    except SpecError as failure:
        sys.exit(str(failure))
    except KeyboardInterrupt:  # the program that is being tuned reports it
        sys.exit(130)

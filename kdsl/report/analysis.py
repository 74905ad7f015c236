"""What the times say about knobs, about the search, and about lending a winner to another shape or GPU."""

import itertools
import math

import numpy as np
from sklearn.ensemble import ExtraTreesRegressor

from kdsl.report.evidence import Run

NEAR = 0.97  # of the best speed
FEWEST_FOR_A_MODEL = 12


def transfer(runs: list[Run]) -> list[list[float | None]]:
    """Row i, column j: the speed of j's winner on i, as a share of i's own best. None if it was not tried there."""
    winners = [run.winner for run in runs]
    return [[run.best / run.times[each] if each in run.times else None for each in winners] for run in runs]


def convergence(run: Run) -> list[float]:
    """The best speed so far after each candidate, as a share of the last."""
    return list(itertools.accumulate(run.speeds, max))


def tried_until_near(run: Run) -> int:
    return next(count for count, speed in enumerate(convergence(run), 1) if speed >= NEAR)


def knob_importance(runs: list[Run]) -> dict[str, float]:
    """Each knob's share of the variance in speed that a forest explains, averaged over the shapes. Largest first."""
    shares = [_importance(run) for run in runs if sum(map(math.isfinite, run.times.values())) >= FEWEST_FOR_A_MODEL]
    names = {name for each in shares for name in each}
    means = {name: sum(each.get(name, 0) for each in shares) / len(shares) for name in sorted(names)}
    return dict(sorted(means.items(), key=lambda pair: -pair[1]))


def _importance(run: Run) -> dict[str, float]:
    timed = [(dict(key), speed) for key, speed in zip(run.times, run.speeds, strict=True) if speed > 0]
    names = sorted({name for config, _ in timed for name in config})
    columns = []
    for name in names:
        values = sorted({config[name] for config, _ in timed if name in config})
        ranks = np.array([values.index(config[name]) if name in config else np.nan for config, _ in timed])
        # Where a variant lacks the knob it looks ordinary, or the knob would take the credit for the variant.
        columns.append(np.nan_to_num(ranks, nan=np.nanmedian(ranks).round()))
    forest = ExtraTreesRegressor(n_estimators=32, random_state=0)
    forest.fit(np.stack(columns, axis=1), [speed for _, speed in timed])
    return dict(zip(names, map(float, forest.feature_importances_), strict=True))

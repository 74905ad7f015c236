"""Ways to choose what to try next. Each is asked for candidates, and told how long they took."""

import functools
import importlib
import itertools
import math
import random
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from kdsl.runtime.configs import Config
from kdsl.tuning.space import Key, Space, key_of

_PATIENCE = 96  # candidates without a gain, after which the model search ends
_GAIN = 0.005
_SLOWEST = 2.0  # times the best; the model need not learn how bad the bad ones are
_LEADERS, _WANDERS, _DONORS, _DRAWS = 4, 60, 12, 20
_FAVOURITES, _RUNNERS_UP = 3, 4  # variants with the least estimates, and further candidates of each
# A candidate is not compiled if its estimate is above this many times the best, and this many microseconds more.
_FAR, _SLACK = 2.5, 5.0
_SHUFFLED_AT_ONCE = 100_000
_MISSES = 200  # draws in a row that give nothing new, after which a space counts as used up


class Search:
    """Offers the defaults and the seeds, then whatever `_propose` does, and nothing twice."""

    def __init__(self, space: Space, seeds: Iterable[Config] = (), seed: int = 0) -> None:
        self.space = space
        self.times: dict[Key, tuple[Config, float]] = {}
        self.best = math.inf
        self._rng = random.Random(seed)
        self._seeds = [config for config in seeds if config in space]
        self._asked: set[Key] = set()

    @staticmethod
    def import_ahead() -> None:
        """Loads what is slow to import, so that it costs none of a budget."""

    @property
    def required(self) -> list[Config]:
        """What must be tried, whatever the budget."""
        return self.space.defaults

    def ask(self, count: int) -> list[Config]:
        """None at all means that there is nothing to try until it has been told more, if ever."""
        offered = itertools.chain(self.required, self._seeds, self._propose())
        return list(itertools.islice(filter(self._claim, offered), count))

    def tell(self, config: Config, microseconds: float) -> None:
        """A candidate that failed took for ever."""
        self._asked.add(key_of(config))
        self.times[key_of(config)] = (config, microseconds)
        self.best = min(self.best, microseconds)

    def ranked(self) -> list[tuple[Config, float]]:
        return sorted((pair for pair in self.times.values() if pair[1] < math.inf), key=lambda pair: pair[1])

    def _claim(self, config: Config) -> bool:
        is_new = key_of(config) not in self._asked
        self._asked.add(key_of(config))
        return is_new

    def _propose(self) -> Iterator[Config]:
        raise NotImplementedError

    def _draws(self, among: Sequence[Config] = ()) -> Iterator[Config]:
        misses = 0
        while misses < _MISSES and self.space.defaults:
            config = self.space.draw(self._rng, among)
            is_new = config is not None and key_of(config) not in self._asked
            misses = 0 if is_new else misses + 1
            if config is not None and is_new:
                yield config


class ExhaustiveSearch(Search):
    """In shuffled order, so that a run that its budget cuts short is still a fair sample."""

    def _propose(self) -> Iterator[Config]:
        return self._shuffled

    @functools.cached_property
    def _shuffled(self) -> Iterator[Config]:
        """One generator, which each `ask` resumes."""
        everything = iter(self.space)
        while some := list(itertools.islice(everything, _SHUFFLED_AT_ONCE)):
            yield from self._rng.sample(some, len(some))


class RandomSearch(Search):
    def _propose(self) -> Iterator[Config]:
        return self._draws()


class ModelSearch(Search):
    """Starts from the estimate's best plans. Then it fits a forest to the times so far, and tries what that rates best
    or is least sure of among nearby settings."""

    _since_gain = 0

    @staticmethod
    def import_ahead() -> None:
        importlib.import_module("sklearn.ensemble")

    @functools.cached_property
    def required(self) -> list[Config]:
        return [each for each in self.space.defaults if not self._is_far(each)][:_FAVOURITES]

    def tell(self, config: Config, microseconds: float) -> None:
        self._since_gain = 0 if microseconds < (1 - _GAIN) * self.best else self._since_gain + 1
        super().tell(config, microseconds)

    def _is_plausible(self, config: Config) -> bool:
        """The slower the favourites turn out, the more of the others get a try. If they fail, all do."""
        is_known = self.best < math.inf or all(key_of(each) in self.times for each in self.required)
        return not self._is_far(config, self.best if is_known else 0)

    def _is_far(self, config: Config, measured: float = 0) -> bool:
        bar = _FAR * max(self.space.estimate(self.space.defaults[0]), measured) + _SLACK
        return bar < self.space.estimate(config) < math.inf

    def _propose(self) -> Iterator[Config]:
        runners_up = itertools.zip_longest(
            *(self.space.candidates(each)[1 : 1 + _RUNNERS_UP] for each in self.required)
        )
        offered = itertools.chain(self.space.defaults, filter(None, itertools.chain(*runners_up)), self._explore())
        return filter(self._is_plausible, offered)

    def _explore(self) -> Iterator[Config]:
        ranked = self.ranked()
        if not ranked:  # nothing is known yet, or nothing has worked
            yield from (each for default in self.space.defaults[:1] for each in self.space.neighbours(default))
            yield from self._draws() if len(self.times) >= len(self._asked) else ()
            return
        # The best so far is never left with a neighbour untried, whatever the model thinks.
        beside_best = [each for each in self.space.neighbours(ranked[0][0]) if key_of(each) not in self._asked]
        if self._since_gain >= _PATIENCE:
            yield from beside_best
            return
        yield from self._rated([*beside_best, *self._candidates(ranked)])

    def _candidates(self, ranked: list[tuple[Config, float]]) -> Iterator[Config]:
        best_of_variant = {config["variant"]: config for config, _ in reversed(ranked)}
        contenders = [config for config, time in ranked if time <= _FAR * self.best]
        for leader in (each for at, each in enumerate(contenders) if at < _LEADERS or each in best_of_variant.values()):
            yield from self.space.neighbours(leader)
            rivals = [each for each in contenders if each["variant"] == leader["variant"]][:_DONORS]
            for donor in (*rivals, *self.space.candidates(leader)[:_DONORS]):
                yield from self.space.crossed(leader, donor)
            walks = (self.space.wander(leader, 2 + step % 3, self._rng) for step in range(_WANDERS))
            yield from filter(None, walks)
        yield from itertools.islice(self._draws(list(filter(self._is_plausible, self.space.defaults))), _DRAWS)

    def _rated(self, candidates: list[Config]) -> list[Config]:
        from sklearn.ensemble import ExtraTreesRegressor  # slow to import, and only this search needs it

        distinct = {key_of(each): each for each in candidates}
        fresh = [each for key, each in distinct.items() if key not in self._asked and self._is_plausible(each)]
        if not fresh:
            return []
        rows = [self.space.features(config) for config in (*(config for config, _ in self.times.values()), *fresh)]
        names = sorted({name for row in rows for name in row})
        matrix = np.array([[row.get(name, -1.0) for name in names] for row in rows], dtype=np.float32)
        slowness = np.log([min(time / self.best, _SLOWEST) for _, time in self.times.values()])
        forest = ExtraTreesRegressor(n_estimators=16, max_features=0.7, random_state=self._rng.randrange(2**31))
        forest.fit(matrix[: len(slowness)], slowness)
        guesses = np.array([tree.predict(matrix[len(slowness) :], check_input=False) for tree in forest.estimators_])
        return [fresh[at] for at in np.argsort(guesses.mean(axis=0) - guesses.std(axis=0), kind="stable")]


SEARCHES: dict[str, type[Search]] = {"model": ModelSearch, "random": RandomSearch, "exhaustive": ExhaustiveSearch}

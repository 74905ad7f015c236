"""The searches, on times that were recorded for whole spaces on an H100."""

import functools
import json
import math
import statistics
from pathlib import Path

import pytest

from kdsl import runtime
from kdsl.tuning.search import ExhaustiveSearch, ModelSearch, RandomSearch
from kdsl.tuning.space import Space, key_of

RECORDINGS = sorted((Path(__file__).parent / "recordings").glob("*.json"))
each_recording = pytest.mark.parametrize("path", RECORDINGS, ids=lambda path: path.stem)


@functools.cache
def recorded(path):
    data = json.loads(path.read_text())
    variants = tuple(
        runtime.Variant(
            each["name"],
            "digest",
            each["preferred"],
            (runtime.Launch(None, each["programs"], "config.warps", "False", (), (), ()),),
            tuple(runtime.Knob(name, tuple(values), default) for name, values, default in each["knobs"]),
            tuple(each["legal"]),
            tuple(each["sensible"]),
            terms=tuple(map(tuple, each["terms"])),
        )
        for each in data["variants"]
    )
    space = Space(variants, data["values"])
    return space, {key_of(config): time or math.inf for config, time in zip(space, data["microseconds"], strict=True)}


def replay(search, times, most=math.inf):
    """The time of each candidate, in the order tried."""
    tried = []
    while len(tried) < most and (batch := search.ask(16)):
        for config in batch:
            tried.append(times[key_of(config)])
            search.tell(config, tried[-1])
    assert len(search.times) == len(tried), "a candidate was offered twice"
    return tried


@each_recording
def test_the_model_gets_near_the_best_on_a_fraction_of_the_space(path):
    space, times = recorded(path)
    for seed in range(5):
        tried = replay(ModelSearch(space, seed=seed), times)
        assert min(tried) <= 1.03 * min(times.values())
        assert len(tried) <= len(times) / 3


@each_recording
def test_the_model_beats_chance(path):
    space, times = recorded(path)
    model, chance = (
        statistics.mean(min(replay(kind(space, seed=seed), times, most=64)) for seed in range(16))
        for kind in (ModelSearch, RandomSearch)
    )
    assert model < chance


@each_recording
def test_exhaustive_search_tries_everything_once(path):
    space, times = recorded(path)
    assert sorted(replay(ExhaustiveSearch(space), times)) == sorted(times.values())


def test_the_default_and_then_the_seeds_come_first():
    space, times = recorded(RECORDINGS[0])
    winner = dict(min(times, key=times.get))
    first = ModelSearch(space, [{"variant": "gone"}, winner | {"warps": 3}, winner]).ask(len(space.defaults) + 1)
    assert (first[0], first[-1]) == (space.default, winner)


def test_the_search_goes_on_when_the_default_and_its_neighbours_fail():
    space, times = recorded(RECORDINGS[1])
    broken = {key_of(each): math.inf for each in (space.default, *space.neighbours(space.default))}
    assert min(replay(ModelSearch(space), times | broken)) < math.inf

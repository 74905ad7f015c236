"""The places of scratch tensors in their one allocation."""

import itertools
import random
from types import SimpleNamespace

import pytest
import torch

from kdsl.runtime.layout import Layout
from kdsl.runtime.scratch import placed


def program_of(sizes, launches):
    layouts = {name: Layout.contiguous(torch.uint8, (size,)) for name, size in sizes.items()}
    steps = [SimpleNamespace(launch=SimpleNamespace(tensors=tuple(each))) for each in launches]
    return SimpleNamespace(layouts=layouts, steps=steps)


def test_the_scratch_of_successive_stages_takes_turns():
    sizes = {"a": 1024, "b": 4096, "c": 2048, "k": 500}
    assert placed(program_of(sizes, ["a", "ak", "b", "b", "ck", "c"]), sizes) == (
        {"k": 0, "a": 512, "b": 512, "c": 512},
        4608,
    )


@pytest.mark.parametrize("seed", range(20))
def test_no_launch_overwrites_what_a_later_one_is_passed(seed):
    chance = random.Random(seed)
    sizes = {name: chance.choice((0, 1, 700, 5000)) for name in "abcdefg"}
    launches = [chance.sample(list(sizes), 2) for _ in range(6)]
    offsets, total = placed(program_of(sizes, launches), sizes)
    assert next(iter(offsets.values())) == 0
    assert all(offsets[name] % 512 == 0 and offsets[name] + size <= total for name, size in sizes.items())
    for at in range(len(launches)):
        live = set().union(*launches[: at + 1]) & set().union(*launches[at:])
        for a, b in itertools.combinations(live, 2):
            assert offsets[a] + sizes[a] <= offsets[b] or offsets[b] + sizes[b] <= offsets[a]

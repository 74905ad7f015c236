"""The search across a kernel's plans, some of which have several stages. Times are made up from the estimates."""

import itertools
import math
import random

import pytest

from kdsl.runtime.internals.gpu import typical
from kdsl.runtime.targets import TARGETS
from kdsl.tuning.offline import case_binding
from kdsl.tuning.packages import built_kernel
from kdsl.tuning.search import ModelSearch
from kdsl.tuning.space import Space

# As written it loads single elements, so its quick plans copy the operands first.
TRIANGLE = """
kernel f(a: bf16[I, K, C], b: bf16[I, K, C]) -> (y: bf16[I, I, C]):
    y[i, j, c] = sum(k: a[i, k, c] * b[j, k, c])

workload f large:
    I = 512
    K = 512
    C = 128
"""


@pytest.fixture(scope="module")
def space(build):
    kernel, built = build(TRIANGLE).program.kernel("f"), built_kernel(build(TRIANGLE).folder, "f")
    binding = case_binding(kernel, built, kernel.cases[0], typical(TARGETS["sm90"]))
    return Space(built.variants, binding.known, binding.gpu)


def tried(space, time_of, batches=3):
    search, found = ModelSearch(space), []
    for _ in range(batches):
        for config in search.ask(16):
            search.tell(config, time_of(config))
            found.append(config)
    return found


def test_the_search_starts_from_the_best_plans_and_compiles_none_that_is_far_slower(space):
    found, least = tried(space, space.estimate), space.estimate(space.default)
    assert max(map(space.estimate, space.defaults)) > 5 * least
    assert found[:2] == space.defaults[:2]
    assert space.candidates(space.default)[1] in found[:16]
    assert len(found) == 48 and max(map(space.estimate, found)) < 3 * least


@pytest.mark.parametrize("taken", [1e5, math.inf])
def test_a_plan_that_was_ruled_out_is_tried_if_the_favourites_disappoint(space, taken):
    assert space.defaults[-1] in tried(space, lambda _: taken)


def test_the_model_knows_the_estimate(space):
    assert space.features(space.default)["estimate"] == math.log2(space.estimate(space.default))


def stages_changed(config, default):
    endings = (name.rpartition("_")[2] for name in config if config[name] != default[name])
    return {each if each.isdigit() else "last" for each in endings}


def test_draws_and_the_exhaustive_search_vary_one_stage_at_a_time(space):
    rng = random.Random(0)
    drawn = [space.draw(rng, [space.default]) for _ in range(30)]
    changed = [stages_changed(each, space.default) for each in (*drawn, *itertools.islice(space, 200))]
    assert all(each in space for each in drawn)
    assert max(map(len, changed)) == 1 < len(set().union(*changed))


def test_a_stage_can_take_its_knobs_from_another_candidate(space):
    rng = random.Random(0)
    drawn = (space.draw(rng, [space.default]) for _ in itertools.count())
    first, second = (next(e for e in drawn if stages_changed(e, space.default) == {at}) for at in ("1", "2"))
    assert [stages_changed(each, space.default) for each in space.crossed(first, second)] == [set(), {"1", "2"}]

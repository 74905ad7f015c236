"""A seeded slice of the random recurrences, and the benchmark at a tiny size."""

import pytest

from benchmarks.recurrences import Rule, cases
from tests.random_programs.strategies import numbered
from tests.random_programs.test_slice import SEED, assert_passes


@pytest.mark.parametrize("number", range(40))
@pytest.mark.sampled(4)
def test_a_random_recurrence_is_right(device, number):
    program = numbered(SEED, number, "scan", device == "cuda")
    offered = assert_passes(program, device).offered
    assert "scan" in offered or "state " not in program.text  # some prefixes stay reductions: see the manual's limits


@pytest.mark.parametrize("name", ["state_space_dual", "gated_delta_rule"])
def test_the_benchmark_checks_what_it_races(name):
    contest = Rule(name, [9, 3], False, "cpu", heads=1, size=8)
    contest.warm_up()
    contest.check()
    assert any(name in each.label for each in cases())

"""Rows that go by a loaded key are sorted, gathered or counted, and not visited once for each of the key's values."""

import re
from dataclasses import replace

import pytest

from kdsl import reference
from kdsl.runtime import configs
from kdsl.tuning.checking import fault_of
from tests.building import ROOT, on
from tests.ir.functions import verifying
from tests.schedules.exercising import exercise, watched
from tests.schedules.plans.test_plans import default_for, plan_of

TEXT = (ROOT / "tests/schedules/plans/keys.kspec").read_text(encoding="utf-8")
HEADER, *KERNELS = re.split(r"^(?=kernel )", TEXT, flags=re.MULTILINE)
SPECS = {re.match(r"kernel (\w+)", each)[1]: HEADER + each for each in KERNELS}
BY_KEY = ("staged_sorted", "histogram")
GATHER = """
kernel f(x: f32[G, D], ids: i64[M] in -1..G + 1) -> (y: f32[M, D]):
    y[m, d] = sum(e if ids[m] == e: x[e, d] + e)
"""


@pytest.mark.parametrize("name", SPECS)
@pytest.mark.sampled(4)
def test_each_plan_agrees_with_the_reference(build, device, name):
    with verifying():
        built = build(SPECS[name])
    kernel = built.program.kernel(name)
    case = replace(reference.small_cases(kernel, 1)[0], given=frozenset(kernel.optional_names))
    trial = built.trial(name, on(device, reference.make_inputs(kernel, case)))
    variants = (each for each in trial.built.variants if each.name.startswith(BY_KEY) and each.is_portable)
    found = list(filter(None, (configs.variant_default(each, trial.binding.known) for each in variants)))
    with watched(device):
        assert found and not [(each, fault) for each in found if (fault := fault_of(trial, each))]


@pytest.mark.parametrize("name", SPECS)
@pytest.mark.sampled(10)
def test_a_large_call_takes_such_a_plan(name):
    assert default_for(plan_of(name, SPECS[name]), G=8, R=8, M=16384)["variant"].startswith(BY_KEY)


def test_a_sum_that_a_key_leaves_one_point_of_is_a_gather(build, device):
    built = build(GATHER)
    assert not any(launch.fusion.reducers for each in plan_of("f", GATHER).variants for launch in each.launches)
    exercise(built, "f", device, cases=1)

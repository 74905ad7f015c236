"""What two spellings of one meaning must share: the plan, and on an H100 a call's choice and its estimate."""

from collections import Counter
from typing import NamedTuple

import pytest

from kdsl.package.estimates import estimate_workloads
from kdsl.runtime.targets import TARGETS
from kdsl.schedules import plan_kernel


class Outline(NamedTuple):
    schedule: str
    launches: dict  # each variant's, by purpose and kind
    choice: dict  # the default's variant and its knobs' values, whose names follow those of indices
    microseconds: float

    def roughly(self):
        return self._replace(microseconds=pytest.approx(self.microseconds, rel=0.04))


def outline(kernel, case):
    plan = plan_kernel(kernel)
    launches = {
        each.name: Counter((launch.fusion.purpose, type(launch.body).__name__) for launch in each.launches)
        for each in plan.variants
    }
    (estimate,) = estimate_workloads(plan, (case,), TARGETS["sm90"].values)
    return Outline(plan.schedule, launches, Counter(estimate.config.values()), estimate.microseconds)

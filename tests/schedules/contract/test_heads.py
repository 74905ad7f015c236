"""A sum over heads and their features, beside a weight that has both in one dimension."""

import pytest

from tests.schedules.exercising import exercise
from tests.schedules.plans.test_plans import plan_of

SPEC = """
kernel f<T: half>(o: T[M, H, D], w: T[N, H * D]) -> (y: T[M, N]):
    y[m, n] = {}
"""


@pytest.mark.parametrize("total", ["sum(k: o[m, k // D, k % D] * w[n, k])", "sum(h, d: o[m, h, d] * w[n, h * D + d])"])
@pytest.mark.sampled(2)
def test_tma_loads_both_operands(build, device, total):
    plan = plan_of("f", SPEC.format(total))
    ((dot,),) = (loop.dots for loop in plan.variants[0].main.body.k_loops)
    assert dot.left.copies and dot.right.copies
    exercise(build(SPEC.format(total)), "f", device, cases=1)

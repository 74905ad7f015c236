"""A reducer over a point's own group, whose size is an option that nothing keeps positive."""

import pytest
import torch

from kdsl.package.estimates import estimate_workloads
from kdsl.schedules import plan_kernel
from tests.building import H100

SPEC = """
    kernel own_group(x: f32[M, N], const Z = 128) -> (y: f32[M, N]):
        y[m, n] = x[m, n] - maximum(max(i < Z: x[m, n // Z * Z + i]), -1)

    workload own_group wide:
        M = 8192
        N = 8192
"""


def test_it_is_worked_out_once_for_each_group(build):
    plan = plan_kernel(build(SPEC).program.kernel("own_group"))
    assert next(estimate_workloads(plan, plan.kernel.cases, H100)).share > 0.5


@pytest.mark.parametrize("size", [5, 0, -2])
def test_any_size(build, device, size):
    build(SPEC).check("own_group", {"x": torch.randn(3, 10, device=device), "Z": size})

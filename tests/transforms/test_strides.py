"""A reducer runs over only the points that a stride leaves it."""

import pytest
import torch

from kdsl.package.estimates import estimate_workloads
from kdsl.schedules import plan_kernel
from tests.building import H100

SPEC = """
    kernel overlap_add(frames: f32[B, F, K], const hop = 256) -> (y: f32[B, (F - 1) * hop + K]):
        let k = t - f * hop
        y[b, t] = mean(f if 0 <= k < K: frames[b, f, k])

    workload overlap_add vocoder:
        B = 16
        F = 1000
        K = 1024

    kernel interpolate(x: f32[B, L], w: f32[K], const stride = 2) -> (y: f32[B, stride * L]):
        let at = t + 3 - k
        y[b, t] = max(k if at % stride == 0 and 0 <= at // stride < L: x[b, at // stride] + w[k] * at)
"""


@pytest.mark.parametrize("hop", [0, 3, 9])
def test_overlapping_frames(build, device, hop):
    build(SPEC).check("overlap_add", {"frames": torch.randn(2, 5, 7, device=device), "hop": hop})


def test_an_overlap_add_visits_only_the_frames_that_reach_a_sample(build):
    plan = plan_kernel(build(SPEC).program.kernel("overlap_add"))
    assert next(estimate_workloads(plan, plan.kernel.cases, H100)).microseconds < 100  # over all the frames, 1900


@pytest.mark.parametrize(("stride", "taps"), [(3, 7), (4, 2)])
def test_live_taps(build, device, stride, taps):
    inputs = {"x": torch.randn(2, 5, device=device), "w": torch.randn(taps, device=device), "stride": stride}
    build(SPEC).check("interpolate", inputs)

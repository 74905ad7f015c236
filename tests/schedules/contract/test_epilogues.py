"""Sums that share an accumulator or a launch, and the functions that an epilogue computes in its own way."""

import pytest
import torch

from kdsl.schedules import plan_kernel
from kdsl.schedules.contract.model import Contraction
from tests.schedules.contract.support import COPIED, TEXT, configuration, made_up
from tests.schedules.exercising import watched

OWN = """
kernel stored_and_reduced(x: f16[M, K], w: f16[N, K]) -> (y: f32[M, K], total: f32[]):
    let z = sum(j: x[m, j] * w[n, j])
    total = sum(m, n: z * z)
    y[m, k] = sum(n: f16(sigmoid(z)) * w[n, k])

kernel logarithm(x: f16[M, K], w: f16[N, K], shift: f32[N]) -> (y: f32[M, N]):
    y[m, n] = log1p(sum(k: x[m, k] * w[n, k]) + shift[n])
"""


def gemms_of(built, name):
    (variant,) = (each for each in plan_kernel(built.program.kernel(name)).variants if each.name == "product")
    return [each.body for each in variant.launches if isinstance(each.body, Contraction)]


@pytest.mark.parametrize(("name", "loops", "accumulators"), [("three_sums", 3, 1), ("two_gates", 2, 2)])
def test_matmuls_that_are_added_share_an_accumulator(build, name, loops, accumulators):
    (gemm,) = gemms_of(build(TEXT), name)
    assert (len(gemm.loops), len(gemm.totals)) == (loops, accumulators)


def test_a_matmul_that_is_stored_and_reduced_runs_once(build, device):
    built = build(OWN)
    assert len(gemms_of(built, "stored_and_reduced")) == 2
    trial = built.trial("stored_and_reduced", made_up(built, "stored_and_reduced", device, K=32))
    with watched(device):
        assert trial.mismatch(configuration(trial, COPIED)) is None


def test_log1p_keeps_small_values_and_its_limits(build, device):
    shift = torch.tensor([1e-30, -3e-9, 1e-4, -0.3, 7.0, 3e38, -1.0, -2.0, torch.inf, torch.nan], device=device)
    x, w = (torch.zeros(rows, 16, dtype=torch.float16, device=device) for rows in (16, len(shift)))
    trial = build(OWN).trial("logarithm", {"x": x, "w": w, "shift": shift})
    found = trial.run(configuration(trial, {}))["y"]
    torch.testing.assert_close(found, shift.log1p().expand_as(found), rtol=1e-6, atol=0, equal_nan=True)

"""Squared distances go to the tensor cores, and stay right where their expansion cancels."""

import pytest
import torch

from tests.schedules.contract.support import COPIED, SPLIT, configuration, on_hopper

TEXT = """
kernel pairwise<T: float>(x: T[M, K], c: T[N, K]) -> (y: f32[M, N], nearest: i32[M]):
    let distance = sum(k: (x[m, k] - c[n, k]) ** 2)
    y[m, n] = sqrt(distance)
    nearest[m] = argmin(n: distance)
"""


def points(device, dtype, offset):
    generator = torch.Generator().manual_seed(0)
    x, c = (torch.randn(rows, 72, generator=generator) for rows in (37, 21))
    x[:9] = c[:9] + torch.logspace(-6, 0, 9)[:, None] * x[:9]
    x[9], x[10], c[10], x[11, 5] = c[9], 1e25, 1e25, torch.inf
    return {"x": (x + offset).to(device, dtype), "c": (c + offset).to(device, dtype)}


@pytest.mark.parametrize(
    ("dtype", "offset", "settings"), [(torch.float32, 0, COPIED), (torch.float32, 1000, SPLIT), (torch.bfloat16, 2, {})]
)
def test_near_and_overflowing_pairs_are_right(build, device, dtype, offset, settings):
    trial = build(TEXT).trial("pairwise", points(device, dtype, offset))
    assert trial.mismatch(configuration(trial, settings)) is None


def test_it_uses_the_tensor_cores(build):
    trial = build(TEXT).trial("pairwise", points("cpu", torch.bfloat16, 0))
    assert "mma" in on_hopper(trial)[1].asm["ptx"]

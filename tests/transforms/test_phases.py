"""Transposed convolutions that are written as gathers take only the taps that reach each output."""

import pytest
import torch
from torch.nn import functional

from kdsl.gradients import with_gradients
from kdsl.package.estimates import estimate_workloads
from kdsl.schedules import plan_kernel
from tests.building import H100

SPEC = """
    kernel upsample<T: float>(x: T[B, C, L], w: T[C, O, K], const stride = 8, const pad = 4) -> (
        y: T[B, O, (L - 1) * stride + K - 2 * pad]
    ):
        let at = t + pad - k
        y[b, o, t] = sum(c, k if at % stride == 0 and 0 <= at // stride < L: x[b, c, at // stride] * w[c, o, k])

    grad upsample

    kernel dilated<T: float>(x: T[B, C, L], w: T[C, O, K], const stride = 8, const dilation = 1) -> (
        y: T[B, O, (L - 1) * stride + dilation * (K - 1) + 1]
    ):
        let at = t - k * dilation
        y[b, o, t] = sum(c, k if at % stride == 0 and 0 <= at // stride < L: x[b, c, at // stride] * w[c, o, k])

    kernel doubled<T: float>(x: T[H, W, C], w: T[4, 3, C, O]) -> (y: T[2 * H, 2 * W - 1, O]):
        let row = h + 1 - i
        let column = v + 1 - j
        let is_tap = row % 2 == 0 and column & 1 == 0 and 0 <= row < 2 * H and 0 <= column < 2 * W
        y[h, v, o] = sum(i, j, c if is_tap: x[row // 2, column // 2, c] * w[i, j, c, o])

    workload upsample vocoder:
        T = bf16
        B = 8
        C = 512
        O = 256
        K = 16
        L = 400
"""


@pytest.mark.parametrize(("stride", "pad", "taps"), [(1, 0, 2), (2, 1, 3), (3, 4, 8), (5, 0, 2)])
@pytest.mark.sampled(2)
def test_it_agrees_with_pytorch(build, device, stride, pad, taps):
    torch.manual_seed(0)
    x, w = torch.randn(2, 19, 7, device=device), torch.randn(19, 5, taps, device=device)
    expected = functional.conv_transpose1d(x.double(), w.double(), stride=stride, padding=pad).float()
    for results in build(SPEC).results("upsample", {"x": x, "w": w, "stride": stride, "pad": pad}):
        torch.testing.assert_close(results["y"], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("stride", "dilation"), [(4, 3), (4, 2)])
def test_dilated_taps_agree_with_pytorch(build, device, stride, dilation):
    torch.manual_seed(0)
    x, w = torch.randn(2, 19, 7, device=device), torch.randn(19, 5, 4, device=device)
    expected = functional.conv_transpose1d(x.double(), w.double(), stride=stride, dilation=dilation)
    torch.testing.assert_close(
        build(SPEC).module.dilated(x, w, stride, dilation), expected.float(), rtol=1e-4, atol=1e-4
    )


def test_the_gradients_agree_with_pytorch(build, device):
    torch.manual_seed(0)
    x, w = (torch.randn(shape, device=device, requires_grad=True) for shape in ((2, 19, 7), (19, 5, 5)))
    y = build(SPEC).module.upsample(x, w, 3, 2)
    expected = functional.conv_transpose1d(x.double(), w.double(), stride=3, padding=2).float()
    found, wanted = (torch.autograd.grad(each, (x, w), expected.detach()) for each in (y, expected))
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-3)


def test_two_dimensions_agree_with_pytorch(build, device):
    torch.manual_seed(0)
    x, w = torch.randn(3, 5, 17, device=device), torch.randn(4, 3, 17, 6, device=device)
    expected = functional.conv_transpose2d(x.permute(2, 0, 1).double(), w.permute(2, 3, 0, 1).double(), None, 2, 1)
    found = build(SPEC).module.doubled(x, w)
    torch.testing.assert_close(found, expected.permute(1, 2, 0).float(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["upsample", "upsample_backward_dx", "upsample_backward_dw"])
def test_each_phase_is_a_gemm_over_its_own_taps(build, name):
    plan = plan_kernel(with_gradients(build(SPEC).program, ["upsample"]).kernel(name))
    assert next(estimate_workloads(plan, plan.kernel.cases, H100)).microseconds < 150  # over all the taps, 1800


def test_the_phases_leave_no_element_to_clear(build):
    assert not plan_kernel(build(SPEC).program.kernel("upsample")).zeroed

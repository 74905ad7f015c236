import pytest
import torch
import torch.nn.functional as F

from tests.building import stock

SPEC = """
kernel scale(x: f32[N], w: f32[N], by: f32 = 2 * N) -> (y: f32[N], total: f32[]):
    y[n] = x[n] * w[n] * by
    total = sum(n: x[n])

kernel times(a: f32[N], b: f32[N], by: f32 = 0) -> (c: f32[N]):
    c[n] = a[n] * b[n] * by

grad scale(dy) -> (x) = times(dy, w, by)
"""


@pytest.mark.parametrize("gemma", [False, True])
def test_rms_norm_gradients_match_pytorch(device, gemma):
    x, w = torch.randn(2, 3, 37, device=device, requires_grad=True), torch.randn(37, device=device, requires_grad=True)
    upstream = torch.randn(3, 2, 37, device=device).transpose(0, 1)
    got = torch.autograd.grad(stock().module.rms_norm(x, w, 0.01, gemma), (x, w), upstream)
    torch.testing.assert_close(got, torch.autograd.grad(F.rms_norm(x, (37,), w + gemma, 0.01), (x, w), upstream))


def test_the_backward_gets_a_default_that_the_forward_worked_out(build):
    x = torch.ones(3, requires_grad=True)
    y, total = build(SPEC).module.scale(x, torch.tensor([1.0, 2.0, 3.0]))
    y.sum().backward()
    assert x.grad.tolist() == [6, 12, 18]
    assert not total.requires_grad


def test_a_missing_backward_is_an_error_and_never_a_zero(build):
    y, _ = build(SPEC).module.scale(torch.ones(3), torch.ones(3, requires_grad=True))
    with pytest.raises(RuntimeError, match=r"scale has no backward for 'w'.*grad scale"):
        y.sum().backward()


def test_nothing_is_recorded_without_grad_mode():
    x = torch.ones(2, 4, requires_grad=True)
    assert stock().module.softmax(x).requires_grad
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not stock().module.softmax(x, y=torch.empty(2, 4)).requires_grad


def test_writes_that_autograd_cannot_follow_are_refused():
    leaf = torch.ones(2, 4, requires_grad=True)
    with pytest.raises(ValueError, match="into the buffer 'y'"):
        stock().module.softmax(leaf, y=torch.empty(2, 4))
    with pytest.raises(ValueError, match="'x' is a leaf that requires grad"):
        stock().module.add_rms_norm(leaf, torch.ones(2, 4), torch.ones(4))
    assert leaf.eq(1).all()


def test_autograd_notices_an_update_in_place():
    saved, weight = torch.ones(2, 4), torch.ones(2, 4, requires_grad=True)
    product = saved * weight
    stock().module.add_rms_norm(saved, torch.ones(2, 4), torch.ones(4))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()

"""`linear_loss`, against autograd of PyTorch in f64."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from kdsl import kernels
from kdsl.integrations import losses
from kdsl.integrations.losses import linear_loss


def plain(logits, label):
    return F.cross_entropy(logits, label, reduction="none")


def inputs(rows, device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    label = torch.randint(51, (rows,))
    label[1::4] = -100
    x, w = torch.randn(20, rows).T, torch.randn(51, 20) / 3
    return x.to(device, dtype).requires_grad_(), w.to(device, dtype).requires_grad_(), label.to(device)


def errors(total, x, w, label):
    wide = [each.detach().double().requires_grad_() for each in (x, w)]
    exact = plain(wide[0] @ wide[1].T, label).sum()
    pairs = zip(
        (total, *torch.autograd.grad(total / 7, (x, w), retain_graph=True)),
        (exact, *torch.autograd.grad(exact / 7, wide)),
        strict=True,
    )
    return [float(((found - wanted).norm() / wanted.norm()).detach()) for found, wanted in pairs]


@pytest.fixture(autouse=True)
def short_slabs(monkeypatch):
    monkeypatch.setattr(losses, "_SLAB_LOGITS", 0)
    monkeypatch.setattr(losses, "_TILE", 4)


@pytest.mark.parametrize(("rows", "loss"), [(1, plain), (11, kernels.cross_entropy), (64, plain), (131, plain)])
def test_each_backward_of_a_retained_graph_is_right(device, rows, loss):
    tensors = inputs(rows, device)
    total = linear_loss(loss, *tensors)
    assert max(errors(total, *tensors) + errors(total, *tensors)) < 1e-5


def test_many_slabs_lose_little_in_bf16(device):
    tensors = inputs(4000, device, torch.bfloat16)
    assert max(errors(linear_loss(lambda z, label: plain(z.float(), label), *tensors), *tensors)) < 0.008


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_under_checkpointing(is_reentrant):
    x, w, label = inputs(9)
    checkpoint(linear_loss, plain, x, w, label, use_reentrant=is_reentrant).backward()
    torch.testing.assert_close((x.grad, w.grad), torch.autograd.grad(plain(x @ w.T, label).sum(), (x, w)))


def test_no_rows_give_zeros():
    x, w, label = inputs(0)
    (total := linear_loss(plain, x, w, label)).backward()
    assert total == 0 and w.grad.eq(0).all() and x.grad.shape == (0, 20)


def test_a_frozen_head_and_no_gradients():
    x, w, label = inputs(9)
    linear_loss(plain, x, w.requires_grad_(False), label).backward()
    torch.testing.assert_close(x.grad, torch.autograd.grad(exact := plain(x @ w.T, label).sum(), x)[0])
    with torch.no_grad():
        torch.testing.assert_close(linear_loss(plain, x, w, label), exact)


def test_autocast_narrows_the_operands():
    tensors = inputs(9)
    with torch.autocast("cpu"):
        total = linear_loss(plain, *tensors)
    assert 1e-4 < max(errors(total, *tensors)) < 0.02


def test_what_it_cannot_differentiate_is_an_error():
    x, w, label = inputs(9)
    temperature = torch.ones((), requires_grad=True)
    with pytest.raises(ValueError, match="another tensor that needs one"):
        linear_loss(lambda z, label: plain(z / temperature, label), x, w, label)
    with pytest.raises(ValueError, match="loss scale"):
        linear_loss(plain, x.half(), w.half(), label)
    with pytest.raises(ValueError, match=r"got \[9, 20\], \[51, 20\], \[8\]"):
        linear_loss(plain, x, w, label[1:])
    with pytest.raises(RuntimeError, match="first order"):
        torch.autograd.grad(linear_loss(plain, x, w, label), x, create_graph=True)

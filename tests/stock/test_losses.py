"""The losses over a vocabulary, and their gradients, against autograd of PyTorch in f64."""

import pytest
import torch

import kdsl
from tests.building import stock
from tests.stock_models import linear_cross_entropy, linear_distillation


def assert_same_gradients(ours, model, device, x, w, **rest):
    def run(function, x, w, **rest):
        x, w = x.clone().requires_grad_(), w.clone().requires_grad_()
        loss = function(x, w, **rest)
        return loss, *torch.autograd.grad(loss, (x, w), torch.linspace(-1, 2, len(loss)).to(loss))

    wide = {name: each.double() if name.startswith("teacher") else each for name, each in rest.items()}
    expected = run(lambda *args, **named: model(*args, **named)["loss"], x.double(), w.double(), **wide)
    moved = {name: each.to(device) if torch.is_tensor(each) else each for name, each in rest.items()}
    for found, wanted in zip(run(ours, x.to(device), w.to(device), **moved), expected, strict=True):
        torch.testing.assert_close(found.cpu(), wanted.float(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("options", [{}, {"smoothing": 0.1, "softcap": 3.0, "z_loss": 0.01}], ids=["plain", "all"])
@pytest.mark.parametrize("variant", [None, "slabs_v_matmuls_product", "slabs_m_matmuls_product"])
def test_cross_entropy(device, options, variant):
    torch.manual_seed(0)
    x, w, label = torch.randn(35, 20), torch.randn(51, 20) / 3, torch.randint(51, (35,))
    label[::4] = -100
    module = stock().module
    kdsl.pin(module.linear_cross_entropy_backward, variant and {"variant": variant})
    try:
        assert_same_gradients(module.linear_cross_entropy, linear_cross_entropy, device, x, w, label=label, **options)
    finally:
        kdsl.pin(module.linear_cross_entropy_backward, None)


def test_distillation(device):
    torch.manual_seed(0)
    x, w = torch.randn(9, 20), torch.randn(51, 20) / 3
    teacher = {"teacher_x": torch.randn(9, 33), "teacher_w": torch.randn(51, 33) / 3, "temperature": 2.0}
    assert_same_gradients(stock().module.linear_distillation, linear_distillation, device, x, w, **teacher)


def test_a_label_outside_the_vocabulary_is_an_error():
    with pytest.raises(ValueError, match="label"):
        stock().module.linear_cross_entropy(torch.ones(2, 16), torch.ones(5, 16), torch.tensor([0, 5]))

"""`linear`'s backward kernels and the batched product, against PyTorch."""

import pytest
import torch
import torch.nn.functional as F

from kdsl import reference
from tests.building import stock
from tests.schedules.contract.models import ACTIVATIONS, MODELS


def randoms(device, *shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device).requires_grad_() for shape in shapes]


@pytest.mark.parametrize("act", ACTIVATIONS)
@pytest.mark.parametrize("has_bias", [False, True])
def test_linear_has_pytorchs_gradients(device, act, has_bias):
    x, w, bias, dy = randoms(device, (2, 9, 21), (19, 21), (19,), (2, 9, 19))
    inputs = (x, w, bias) if has_bias else (x, w)
    got = torch.autograd.grad(stock().module.linear(*inputs, act=act), inputs, dy)
    wanted = torch.autograd.grad(ACTIVATIONS[act](F.linear(*(each.double() for each in inputs))), inputs, dy.double())
    torch.testing.assert_close(got, wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_the_spec_means_what_its_model_does(name):
    kernel = stock().program.kernel(name)
    for case in reference.small_cases(kernel):
        inputs = reference.make_inputs(kernel, case)
        assert reference.expect(kernel, inputs).mismatch(MODELS[name](**inputs)) is None


def test_no_activation_means_no_second_product():
    x, w, dy = (each.detach() for each in randoms("cpu", (9, 21), (19, 21), (9, 19)))
    for name in ("linear_input_gradient", "linear_weight_gradient"):
        trial = stock().trial(name, {"dy": dy, "x": x, "w": w})
        program = trial.built.launches(trial.binding, trial.built.choose(trial.binding).config)
        assert len(program.steps) == 1
        assert program.layouts.keys() == trial.binding.layouts.keys()


def test_a_batch_may_be_shared_or_transposed(device):
    a, b = (each.detach() for each in randoms(device, (3, 2, 21, 17), (21, 35)))
    a, b = a.mT, b.expand(3, 2, 21, 35)
    torch.testing.assert_close(
        stock().module.batched_product(a, b), (a.double() @ b.double()).float(), atol=1e-4, rtol=0
    )


def test_a_stored_factor_that_holds_another_serves_a_second_equation(build, device):
    built = build("""
        kernel f(dy: f16[M, N], x: f16[M, K], w: f16[N, K]) -> (dw: f32[N, K], db: f32[N]):
            let z = sum(c: x[m, c] * w[n, c])
            let dz = f16(dy[m, n] * z * f16(z))
            dw[n, k] = sum(m: dz * x[m, k])
            db[n] = sum(m: dz)
    """)
    ones = torch.ones(3, 2, dtype=torch.float16, device=device)
    dw, db = built.module.f(ones, ones, ones[:2])
    assert (dw.tolist(), db.tolist()) == ([[12, 12]] * 2, [12, 12])

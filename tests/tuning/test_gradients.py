"""`kdsl check` on grad lines."""

import pytest
import torch
import typer

from kdsl import reference
from kdsl.cli import check
from kdsl.gradients import with_gradients
from kdsl.reference.derivatives import differentiate
from kdsl.tuning.gradients import gradient_faults
from tests.building import stock
from tests.stock_models import MODELS, gradients

SPEC = """
kernel pick<T: float>(x: T[P, N], row: i32[M] in -1..P, by: f32 = 3) -> (y: T[M, N]):
    for m if row[m] >= 0:
        y[m, n] = T(x[row[m], n] ** 2) * by

kernel pick_backward<T: %s>(dy: T[M, N], x: T[P, N], row: i32[M] in -1..P, by: f32 = 1) -> (dx: f32[P, N]):
    for m if row[m] >= 0:
        dx[row[m], n] += 2 * x[row[m], n] * dy[m, n] * by

grad pick(dy) -> (x) = pick_backward(%s)
"""


@pytest.mark.parametrize("name", [kernel.name for kernel in stock().program.kernels if kernel.gradients])
def test_stock_gradients_match_autograd_of_the_reference(name, device):
    assert list(gradient_faults(stock().program.kernel(name), getattr(stock().module, name), device)) == []


@pytest.mark.parametrize("name", [kernel.name for kernel in stock().program.kernels if kernel.request])
@pytest.mark.sampled(3)
def test_derived_stock_gradients_match_autograd_of_the_reference(name, device):
    kernel = with_gradients(stock().program, [name]).kernel(name)
    cases = reference.small_cases(kernel, 2 if device == "cpu" else None)
    assert list(gradient_faults(kernel, getattr(stock().module, name), device, cases)) == []


@pytest.mark.parametrize(
    ("types", "arguments", "fault"),
    [
        ("float", "dy, x, row, by", None),
        ("float", "dy, x, row, none", "but autograd of the reference gives"),
        ("f32 | f16", "dy, x, row, by", "'dy' has dtype torch.bfloat16"),
    ],
)
def test_check_finds_a_backward_that_is_right_only_in_itself(tmp_path, capsys, types, arguments, fault):
    (spec := tmp_path / "pick.kspec").write_text(SPEC % (types, arguments))
    if fault is None:
        check.run([spec], ["pick"])
    else:
        with pytest.raises(typer.Exit):
            check.run([spec], ["pick"])
    assert (fault or "and the gradients of x") in capsys.readouterr().out


def test_the_reference_differentiates_attention_as_pytorch_does():
    kernel = stock().program.kernel("attention")
    inputs = reference.make_inputs(kernel, reference.small_cases(kernel)[0])
    tensors = {name: inputs.pop(name) for name in ("q", "k", "v")}
    upstream = torch.randn(*tensors["q"].shape[:3], tensors["v"].shape[3])
    got = differentiate(kernel, inputs | tensors, {"o": upstream}, tensors)
    widened = {name: tensor.float() for name, tensor in tensors.items()}
    wanted = gradients(lambda **leaves: MODELS["attention"](**inputs, **leaves)["o"], upstream, **widened)
    torch.testing.assert_close({f"d{name}": each.float() for name, each in got.items()}, wanted)

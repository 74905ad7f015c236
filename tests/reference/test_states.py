"""The reference's states, against loops in plain PyTorch."""

import pytest
import torch

from kdsl.diagnostics import SpecError
from kdsl.reference import evaluate, expect
from tests.reference.support import kernel_of, run

DELTA = kernel_of(
    "<T: float>(q: T[L, H, D], k: T[L, H, D], v: T[L, H, E], a: f32[L, H]) -> (o: f32[L, H, E])",
    "let old = a[t, h] * s[t - 1, h, d, e]",
    "state s[t, h, d, e] = old + k[t, h, d] * (v[t, h, e] - sum(d: k[t, h, d] * old))",
    "o[t, h, e] = sum(d: q[t, h, d] * s[t, h, d, e])",
)


def test_forwards_backwards_and_integers():
    signature = "(x: f32[L]) -> (y: f32[L])"
    assert run(signature, "state s[t] = 2 * s[t - 1] + x[t] from 1", "y[t] = s[t]", x=[1.0, 2, 3]) == [3, 8, 19]
    assert run(signature, "state s[t] = s[t + 1] + x[t]", "y[t] = s[t + 1]", x=[1.0, 2, 3]) == [5, 3, 0]
    fibonacci = "for t < L:", "    state a[t] = b[t - 1]", "    state b[t] = a[t - 1] + b[t - 1] from 1", "y = a[L - 1]"
    assert run("(x: f32[L]) -> (y: i64[])", *fibonacci, x=[0.0] * 90) == 2880067194370816120


def test_an_empty_sequence_ends_at_its_start():
    lines = (
        "for b < B, t in cu[b]..cu[b + 1]:",
        "    state s[t] = s[t - 1] + x[t] from 10 * b",
        "y[b] = s[cu[b + 1] - 1]",
    )
    signature = "(x: f32[N], cu: i32[B + 1] splits N) -> (y: f32[B])"
    assert run(signature, *lines, x=[1.0, 2, 3], cu=[0, 2, 2, 3]) == [3, 10, 23]


def test_a_step_outside_the_condition_keeps_the_state():
    lines = "for t if x[t] > 0:", "    state s[t] = s[t - 1] + x[t]", "y[t] = s[t]"
    assert run("(x: f32[L]) -> (y: f32[L])", *lines, x=[1.0, -2, 3]) == [1, 1, 4]


def test_a_read_outside_the_range_is_a_fault():
    lines = "(x: f32[L], at: i32[]) -> (y: f32[])", "state s[t] = s[t - 1] + x[t] from 7", "y = s[at]"
    assert run(*lines, x=[1.0, 2], at=[-1]) == 7
    with pytest.raises(SpecError, match="is -2, outside the state's range"):
        run(*lines, x=[1.0, 2], at=[-2])


def delta_rule(q, k, v, a):
    s, rows = q.new_zeros(*k.shape[1:], v.shape[2]), []
    for t in range(len(q)):
        s = a[t, :, None, None] * s
        s = s + k[t, :, :, None] * (v[t] - torch.einsum("hd,hde->he", k[t], s))[:, None]
        rows.append(torch.einsum("hd,hde->he", q[t], s))
    return torch.stack(rows)


def delta_inputs(length, heads, size):
    generator = torch.Generator().manual_seed(0)
    q, k, v = torch.randn(3, length, heads, size, generator=generator)
    return {"q": q, "k": k / k.norm(dim=-1, keepdim=True), "v": v, "a": torch.full((length, heads), 0.99)}


def test_the_tolerance_of_a_long_mixing_rule_stays_tight():
    inputs = delta_inputs(200, 1, 8)
    exact, expected = delta_rule(*(each.double() for each in inputs.values())), expect(DELTA, inputs)
    torch.testing.assert_close(evaluate(DELTA, inputs)["o"], exact.float())
    assert expected.mismatch({"o": delta_rule(*inputs.values())}) is None
    exact[-1] += 1e-3
    assert "o[199, 0, 0]" in expected.mismatch({"o": exact.float()})


def test_a_large_state_is_sampled():
    inputs = delta_inputs(12, 16, 64)
    expected, result = expect(DELTA, inputs, points=256), delta_rule(*inputs.values())
    assert not expected.is_complete
    assert expected.mismatch({"o": result}) is None
    assert expected.mismatch({"o": result * 1.01}) is not None


@pytest.mark.parametrize(("step", "share"), [("v[t, e]", 0.06), ("(v[t, e] - sum(d: k[t, d] * s[t - 1, d, e]))", 0.15)])
def test_the_readouts_of_a_16_bit_state_are_bounded_closely(step, share):
    kernel = kernel_of(
        "(q: bf16[L, D], k: bf16[L, D], v: bf16[L, E]) -> (o: f32[L, E])",
        f"state s[t, d, e] = 0.9 * s[t - 1, d, e] + k[t, d] * {step}",
        "o[t, e] = sum(d: q[t, d] * s[t, d, e])",
    )
    inputs = {name: each[:, 0].bfloat16() for name, each in delta_inputs(20, 1, 32).items() if name != "a"}
    exact, expected = evaluate(kernel, inputs)["o"], expect(kernel, inputs)
    typical = exact.square().mean().sqrt()
    assert expected.mismatch({"o": exact.bfloat16().float()}) is None
    exact[-1] += share * typical
    assert "o[19, " in expected.mismatch({"o": exact})

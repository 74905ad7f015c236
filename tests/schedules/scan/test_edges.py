"""Steep decays, NaN, odd lengths and splits, against loops in f64 that share nothing with the compiler."""

import itertools
import math

import pytest
import torch

from kdsl.runtime import configs
from kdsl.runtime.kernel import Kernel
from kdsl.schedules import plan_kernel
from kdsl.semantics import load_text
from tests.schedules.exercising import watched

MATRIX = """
kernel rule<T: float>(
    q: T[N, D], k: T[N, D], v: T[N, E], a: f32[N, D], beta: f32[N], cu: i32[B + 1] splits N, first: f32[B, D, E]
) -> (o: f32[N, E], last: f32[B, D, E]):
    for b < B, t in cu[b]..cu[b + 1]:
        let old = a[t, %s] * s[b, t - 1, d, e]
        state s[b, t, d, e] = old + k[t, d] * (v[t, e] - beta[t] * sum(d: k[t, d] * old)) from first[b, d, e]
        o[t, e] = sum(d: q[t, d] * s[b, t, d, e])
    last[b, d, e] = s[b, cu[b + 1] - 1, d, e]
"""
SCANS = """
kernel returns(x: f32[B, L], done: bool[B, L]) -> (y: f32[B, L], first: f32[B]):
    state a[b, t] = x[b, t] + (0 if done[b, t] else 0.99 * a[b, t + 1])
    y[b, t] = a[b, t]
    first[b] = a[b, 0]

kernel grown(a: f32[B, L], x: f32[B, L]) -> (y: f32[B, L]):
    state s[b, t] = a[b, t] * s[b, t - 1] + x[b, t]
    y[b, t] = s[b, t]

kernel running(x: f32[L]) -> (y: f32[L]):
    y[t] = logsumexp(j <= t: x[j])

kernel walk(next: i32[P], start: i32[M]) -> (end: i32[M]):
    for t < 3:
        state at[m, t] = next[at[m, t - 1]] from start[m]
    end[m] = at[m, 2]

kernel pick(x: f32[L], at: i32[M]) -> (y: f32[M]):
    state s[t] = s[t - 1] + x[t]
    y[m] = s[at[m]]

kernel padded(x: f32[B, L], lens: i32[B], used: bool[B]) -> (y: f32[B, L]):
    for b, t < lens[b] if used[b]:
        state s[b, t] = s[b, t - 1] + x[b, t]
        y[b, t] = s[b, t]
"""
CU = [0, 37, 37, 101]  # with an empty sequence, and two rows past the end


def run(built, name, inputs, device, variant, **knobs):
    trial = built.trial(name, {key: each.to(device) for key, each in inputs.items()})
    own = configs.variant_of({"variant": variant}, trial.built.variants)
    pinned = {key.replace("tile_", "tile.").replace("split_", "split."): value for key, value in knobs.items()}
    config = configs.with_defaults(own, {"variant": variant, **pinned}, trial.binding.known)
    with watched(device):
        return {key: each.cpu() for key, each in trial.run(config).items()}


def matrix_inputs(dtype, rows=40, columns=12):
    generator = torch.Generator().manual_seed(0)
    q, k, v = torch.randn(3, CU[-1] + 2, max(rows, columns), generator=generator)
    a, beta = torch.rand(len(q), rows, generator=generator) ** 0.05, torch.rand(len(q), generator=generator)
    a[5], a[40:44], a[50:70] = 0, -a[40:44], a[50:70] * math.exp(-9)  # a reset, a change of sign, and e ** -180
    narrow = {"q": q[:, :rows], "k": torch.nn.functional.normalize(k[:, :rows]), "v": v[:, :columns]}
    first = torch.randn(3, rows, columns, generator=generator)
    return {key: each.to(dtype) for key, each in narrow.items()} | {
        "a": a,
        "beta": beta,
        "cu": torch.tensor(CU).int(),
        "first": first,
    }


def matrix_loop(inputs, feature):
    q, k, v, a, beta, _, first = (each.double() for each in inputs.values())
    o, last = torch.zeros_like(v), []
    for s, rows in zip(first, itertools.pairwise(inputs["cu"].tolist()), strict=True):
        for t in range(*rows):
            old = (a[t, :, None] if feature == "d" else a[t, 0]) * s
            s = old + torch.outer(k[t], v[t] - beta[t] * (k[t] @ old))
            o[t] = q[t] @ s
        last.append(s)
    return {"o": o, "last": torch.stack(last)}


@pytest.mark.parametrize("feature", ["0", "d"])
@pytest.mark.parametrize(
    ("variant", "dtype", "error"),
    [("chunked", torch.float32, 2e-6), ("chunked", torch.bfloat16, 6e-3), ("chunked_staged", torch.float16, 8e-4)],
)
def test_chunks_take_steep_zero_and_negative_decays(build, device, feature, variant, dtype, error):
    inputs = matrix_inputs(dtype)
    found = run(build(MATRIX % feature), "rule", inputs, device, variant, tile_t=32)
    for name, wanted in matrix_loop(inputs, feature).items():
        assert (found[name] - wanted).norm() <= error * wanted.norm()
    assert torch.equal(found["last"][1], inputs["first"][1])


@pytest.mark.parametrize("tensor", ["v", "a"])
def test_nan_reaches_only_the_steps_that_see_it(build, device, tensor):
    inputs = matrix_inputs(torch.float32)
    inputs[tensor][20, 0] = inputs[tensor][-1] = math.nan
    found = run(build(MATRIX % "0"), "rule", inputs, device, "chunked", tile_t=32)
    for name, wanted in matrix_loop(inputs, "0").items():
        torch.testing.assert_close(found[name].double(), wanted, rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("split", [1, 4])
def test_a_reset_drops_nan_in_a_split_scan(build, device, split):
    x, done = torch.linspace(-1, 2, 2 * 75).view(2, 75), torch.zeros(2, 75, dtype=torch.bool)
    x[0, 60], done[0, 30] = math.nan, True
    wanted = torch.zeros(2, 76, dtype=torch.float64)
    for t in reversed(range(75)):
        wanted[:, t] = x[:, t] + torch.where(done[:, t], 0, 0.99 * wanted[:, t + 1])
    found = run(build(SCANS), "returns", {"x": x, "done": done}, device, "scan", tile_t=8, split_t=split)
    torch.testing.assert_close(found["y"], wanted[:, :-1].float(), equal_nan=True, rtol=1e-5, atol=1e-4)
    torch.testing.assert_close(found["first"], wanted[:, 0].float())


@pytest.mark.parametrize("split", [1, 4])
def test_decays_may_multiply_to_more_than_f32_holds(build, device, split):
    a, x = torch.full((5, 60), 0.5), torch.ones(5, 60)
    a[:, 1:40], x[:, :40] = 1e15, 0  # from a state of 0
    a[1, 25], a[2, 20] = 0, math.inf  # a decay of 0 among them, and one that is truly infinite
    a[3:, 1:40], x[3:, 0] = 1, 1e-30  # from a tiny state, with decays that stay grown and with some that shrink again
    a[3:, 18:22], a[4, 26:30] = -1e15, 1e-15
    wanted = torch.zeros(5, 61, dtype=torch.float64)
    for t in range(60):
        wanted[:, t + 1] = a[:, t] * wanted[:, t] + x[:, t]
    found = run(build(SCANS), "grown", {"a": a, "x": x}, device, "scan", tile_t=8, split_t=split)
    torch.testing.assert_close(found["y"], wanted[:, 1:].float(), equal_nan=True, rtol=1e-5, atol=0)


def test_a_split_logsumexp_starts_from_minus_infinity(build, device):
    x = torch.cat([torch.full((40,), -math.inf), 1000 * torch.linspace(0, 40, 160).sin() * torch.linspace(0, 1, 160)])
    found = run(build(SCANS), "running", {"x": x}, device, "scan", tile_t=16, split_t=8)
    torch.testing.assert_close(found["y"], x.double().logcumsumexp(0).float())


def test_subscripts_that_come_from_a_state_or_go_into_one_are_checked(build):
    module, ints = build(SCANS).module, lambda *values: torch.tensor(values, dtype=torch.int32)
    assert module.walk(ints(1, 2, 9), ints(0)).tolist() == [9]
    with pytest.raises(ValueError, match=r"a subscript of next\[at\[m, t - 1\]\] is out of range"):
        module.walk(ints(1, 2, 9), ints(1))
    assert module.pick(torch.ones(4), ints(-1, 3)).tolist() == [0, 4]
    with pytest.raises(ValueError, match=r"a subscript of s\[at\[m\]\] is out of range"):
        module.pick(torch.ones(4), ints(4))


def test_a_length_that_is_not_used_may_be_junk(build, device):
    x, lens = torch.ones(2, 3, device=device), torch.tensor([2, 2**31 - 1], dtype=torch.int32, device=device)
    assert build(SCANS).module.padded(x, lens, lens < 3).tolist() == [[1, 2, 0], [0, 0, 0]]


def test_a_packed_batch_may_have_no_sequences(build, device):
    inputs = matrix_inputs(torch.float32) | {"cu": torch.zeros(1).int(), "first": torch.zeros(0, 40, 12)}
    for variant in ("chunked_staged", "loop"):
        assert not run(build(MATRIX % "0"), "rule", inputs, device, variant)["o"].any()


@pytest.mark.parametrize(
    "step",
    [
        "a[t] * (s[t - 1, d, e] - b[t] * k[t, d] * sum(c: k[t, c] * s[t - 1, c, e])) + b[t] * k[t, d] * v[t, e]",
        "s[t - 1, d, e] * a[t] + (v[t, e] - a[t] * sum(d: s[t - 1, d, e] * k[t, d])) * (k[t, d] * b[t])",
        "-(k[t, d] * sum(j: s[t - 1, j, e] * k[t, j]) / b[t] - s[t - 1, d, e]) + (v[t, e] * k[t, d] if t > 0 else 0)",
    ],
)
def test_the_delta_rule_is_found_in_any_spelling(step):
    signature = "kernel rule(q: bf16[L, D], k: bf16[L, D], v: bf16[L, E], a: f32[L], b: f32[L]) -> (o: f32[L, E]):"
    text = f"{signature}\n    state s[t, d, e] = {step}\n    o[t, e] = sum(d: q[t, d] * s[t, d, e])\n"
    matrix = plan_kernel(load_text(text).kernels[0]).variants[0].main.body.matrix
    assert (len(matrix.writes), matrix.element.name, matrix.has_row_decays) == (1, "bf16", False)
    assert matrix.correction is not None


def test_a_gradient_keeps_a_state_for_each_chunk_and_not_each_step(build, device, monkeypatch):
    text = """
    kernel mix(q: f32[L, D], k: f32[L, D], v: f32[L, E], g: f32[L]) -> (o: f32[L, E]):
        state s[t, d, e] = exp(g[t]) * s[t - 1, d, e] + k[t, d] * v[t, e]
        o[t, e] = sum(d: q[t, d] * s[t, d, e])

    grad mix
    """
    chosen, prepare = [], Kernel.prepare
    monkeypatch.setattr(Kernel, "prepare", lambda *args: chosen.append(args[2]["variant"]) or prepare(*args))
    q, k, v = leaves = torch.randn(3, 43, 5, generator=torch.Generator().manual_seed(0)).to(device).requires_grad_()
    g = torch.linspace(-0.3, 0, 43, device=device).requires_grad_()
    decays = (g.cumsum(0)[:, None] - g.cumsum(0)).tril().exp().tril()
    found, wanted = build(text).module.mix(q, k, v, g), (q @ k.T * decays) @ v
    gradients = (torch.autograd.grad(each.square().sum(), (leaves, g), retain_graph=True) for each in (found, wanted))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-2)
    assert chosen[-1] == "checkpointed_chunks"


def test_the_start_can_be_read_where_a_loaded_end_is_before_the_first_step(build, device):
    text = """
    kernel f(x: f32[B, L], first: f32[B], lens: i32[B]) -> (y: f32[B]):
        for b, t in 1..lens[b]:
            state h[b, t] = 0.5 * h[b, t - 1] + x[b, t] from first[b]
        y[b] = h[b, maximum(lens[b], 1) - 1]
    """
    x, first = torch.ones(3, 4, device=device), torch.tensor([8.0, 16, 32], device=device)
    inputs = {"x": x, "first": first, "lens": torch.tensor([3, 0, -5], dtype=torch.int32, device=device)}
    assert build(text).module.f(**inputs).tolist() == [3.5, 16, 32]
    build(text).check("f", inputs)


def test_a_state_that_is_read_at_a_computed_sequence(build, device):
    built = build("""
        kernel f(q: f32[N, D], x: f32[N, D, E], cu: i32[B + 1] splits N) -> (o: f32[N, E]):
            for b < B, t in cu[b]..cu[b + 1]:
                state s[b, t, d, e] = s[b, t - 1, d, e] + x[t, d, e]
                o[t, e] = sum(d: q[t, d] * s[minimum(b, B - 1 + cu[0]), t, d, e])
    """)
    q, x = torch.randn(7, 3, device=device), torch.randn(7, 3, 5, device=device)
    states = torch.cat([each.cumsum(0) for each in x.split([3, 4])])
    found = built.module.f(q, x, torch.tensor([0, 3, 7], dtype=torch.int32, device=device))
    torch.testing.assert_close(found, torch.einsum("td,tde->te", q, states))

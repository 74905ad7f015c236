"""The derived backward of attention variants: the plans that it gets, and its kernels over several tiles."""

import functools

import pytest
import torch

import kdsl
from kdsl import reference
from kdsl.gradients import with_gradients
from kdsl.schedules import plan_kernel
from kdsl.semantics import static
from kdsl.tuning.gradients import gradient_faults
from tests.building import Built, stock
from tests.gradients.chains import derived
from tests.schedules.stream.support import SMALL_TILES, SPLIT, configuration, made_up

TEMPLATE = """
kernel f<T: half>(q: T[B, G * R, L, D], k: T[B, G, L, D], v: T[B, G, L, D]{parameters}) -> (o: T[B, G * R, L, D]):
    let z = sum(d: q[b, h, i, d] * k[b, h // R, j, d]) / sqrt(D)
    o[b, h, i, e] = attend({domain}: {score}, {weight}v[b, h // R, j, e])
grad f
"""
VARIANTS = {
    "window and cap": {"domain": "j if i - w < j <= i", "score": "30 * tanh(z / 30)", "parameters": ", w: i32"},
    "a mask of -inf": {"domain": "j", "score": "z if j <= i else -inf"},
    "documents": {"domain": "j <= i if doc[b, i] == doc[b, j]", "parameters": ", doc: i32[B, L]"},
    "dropout": {"weight": "(uniform(seed, b, h, i, j) >= 0.1) * ", "parameters": ", seed: i64[]"},
    "dropout as a choice": {
        "weight": "0 if uniform(seed, b, h, i, j) < 0.1 else 1.1 * ",
        "parameters": ", seed: i64[]",
    },
    "learned slopes": {"score": "z - slope[h] * (i - j)", "parameters": ", slope: f32[G * R]"},
    "a relative bias": {"score": "z + rel[h, i - j]", "parameters": ", rel: f32[G * R, L]"},
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.sampled(3)
def test_every_matmul_is_on_the_tensor_cores_and_nothing_is_quadratic(variant):
    parts = {"domain": "j <= i", "score": "z", "weight": "", "parameters": ""} | VARIANTS[variant]
    program = derived(TEMPLATE.format(**parts))
    steps = program.kernel("f").derived.steps
    plans = {each.kernel: plan_kernel(program.kernel(each.kernel)) for each in steps}
    assert not any(each.scatters for each in steps) and not any(each.warnings for each in plans.values())
    dq, dk_dv = (next(plan for name, plan in plans.items() if name.endswith(end)) for end in ("_dq", "_dk_dv"))
    assert (dq.schedule, dk_dv.schedule) == ("stream", "stream")
    stream = dk_dv.variants[0].main.body.stream
    assert stream.spans.looped[0].lo is not stream.column.lo, "the first query of a tile of keys follows from the mask"
    assert variant == "documents" or not stream.has_holes
    sizes = {"B": 1, "G": 1, "R": 1, "L": 2**20, "D": 64}
    for output in (each for kernel in program.kernels for each in kernel.outputs):
        assert torch.Size(static.evaluate(each, sizes) for each in output.shape).numel() <= 128 * 2**20


def test_a_learned_slope_in_a_ragged_batch_shares_the_loop_of_dq(build, device):
    built = build("""
        kernel packed<T: half>(q: T[N, H, D], k: T[N, H, D], slope: f32[H], cu: i32[B + 1] splits N) -> (o: T[N, H, D]):
            for b < B, t in cu[b]..cu[b + 1]:
                let s = sum(d: q[t, h, d] * k[j, h, d]) / D - slope[h] * (t - j)
                o[t, h, e] = attend(j in cu[b]..t + 1: s, k[j, h, e])
        grad packed -> (q, slope)
    """)
    assert plan_kernel(built.program.kernel("packed_backward_partial_dq")).variants[0].name == "stream"
    kernel = built.program.kernel("packed")
    assert not list(gradient_faults(kernel, built.module.packed, device, reference.small_cases(kernel, 1)))


@functools.cache
def stock_with_gradients():
    return Built(with_gradients(stock().program, ["attention", "varlen_attention"]), stock().folder)


@pytest.mark.parametrize(
    "name", ["attention_backward_dq", "attention_backward_dk_dv", "varlen_attention_backward_dk_dv"]
)
def test_a_capped_window_over_several_tiles(name, device):
    built = stock_with_gradients()
    inputs = made_up(built.program.kernel(name), device, B=2, G=1, I=21, J=37, N=30, L=41, D=16, E=16)
    trial = built.trial(name, inputs | {"window": 13, "cap": 2.0})
    for settings in (SMALL_TILES, SPLIT):
        assert trial.mismatch(configuration(trial, "stream", settings)) is None


def test_a_sequence_has_the_same_gradients_in_any_batch(device):
    q, k, v = (torch.randn(2, heads, 20, 16, device=device).half() for heads in (2, 1, 1))

    def gradients(count):
        leaves = [each[:count].clone().requires_grad_() for each in (q, k, v)]
        with kdsl.batch_invariant():
            return [each[0] for each in torch.autograd.grad(stock().module.attention(*leaves), leaves, q[:count])]

    assert all(map(torch.equal, gradients(1), gradients(2)))


@pytest.mark.parametrize("name", ["attention_backward_dq", "attention_backward_dk_dv"])
@pytest.mark.sampled(1)
def test_it_compiles_for_hopper(name):
    built = stock_with_gradients()
    assert built.compile(name, made_up(built.program.kernel(name), "cpu") | {"cap": 2.0})

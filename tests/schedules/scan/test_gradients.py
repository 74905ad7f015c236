"""The gradients of matrix states, in chunks: against autograd through loops in f64, and against the reference."""

import math
import re
import textwrap
from pathlib import Path

import pytest
import torch

from kdsl import reference
from kdsl.runtime import configs
from kdsl.schedules import plan_kernel
from tests.building import on
from tests.schedules.exercising import watched
from tests.schedules.scan.test_edges import MATRIX, matrix_inputs, matrix_loop, run

_, *TEXTS = Path(__file__).with_name("gradients.kspec").read_text().split("\nkernel ")
CORPUS = {re.match(r"\w+", each)[0]: f"kernel {each}" for each in TEXTS}
LEAVES = "q", "k", "v", "a", "beta", "first"


def gradients(build, device, feature, inputs, spec=MATRIX, **knobs):
    """Those of the kernel, and those of the loop."""
    leaves = {name: inputs[name].double().requires_grad_() for name in LEAVES}
    outputs = matrix_loop(inputs | leaves, feature)
    generator = torch.Generator().manual_seed(1)
    upstream = {f"d{name}": torch.randn(each.shape, generator=generator) for name, each in outputs.items()}
    if spec is not MATRIX:
        upstream["do"] = upstream["do"].to(inputs["v"].dtype)
    wanted = torch.autograd.grad(
        list(outputs.values()), list(leaves.values()), [each.double() for each in upstream.values()]
    )
    built = build(spec % feature + "\ngrad rule\n")
    found = run(built, "rule_backward", inputs | upstream, device, "checkpointed_chunks", **knobs)
    return {name: (found[f"d{name}"].double(), each) for name, each in zip(LEAVES, wanted, strict=True)}


@pytest.mark.parametrize(("feature", "dtype", "error"), [("0", torch.float32, 4e-6), ("d", torch.bfloat16, 8e-3)])
def test_chunks_take_steep_zero_and_negative_decays(build, device, feature, dtype, error):
    for name, (found, wanted) in gradients(build, device, feature, matrix_inputs(dtype), tile_t=32).items():
        assert (found - wanted).norm() <= error * wanted.norm(), name


def test_nan_reaches_only_the_gradients_that_see_it(build, device):
    inputs = matrix_inputs(torch.float32)
    inputs["cu"][1:] = torch.tensor([6, 6, 12])
    inputs["v"][3, 0] = inputs["v"][-1] = math.nan
    found = gradients(build, device, "0", inputs, tile_t=16)
    assert found["q"][1][3].isnan().all() and not found["q"][1][:3].isnan().any()
    for name in ("q", "k", "v", "beta", "first"):
        torch.testing.assert_close(*found[name], rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("name", CORPUS)
@pytest.mark.sampled(7)
def test_a_paper_s_recurrence_is_right_in_chunks(build, device, name):
    built = build(CORPUS[name])
    kernel = built.program.kernels[-1]
    for case in reference.small_cases(kernel, 3):
        trial = built.trial(kernel.name, on(device, reference.make_inputs(kernel, case)))
        variant = trial.built.variants[0]
        assert variant.name == "checkpointed_chunks"
        with watched(device):
            config = configs.with_defaults(variant, {"variant": variant.name, "tile.t": 16}, trial.binding.known)
            assert trial.mismatch(config) is None


RAGGED = {
    "crf": """
        kernel crf(emit: f32[B, L, S], trans: f32[S, S], lens: i32[B] in 1..L + 1) -> (logz: f32[B]):
            for b, t in 1..lens[b]:
                state a[b, t, j] = logsumexp(i: a[b, t - 1, i] + trans[i, j]) + emit[b, t, j] from emit[b, 0, j]
            logz[b] = logsumexp(j: a[b, lens[b] - 1, j])
    """,
    "learned_decay": """
        kernel learned_decay(x: f32[N, D], rate: f32[D] in 0..1, cu: i32[B + 1] splits N) -> (y: f32[N, D]):
            for b < B, t in cu[b]..cu[b + 1]:
                state h[b, t, d] = rate[d] * h[b, t - 1, d] + x[t, d]
                y[t, d] = h[b, t, d]
    """,
    "rays": """
        kernel rays(sigma: f32[N] in 0..1, cu: i32[B + 1] splits N) -> (seen: f32[B]):
            for b < B:
                seen[b] = sum(t in cu[b]..cu[b + 1]: exp(-sum(u in cu[b]..t: sigma[u])) * sigma[t])
    """,
}


@pytest.mark.parametrize("name", RAGGED)
def test_a_sum_over_a_ragged_time_has_a_gradient_by_sweeps(build, device, name):
    built = build(f"{textwrap.dedent(RAGGED[name])}\ngrad {name}\n")
    kernel = built.program.kernel(f"{name}_backward")
    variant = plan_kernel(kernel).variants[0]
    assert variant.schedule == "scan"
    if name != "crf":  # nothing is left for a loop nest to add up along the time
        sums = (node for each in variant.launches if each.body is None for node in each.fusion.reducers)
        assert all(index.has_static_range for each in sums if each.body.axes for index in each.indices)
    trial = built.trial(kernel.name, on(device, reference.make_inputs(kernel, reference.small_cases(kernel, 2)[1])))
    with watched(device):
        config = configs.with_defaults(trial.built.variants[0], {"variant": variant.name}, trial.binding.known)
        assert trial.mismatch(config) is None

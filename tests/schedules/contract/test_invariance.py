"""Batch-invariant mode, for every schedule."""

from dataclasses import replace

import pytest
import torch

import kdsl
from kdsl import reference
from kdsl.runtime.controls import batch_invariant
from kdsl.runtime.kernel import kernel_of
from kdsl.tuning.offline import case_binding
from tests.building import stock
from tests.schedules.contract.support import HOPPER, TEXT, made_up

# Each kernel's batch size, its other sizes, and the arguments that have a row for each of the batch.
BATCHED = {
    "linear": ("M", {"N": 1024, "K": 4096}, ("x",)),
    "gated_linear": ("M", {"N": 512, "K": 2048}, ("x",)),
    "int4_linear": ("M", {"N": 512, "K": 2048, "Z": 128}, ("x",)),
    "block_scaled_linear": ("M", {"N": 256, "K": 2048}, ("x", "x_scale")),
    "rms_norm": ("M", {"N": 5120}, ("x",)),
    "softmax": ("M", {"N": 50257}, ("x",)),
    "attention": ("B", {"G": 1, "R": 2, "I": 1, "J": 2000, "D": 64, "E": 64}, ("q", "k", "v")),
}


def batches(name, device):
    """A batch of 300, and its first few rows alone."""
    kernel, (batch, sizes, rows) = stock().program.kernel(name), BATCHED[name]
    case = reference.small_cases(kernel, 1)[0]
    values = {**case.values, **sizes, batch: 300 if name not in ("softmax", "attention") or device != "cpu" else 70}
    values |= {each.name: "bf16" for each in kernel.type_variables}
    inputs = reference.make_inputs(kernel, replace(case, values=values), device)
    return [inputs | {each: inputs[each][:count] for each in rows} for count in (values[batch], 1, 17, 64)]


@pytest.mark.parametrize("name", BATCHED)
def test_every_batch_gets_one_configuration(name):
    trials = [stock().trial(name, inputs) for inputs in batches(name, "cpu")]
    with batch_invariant():
        first, *others = (trial.built.choose(replace(trial.binding, gpu=HOPPER)) for trial in trials)
    assert others == [first] * 3
    assert all(value == 1 for knob, value in first.config.items() if knob.startswith("split."))


@pytest.mark.gpu
@pytest.mark.parametrize("name", BATCHED)
def test_a_row_has_the_same_bits_in_any_batch(name):
    with batch_invariant():
        whole, *parts = (getattr(stock().module, name)(**inputs) for inputs in batches(name, "cuda"))
    assert all(torch.equal(part, whole[: len(part)]) for part in parts)


BATCH_LAST = """
kernel product(x: bf16[K, M], w: bf16[N, K]) -> (y: bf16[N, M]):
    y[n, m] = sum(k: x[k, m] * w[n, k])
kernel norm(x: bf16[K, M], w: bf16[N, K]) -> (y: bf16[K, M]):
    y[k, m] = x[k, m] * rsqrt(mean(k: x[k, m] ** 2))
kernel mix(x: bf16[K, M], w: bf16[N, K]) -> (y: bf16[K, M]):
    y[e, m] = attend(n: sum(k: x[k, m] * w[n, k]), w[n, e])
"""


@pytest.mark.parametrize("name", ["product", "norm", "mix"])
def test_the_batch_may_be_a_last_dimension(build, name):
    x, w = torch.ones(128, 5000, dtype=torch.bfloat16), torch.ones(2048, 128, dtype=torch.bfloat16)
    trials = [build(BATCH_LAST).trial(name, {"x": x[:, :count], "w": w}) for count in (8, 64, 5000)]

    def choices():
        return [trial.built.choose(replace(trial.binding, gpu=HOPPER)).config for trial in trials]

    assert choices()[0] != choices()[2]
    with batch_invariant():
        assert choices() == [choices()[0]] * 3


DIVIDED = """
kernel groups(x: f32[M, N]) -> (y: f32[M, N / 24]):
    y[m, g] = max(c < 24: x[m, g * 24 + c])
kernel groups_by_option(x: f32[M, N], const G = 6) -> (y: f32[M, N / G]):
    y[m, g] = sum(c < G: x[m, g * G + c])
kernel row_triples(x: f32[M, N]) -> (y: f32[M / 3, N]):
    y[m, n] = x[3 * m, n] + x[3 * m + 2, n]
kernel strided(x: f32[M, N]) -> (y: f32[M, (N - 2) / 5]):
    y[m, n] = x[m, 5 * n] + x[m, 5 * n + 6]
kernel by_difference(x: f32[M, N], w: f32[H]) -> (y: f32[M, N // (M - H)]):
    y[m, n] = x[m, 0] + n
"""


@pytest.mark.parametrize("name", ["groups", "groups_by_option", "row_triples", "strided"])
def test_a_shape_may_divide_a_size_that_the_usual_one_is_no_multiple_of(build, name):
    kernel, x = getattr(build(DIVIDED).module, name), torch.randn(3000, 72)
    expected = kernel(x[:6])
    with batch_invariant():
        assert kdsl.which(kernel, x).config == kdsl.which(kernel, x[:6]).config
        torch.testing.assert_close(kernel(x[:6]), expected)


def test_a_division_by_zero_at_the_usual_sizes_is_named(build):
    with batch_invariant(), pytest.raises(ValueError, match=r"cannot be batch-invariant: it divides by zero.*H = 4096"):
        build(DIVIDED).module.by_difference(torch.ones(5, 8), torch.ones(3))


@pytest.mark.parametrize("name", ["rope", "kv_write", "group_quant", "paged_attention", "latent_decode"])
def test_kernels_with_other_widths_offer_it(name):
    kernel, built = stock().program.kernel(name), kernel_of(getattr(stock().module, name))
    with batch_invariant():
        assert built.choose(case_binding(kernel, built, kernel.cases[0], HOPPER)).source == "invariant"


def test_the_mode_ends_with_its_block():
    linear, x = stock().module.linear, torch.ones(3, 5)
    with batch_invariant():
        assert kdsl.which(linear, x, x).source == "invariant"
        assert linear(x, x).unique().tolist() == [5]
    assert kdsl.which(linear, x, x).source == "default"


@pytest.mark.parametrize(("name", "reason"), [("expert_combine", "atomically"), ("logit_loss", "beside its main GEMM")])
def test_a_spec_that_cannot_offer_it_says_so(build, name, reason):
    built = build(TEXT)
    with batch_invariant(), pytest.raises(ValueError, match=f"{name} cannot be batch-invariant: .*{reason}"):
        getattr(built.module, name)(**made_up(built, name, "cpu"))

"""Scratch that would outgrow the arguments is held for one slab of an index at a time."""

from dataclasses import replace

import pytest

from kdsl import reference
from kdsl.runtime import configs
from kdsl.runtime.formula import evaluate
from kdsl.runtime.internals.compiler import compile_request
from kdsl.runtime.internals.gpu import typical
from kdsl.runtime.kernel import kernel_of
from kdsl.runtime.targets import TARGETS
from kdsl.tuning.checking import fault_of
from kdsl.tuning.offline import case_binding
from tests.building import on
from tests.schedules.exercising import scattered, watched
from tests.targets import nvidia_target

LOSS = """
    kernel f<T: half>(
        g: f32[N], x: T[N, K], w: T[V, K], label: i64[N] in 0..V, lse: f32[N], const with_dx = true
    ) -> (dx: T[N, K] if with_dx, dw: T[V, K], twice: f32[N]):
        let dz = T(g[n] * (exp(sum(k: x[n, k] * w[v, k]) / 8 - lse[n]) - (v == label[n])))
        dx[n, c] = sum(v: dz * w[v, c]) / 8
        dw[v, c] = sum(n: dz * x[n, c]) / 8
        twice[n] = 2 * g[n]
"""
MLP = """
    kernel f<T: half>(x: T[M, K], up: T[F, K], down: T[N, F]) -> (y: T[M, N]):
        y[m, n] = sum(h: T(maximum(sum(k: x[m, k] * up[h, k]), 0)) * down[n, h])
"""
WIDE_VALUES = """
    kernel f<T: half>(q: T[B, L, D], k: T[B, S, D], v: T[B, S, E]) -> (o: T[B, L, E]):
        o[b, i, e] = attend(j: sum(d: q[b, i, d] * k[b, j, d]), v[b, j, e])
"""


def case_of(built, **values):
    small = reference.small_cases(built.program.kernel("f"), 1)[0]
    return replace(small, values={**small.values, "T": "bf16", **values})


def default_launches(built, **values):
    """Of an untuned call on an H100: its variant, its launches, and its bytes of scratch."""
    kernel = kernel_of(built.module.f)
    binding = case_binding(built.program.kernel("f"), kernel, case_of(built, **values), typical(TARGETS["sm90"]))
    config = configs.default_config(kernel.variants, binding.known)
    program = kernel.launches(binding, config)
    scratch = (each for name, each in program.layouts.items() if name not in binding.layouts)
    return config["variant"], program.steps, sum(each.span * each.dtype.itemsize for each in scratch)


def test_the_gradient_of_a_loss_never_holds_the_logits(build):
    variant, _, scratch = default_launches(build(LOSS), N=8192, V=128256, K=4096, with_dx=True)
    assert variant.startswith("slabs_v")
    assert scratch <= 2**28 + 8192 * 4096 * 4  # one slab, and the totals of dx


def test_small_scratch_is_held_whole(build):
    assert not default_launches(build(LOSS), N=1024, V=32000, K=4096)[0].startswith("slabs")


def test_rows_that_need_no_totals_are_the_slabs(build):
    variants = [each.name for each in kernel_of(build(MLP).module.f).variants if each.name.startswith("slabs")]
    assert variants and all(name.startswith("slabs_m") for name in variants)


def test_long_attention_with_wide_values_keeps_the_tensor_cores(build):
    variant, _, scratch = default_launches(build(WIDE_VALUES), B=1, L=65536, S=65536, D=64, E=1536)
    assert variant.startswith("slabs_i") and scratch < 2**30


@pytest.mark.parametrize(
    ("text", "index", "values"),
    [
        (LOSS, "v", {"N": 21, "V": 49, "K": 24, "with_dx": True}),
        (LOSS, "v", {"N": 3, "V": 33, "K": 7, "with_dx": False}),
        (LOSS, "n", {"N": 37, "V": 19, "K": 16, "with_dx": True}),
        (MLP, "m", {"M": 50, "F": 21, "K": 9, "N": 5}),
    ],
)
def test_each_slab_adds_its_share(build, device, text, index, values):
    built = build(text)
    kernel, case = built.program.kernel("f"), case_of(built, **values)
    inputs = scattered(on(device, reference.make_inputs(kernel, case)))
    trial = built.trial("f", inputs)
    variant = next(each for each in trial.built.variants if each.name.startswith(f"slabs_{index}"))
    known = trial.binding.known
    config = configs.variant_default(variant, known)
    assert evaluate(variant.slabs, configs.with_knobs(variant, config, known)) >= 3
    split = {name: 2 for name in config if name.startswith("split.")}
    with watched(device):
        assert fault_of(trial, config) is None
        assert fault_of(trial, configs.nearest_legal(variant, {**config, **split}, known)) is None


def test_slabs_compile(build):
    """The last is so short that its sums are split, and it alone needs scratch for that."""
    _, steps, _ = default_launches(build(LOSS), N=8192, V=50257, K=768, with_dx=True)
    binaries = {step.request.key(nvidia_target(90)): step.request for step in steps}
    assert len(binaries) < len(steps)  # whole slabs share theirs
    assert sum("wgmma" in compile_request(each, nvidia_target(90)).asm["ptx"] for each in binaries.values()) >= 3

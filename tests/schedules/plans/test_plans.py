"""Earlier stages leave values in scratch, and the estimate picks among the plans."""

import functools
import re
from dataclasses import replace

import pytest
import torch

import kdsl
from kdsl import reference
from kdsl.gradients import with_gradients
from kdsl.package.estimates import estimate_workloads
from kdsl.runtime import configs
from kdsl.runtime.kernel import kernel_of
from kdsl.schedules import plan_kernel
from kdsl.semantics import load_text
from kdsl.semantics.printing import show
from kdsl.tuning.checking import fault_of
from tests.building import H100, ROOT, on
from tests.ir.functions import verifying
from tests.schedules.contract.support import HOPPER
from tests.schedules.exercising import scattered, watched

TEXT = (ROOT / "tests/schedules/plans/plans.kspec").read_text(encoding="utf-8")
HEADER, *KERNELS = re.split(r"^(?=kernel )", TEXT, flags=re.MULTILINE)
SPECS = {re.match(r"kernel (\w+)", each)[1]: HEADER + each for each in KERNELS}
LARGE = {"M": 4096, "N": 4096, "K": 4096, "F": 8192, "L": 1024, "I": 1024, "J": 1024, "C": 128, "O": 256}
LARGE |= {"B": 8, "G": 16, "H": 16, "D": 128, "E": 128, "R": 16, "Z": 1024}
GEMM = (
    "kernel gemm<T: half | fp8>(x: T[*M, K], w: T[N, K]) -> (y: f32[*M, N]):\n    y[m, n] = sum(k: x[m, k] * w[n, k])\n"
)


@functools.cache
def plan_of(name, text=None):
    return plan_kernel(load_text(text or SPECS[name]).kernel(name))


def default_for(plan, orders=(), **values):
    """The configuration of an untuned call on an H100."""
    small = reference.small_cases(plan.kernel, 1)[0]
    sizes = {size: LARGE[size] for size in plan.kernel.sizes}
    case = replace(small, values={**small.values, **sizes, **values}, orders=dict(orders))
    return next(estimate_workloads(plan, (case,), H100)).config


def left_in_scratch(plan, prefix):
    variant = next(each for each in plan.variants if each.name.startswith(prefix))
    tensors = (each.tensor for each in variant.scratch if each.tensor.strides and not each.otherwise)
    return sorted(f"{each.element.name}[{', '.join(map(show, each.shape))}]" for each in tensors)


def staged_configurations(trial):
    """Each staged variant's default, and its first with each choice for an earlier stage."""
    known = trial.binding.known | {"gpu.tile": 32768}
    staged = [each for each in trial.built.variants if each.name.startswith("staged") and configs.applies(each, known)]
    choices = ({k.name: value} for k in staged[0].knobs if k.name.startswith("variant_") for value in k.values)
    found = [configs.variant_default(each, known) for each in staged]
    found += [configs.with_defaults(staged[0], each, known) for each in choices]
    found = [each for each in found if configs.is_legal(configs.variant_of(each, staged), each, known)]
    return list({str(each): each for each in found}.values())


@pytest.mark.parametrize("name", SPECS)
@pytest.mark.sampled(5)
def test_every_plan_agrees_with_the_reference(build, device, name):
    with verifying():
        built = build(SPECS[name])
    kernel = built.program.kernel(name)
    case = replace(reference.small_cases(kernel, 1)[0], given=frozenset(kernel.optional_names))
    trial = built.trial(name, on(device, reference.make_inputs(kernel, case)))
    with watched(device):
        faults = [(config, fault_of(trial, config)) for config in staged_configurations(trial)]
    assert faults
    assert [each for each in faults if each[1] is not None] == []


@pytest.mark.parametrize(
    ("name", "plan", "scratch"),
    [
        ("normed", "staged_product", ["f16[M, K]"]),
        ("quantised_on_the_fly", "staged_product", ["f32[M]", "i8[M, K]"]),
        ("gated_mlp", "staged_matmuls", ["f16[M, F]"]),
        ("ragged_lora", "staged_matmuls", ["f16[M, R]"]),
        ("rotated_attention", "staged_operands", ["f16[N, 2 * G, D]", "f16[N, G, D]"]),
        ("projected_queries", "staged_operands", ["f16[H, J, D]", "f16[H, J, E]", "f16[I, H, D]"]),
        ("batch_last", "staged_operands", ["f16[C, I, K]", "f16[C, J, K]", "f32[C, I, J]"]),
        ("channels_first", "staged_operands", ["f16[B, L, C]", "f16[O, 3, C]"]),
        ("patches", "staged_operands", ["f16[D, C, 3, 3]", "f16[G * G, C, 3, 3]"]),
        ("decays", "staged", ["f32[L, D]"]),
        ("shifted_projection", "staged", ["f32[L, N]"]),
        ("heads_last_bias", "staged_operands", ["f16[I, H, J]"]),
        ("clipped_distances", "staged_matmuls", ["f32[I, 7]"]),
        ("three_factors", "staged_matmuls", ["f32[M, R]"]),
        ("batch_norm_after", "staged_matmuls", ["f32[M, N]"]),
        ("group_norm_before", "staged_product", ["f16[L, 2 * G]", "f32[cdiv(2 * G, 2)]"]),
        ("pooled", "staged_matmuls", ["f16[2 * P, N]"]),
        ("neighbours", "staged_matmuls", ["f16[M, N]"]),
        ("kept_rows", "staged_operands", ["f16[M, K]", "f16[M, N]"]),
        ("ignored_rows", "staged_matmuls", ["f16[M, K]", "f16[M, N]"]),
        ("squared_gram", "staged_matmuls", ["f16[M, M]"]),
    ],
)
@pytest.mark.sampled(2)
def test_each_value_is_stored_once_in_a_layout_that_suits_its_reader(name, plan, scratch):
    assert left_in_scratch(plan_of(name), plan) == scratch
    assert plan_of(name).warnings == ()


@pytest.mark.parametrize(
    "name", ["normed", "ragged_lora", "rotated_attention", "batch_last", "channels_first", "three_factors"]
)
def test_a_large_call_takes_a_staged_plan(name):
    assert default_for(plan_of(name))["variant"].startswith("staged")


@pytest.mark.parametrize("name", ["mean_of_kept_losses", "beams"])
def test_a_row_s_logsumexp_gets_a_stage_before_a_reducer_over_the_rows(name):
    assert default_for(plan_of(name), N=32768)["variant"].startswith("staged")


def test_a_running_sum_that_is_read_twice_is_scanned_once():
    assert default_for(plan_of("decays"))["variant"] == "scan"


def test_weights_are_unpacked_as_they_are_loaded_for_a_few_rows():
    text = """kernel packed(x: f16[M, K], w: u8[N, K / 2], scale: f16[N]) -> (y: f16[M, N]):
    y[m, n] = sum(k: x[m, k] * f16((w[n, k // 2] >> 4 * (k % 2) & 15) * scale[n]))
"""
    assert left_in_scratch(plan := plan_of("packed", text), "staged_operands") == ["f16[N, K]"]
    assert default_for(plan, M=8)["variant"] in ("product", "hopper")  # and neither is a staged plan


def test_weights_are_unpacked_once_for_many_rows():
    assert default_for(plan_of("packed_columns"))["variant"].startswith("staged_operands")


def test_scores_are_stored_only_while_they_are_about_as_large_as_the_arguments(build):
    variants = kernel_of(build(SPECS["gated_mlp"]).module.gated_mlp).variants
    variant = next(each for each in variants if "matmuls" in each.name)
    assert configs.applies(variant, {"M": 10**6, "K": 1024, "N": 1024, "F": 4096})
    assert not configs.applies(variant, {"M": 10**5, "K": 64, "N": 64, "F": 10**5})


def test_masked_scores_are_never_stored():
    text = """kernel causal(q: f16[H, I, D], k: f16[H, I, D], v: f16[H, I, E]) -> (o: f16[H, I, E]):
    o[h, i, e] = sum(j <= i: f16(sigmoid(sum(d: q[h, i, d] * k[h, j, d]))) * v[h, j, e])
"""
    assert not any(each.name.startswith("staged") for each in plan_of("causal", text).variants)


def test_variants_share_the_code_of_a_stage(build):
    variants = kernel_of(build(SPECS["rotated_attention"]).module.rotated_attention).variants
    portable, hopper = ({e.function for e in each.launches} for each in variants if each.name.startswith("staged"))
    assert any("query" in each.__name__ for each in portable & hopper)
    assert not any("query" in each.__name__ for each in portable ^ hopper)


def test_an_empty_inner_sum_is_not_multiplied_by_nan(build):
    c = torch.full((2, 3), torch.nan, dtype=torch.float16)
    assert (
        build(SPECS["three_factors"]).module.three_factors(c.new_ones(4, 0), c.new_ones(0, 2), c).tolist()
        == [[0] * 3] * 4
    )


def test_a_norm_and_a_gemm_are_batch_invariant(build):
    normed = build(SPECS["normed"]).module.normed
    x, g, w = (torch.randn(shape, dtype=torch.float16) for shape in ((70, 1500), (1500,), (32, 1500)))
    with kdsl.batch_invariant():
        assert kdsl.which(normed, x, g, w).config == kdsl.which(normed, x[:1], g, w).config
        assert torch.equal(normed(x, g, w)[:1], normed(x[:1], g, w))


@pytest.mark.parametrize(
    ("values", "orders", "operands"),
    [
        ({"T": "bf16"}, {}, "given"),
        ({"T": "bf16"}, {"w": (1, 0)}, "given"),
        ({"T": "bf16", "K": 4099}, {}, "aligned"),
        ({"T": "bf16", "K": 4099, "M": 1}, {}, "given"),
        ({"T": "bf16", "K": 4099}, {"x": (1, 0), "w": (1, 0)}, "given"),
    ],
)
def test_operands_are_copied_where_that_pays(values, orders, operands):
    assert default_for(plan_of("gemm", GEMM), orders, **values)["operands"] == operands


@pytest.mark.parametrize("dtype", [torch.float16, torch.float8_e5m2])
def test_an_aligned_copy_keeps_every_value(build, device, dtype):
    x, w = torch.randint(1, 4, (2, 3, 21)).float(), torch.randint(1, 4, (5, 21)).float()
    w[2, 20] = torch.inf
    trial = build(GEMM).trial("gemm", scattered(on(device, {"x": x.to(dtype), "w": w.to(dtype)})))
    config = configs.with_defaults(trial.built.variants[0], {"operands": "aligned", "split.k": 1}, trial.binding.known)
    assert len(trial.built.launches(trial.binding, config).steps) == 3
    with watched(device):
        assert torch.equal(trial.run(config)["y"].cpu(), x @ w.T)


def test_tma_knows_that_scratch_of_one_row_has_no_stride(build, device):
    built = build("""
        kernel single(q: f16[I, D], k: f16[J, D], v: f16[J, D]) -> (o: f16[I, D]):
            o[i, e] = attend(j: sum(d: q[i, d] * f16(sin(k[j, d]))), f16(sin(v[j, e])))
    """)
    q, k, v = torch.randn(3, 1, 16, dtype=torch.float16)
    trial = built.trial("single", on(device, {"q": q, "k": k, "v": v}))
    variant = configs.variant_of({"variant": "staged_operands_stream"}, trial.built.variants)
    config = configs.nearest_legal(variant, {"loads": "tma"}, trial.binding.known)
    with watched(device):
        assert trial.mismatch(config or configs.variant_default(variant, trial.binding.known)) is None


def test_an_earlier_stage_may_be_a_hopper_variant(build):
    built = build("""
        kernel projected(q: f16[I, D], k: f16[J, D], v: f16[J, D], w: f16[N, D]) -> (y: f16[I, N]):
            y[i, n] = sum(e: f16(attend(j: sum(d: q[i, d] * k[j, d]), v[j, e])) * w[n, e])
    """)
    trial = built.trial("projected", dict.fromkeys("qkvw", torch.ones(256, 64, dtype=torch.float16)))
    binding = replace(trial.binding, gpu=HOPPER)
    config = configs.with_defaults(trial.built.variants[0], {"variant_1": "hopper", "grid_1": "static"}, binding.known)
    assert "hopper" in trial.built.launches(binding, config).steps[0].launch.function.__name__


def test_values_that_are_too_wide_for_a_stream_take_gemms(build, device):
    built = build("""
        kernel wide(q: f16[I, D], k: f16[J, D], v: f16[J, E]) -> (o: f16[I, E]):
            o[i, e] = attend(j: sum(d: q[i, d] * k[j, d]), v[j, e])
    """)
    q, k, v = (torch.randn(shape, dtype=torch.float16) for shape in ((5, 9), (7, 9), (7, 1032)))
    trial = built.trial("wide", on(device, {"q": q, "k": k, "v": v}))
    variant = configs.variant_of({"variant": "staged_softmax_product"}, trial.built.variants)
    assert trial.mismatch(configs.variant_default(variant, trial.binding.known)) is None


def test_a_stage_whose_default_is_far_too_large_gets_smaller_tiles():
    text = """
kernel gru(x: bf16[B, L, 3, D], w: bf16[3, D, D]) -> (y: bf16[B, L, D]):
    let mixed[g] = sum(k: w[g, d, k] * bf16(h[b, t - 1, k]))
    let reset = sigmoid(x[b, t, 0, d] + mixed[0])
    let keep = sigmoid(x[b, t, 1, d] + mixed[1])
    state h[b, t, d] = (1 - keep) * tanh(x[b, t, 2, d] + reset * mixed[2]) + keep * h[b, t - 1, d]
    y[b, t, d] = h[b, t, d]

grad gru
"""
    plan = plan_kernel(with_gradients(load_text(text)).kernel("gru_backward"))
    assert default_for(plan, B=64, L=512, D=256, want_dx=True, want_dw=True)["variant"] == "stepwise"


@pytest.mark.parametrize(("name", "mask"), [("kept_rows", "keep"), ("ignored_rows", "label")])
def test_nan_in_rows_that_a_mask_leaves_out_reaches_no_sum(build, device, name, mask):
    built = build(SPECS[name])
    kernel = built.program.kernel(name)
    small = reference.small_cases(kernel, 1)[0]
    inputs = reference.make_inputs(kernel, replace(small, values={**small.values, "M": 37, "N": 21, "K": 9}))
    inputs[mask][:] = torch.arange(37) % 3
    for each in {"x", "dy"}.intersection(inputs):
        inputs[each][::3] = torch.nan
    trial = built.trial(name, on(device, inputs))
    assert {fault_of(trial, config) for config in staged_configurations(trial)} == {None}

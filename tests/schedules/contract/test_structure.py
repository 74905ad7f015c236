"""What the compiler makes of products for an H100, which needs no GPU."""

import re
from dataclasses import replace

import pytest

import kdsl
from kdsl.runtime import configs
from kdsl.runtime.internals.compiler import resources
from kdsl.schedules import plan_kernel
from tests.building import stock
from tests.schedules.contract.support import COPIED, HOPPER, SPLIT, TEXT, configuration, made_up, on_hopper

LARGE = {"M": 256, "N": 256, "K": 512, "P": 512, "V": 256, "T": "bf16"}


def compiled(build, name, settings=None, **values):
    built = build(TEXT) if f"kernel {name}" in TEXT else stock()
    return on_hopper(built.trial(name, made_up(built, name, "cpu", **LARGE | values)), settings)


def count(pattern, kernel, stage="ttgir"):
    return len(re.findall(pattern, kernel.asm[stage]))


@pytest.mark.parametrize("name", ["both_transposed", "join_heads", "gated_linear", "block_scaled_linear", "lora"])
def test_aligned_factors_arrive_by_tma(build, name):
    _, kernel = compiled(build, name, S=128, H=8, D=64)
    assert count("async_tma_copy_global_to_local", kernel) >= 2
    assert count("wgmma.mma_async", kernel, "ptx")
    assert resources(kernel).shared_bytes <= HOPPER.shared_bytes


@pytest.mark.parametrize("name", ["gated_linear", "two_weights", "interleaved_gate"])
def test_sums_that_share_a_factor_are_one_dot(build, name):
    _, kernel = compiled(build, name)
    assert count(r"tt\.dot ", kernel, "ttir") == 1


@pytest.mark.parametrize("name", ["int4_linear", "words_along_k", "words_along_n", "words_in_turn", "two_bits"])
def test_each_word_is_loaded_once(build, name):
    _, kernel = compiled(build, name, {"tile.n": 128, "tile.k": 128, "tile.ij": 128}, M=16, W=128, Z=128)
    shapes = re.findall(r"tt\.load .*tensor<(\d+)x(\d+)x!tt\.ptr<i(\d+)>", kernel.asm["ttir"])
    bits = max(int(rows) * int(columns) * int(width) for rows, columns, width in shapes)
    assert bits == 128 * 128 * (2 if name == "two_bits" else 4)


@pytest.mark.parametrize(("fast", "terms"), [(False, 128), (True, 2**30)])
def test_only_the_spec_makes_fp8_sums_imprecise(build, fast, terms):
    _, kernel = compiled(build, "scaled_linear", {"tile.k": 256}, Q="e4m3", fast=fast)
    assert re.findall(r"maxNumImpreciseAcc = (\d+)", kernel.asm["ttir"]) == [str(terms)]


def test_a_gathered_factor_does_not_spill(build):
    _, kernel = compiled(build, "causal_convolution", B=8, C=128, L=3000, O=1280, R=3)
    assert resources(kernel).spilled_bytes == 0


def test_ragged_groups_take_one_launch_and_no_scratch(build):
    program, _ = compiled(build, "expert_linear", {"split": 1})
    assert (len(program.steps), program.cleared) == (1, ())
    assert "partial" not in program.layouts


@pytest.mark.parametrize("name", ["convolution", "expert_combine", "expert_gradient", "logit_loss", "integers"])
def test_other_forms_compile_to_tensor_cores(build, name):
    _, kernel = compiled(build, name, C=32)
    assert count(r"mma\.sync|wgmma", kernel, "ptx")
    assert resources(kernel).shared_bytes <= HOPPER.shared_bytes


@pytest.mark.parametrize(("rows", "variant"), [(4, "stream"), (512, "product")])
def test_a_sum_of_whole_products_is_a_stream_if_it_has_few_rows(build, rows, variant):
    built = build("""
        kernel f(q: f16[H, I, D], k: f16[J, D]) -> (c: f32[H, J]):
            c[h, j] = sum(i: sigmoid(sum(d: q[h, i, d] * k[j, d])))
    """)
    trial = built.trial("f", made_up(built, "f", "cpu", H=4, I=3, J=40))
    large = replace(built.trial("f", made_up(built, "f", "cpu", H=rows, I=64, J=8192, D=128)).binding, gpu=HOPPER)
    assert trial.built.choose(large).config["variant"] == variant
    assert trial.mismatch(configuration(trial, {}, variant)) is None


def test_a_sum_that_weighs_values_stays_a_stream(build):
    built = build("""
        kernel f(q: f16[I, D], k: f16[B, J, D], v: f16[B, J, E]) -> (o: f32[B, I, E]):
            o[b, i, e] = sum(j: f16(sigmoid(sum(d: q[i, d] * k[b, j, d]))) * v[b, j, e])
    """)
    assert plan_kernel(built.program.kernel("f")).schedule == "stream"


@pytest.mark.parametrize(
    ("parameters", "value", "schedule"),
    [
        ("x: f16[B, 4, N], w: f32[B, 4, 4]", "sum(k: w[b, m, k] * x[b, k, n])", "map"),
        ("x: f16[B, N, 3], w: f32[4, 3]", "sum(k: w[m, k] * x[b, n, k])", "map"),
        ("x: f16[B, 32, N], w: f16[4, 32]", "sum(k: w[m, k] * x[b, k, n])", "contract"),
        ("x: f16[N, 9], w: f16[B, 4, 9]", "sum(k: w[b, m, k] * x[n, k])", "contract"),
    ],
)
def test_a_matrix_of_a_few_numbers_stays_off_the_tensor_cores(build, device, parameters, value, schedule):
    built = build(f"kernel f({parameters}) -> (y: f32[B, 4, N]):\n    y[b, m, n] = {value}\n")
    plan = plan_kernel(built.program.kernel("f"))
    assert (plan.schedule, plan.warnings) == (schedule, ())
    built.check("f", made_up(built, "f", device))


@pytest.mark.parametrize(("size", "variant"), [(4, "looped"), (16, "product")])
def test_so_does_one_whose_size_only_a_call_gives(build, device, size, variant):
    built = build("""
        kernel f(x: f16[B, S, N], w: f32[B, S, S]) -> (y: f32[B, S, N]):
            y[b, m, n] = sum(k: w[b, m, k] * x[b, k, n])
    """)
    inputs = made_up(built, "f", device, B=2, S=size, N=37)
    assert kdsl.which(built.module.f, **inputs).config["variant"] == variant
    assert variant in built.check("f", inputs)


def test_images_with_channels_first_are_a_batch_if_their_rows_do_not_fill_vectors(build, device):
    built = build("""
        kernel f(x: f16[B, C, H, W], w: f16[O, C]) -> (y: f16[B, O, H, W]):
            y[b, o, h, u] = sum(c: x[b, c, h, u] * w[o, c])
    """)
    trial = built.trial("f", made_up(built, "f", device, B=3, C=40, O=24, H=4, W=10))
    assert [trial.mismatch(configuration(trial, each, "batched")) for each in (COPIED, SPLIT)] == [None, None]
    large = built.trial("f", made_up(built, "f", "cpu", B=16, C=128, O=128, H=28, W=28))
    known = replace(large.binding, gpu=HOPPER).known
    assert configs.default_config(large.built.variants, known)["variant"] == "batched"


def test_truth_values_are_stored_by_pointers(build):
    """Triton ends the process if TMA is to move them."""
    built = build(
        "kernel f(x: f16[M, K], w: f16[N, K]) -> (y: bool[M, N]):\n    y[m, n] = sum(k: x[m, k] * w[n, k]) > 0\n"
    )
    _, kernel = on_hopper(built.trial("f", made_up(built, "f", "cpu")), {"loads": "tma", "split": 1})
    assert count(r"cp\.async\.bulk\.tensor\.2d\.global", kernel, "ptx") == 0 < count("st.global", kernel, "ptx")

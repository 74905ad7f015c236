"""A product whose results need a reducer over it is worked out once."""

import re

import pytest
import torch

import kdsl
from kdsl.schedules import plan_kernel
from tests.building import ROOT, on
from tests.schedules.contract.support import COPIED, SPLIT, configuration, made_up, on_hopper
from tests.schedules.exercising import scattered, watched, wide

TEXT = (ROOT / "tests/schedules/contract/statistics.kspec").read_text(encoding="utf-8")
each_kernel = pytest.mark.parametrize("name", re.findall(r"^kernel (\w+)", TEXT, re.MULTILINE))
each_variant = pytest.mark.parametrize("variant", ["whole_rows", "kept"])


@each_kernel
@each_variant
@pytest.mark.sampled(3)
def test_one_launch_multiplies_and_the_result_is_right(build, name, variant, device):
    built = build(TEXT)
    assert plan_kernel(built.program.kernel(name)).warnings == ()
    trial = built.trial(name, made_up(built, name, device, K=64))
    config = configuration(trial, COPIED, variant)
    assert sum("tl.dot(" in s.launch.function.src for s in trial.built.launches(trial.binding, config).steps) == 1
    with watched(device):
        assert trial.mismatch(config) is None


@each_kernel
@pytest.mark.sampled(2)
def test_whole_rows_split_and_swapped_on_awkward_strides(build, name, device):
    trial = build(TEXT).trial(name, scattered(made_up(build(TEXT), name, device, case=1, M=19, P=21, K=96)))
    with wide(), watched(device):
        assert trial.mismatch(configuration(trial, SPLIT, "whole_rows")) is None


@pytest.mark.parametrize(("width", "variants"), [(256, "whole_rows"), (257, "kept|staged_matmuls_.*")])
def test_the_default_works_out_a_long_sum_once(build, width, variants):
    inputs = made_up(build(TEXT), "head_norm", "cpu", D=width, K=512)
    assert re.fullmatch(variants, kdsl.which(build(TEXT).module.head_norm, **inputs).config["variant"])


@pytest.mark.parametrize("name", ["head_norm", "scaled_experts"])
@pytest.mark.sampled(2)
def test_whole_rows_compile_for_hopper_as_one_launch(build, name):
    trial = build(TEXT).trial(name, made_up(build(TEXT), name, "cpu", M=8192, P=8192, N=128, D=128, K=64))
    program, compiled = on_hopper(trial, {}, "whole_rows")
    assert len(program.steps) == 1 and "wgmma" in compiled.asm["ptx"]


def test_a_ragged_launch_beside_the_product_has_its_split(build, device):
    built = build("""
        kernel f(x: f16[P, K], w: f16[E, N, K], starts: i32[E + 1] splits P) -> (y: f32[P, N], owner: i32[P]):
            for e < E, p in starts[e]..starts[e + 1]:
                y[p, n] = sum(k: x[p, k] * w[e, n, k])
                owner[p] = e
    """)
    assert "product" in built.check("f", made_up(built, "f", device, K=32))


def after_a_product(build, lines, outputs=""):
    inputs = "x: f16[M, K], w: f16[N, K], v: f16[N, J], u: f16[M, J], g: f32[J], norm: f32[N]?"
    body = "\n    ".join(["let z = sum(k: x[m, k] * w[n, k])", *lines])
    return build(f"kernel f({inputs}) -> (y: f32[M, N]{outputs}):\n    {body}\n")


@pytest.mark.parametrize(
    ("lines", "outputs", "width"),
    [
        (["t[n, m] = z", "y[m, n] = z - mean(n: z)"], ", t: f32[N, M]", 70),
        (["y[m, n] = z - max(n: z)", "t[m] = logsumexp(n: z)"], ", t: f32[M]", 0),
        (["y[m, n] = z - max(n: z) + max(j: g[j] * z)"], "", 5),
        (["y[m, n] = z - max(n: z) + sum(j: tanh(g[j] * max(n: z)))"], "", 5),
        (["y[m, n] = z + sum(j: f16(u[m, j] * max(n: z)) * v[n, j]) - max(n: z)"], "", 5),
    ],
)
@pytest.mark.sampled(2)
def test_other_uses_of_the_product_and_its_reducer(build, device, lines, outputs, width):
    built = after_a_product(build, lines, outputs)
    built.check("f", made_up(built, "f", device, M=9, N=width, K=16, J=3))


def test_products_with_different_rows_do_not_share_a_tile(build):
    built = build("""
        kernel f(x: f16[M, K], w: f16[N, K], a: f16[B, K]) -> (y: f32[B, M, N]):
            let z = sum(k: x[m, k] * w[n, k])
            let u = sum(k: a[b, k] * w[n, k])
            y[b, m, n] = z * u - max(n: u) - max(n: z)
    """)
    assert "whole_rows" not in built.check("f", made_up(built, "f", "cpu", M=9, N=5, K=16))


@pytest.mark.parametrize("value", ["z - max(m, n: z)", "z - mean(m: z)"])
def test_a_reducer_down_the_rows_has_no_variant_for_rows(build, value):
    plan = plan_kernel(after_a_product(build, [f"y[m, n] = {value}"]).program.kernel("f"))
    assert {"whole_rows", "kept", "product"} & {each.name for each in plan.variants} == {"product"}


def test_a_reducer_that_is_not_used_leaves_the_plain_product(build):
    built = after_a_product(build, ["y[m, n] = (z - max(n: z)) * norm[n] ?? z"])
    inputs = made_up(built, "f", "cpu", K=512) | {"norm": None}
    assert kdsl.which(built.module.f, **inputs).config["variant"] == "product"


def test_variants_with_two_staged_streams_have_names_of_their_own(build):
    built = build("""
        kernel f(x: f16[P, K], w: f16[E, N, K], cu: i32[E + 1] splits P) -> (y: f32[P, N], t: f32[E, N]):
            for e < E, p in cu[e]..cu[e + 1]:
                let z = sum(k: x[p, k] * w[e, n, k])
                y[p, n] = z - max(n: z)
            for e < E:
                t[e, n] = sum(p in cu[e]..cu[e + 1]: sum(k: x[p, k] * w[e, n, k]))
    """)
    names = [each.name for each in plan_kernel(built.program.kernel("f")).variants]
    assert len(set(names)) == len(names) > 4


NESTED = """
kernel nested(x: f16[M, K], w: f16[N, K]) -> (variance: f32[M], entropy: f32[M], far: i32[M], below: f32[M]):
    let z = sum(k: x[m, k] * w[n, k])
    let log_p = z / 64 - logsumexp(n: z / 64)
    variance[m] = mean(n: (z - mean(n: z)) ** 2)
    entropy[m] = -sum(n: exp(log_p) * log_p)
    far[m] = argmax(n: abs(z - mean(n: z) + 1))
    below[m] = attend(n: z, max(n: z))
"""


@pytest.mark.parametrize("depth", [48, 1040])
def test_a_reducer_inside_another_runs_over_the_whole_row(build, depth, device):
    x, w = torch.zeros(3, depth).half(), torch.zeros(256, depth).half()
    x[:, -1], w[:, -1] = 1, torch.arange(256)
    entropy = torch.distributions.Categorical(logits=torch.arange(256.0) / 64).entropy().item()
    for result in build(NESTED).results("nested", on(device, {"x": x, "w": w})):
        assert [each[2].item() for each in result.values()] == pytest.approx([5461.25, entropy, 255, 255], rel=1e-5)


def test_a_reducer_that_a_later_one_needs_is_merged_first(build, device):
    built = build("""
        kernel f(x: f16[M, K], w: f16[K, N]) -> (y: f32[M, N]):
            let z = sum(k: x[m, k] * w[k, n]) if n <= m else -1
            let once = exp(z - max(n in 1..N: z))
            let twice = exp(once - max(n in 1..N: once))
            y[m, n] = twice - attend(n if n <= m: twice, twice)
    """)
    trial = built.trial("f", made_up(built, "f", device, K=16))
    with watched(device):
        assert trial.mismatch(configuration(trial, {}, "kept")) is None

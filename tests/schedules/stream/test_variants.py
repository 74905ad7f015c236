"""Attention that nobody wrote a template for lands on the stream schedule, and is right there."""

import math
import operator
import re

import pytest
import torch
import triton

from kdsl.schedules import plan_kernel
from kdsl.schedules.selection import offer_for
from kdsl.semantics import load_text
from kdsl.transforms.normalise import for_the_kernel
from kdsl.transforms.rewriter import Rewriter
from kdsl.tuning.packages import built_kernel
from tests.building import ROOT, failing, on, stock
from tests.schedules.exercising import scattered, watched, wide
from tests.schedules.stream.support import SPLIT, configuration, made_up, portable_configurations

TEXT = (ROOT / "tests/schedules/stream/variants.kspec").read_text(encoding="utf-8")
NAMES = re.findall(r"^kernel (\w+)", TEXT, re.MULTILINE)
COMPILED = ("sinks_and_window", "padded", "block_sparse", "normalised", "two_passes", "all_in_fp8", "decayed")


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.sampled(7)
def test_variant(build, device, name):
    built = build(TEXT)
    kernel = built.program.kernel(name)
    inputs = made_up(kernel, device)
    trial = built.trial(name, inputs)
    with watched(device):
        assert [trial.mismatch(config) for config in portable_configurations(trial)] == [None] * 3
    if device == "cpu" and name in COMPILED:
        built.compile(name, inputs)


@pytest.mark.parametrize("name", ["paged_attention", "varlen_attention", "document_attention"])
@pytest.mark.sampled(3)
def test_any_strides_and_64_bit_addresses(device, name):
    trial = stock().trial(name, scattered(made_up(stock().program.kernel(name), device, case=1)))
    with wide(), watched(device):
        assert trial.mismatch(configuration(trial, "stream", SPLIT)) is None


@pytest.mark.parametrize(
    ("group", "keys", "values"), [(7, 80, 80), (1, 96, 64), (2, 32, 32), (4, 192, 128), (2, 256, 256), (3, 8, 3)]
)
def test_head_sizes(device, group, keys, values):
    inputs = made_up(stock().program.kernel("attention"), device, B=1, I=21, R=group, D=keys, E=values)
    trial = stock().trial("attention", inputs)
    with watched(device):
        for loads in ("tma", "pointers"):
            assert trial.mismatch(configuration(trial, "stream", {"loads": loads})) is None


@pytest.mark.parametrize(("keys", "values"), [(576, 512), (80, 64), (80, 48)])
def test_a_value_that_is_part_of_its_key(device, keys, values):
    inputs = made_up(stock().program.kernel("latent_decode"), device, D=keys, E=values) | {"scale": 0.05}
    trial = stock().trial("latent_decode", inputs)
    assert [trial.mismatch(config) for config in portable_configurations(trial)] == [None] * 3


def test_packed_words_are_loaded_once_and_their_codes_multiplied_in_16_bits(build):
    built = build(TEXT)
    (binary, *_) = built.compile("nibbles", made_up(built.program.kernel("nibbles"), "cpu", I=4, J=256, D=128, F=64))
    assert not re.search(r"ld\.global\.[bu]8|tf32", binary.asm["ptx"])


def test_dropout_shares_its_philox_calls_after_a_prepass():
    stream = plan_kernel(load_text(TEXT).kernel("dropout_after_padding")).variants[0].main.body.stream
    assert stream.spans.prepass and stream.column_origins


def test_sequences_that_share_no_keys_share_no_tile():
    launch = plan_kernel(load_text(TEXT).kernel("keys_by_offsets")).variants[0].main
    assert next(launch.body.describe()) == "batch: b < B, h_group < G"


def test_a_head_too_wide_for_a_tile_runs_on_the_general_schedule(device):
    trial = stock().trial("attention", made_up(stock().program.kernel("attention"), device, B=1, I=2, J=3, D=1100))
    config = trial.built.choose(trial.binding).config
    assert (config["variant"], trial.mismatch(config)) == ("looped", None)


@pytest.mark.parametrize(
    ("outputs", "lines", "reason"),
    [
        ("o: f32[I, E]", "o[i, e] = attend(j if s > 0: s, v[j, e])", "depends on a reducer"),
        (
            "o: f32[I, E]",
            "o[i, e] = attend(j if j < i: s, v[j, e]) + attend(j: s, v[j, e]) if on else 0",
            "same domain",
        ),
        ("o: i32[I, E]", "o[i, e] = sum(j: (s > 0) * i32(v[j, e]))", "weights are integers"),
    ],
)
def test_a_near_miss_says_why(outputs, lines, reason):
    text = f"""kernel near(q: f16[I, D], k: f16[J, D], v: f16[J, E], on: bool) -> ({outputs}):
    let s = sum(d: q[i, d] * k[j, d])
    {lines}
"""
    (warning,) = plan_kernel(load_text(text).kernel("near")).warnings
    assert reason in str(warning)
    assert lines in str(warning)


def test_a_factor_of_the_value_that_reduces_for_each_row_is_left_to_a_plan():
    kernel = load_text("""kernel near(q: f16[I, D], k: f16[J, D], v: f16[J, E]) -> (o: f32[I, E]):
    o[i, e] = attend(j <= i: sum(d: q[i, d] * k[j, d]), max(c: k[j, c] + q[i, c]) * v[j, e])
""").kernel("near")
    rewriter = Rewriter(kernel)
    assert "depends on the row" in offer_for(for_the_kernel(kernel.equations, rewriter), rewriter).missed.reason
    assert plan_kernel(kernel).variants[0].name == "staged_stream"


def test_nested_reducers_beside_the_scores_get_a_launch_of_their_own():
    text = """kernel nested(q: f16[I, D], k: f16[J, D], v: f16[J, E]) -> (o: f32[I, E]):
    o[i, e] = attend(j: sum(d: q[i, d] * k[j, d]), v[j, e]) * max(f: sum(n: q[f, n])) if i else 0
"""
    plan = plan_kernel(load_text(text).kernel("nested"))
    assert not plan.warnings
    assert any(each.name.startswith("staged_") and each.name.endswith("_stream") for each in plan.variants)


@pytest.mark.parametrize("depth", [24, 1100])
def test_statistics_of_a_product_of_any_length(build, device, depth):
    built = build("""
        kernel linear_cross_entropy(x: bf16[I, D], w: bf16[J, D], label: i64[I] in 0..J) -> (loss: f32[I]):
            loss[i] = logsumexp(j: 0.05 * sum(d: x[i, d] * w[j, d])) - 0.05 * sum(d: x[i, d] * w[label[i], d])
    """)
    inputs = made_up(built.program.kernel("linear_cross_entropy"), device, I=5, D=depth)
    assert built.check("linear_cross_entropy", inputs) == ["stream"] * (depth < 1024) + ["deep", "product"]
    trial = built.trial("linear_cross_entropy", inputs)
    logits = 0.05 * inputs["x"].float() @ inputs["w"].float().T
    expected = torch.nn.functional.cross_entropy(logits, inputs["label"], reduction="none")
    torch.testing.assert_close(trial.run(configuration(trial, "deep", SPLIT))["loss"], expected, atol=1e-3, rtol=0)
    if device == "cpu" and depth > 1024:
        built.compile("linear_cross_entropy", inputs)


@pytest.mark.parametrize("name", ["chunked", "flat_heads", "gated_terms", "divided_inside"])
def test_other_spellings_keep_the_fast_paths(build, name):
    assert "hopper" in [variant.name for variant in built_kernel(build(TEXT).folder, name).variants]


def test_an_update_under_a_mask_has_no_variant_that_would_store_twice(build):
    assert [each.name for each in built_kernel(build(TEXT).folder, "into_a_residual").variants] == ["stream", "looped"]


@pytest.mark.parametrize("name", ["scaled_bytes", "scaled_both_ways", "after_a_cache"])
def test_keys_and_values_reach_the_dots_in_16_bits(build, name):
    built = build(TEXT)
    ptx = "".join(each.asm["ptx"] for each in built.compile(name, made_up(built.program.kernel(name), "cpu")))
    assert set(re.findall(r"mma\S*\.(tf32|bf16|f16)", ptx)) in ({"bf16"}, {"f16"})


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["scaled_cache", "scaled_bytes", "scaled_both_ways", "all_in_fp8"])
def test_values_that_are_loaded_in_pairs(build, name):
    built = build(TEXT)
    trial = built.trial(name, made_up(built.program.kernel(name), "cuda", I=5, J=300, D=32, E=48))
    assert trial.mismatch(configuration(trial, "stream", {})) is None


def test_values_of_8_bits_are_not_read_from_shared_memory_byte_by_byte(build):
    built = build(TEXT)
    inputs = made_up(built.program.kernel("scaled_cache"), "cpu", J=300, D=32, E=64)
    ptx = built.compile("scaled_cache", inputs)[0].asm["ptx"]
    assert "ldmatrix" in ptx
    assert not re.search(r"ld\.shared\S*\.[bu]8", ptx)


def test_a_scale_of_any_size_keeps_every_digit(build, device):
    q, k = torch.ones(1, 16, dtype=torch.bfloat16), torch.ones(1, 16, dtype=torch.int8)
    for scale in (1 + 2.0**-23, 3.4e38, 1e-30 / 3, math.inf):
        inputs = {"q": q, "k": k, "v": -k, "k_scale": torch.ones(1), "v_scale": torch.tensor([scale])}
        o = build(TEXT).module.scaled_bytes(**on(device, inputs))
        torch.testing.assert_close(o.cpu(), torch.full((1, 16), -scale), rtol=2e-7, atol=0)


def test_the_scale_of_an_empty_product_has_no_effect(build, device):
    inputs = made_up(build(TEXT).program.kernel("scaled_cache"), device, D=0)
    o = build(TEXT).module.scaled_cache(**inputs | {"k_scale": inputs["k_scale"] * math.nan})
    torch.testing.assert_close(o, inputs["v"].float().mean(0).expand_as(o))


def test_an_optional_mask_costs_only_the_calls_that_pass_it(build, device):
    built = build("""
        kernel maybe(q: f16[I, D], k: f16[J, D], v: f16[J, E], mask: bool[I, J]?) -> (o: f32[I, E]):
            o[i, e] = attend(j if j <= i and (mask[i, j] ?? true): 0.2 * sum(d: q[i, d] * k[j, d]), v[j, e])
    """)
    cases = (made_up(built.program.kernel("maybe"), device, case) for case in range(2))
    assert [built.check("maybe", inputs) for inputs in cases] == [["stream"], ["stream_masked"]]


def test_a_maximum_is_one_of_the_scores(build):
    built = build("""
        kernel hard(q: f16[I, D], k: f16[J, D], v: f16[J, E]) -> (o: f32[I, E], count: i32[I]):
            let s = 0.2 * sum(d: q[i, d] * k[j, d])
            o[i, e] = attend(j: s, v[j, e])
            count[i] = sum(j: 1 if s == max(j: s) else 0)
    """)
    assert built.module.hard(**made_up(built.program.kernel("hard"), "cpu"))[1].unique().tolist() == [1]


def test_a_default_that_turns_out_too_large_shrinks_until_it_fits(build, monkeypatch):
    built = build(TEXT)
    inputs = made_up(built.program.kernel("two_products"), "cpu", I=64, J=64)
    trial, sizes = built.trial("two_products", inputs), operator.itemgetter("stages", "tile.i", "tile.j")
    too_large = triton.OutOfResources(2, 1, "shared memory")
    tried = failing(monkeypatch, too_large, lambda config: math.prod(sizes(config)) > 2 * 32 * 64)
    assert trial.expected.mismatch({"o": built.module.two_products(**inputs)}) is None
    assert list(map(sizes, tried)) == [(3, 64, 64), (2, 64, 64), (2, 32, 64)]

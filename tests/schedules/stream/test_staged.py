"""A stream is taken out of a larger kernel, which then stays on the tensor cores."""

import re

import pytest
import torch

from kdsl.diagnostics import SpecError
from kdsl.runtime import configs
from kdsl.schedules import plan_kernel
from kdsl.semantics import load_text
from kdsl.semantics.formula import config
from tests.building import H100, ROOT, check_variants
from tests.schedules.exercising import watched
from tests.schedules.stream.support import made_up

TEXT = (ROOT / "tests/schedules/stream/staged.kspec").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", re.findall(r"^kernel (\w+)", TEXT, re.MULTILINE))
@pytest.mark.sampled(3)
def test_staged(build, device, name):
    built = build(TEXT)
    trial = built.trial(name, made_up(built.program.kernel(name), device, H=2, I=19, N=23))
    long = trial.binding.known | H100 | dict.fromkeys({"I", "J", "L", "N"} & trial.binding.known.keys(), 8192)
    assert configs.default_config(trial.built.variants, long)["variant"].startswith("staged")
    with watched(device):
        assert [each for each in check_variants(trial) if each.fault] == []


def test_against_pytorch(build, device):
    built = build(TEXT)
    inputs = made_up(built.program.kernel("two_sources"), device, B=1, H=1) | {"w": 0.5}
    q, k, v, k2, v2 = (inputs[name].float() for name in ("q", "k", "v", "k2", "v2"))
    attention = torch.nn.functional.scaled_dot_product_attention
    expected = attention(q, k, v) + 0.5 * attention(q, k2, v2)
    torch.testing.assert_close(built.module.two_sources(**inputs).float(), expected, atol=4e-3, rtol=2e-3)
    if device == "cpu":
        built.compile("two_sources", inputs)


def test_a_default_that_is_too_large_shrinks_in_every_launch(build):
    built = build(TEXT)
    trial = built.trial("two_sources", made_up(built.program.kernel("two_sources"), "cpu"))
    variant = configs.variant_of(trial.built.choose(trial.binding).config, trial.built.variants)
    large = {"stages": 3, "stages_1": 3, "split.j_1": 2, "split.l": 2, "merge": 64, "merge_1": 64}
    start = configs.with_defaults(variant, large, trial.binding.known)
    *_, least = configs.smaller(variant, start, trial.binding.known)
    assert [least[name] for name in ("stages", "stages_1", "merge", "merge_1")] == [1, 1, 8, 8]


def test_a_stream_that_only_some_rows_want_stays_where_it_is():
    """Worked out for every row, it could read what the spec does not."""
    text = """kernel some(q: f16[I, D], k: f16[J, D], v: f16[J, E], n: i32) -> (o: f32[I, E]):
    let s = sum(d: q[i, d] * k[j, d])
    o[i, e] = attend(j <= i: s, v[j, e]) + attend(j < 3: s, v[j, e]) if i < n else 0
"""
    assert not any(each.name.startswith("staged") for each in plan_kernel(load_text(text).kernel("some")).variants)


PARAMETERS = "q: f32[I, D], k: f32[I, D], v: f32[I, E], w: f32[N, E]"
SCORE = "sum(d: q[i, d] * k[j, d])"
CAUSAL = f"attend(j if j <= i: {SCORE}, v[j, e])"
AWKWARD = {
    "total": f"""({PARAMETERS}, ids: i32[I] in 0..I) -> (y: f16[I, N]):
    let y_total = {CAUSAL}
    y[ids[i], n] += sum(e: y_total * w[n, e])""",
    "keyword": f"""({PARAMETERS}, lambda_: f32[N]) -> (y: f32[I, N]):
    let lambda = {CAUSAL}
    y[i, n] = sum(e: lambda * w[n, e]) + lambda_[n]""",
    "twice": f"""({PARAMETERS}) -> (y: f32[I, N]):
    let b = sum(p if p < i: sum(d: q[i, d] * q[p, d]) * v[p, e])
    y[i, n] = sum(e: ({CAUSAL} + b) * w[n, e])""",
    "suffix": f"""({PARAMETERS}) -> (y: f32[I, E]):
    y[i, e] = {CAUSAL} + attend(j_1: sum(d: q[i, d] * q[j_1, d]), v[j_1, e])""",
    "mask": f"""({PARAMETERS}, mask: bool[I, I]?) -> (y: f32[I, N]):
    y[i, n] = sum(e: attend(j if j <= i and (mask[i, j] ?? true): {SCORE}, v[j, e]) * w[n, e])""",
}


@pytest.mark.parametrize("name", AWKWARD)
@pytest.mark.sampled(2)
def test_stages_keep_their_names_apart(build, name):
    built = build(f"kernel awkward{AWKWARD[name]}\n")
    kernel = built.program.kernel("awkward")
    inputs = made_up(kernel, "cpu", I=9, N=5, D=8, E=8) | ({"mask": torch.rand(9, 9) < 2} if name == "mask" else {})
    trial = built.trial("awkward", inputs)
    for named in (trial.built.variants, *(each.knobs for each in trial.built.variants)):
        assert len({each.name for each in named}) == len(named)
    config = trial.built.choose(trial.binding).config
    assert (config["variant"][:6], trial.mismatch(config)) == ("staged", None)


def test_a_row_whose_range_is_empty_reads_nothing(build):
    built = build(f"""kernel some({PARAMETERS}, count: i32[I]) -> (y: f32[I]):
    y[i] = max(n < count[i]: sum(e: {CAUSAL} * w[n, e]))
""")
    q, k, v = torch.ones(3, 4, 8)
    v[3] = torch.nan
    count = torch.tensor([2, 2, 2, 0], dtype=torch.int32)
    assert built.module.some(q, k, v, torch.ones(2, 8), count).tolist() == [8, 8, 8, -torch.inf]


def test_a_tune_block_knows_the_knobs_of_an_earlier_stage():
    text = f"kernel staged{AWKWARD['keyword']}\ntune staged:\n    require warps_1 <= 2\n"
    assert (config.warps_1 <= 2) in plan_kernel(load_text(text).kernel("staged")).variants[0].legal
    with pytest.raises(SpecError, match="warps_1 must be a power of two"):
        load_text(text + "    warps_1 in {3}\n")

"""A stream is taken out of a larger kernel, which then stays on the tensor cores."""

import re

import pytest
import torch

from kdsl.schedules import plan_kernel
from kdsl.semantics import load_text
from kdsl.tuning.checking import check_variants
from tests.building import ROOT
from tests.schedules.exercising import watched
from tests.stream.support import made_up

TEXT = (ROOT / "tests/stream/staged.kspec").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", re.findall(r"^kernel (\w+)", TEXT, re.MULTILINE))
def test_staged(build, device, name):
    built = build(TEXT)
    trial = built.trial(name, made_up(built.program.kernel(name), device, H=2, I=19, N=23))
    assert trial.built.choose(trial.binding).config["variant"].startswith("staged")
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


def test_a_stream_that_only_some_rows_want_stays_where_it_is():
    """Worked out for every row, it could read what the spec does not."""
    text = """kernel some(q: f16[I, D], k: f16[J, D], v: f16[J, E], n: i32) -> (o: f32[I, E]):
    let s = sum(d: q[i, d] * k[j, d])
    o[i, e] = attend(j <= i: s, v[j, e]) + attend(j < 3: s, v[j, e]) if i < n else 0
"""
    assert not any(each.name.startswith("staged") for each in plan_kernel(load_text(text).kernel("some")).variants)

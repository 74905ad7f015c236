"""A product whose results need a reducer over it is worked out once."""

import re

import pytest

import kdsl
from kdsl.schedules import plan_kernel
from tests.building import ROOT
from tests.contract.support import COPIED, SPLIT, configuration, made_up, on_hopper
from tests.schedules.exercising import scattered, watched, wide

TEXT = (ROOT / "tests/contract/statistics.kspec").read_text(encoding="utf-8")
each_kernel = pytest.mark.parametrize("name", re.findall(r"^kernel (\w+)", TEXT, re.MULTILINE))
each_variant = pytest.mark.parametrize("variant", ["whole_rows", "kept"])


@each_kernel
@each_variant
def test_one_launch_multiplies_and_the_result_is_right(build, name, variant, device):
    built = build(TEXT)
    assert plan_kernel(built.program.kernel(name)).warnings == ()
    trial = built.trial(name, made_up(built, name, device, K=64))
    config = configuration(trial, COPIED, variant)
    assert sum("kp.multiply" in s.launch.function.src for s in trial.built.launches(trial.binding, config).steps) == 1
    with watched(device):
        assert trial.mismatch(config) is None


@each_kernel
@pytest.mark.sampled(2)
def test_whole_rows_split_and_swapped_on_awkward_strides(build, name, device):
    trial = build(TEXT).trial(name, scattered(made_up(build(TEXT), name, device, case=1, M=19, P=21, K=96)))
    with wide(), watched(device):
        assert trial.mismatch(configuration(trial, SPLIT, "whole_rows")) is None


@pytest.mark.parametrize(
    ("width", "depth", "variant"), [(256, 512, "whole_rows"), (257, 512, "kept"), (257, 64, "product")]
)
def test_the_default_follows_the_sizes(build, width, depth, variant):
    inputs = made_up(build(TEXT), "head_norm", "cpu", D=width, K=depth)
    assert kdsl.which(build(TEXT).module.head_norm, **inputs).config["variant"] == variant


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

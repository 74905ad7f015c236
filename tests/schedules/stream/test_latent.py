"""The latent variant. It has no interpreter, so without a GPU it is only compiled."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

from kdsl import reference
from kdsl.runtime import configs
from kdsl.runtime.internals.compiler import compile_request, resources
from tests.building import on
from tests.schedules.exercising import wide
from tests.schedules.stream.support import configuration
from tests.schedules.stream.test_hopper import HOPPER, as_on_hopper, on_hopper

TEXT = Path(__file__).with_name("latent.kspec").read_text(encoding="utf-8")


def trial_of(built, name, device, without=(), **values):
    kernel = built.program.kernel(name)
    (case,) = kernel.cases
    inputs = reference.make_inputs(kernel, replace(case, values=case.values | values))
    return built.trial(name, on(device, inputs) | dict.fromkeys(without))


@pytest.mark.parametrize("name", ["paged", "rotary_apart", "speculative", "selected", "concatenated"])
def test_many_heads_get_it_untuned(build, name):
    trial = as_on_hopper(trial_of(build(TEXT), name, "cpu", H=128))
    assert configs.default_config(trial.built.variants, trial.binding.known)["variant"] == "latent"


@pytest.mark.parametrize(("latent", "rotary"), [(24, 8), (24, 0), (0, 8)])
def test_a_key_of_two_tensors_is_two_dots_on_any_gpu(build, device, latent, rotary):
    trial = trial_of(build(TEXT), "concatenated", device, J=20, C=latent, R=rotary)
    assert trial.mismatch(trial.built.choose(trial.binding).config) is None


def test_it_compiles_and_fits(build):
    trial = as_on_hopper(trial_of(build(TEXT), "rotary_apart", "cpu"))
    step, *_ = trial.built.launches(trial.binding, configuration(trial, "latent", {})).steps
    assert resources(compile_request(step.request, HOPPER.target)).shared_bytes <= HOPPER.shared_bytes


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize(
    ("name", "values", "settings"),
    [
        ("paged", {"S": 64}, {"split": 1}),
        ("rotary_apart", {"S": 32, "W": 9, "without": ["window"]}, {"split": 3}),
        ("paged", {"H": 100, "D": 232, "E": 200, "S": 5}, {"split": 12}),
        ("rotary_apart", {}, {"split": 1, "pingpong": "off"}),
        ("speculative", {}, {"split": 2, "stages": 2}),
        ("selected", {}, {}),
        ("concatenated", {}, {}),
    ],
)
def test_it_is_right_every_time(build, name, values, settings):
    trial = trial_of(build(TEXT), name, "cuda", **values)
    with wide(name == "speculative"):
        config = configuration(trial, "latent", settings)
        assert trial.mismatch(config) is None
        first = trial.run(config)["o"]
        assert all(torch.equal(trial.run(config)["o"], first) for _ in range(20))


@pytest.mark.gpu
@on_hopper
def test_a_token_is_not_reached_by_a_nan_in_the_next(build):
    q, cache = (torch.ones(*each, 576, dtype=torch.bfloat16, device="cuda") for each in ((2, 16), (1, 64)))
    cache[0, 40:] = torch.nan
    cu_q, lens, table = (torch.tensor(each, dtype=torch.int32, device="cuda") for each in ([0, 2], [41], [[0]]))
    inputs = {"q": q, "cache": cache, "cu_q": cu_q, "lens": lens, "table": table, "scale": 0.1}
    trial = build(TEXT).trial("speculative", inputs)
    first, second = trial.run(configuration(trial, "latent", {}))["o"]
    assert first.unique().tolist() == [1]
    assert second.isnan().all()

"""Matrix states in Gluon. It has no interpreter, so without a GPU it is only compiled."""

import math

import pytest
import torch

from benchmarks.contest import OURS
from benchmarks.recurrences import Rule
from kdsl.runtime import configs
from kdsl.runtime.internals import compiler
from tests.replay.assembly import _sass
from tests.schedules.scan.test_edges import MATRIX, matrix_inputs, matrix_loop, run
from tests.schedules.scan.test_gradients import gradients
from tests.schedules.stream.test_hopper import HOPPER, as_on_hopper, on_hopper

NARROW = MATRIX.replace("o: f32", "o: T")  # so that the adjoint's dots have 16 bits too
BACKWARD = {"variant_1": "chunked_hopper", "variant_2": "chunked_hopper", "loads": "tma", "tile_t": 64}


def inputs_for_wgmma(dtype=torch.bfloat16):
    return matrix_inputs(dtype, rows=72, columns=136)


@pytest.mark.parametrize("variant", ["chunked_hopper", "chunked_staged"])
def test_no_launch_waits_for_each_wgmma(build, variant):
    """As ptxas makes it do if it has an assertion, or too few registers."""
    trial = as_on_hopper(build(NARROW % "0").trial("rule", inputs_for_wgmma()))
    config = {"variant": variant, "tile.t": 64, "stages": 1} | ({"loads": "tma"} if variant == "chunked_hopper" else {})
    config = configs.with_defaults(configs.variant_of(config, trial.built.variants), config, trial.binding.known)
    for step in trial.built.launches(trial.binding, config).steps[variant == "chunked_staged" : 2]:
        sass = _sass(compiler.compile_request(step.request, HOPPER.target).asm["cubin"])
        assert sass.count("WARPGROUP.DEPBAR") < sass.count("HGMMA") / 2


@on_hopper
@pytest.mark.gpu
@pytest.mark.parametrize(("feature", "dtype", "width"), [("0", torch.float16, 128), ("d", torch.bfloat16, 64)])
def test_chunks_take_steep_decays_and_nan(build, feature, dtype, width):
    built, inputs = build(NARROW % feature), inputs_for_wgmma(dtype)
    inputs["v"][-1] = math.nan  # past the last sequence
    for _ in range(2):
        found = run(built, "rule", inputs, "cuda", "chunked_hopper", tile_t=64, tile_e=width)
        for name, wanted in matrix_loop(inputs, feature).items():
            assert torch.equal(found[name].isnan(), wanted.isnan())
            assert (found[name] - wanted).nan_to_num().norm() <= torch.finfo(dtype).eps * wanted.nan_to_num().norm()
        inputs["v"][20, 70] = math.nan


@on_hopper
@pytest.mark.gpu
@pytest.mark.parametrize("feature", ["0", "d"])
def test_gradients_take_steep_decays(build, feature):
    inputs = matrix_inputs(torch.bfloat16, rows=72, columns=56)
    for name, (found, wanted) in gradients(build, "cuda", feature, inputs, NARROW, **BACKWARD).items():
        assert (found - wanted).norm() <= 0.01 * wanted.norm(), name


@on_hopper
@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gated_delta_rule", "gated_linear_attention"])
def test_many_chunks_at_once_give_the_same_bits_on_each_run(name):
    """Races show only where programs follow one another on an SM, and the redo launch hides those that end in NaN."""
    rule = Rule(name, [2048] * 4, True, "cuda")
    first, *others = (rule.run(OURS) for _ in range(4))
    for other in others:
        assert all(map(torch.equal, first, other))

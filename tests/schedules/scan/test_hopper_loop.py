"""Loops in Gluon. It has no interpreter, so without a GPU they are only compiled."""

from pathlib import Path

import pytest

from kdsl import reference
from kdsl.runtime import configs
from kdsl.runtime.internals import compiler
from tests.replay.assembly import _sass
from tests.schedules.stream.test_hopper import HOPPER, as_on_hopper, on_hopper

TEXT = Path(__file__).with_name("lines.kspec").read_text()
FORWARD, BACKWARD = {"variant": "loop_hopper"}, {"variant": "checkpointed_loop_hopper", "variant_1": "loop_hopper"}
KERNELS = "slot_decode", "back_ssm", "complex_ssm", "complex_ssm_backward", "ragged_ssm", "ragged_ssm_backward"


def trial_of(build, name, device):
    built = build(TEXT)
    kernel = built.program.kernel(name)
    return built.trial(name, reference.make_inputs(kernel, kernel.cases[0], device))


def configured(trial, config):
    return configs.with_defaults(configs.variant_of(config, trial.built.variants), config, trial.binding.known)


@pytest.mark.parametrize(("name", "config"), [("slot_decode", FORWARD), ("complex_ssm_backward", BACKWARD)])
def test_no_sum_of_a_step_has_a_barrier(build, name, config):
    """With one for each, more unrolled steps would have more."""
    trial = as_on_hopper(trial_of(build, name, "cpu"))
    steps = trial.built.launches(trial.binding, configured(trial, config)).steps
    main = [each for each in steps if each.launch.function.__name__.endswith("loop_hopper")][-1]
    sass = _sass(compiler.compile_request(main.request, HOPPER.target).asm["cubin"])
    assert sass.count("BAR.SYNC") < sass.count("SHFL")


@on_hopper
@pytest.mark.gpu
@pytest.mark.parametrize("name", KERNELS)
def test_it_is_right_with_a_line_in_one_thread_or_in_several(build, name):
    trial = trial_of(build, name, "cuda")
    config, width = BACKWARD if "backward" in name else FORWARD, "tile.e" if "decode" in name else "tile.d"
    lanes = "lanes.d" if "decode" in name else "lanes.n"
    for knobs in ({}, {width: 16, lanes: 8, "warps": 2}, {width: 16, lanes: 1, "warps": 1}):
        assert trial.mismatch(configured(trial, config | knobs)) is None, knobs

"""The Hopper variant. It has no interpreter, so without a GPU it is only compiled."""

import pytest
import torch

from kdsl.runtime import configs
from kdsl.runtime.internals.compiler import resources
from tests.building import stock
from tests.schedules.contract.support import HOPPER, TEXT, configuration, made_up, on_hopper
from tests.schedules.exercising import wide

CASES = [
    ("scaled_linear", {"Q": "e4m3", "M": 2900, "N": 1800, "K": 720}, 256),
    ("scaled_linear", {"Q": "e5m2", "M": 130, "N": 72, "K": 48, "T": "f16"}, 128),
    ("block_scaled_linear", {"M": 2900, "N": 1800, "K": 640}, 256),
    ("flat_blocks", {"M": 300, "N": 200, "K": 320, "Z": 64}, 128),
]


def trial_of(build, name, device, values):
    built = build(TEXT) if f"kernel {name}" in TEXT else stock()
    return built.trial(name, made_up(built, name, device, **values))


@pytest.mark.parametrize(("name", "values", "rows"), CASES[1:])
def test_it_compiles_and_fits_but_is_no_default(build, name, values, rows):
    trial = trial_of(build, name, "cpu", values)
    _, kernel = on_hopper(trial, {"tile.m": rows}, "hopper")
    assert resources(kernel).shared_bytes <= HOPPER.shared_bytes
    assert "wgmma" in kernel.asm["ptx"]
    assert configs.default_config(trial.built.variants, trial.binding.known)["variant"] == "product"


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0), reason="needs Hopper")
@pytest.mark.parametrize(("name", "values", "rows"), CASES)
def test_it_is_right_every_time(build, name, values, rows):
    trial = trial_of(build, name, "cuda", values)
    config = configuration(trial, {"stages": 3, "tile.m": rows}, "hopper")
    with wide(name == "flat_blocks"):
        assert trial.mismatch(config) is None
        first = trial.run(config)["y"]
        assert all(torch.equal(trial.run(config)["y"], first) for _ in range(20))

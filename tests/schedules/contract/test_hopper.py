"""The Hopper variant. It has no interpreter, so without a GPU it is only compiled."""

import pytest
import torch

from kdsl.runtime.internals.compiler import resources
from tests.assembly import assembly
from tests.building import stock
from tests.schedules.contract.support import HOPPER, TEXT, configuration, made_up, on_hopper
from tests.schedules.exercising import wide

# With the rows and columns of a tile.
CASES = [
    ("linear", {"T": "bf16", "M": 2900, "N": 1800, "K": 328, "act": "gelu"}, (128, 160)),
    ("batched_product", {"T": "f16", "B": 3, "M": 1300, "N": 1000, "K": 200}, (128, 144)),
    ("scaled_linear", {"Q": "e5m2", "M": 130, "N": 72, "K": 48, "T": "f16", "fast": False}, (128, 96)),
    ("block_scaled_linear", {"M": 2900, "N": 1800, "K": 640}, (256, 128)),
    ("flat_blocks", {"M": 300, "N": 200, "K": 320, "Z": 64}, (128, 128)),
    ("scaled_linear", {"Q": "e4m3", "M": 2900, "N": 1800, "K": 720, "fast": False}, (256, 128)),
    ("scaled_linear", {"Q": "e4m3", "M": 2900, "N": 1800, "K": 720, "fast": True}, (128, 192)),
    ("batched_product", {"T": "bf16", "B": 70, "M": 300, "N": 56, "K": 64}, (256, 64)),
    ("scaled_linear", {"Q": "i8", "M": 700, "N": 1800, "K": 720}, (128, 160)),
    ("integers_along_k", {"M": 700, "N": 520, "K": 4112}, (256, 128)),
    ("linear", {"T": "f16", "M": 77, "N": 40, "K": 8}, (128, 80)),
]


INTEGERS = """
kernel integers_along_k(a: i8[M, K], b: i8[N, K]) -> (y: i32[M, N]):
    y[m, n] = sum(k: a[m, k] * b[n, k])
"""


def trial_of(build, name, device, values):
    built = next((build(each) for each in (TEXT, INTEGERS) if f"kernel {name}(" in each), None) or stock()
    return built.trial(name, made_up(built, name, device, **values))


@pytest.mark.parametrize(("name", "values", "tile"), CASES[:5])
@pytest.mark.sampled(3)
def test_it_compiles_and_fits(build, name, values, tile):
    trial = trial_of(build, name, "cpu", values)
    _, kernel = on_hopper(trial, {"tile.m": tile[0], "tile.n": tile[1]}, "hopper")
    assert resources(kernel).shared_bytes <= HOPPER.shared_bytes
    assert "wgmma" in kernel.asm["ptx"]
    # Where ptxas cannot keep a wgmma running across steps, it waits for each instruction of it.
    listing = "\n".join(assembly(kernel))
    assert listing.count("WARPGROUP.DEPBAR") < listing.count("GMMA")


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0), reason="needs Hopper")
@pytest.mark.parametrize(("name", "values", "tile"), CASES)
def test_it_is_right_every_time(build, name, values, tile):
    trial = trial_of(build, name, "cuda", values)
    config = configuration(trial, {"stages": 3, "tile.m": tile[0], "tile.n": tile[1]}, "hopper")
    with wide(name == "flat_blocks"):
        assert trial.mismatch(config) is None
        first = trial.run(config)["y"]
        assert all(torch.equal(trial.run(config)["y"], first) for _ in range(20))

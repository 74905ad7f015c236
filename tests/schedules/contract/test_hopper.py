"""The Hopper variant. It has no interpreter, so without a GPU it is only compiled."""

import re
from dataclasses import replace

import pytest
import torch

from kdsl.runtime import configs
from kdsl.runtime.internals.compiler import resources
from tests.assembly import assembly
from tests.building import ROOT, stock
from tests.schedules.contract.support import HOPPER, TEXT, made_up, on_hopper
from tests.schedules.exercising import wide

QUANTISED = (ROOT / "tests/schedules/contract/quantised.kspec").read_text(encoding="utf-8")
OWN = """
kernel integers_along_k(a: i8[M, K], b: i8[N, K]) -> (y: i32[M, N]):
    y[m, n] = sum(k: a[m, k] * b[n, k])

kernel rounded_floats(a: f32[M, K], b: f32[N, K]) -> (y: f32[M, N]):
    y[m, n] = sum(k: tf32(a[m, k]) * tf32(b[n, k]))

kernel wide_words(x: f16[M, K], w: i32[K / 8, N], s: f16[K / 32, N], inout y: f16[M, N]):
    y[m, n] = y[m, n] + sum(k: x[m, k] * f16(((w[k // 8, n] >> 4 * (k % 8) & 15) - 8) * s[k // 32, n]))
"""
LARGE, SMALL = {"M": 2900, "N": 1800, "K": 328}, {"M": 300, "N": 272, "K": 320}
EXPERTS = {"E": 5, "M": 300, "P": 900, "N": 528, "K": 336}
MANY_TILES = {"E": 9, "M": 3000, "P": 9000, "N": 1040, "K": 48}  # of one step each, so the producer runs far ahead
SWAP, PINGPONG, DYNAMIC = {"swap": "yes"}, {"pingpong": "yes"}, {"grid": "dynamic"}

# With the rows and columns of a tile, and other knobs.
CASES = [
    ("linear", LARGE | {"T": "bf16", "act": "gelu"}, (128, 176), {}),
    ("wide_words", SMALL, (80, 128), {}),
    ("scaled_linear", LARGE | {"Q": "e4m3", "K": 592, "fast": False}, (128, 128), {}),
    ("expert_linear", MANY_TILES | {"T": "bf16"}, (128, 128), PINGPONG | DYNAMIC),
    ("batched_product", {"T": "f16", "B": 3, "M": 1300, "N": 1000, "K": 200}, (128, 144), {}),
    ("linear", LARGE | {"T": "f16"}, (128, 256), {}),
    ("linear", LARGE | {"T": "bf16"}, (64, 256), PINGPONG),
    ("linear", SMALL | {"T": "bf16"}, (144, 128), SWAP | {"split": 3}),
    ("linear", {"T": "f16", "M": 77, "N": 40, "K": 8}, (128, 80), {}),
    ("linear_input_gradient", SMALL | {"T": "bf16", "act": "silu"}, (128, 160), {}),
    ("linear_weight_gradient", SMALL | {"T": "bf16", "act": "identity"}, (256, 128), {}),
    ("gated_linear", SMALL | {"T": "bf16"}, (128, 96), {}),
    ("scaled_linear", {"Q": "e5m2", "M": 130, "N": 72, "K": 48, "T": "f16", "fast": False}, (128, 96), {}),
    ("scaled_linear", LARGE | {"Q": "e4m3", "K": 720, "fast": True}, (128, 192), {}),
    ("scaled_linear", LARGE | {"Q": "i8", "K": 720}, (128, 160), {}),
    ("integers_along_k", {"M": 700, "N": 520, "K": 4112}, (256, 128), {"split": 2}),
    ("block_scaled_linear", LARGE | {"K": 640}, (256, 128), {}),
    ("block_scaled_linear", LARGE | {"K": 640}, (128, 128), {}),
    ("flat_blocks", SMALL | {"Z": 64}, (128, 128), {}),
    ("int4_linear", SMALL | {"T": "bf16", "M": 5, "Z": 64}, (8, 128), {"split": 2}),
    ("byte_weights", SMALL, (256, 128), {}),
    ("exact_scale", SMALL, (32, 256), {}),
    ("expert_linear", EXPERTS | {"T": "f16"}, (128, 256), {}),
    ("expert_gradient", EXPERTS, (128, 256), {}),
    ("padded_experts", EXPERTS, (128, 128), {}),
    ("logit_loss", SMALL | {"V": 700}, (128, 256), {}),
    ("with_amax", SMALL, (64, 128), SWAP),
    ("linear", LARGE | {"T": "bf16"}, (240, 128), SWAP | {"pieces": 4}),
    ("linear", SMALL | {"T": "f16"}, (48, 256), SWAP),
    ("integers_along_k", {"M": 700, "N": 520, "K": 4112}, (128, 208), {}),
    ("wide_words", SMALL, (112, 128), {"tile.k": 64}),
    ("expert_linear", MANY_TILES | {"T": "f16"}, (128, 224), DYNAMIC),
    ("expert_gradient", MANY_TILES | {"E": 40}, (128, 64), DYNAMIC),
    ("rounded_floats", LARGE, (128, 160), {}),
    ("gated_linear", SMALL | {"T": "f16"}, (80, 128), SWAP),
]


def trial_of(build, name, device, values):
    texts = (each for each in (OWN, TEXT, QUANTISED) if re.search(rf"kernel {name}\b", each))
    built = next(map(build, texts), None) or stock()
    return built.trial(name, made_up(built, name, device, **values))


def config_of(trial, tile, knobs):
    """Tiles and splits are named after the kernel's indices. Few stages make the ring wrap round soon."""
    variants, known = {each.name: each for each in trial.built.variants}, trial.binding.known
    variant = variants.get("hopper_contract") or variants["hopper"]  # a stream may have the shorter name
    tiles, (split,) = ([k.name for k in variant.knobs if k.name.startswith(kind)] for kind in ("tile.", "split."))
    chosen = dict(zip(tiles, tile, strict=False)) | knobs | {split: knobs.get("split", 1), "stages": 3}
    config = configs.with_defaults(variant, chosen, known)
    assert configs.is_legal(variant, config, known)
    return config


@pytest.mark.parametrize(("name", "values", "tile", "knobs"), CASES[:4])
def test_it_compiles_and_fits(build, name, values, tile, knobs):
    trial = trial_of(build, name, "cpu", values)
    trial.binding = replace(trial.binding, gpu=HOPPER)
    _, kernel = on_hopper(trial, config_of(trial, tile, knobs), "hopper")
    assert resources(kernel).shared_bytes <= HOPPER.shared_bytes
    assert "wgmma" in kernel.asm["ptx"]
    # Where ptxas cannot keep a wgmma running, it waits for each instruction of it.
    listing = "\n".join(assembly(kernel))
    assert listing.count("WARPGROUP.DEPBAR") < listing.count("GMMA")


def test_the_parts_of_a_tile_take_one_wgmma(build):
    name, values, tile, knobs = CASES[0]
    trial = trial_of(build, name, "cpu", values)
    trial.binding = replace(trial.binding, gpu=HOPPER)
    _, kernel = on_hopper(trial, config_of(trial, tile, knobs), "hopper")
    assert set(re.findall(r"wgmma\.mma_async\S*m64n(\d+)", kernel.asm["ptx"])) == {"176"}


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0), reason="needs Hopper")
@pytest.mark.parametrize(("name", "values", "tile", "knobs"), CASES)
def test_it_is_right_every_time(build, name, values, tile, knobs):
    trial = trial_of(build, name, "cuda", values)
    config = config_of(trial, tile, knobs)
    with wide(name in ("flat_blocks", "expert_gradient")):
        assert trial.mismatch(config) is None
        first = trial.run(config)
        for again in (trial.run(config) for _ in range(20)):
            assert all(map(torch.equal, again.values(), first.values()))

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
STATISTICS = (ROOT / "tests/schedules/contract/statistics.kspec").read_text(encoding="utf-8")
OWN = """
kernel floats(a: f32[M, K], b: f32[N, K]) -> (y: f32[M, N]):
    y[m, n] = sum(k: a[m, k] * b[n, k])

kernel turned_floats(a: f32[M, K], b: f32[K, N]) -> (y: f32[M, N]):
    y[m, n] = sum(k: a[m, k] * b[k, n])

kernel gated_sums(x: f16[M, K], h: f16[M, R], w: f16[2, N, K], v: f16[2, N, R]) -> (y: f16[M, N]):
    let gate[g] = sum(k: x[m, k] * w[g, n, k]) + sum(r: h[m, r] * v[g, n, r])
    y[m, n] = sigmoid(gate[0]) * gate[1]

kernel turned_lora(x: bf16[M, K], w: bf16[N, K], u: bf16[R, M], up: bf16[R, N], s: f32[N]) -> (y: bf16[M, N]):
    y[m, n] = sum(k: x[m, k] * w[n, k]) + s[n] * sum(r: u[r, m] * up[r, n])

kernel quantised_lora(x: f16[M, K], w: u8[N, K / 2], u: f16[M, R], up: f16[N, R]) -> (y: f16[M, N]):
    y[m, n] = sum(k: x[m, k] * ((w[n, k // 2] >> 4 * (k % 2) & 15) - 8)) + 2 * sum(r: u[m, r] * up[n, r])

kernel bytes_across(x: bf16[M, K], w: u8[K, N / 2], s: f32[K / 64, N]) -> (y: bf16[M, N]):
    y[m, n] = sum(k: x[m, k] * bf16((w[k, n // 2] >> 4 * (n % 2) & 15) * s[k // 64, n]))

kernel float_experts(
    x: f32[M, K], w: f32[E, 2 * N, K], starts: i32[E + 1] splits P, token: i32[P] in 0..M
) -> (y: f32[P, N]):
    for e < E, p in starts[e]..starts[e + 1], n < N:
        y[p, n] = sum(k: x[token[p], k] * w[e, n, k]) * sum(k: x[token[p], k] * w[e, N + n, k])

kernel integers_along_k(a: i8[M, K], b: i8[N, K]) -> (y: i32[M, N]):
    y[m, n] = sum(k: a[m, k] * b[n, k])

kernel rounded_floats(a: f32[M, K], b: f32[N, K]) -> (y: f32[M, N]):
    y[m, n] = sum(k: tf32(a[m, k]) * tf32(b[n, k]))

kernel inner_taps(x: bf16[B, H, W, C], f: bf16[O, 3, 3, C]) -> (y: bf16[B, H, W, O]):
    for h < H, w < W:
        let inside = 1 <= h + r <= H and 1 <= w + s <= W
        y[b, h, w, o] = sum(r, s, c if inside: x[b, h + r - 1, w + s - 1, c] * f[o, r, s, c])

kernel wide_words(x: f16[M, K], w: i32[K / 8, N], s: f16[K / 32, N], inout y: f16[M, N]):
    y[m, n] = y[m, n] + sum(k: x[m, k] * f16(((w[k // 8, n] >> 4 * (k % 8) & 15) - 8) * s[k // 32, n]))
"""
LARGE, SMALL = {"M": 2900, "N": 1800, "K": 328}, {"M": 300, "N": 272, "K": 320}
EXPERTS = {"E": 5, "M": 300, "P": 900, "N": 528, "K": 336}
MANY_TILES = {"E": 9, "M": 3000, "P": 9000, "N": 1040, "K": 48}  # of one step each, so the producer runs far ahead
IMAGES = {"T": "bf16", "B": 3, "H": 37, "W": 29, "C": 40, "O": 264}
WHOLE_ROWS = {"variant": "whole_rows_hopper"}
SWAP, PINGPONG, DYNAMIC = {"swap": "yes"}, {"pingpong": "yes"}, {"grid": "dynamic"}
NEEDS_HOPPER = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0), reason="needs Hopper"
)

# With the rows and columns of a tile, and other knobs.
CASES = [
    ("linear", LARGE | {"T": "bf16", "act": "gelu"}, (128, 176), {}),
    ("wide_words", SMALL, (80, 128), {}),
    ("scaled_linear", LARGE | {"Q": "e4m3", "K": 592, "fast": False}, (128, 128), {}),
    ("expert_linear", MANY_TILES | {"T": "bf16"}, (128, 128), PINGPONG | DYNAMIC),
    ("turned_lora", LARGE | {"M": 2904, "R": 72}, (128, 160), {}),
    ("floats", LARGE, (128, 128), {}),
    ("packed_zeros", SMALL | {"T": "f16", "N": 288}, (160, 128), {}),
    ("convolution", IMAGES, (128, 128), {}),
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
    ("lora_first", LARGE | {"T": "f16", "R": 24}, (128, 128), PINGPONG),
    ("lora_first", SMALL | {"T": "bf16", "R": 200}, (176, 128), SWAP | {"split": 2}),
    ("quantised_lora", SMALL | {"R": 16}, (128, 128), {}),
    ("three_sums", LARGE | {"T": "bf16", "R": 72}, (128, 256), {}),
    ("gated_sums", SMALL | {"R": 72}, (128, 128), {}),
    ("turned_floats", SMALL, (64, 128), {"split": 2}),
    ("float_experts", EXPERTS, (128, 64), DYNAMIC),
    ("bytes_across", SMALL | {"M": 9, "N": 288}, (16, 256), {"split": 2}),
    ("convolution", IMAGES, (128, 256), {"split": 2}),
    ("triangular", {"T": "bf16", "M": 1304, "N": 1800}, (128, 128), DYNAMIC),
    ("head_norm", {"T": "bf16", "M": 2900, "H": 7, "D": 72, "K": 328}, (128, 128), WHOLE_ROWS | PINGPONG),
    ("layer_norm_after", SMALL | {"T": "f16", "N": 120}, (128, 128), WHOLE_ROWS),
    ("int4_linear", {"T": "f16", "M": 13, "N": 40000, "K": 1184, "Z": 32}, (16, 128, 128), {"grid": "paired"}),
    ("wide_words", {"M": 7, "N": 528, "K": 2080}, (8, 256, 128), {"split": 3}),
    ("router", SMALL | {"T": "f16", "N": 40}, (256, 64), WHOLE_ROWS | {"split": 2}),
]


def trial_of(build, name, device, values):
    texts = (each for each in (OWN, TEXT, QUANTISED, STATISTICS) if re.search(rf"kernel {name}\b", each))
    built = next(map(build, texts), None) or stock()
    return built.trial(name, made_up(built, name, device, **values))


def config_of(trial, tile, knobs):
    """Tiles and splits are named after the kernel's indices. Few stages make the ring wrap round soon."""
    variants, known = {each.name: each for each in trial.built.variants}, trial.binding.known
    variant = (
        variants.get(knobs.get("variant", "hopper_contract")) or variants["hopper"]
    )  # a stream may have the shorter name
    tiles, (split,) = ([k.name for k in variant.knobs if k.name.startswith(kind)] for kind in ("tile.", "split."))
    chosen = dict(zip(tiles, tile, strict=False)) | knobs | {split: knobs.get("split", 1), "stages": 3}
    config = configs.with_defaults(variant, chosen, known)
    assert configs.is_legal(variant, config, known)
    return config


@pytest.mark.parametrize(("name", "values", "tile", "knobs"), CASES[:6])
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
@NEEDS_HOPPER
@pytest.mark.parametrize(("name", "values", "tile", "knobs"), CASES)
def test_it_is_right_every_time(build, name, values, tile, knobs):
    trial = trial_of(build, name, "cuda", values)
    config = config_of(trial, tile, knobs)
    with wide(name in ("flat_blocks", "expert_gradient")):
        assert trial.mismatch(config) is None
        first = trial.run(config)
        for again in (trial.run(config) for _ in range(20)):
            assert all(map(torch.equal, again.values(), first.values()))


@pytest.mark.gpu
@NEEDS_HOPPER
@pytest.mark.parametrize(
    ("name", "values", "spoilt"),
    [
        ("inner_taps", IMAGES, "f"),
        ("triangular", {"T": "bf16", "M": 712, "N": 264}, "b"),
        ("floats", SMALL, "b"),
    ],
)
def test_an_infinity_spoils_only_the_sums_that_have_it(build, name, values, spoilt):
    trial = trial_of(build, name, "cuda", values)
    trial.inputs[spoilt].view(-1)[50_000] = torch.inf
    config = config_of(trial, (128, 128), {})
    assert trial.mismatch(config) is None
    assert not trial.run(config)["y"].isnan().any()

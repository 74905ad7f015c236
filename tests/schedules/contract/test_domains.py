"""Sums whose domains leave things out, which must then have no effect."""

import re
from unittest import mock

import pytest
import torch

from kdsl.runtime.controls import batch_invariant
from kdsl.runtime.internals import interpreter
from kdsl.schedules import plan_kernel
from tests.schedules.contract.support import COPIED, SPLIT, configuration, made_up, on_hopper
from tests.schedules.exercising import watched

# The parameters beside x, and the value of y[m, n].
SPECS = {
    "a scale with no terms": (
        "w: f16[N, K], s: f32[N], j: i32[M] in -20..N",
        "sum(k if k < j[m]: x[m, k] * w[n, k] * s[j[m]])",
    ),
    "a divisor with no terms": ("w: f16[N, K]", "sum(k if k < m: x[m, k] * w[n, k] / m)"),
    "a block that is skipped": (
        "w: i8[N, K], s: f32[N, R], j: i32[K / 8] in -8..R",
        "sum(k if j[k // 8] >= 0: x[m, k] * w[n, k] * s[n, j[k // 8]])",
    ),
    "a block past the last term": ("w: i8[N, K], s: f32[N, 2]", "sum(k if k < 50: x[m, k] * w[n, k] * s[n, k // 32])"),
    "a shorter tensor under a condition": (
        "w: f16[N, K], u: f16[M, 8], l: i32[M] in 0..K",
        "sum(k < l[m]: (u[m, k] if k < 8 else x[m, k - 8]) * w[n, k])",
    ),
    "an absent tensor": (
        "w: f16[N, K], u: f16[M, R]?, l: i32[M] in 0..K",
        "sum(k < l[m]: (u[m, k] ?? x[m, k]) * w[n, k])",
    ),
    "two ranges that end below 0": (
        "w: f16[N, K], u: f16[R]",
        "sum(i < R - 10, j < R - 12: x[m, (R - 12) * i + j] * w[n, (R - 12) * i + j])",
    ),
    "a group of 0 that is not used": (
        "w: i8[N, K], s: f16[N, 3], const group = 0",
        "sum(k: x[m, k] * w[n, k] * s[n, k // group]) if group > 0 else sum(k: x[m, k] * w[n, k])",
    ),
    "a start inside a word": (
        "w: u8[N, K]",
        "sum(k: x[m, k] * f16((w[n, (k + 1) // 2] >> 4 * ((k + 1) % 2)) & 15))",
    ),
    "words that take turns for longer than a tile": (
        "w: i32[N, K]",
        "sum(k: x[m, k] * f16((w[n, k // 1024 * 32 + k % 32] >> k % 1024 // 32) & 1))",
    ),
}


@pytest.mark.parametrize("case", SPECS)
def test_it_matches_the_reference(build, device, case):
    built = build("kernel f(x: f16[M, K], {}) -> (y: f32[M, N]):\n    y[m, n] = {}\n".format(*SPECS[case]))
    assert plan_kernel(built.program.kernel("f")).schedule == "contract"
    trial = built.trial("f", made_up(built, "f", device, M=19, N=20, K=96))
    with watched(device):
        assert [trial.mismatch(configuration(trial, each)) for each in (COPIED, SPLIT)] == [None, None]


def test_a_nan_in_one_row_leaves_the_bits_of_the_others_alone(build, device):
    text = "kernel f(x: f16[M, K], w: f16[N, K], l: i32[M]) -> (y: f32[M, N]):\n"
    f = build(text + "    y[m, n] = sum(k if k < l[m]: x[m, k] * w[n, k] / l[m])\n").module.f
    x, w = torch.randn(2, 16, 96, generator=torch.Generator().manual_seed(0)).to(device, torch.float16)
    lengths = torch.full((16,), 90, dtype=torch.int32, device=device)
    with batch_invariant():
        clean = f(x, w, lengths)
        x[0] = torch.nan
        assert torch.equal(f(x, w, lengths)[1:], clean[1:])


@pytest.mark.parametrize("condition", ["keep[m, k] > k", "keep[m, k] > 0 and k < m"])
def test_a_loaded_condition_on_positions_compiles(build, condition):
    text = "kernel f(x: f16[M, K], w: f16[N, K], keep: i32[M, K]) -> (y: f32[M, N]):\n"
    built = build(text + f"    y[m, n] = sum(k if {condition}: x[m, k] * w[n, k])\n")
    inputs = made_up(built, "f", "cpu", M=35, N=40, K=96)
    built.check("f", inputs)
    assert built.compile("f", inputs)


def test_bounds_checks_do_not_launch_a_tail_that_has_no_tiles(build):
    built = build("""
        kernel f(token: i32[M] in 0..V, x: i8[V, K], w: i8[K, N]) -> (y: f32[M, N]):
            y[m, n] = sum(k: x[token[m], k] * w[k, n])
    """)
    trial = built.trial("f", made_up(built, "f", "cpu"))
    config = configuration(trial, {"tile": 16, "loads": "tma", "split": 1, "tail": "whole"})
    assert len(trial.built.launches(trial.binding, config).steps) == 1 and trial.mismatch(config) is None


EXPERTS = "x: f16[M, K], w: f16[E, N, K], token: i32[P] in 0..M + 1, expert: i32[P / 16] in 0..E, used: i32[]"
PRODUCT = "sum(k: x[token[p], k] * w[expert[p // 16], n, k])"
PADDED_BLOCKS = {
    "a loaded bound": f"for p < used if token[p] < M:\n        y[p, n] = {PRODUCT}",
    "a predicate": f"for p if p < used and token[p] != M:\n        y[p, n] = {PRODUCT}",
    "a choice": f"y[p, n] = {PRODUCT} if p < used and token[p] < M else 0",
    "a scatter": f"for p < used if token[p] < M:\n        y[token[p], n] += {PRODUCT}",
}


def dots_made(trial, config):
    with mock.patch.object(interpreter, "_dot", wraps=interpreter._dot) as dot:
        assert trial.mismatch(config) is None
    return dot.call_count


@pytest.mark.parametrize("spelling", PADDED_BLOCKS)
def test_a_block_of_padding_multiplies_nothing(build, spelling):
    built = build(f"kernel f({EXPERTS}) -> (y: f32[P, N]):\n    {PADDED_BLOCKS[spelling]}\n")
    inputs = made_up(built, "f", "cpu", M=20, N=16, K=32, P=80)
    inputs["token"] = torch.tensor([3, 7, *[20] * 30, 19, *[20] * 15, *range(16), *range(16)], dtype=torch.int32)
    trial = built.trial("f", inputs | {"used": torch.tensor(48, dtype=torch.int32)})
    with watched("cpu"):
        assert dots_made(trial, configuration(trial, {"tile": 16, "split": 2})) == 2 * 2
    assert "mma" in on_hopper(trial)[1].asm["ptx"]


@pytest.mark.parametrize(
    ("equation", "steps"),
    [
        ("y[m, n] = sum(k <= m: x[m, k] * w[n, k])", 3 * 6),
        ("y[m, n] = sum(k in n..K: x[m, k] * w[n, k])", 3 * 6),
        ("y[m, n] = sum(k in maximum(m - 4, 0)..m + 1: x[m, k] * w[n, k])", 3 * 5),
        ("y[m, n] = sum(k: x[m, k] * w[n, k]) if n <= m else -1", 6 * 3),
        ("y[m, n] = sum(k: x[m, k] * w[n, k]) if m < 16 else sum(k: x[m, k] * w[N - 1 - n, k])", 9 * 2),
    ],
)
def test_a_tile_takes_only_the_steps_that_have_terms(build, equation, steps):
    built = build(f"kernel f(x: f16[M, K], w: f16[N, K]) -> (y: f32[M, N]):\n    {equation}\n")
    trial = built.trial("f", made_up(built, "f", "cpu", M=44, N=44, K=44))
    assert dots_made(trial, configuration(trial, {"tile": 16, "split": 1})) == steps
    assert trial.mismatch(configuration(trial, SPLIT)) is None
    assert "mma" in on_hopper(trial)[1].asm["ptx"]


CONVOLUTION = """
kernel f(x: f16[B, H, W, C], w: f16[O, 3, 3, C]) -> (y: f32[B, cdiv(H, 2), W, O]):
    let row = 2 * h + i - 1
    let column = u + 2 * j - 2
    y[b, h, u, o] = sum(i, j, c if 0 <= row < H and 0 <= column < W: x[b, row, column, c] * w[o, i, j, c])
"""


def test_padding_hides_an_infinite_weight_in_every_piece_of_a_tile(build, device):
    built = build(CONVOLUTION)
    inputs = made_up(built, "f", device, B=2, H=5, W=4, C=8, O=100)
    inputs["w"][::9, 0, 2, 3] = torch.inf
    trial = built.trial("f", inputs)
    config = configuration(trial, {"tile.bhu": 128, "tile.o": 128, "warps": 4, "split": 1})
    assert trial.mismatch(config) is None
    assert trial.run(config)["y"][:, 0].isfinite().all()


@pytest.mark.parametrize("channels", [24, 64])
def test_a_convolution_loads_16_bytes_at_a_time(build, channels):
    built = build(CONVOLUTION)
    trial = built.trial("f", made_up(built, "f", "cpu", B=2, H=9, W=7, C=channels, O=64))
    ptx = on_hopper(trial, {"tile": 64, "loads": "pointers", "split": 1, "stages": 3})[1].asm["ptx"]
    copied = re.findall(r"cp\.async\.c\w\.shared\.global .*?\], (0x\w+)", ptx)
    assert set(copied) == {"0x10"} and len(copied) == 3 * 2 * 4

"""Inputs that break hand-written kernels, with results worked out from the definitions."""

import math

import pytest
import torch

from kdsl.runtime import configs
from tests.building import on, stock
from tests.schedules.exercising import watched, wide

INF, NAN = math.inf, math.nan

STATISTICS = """
kernel statistics(x: f32[M, N], v: f32[N]) -> (lse: f32[M], top: f32[M], at: i32[M], mixed: f32[M]):
    lse[m] = logsumexp(n: x[m, n])
    top[m] = max(n: x[m, n])
    at[m] = argmax(n: x[m, n])
    mixed[m] = attend(n: x[m, n], v[n])
"""


def with_tiles(built, name, inputs, **tiles):
    """Each variant's results, with these tiles where it has them and two programs to each split."""
    trial = built.trial(name, inputs)
    values = trial.binding.known
    results = []
    for variant in (each for each in trial.built.variants if configs.applies(each, values)):
        config = dict(configs.variant_default(variant, values))
        config |= {f"tile.{index}": size for index, size in tiles.items() if f"tile.{index}" in config}
        config |= {knob: 2 for knob in config if knob.startswith("split.")}
        with watched(trial.binding.device.type):
            results.append({key: value.cpu() for key, value in trial.run(config).items()})
    assert results
    return results


def assert_equal(found, wanted):
    torch.testing.assert_close(found, torch.tensor(wanted, dtype=found.dtype), equal_nan=True)


@pytest.mark.parametrize("tile", [2, 4, 16])
def test_infinities_nan_and_ties(build, device, tile):
    x = torch.full((6, 13), -INF)
    x[1, 11] = 10  # whole tiles of -inf come first
    x[2, 0], x[2, 5] = 100, INF  # more tiles follow an infinite peak
    x[3, 3] = x[3, 9] = x[3, 10] = 0
    x[4, 1], x[4, 6], x[4, 12] = 5, NAN, NAN
    x[5, 0], x[5, 12] = -200, 200
    for result in with_tiles(build(STATISTICS), "statistics", on(device, {"x": x, "v": torch.arange(13.0)}), n=tile):
        assert_equal(result["lse"], [-INF, 10, INF, math.log(3), NAN, 200])
        assert_equal(result["top"], [-INF, 10, INF, 0, NAN, 200])
        assert_equal(result["at"], [0, 11, 5, 3, 6, 12])
        assert_equal(result["mixed"], [0, 11, NAN, 22 / 3, NAN, 12])


@pytest.mark.parametrize("rows_in_a_tile", [1, 2])
@pytest.mark.parametrize("variant", ["looped", "split"])
def test_infinities_and_nan_with_a_maximum_for_each_run(build, device, variant, rows_in_a_tile):
    built = build("""
        kernel f(x: f32[M, N]) -> (lse: f32[M], top: f32[M], p: f32[M, N]):
            let e = exp(x[m, n] - max(n: x[m, n]))
            lse[m] = logsumexp(n: x[m, n])
            top[m] = max(n: x[m, n])
            p[m, n] = e / sum(n: e)
    """)
    x = torch.full((7, 5008), -INF)
    x[1, 5007] = 10
    x[2, 0], x[2, 2100] = 100, INF
    x[3, 3] = x[3, 4] = x[3, 4099] = -300
    x[4, 1], x[4, 600] = 5, NAN
    x[5, 0], x[5, 256], x[5, 4100] = -200, 200, 199
    x[6] = 30 * torch.randn(5008, generator=torch.Generator().manual_seed(0))
    trial = built.trial("f", on(device, {"x": x}))
    knobs = {"tile.m": rows_in_a_tile, "tile.n": 2048, "split.n": 2, "warps": 1}
    config = configs.with_defaults(
        configs.variant_of({"variant": variant}, trial.built.variants), knobs, trial.binding.known
    )
    request = trial.built.launches(trial.binding, config).steps[0].request
    assert request.args[request.function.arg_names.index("MAXIMA")] > 1
    result = {name: value.cpu() for name, value in trial.run(config).items()}
    assert_equal(result["lse"], x.double().logsumexp(1).tolist())
    assert_equal(result["top"], x.amax(1).tolist())
    assert_equal(result["p"], x.double().softmax(1).tolist())


def test_empty_rows(build, device):
    for result in with_tiles(build(STATISTICS), "statistics", on(device, {"x": torch.ones(1, 0), "v": torch.ones(0)})):
        assert {name: value.item() for name, value in result.items()} == {
            "lse": -INF,
            "top": -INF,
            "at": -1,
            "mixed": 0,
        }


def test_the_last_tile_reads_no_further_than_the_tensors(build, device):
    built = build("""
        kernel product(x: f16[K], codes: u8[K / 2], scales: f16[K / 32]) -> (y: f32[]):
            y = sum(k: x[k] * ((codes[k // 2] >> 4 * (k % 2) & 15) - 8) * scales[k // 32])
    """)
    inputs = {
        "x": torch.ones(96).half(),
        "codes": torch.full((48,), 0x99, dtype=torch.uint8),
        "scales": torch.tensor([1, 2, 4]).half(),
    }
    assert {result["y"].item() for result in with_tiles(built, "product", on(device, inputs), k=64)} == {224}


def test_a_tile_may_span_two_scales(build, device):
    built = build("""
        kernel product(x: e4m3[M, K], w: e4m3[N, K], scales: f32[N, K / 32]) -> (y: f32[M, N]):
            y[m, n] = sum(k: x[m, k] * w[n, k] * scales[n, k // 32])
    """)
    ones = torch.ones(1, 64).to(torch.float8_e4m3fn)
    inputs = on(device, {"x": ones, "w": ones, "scales": torch.tensor([[1.0, 3.0]])})
    assert {result["y"].item() for result in with_tiles(built, "product", inputs, k=64)} == {128}


def test_offsets_past_32_bits(device):
    x = torch.empty(2**31 + 8, dtype=torch.float16, device=device).as_strided((3, 8), (2**30, 1))
    x.copy_(torch.arange(24).view(3, 8) ** 2 / 64)
    for result in with_tiles(stock(), "softmax", {"x": x}):
        torch.testing.assert_close(result["y"], x.cpu().float().softmax(1).half())


def test_a_guard_keeps_a_zero_divisor_from_memory(build, device):
    built = build("""
        kernel repeat(x: f32[N], const L = 3) -> (y: f32[L]):
            y[i] = x[i % N] if N > 0 else -1
    """)
    for result in with_tiles(built, "repeat", on(device, {"x": torch.ones(0)})):
        assert_equal(result["y"], [-1, -1, -1])


@pytest.mark.parametrize(("operator", "wanted"), [("//", [-7, 0, -7, 1]), ("%", [-7, 1, -7, 0])])
@pytest.mark.parametrize("dtype", ["u8", "i32"])
def test_a_guard_on_a_loaded_divisor_survives_the_compiler(build, device, operator, wanted, dtype):
    built = build(f"kernel k(b: {dtype}[N]) -> (y: i32[N]):\n    y[i] = i {operator} b[i] if b[i] != 0 else -7\n")
    inputs = {"b": torch.tensor([0, 2, 0, 3], dtype=torch.uint8 if dtype == "u8" else torch.int32)}
    for result in with_tiles(built, "k", on(device, inputs)):
        assert_equal(result["y"], wanted)
    assert "-7" in built.compile("k", inputs)[0].asm["ptx"]


def test_a_guard_keeps_a_junk_bound_from_looping(build, device):
    built = build("""
        kernel positive(x: f32[M, N], lens: i32[M], used: bool[M]) -> (y: f32[M], total: f32[M]):
            for m if used[m] and sum(n < lens[m]: x[m, n]) > 0:
                y[m] = 1
            total[m] = sum(n < lens[m]: x[m, n]) if used[m] else -1
    """)
    inputs = {"x": torch.ones(2, 4), "lens": torch.tensor([3, 2**30]).int(), "used": torch.tensor([True, False])}
    for result in with_tiles(built, "positive", on(device, inputs)):
        assert_equal(result["y"], [1, 0])
        assert_equal(result["total"], [3, -1])


@pytest.mark.parametrize("is_wide", [False, True])
def test_leading_dimensions_that_no_stride_folds(build, device, is_wide):
    built = build("""
        kernel centre(inout x: f32[*M, N], w: f32[*M]) -> (y: f32[*M, N]):
            x[m, n] = x[m, n] - mean(n: x[m, n])
            y[m, n] = w[M - 1 - m] + w[0] + x[m, n]
    """)
    x = torch.randn(4, 2, 3, 5, device=device).permute(2, 1, 0, 3)[:, :, 1:]
    inputs = {"x": x, "w": torch.randn(3, 1, 3, device=device).expand(3, 2, 3)}
    with watched(device), wide(is_wide):
        assert built.check("centre", inputs)
        built.compile("centre", inputs)


def test_the_deepest_expression(build, device):
    lets = "".join(f"    let a{n + 1} = a{n} * 0.5 if a{n} > x[m, 0] else a{n}\n" for n in range(38))
    text = f"kernel deep(x: f32[M, N]) -> (y: f32[M]):\n    let a0 = x[m, n]\n{lets}    y[m] = max(n: a38)\n"
    x = torch.tensor([[1.0, 3.0, 0.0], [4.0, 7.0, 3.0]])
    for result in with_tiles(build(text), "deep", on(device, {"x": x})):
        assert_equal(result["y"], [1, 4])


def test_a_scatters_totals_are_rounded_only_after_it_has_run(build, device):
    built = build("""
        kernel f(x: f32[M], z: f32[N], ids: i32[M] in 0..N) -> (both: f16[N], binned: f16[N]):
            both[n] += z[n]
            both[ids[m]] += 1
            binned[ids[m]] += x[m]
    """)
    x, ids = torch.tensor([1.0, 2.0, 4.0], device=device), torch.tensor([2, 0, 2], dtype=torch.int32, device=device)
    both, binned = built.module.f(x, torch.ones(4, device=device), ids)
    assert (both.tolist(), binned.tolist()) == ([2, 1, 3, 1], [2, 0, 5, 0])

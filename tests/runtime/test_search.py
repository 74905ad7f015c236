"""The generated search, against the same formulas evaluated one at a time."""

from dataclasses import replace

import pytest

from kdsl.runtime import Knob, Variant, configs

TILES = (16, 32, 64, 128)
VARIANT = Variant(
    "tiled",
    "digest",
    "True",
    (),
    knobs=(
        Knob("tile.m", TILES, "fit(M, 128)", alternatives=("16", "32")),
        Knob("warps", (2, 4, 8), "tile.m // 16"),
        Knob("tile.n", TILES, "64", alternatives=("tile.m", "128")),
    ),
    legal=("tile.m < 128 or M % 2 == 0", "tile.m * tile.n <= 8192"),
    terms=(
        ("fitted.start", "3.0"),
        ("launch.programs", "cdiv(M, tile.m) * cdiv(N, tile.n)"),
        ("launch.odd", "1000 // (N - 100)"),
    ),
    estimate="float(launch.programs) * (fitted.start + tile.m * tile.n / 512.0) + (launch.odd if N > 100 else 0)",
)


@pytest.mark.parametrize("rows", [1, 33, 300, 301])
@pytest.mark.parametrize("columns", [20, 100, 130])
def test_it_ranks_the_legal_candidates_by_their_estimates(rows, columns):
    values = {"M": rows, "N": columns}
    first = configs.with_defaults(VARIANT, {}, values)["tile.m"]
    tiles = {(m, n) for m in (first, 16, 32) for n in (64, m, 128)}
    every = [configs.with_defaults(VARIANT, {"tile.m": m, "tile.n": n}, values) for m, n in tiles]
    legal = [each for each in every if configs.is_legal(VARIANT, each, values)]
    ranked = list(configs.ranked((VARIANT,), values))
    assert sorted(map(repr, ranked)) == sorted(map(repr, legal))
    estimates = [configs.estimate(VARIANT, each, values) for each in ranked]
    assert estimates == sorted(estimates)


def test_values_shadow_terms():
    chosen = (configs.default_config((VARIANT,), {"M": 17, "N": 130, "fitted.start": cost}) for cost in (0.0, 1e3))
    assert [each["tile.n"] for each in chosen] == [16, 128]


def test_groups_of_knobs_take_turns():
    knobs = tuple(Knob(f"tile.{name}", TILES, "16", alternatives=("32", "64", "128"), group=name) for name in "mn")
    variant = replace(VARIANT, knobs=knobs, legal=(), estimate="abs(tile.m - 64) + abs(tile.n - 32)")
    assert len(configs.candidates(variant, {})) == 7
    assert configs.default_config((variant,), {}) == {"variant": "tiled", "tile.m": 64, "tile.n": 32}

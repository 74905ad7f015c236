"""What the estimate picks for an untuned GEMM, which needs no GPU."""

from dataclasses import replace

import pytest

from kdsl.runtime import configs
from kdsl.runtime.internals.gpu import typical
from kdsl.runtime.targets import TARGETS
from kdsl.tuning.offline import case_binding
from kdsl.tuning.packages import built_kernel
from tests.building import ROOT, stock


def known_for(name, target="sm90", **values):
    kernel, built = stock().program.kernel(name), built_kernel(ROOT / "generated", name)
    case = replace(kernel.cases[0], values={**kernel.cases[0].values, **values})
    return built.variants, case_binding(kernel, built, case, typical(TARGETS[target])).known


def default(name, target="sm90", **values):
    return configs.default_config(*known_for(name, target, **values))


def microseconds(name, **values):
    variants, known = known_for(name, **values)
    config = configs.default_config(variants, known)
    return configs.estimate(configs.variant_of(config, variants), config, known)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", ["linear", "gated_linear", "int4_linear"])
def test_few_tiles_are_split_and_many_are_large(name, target):
    assert default(name, target, M=1, N=512, K=16384)["split.k"] > 1
    large = default(name, target, M=8192, N=8192, K=8192)
    assert large.get("split.k", 1) == 1 and large["tile.m"] * large["tile.n"] >= 8192
    assert large["stages"] >= 2


@pytest.mark.parametrize(("name", "values"), [("linear", {}), ("scaled_linear", {"fast": False})])
def test_tiles_of_two_widths_fill_a_wave_on_hopper_alone(name, values):
    values |= {"M": 600, "N": 4096, "K": 4096}
    chosen = default(name, **values)
    assert (chosen["variant"], {chosen["tile.m"], chosen["tile.n"]}) == ("hopper", {128, 160})
    assert default(name, "sm100", **values)["variant"] == "product"


def test_uneven_tiles_with_long_sums_are_taken_from_a_counter():
    experts = {"E": 16, "M": 400, "P": 3200, "N": 4096}
    assert default("expert_linear", K=6144, **experts)["grid"] == "dynamic"
    assert default("expert_linear", K=512, **experts)["grid"] != "dynamic"


def test_a_tile_holds_segments_that_are_longer_than_the_mean():
    assert default("expert_linear", E=64, M=125, P=1000, N=2048, K=1408)["tile.p"] == 32


def test_a_short_sum_is_not_warp_specialised_where_that_gains_nothing():
    assert default("batched_product", B=16, M=1500, N=1496, K=128)["variant"] == "product"
    tiny = default("batched_product", B=24, M=300, N=256, K=128)
    assert (tiny["variant"], tiny["grid"]) == ("product", "tiles")
    assert default("block_scaled_linear", M=256, N=4096, K=7168)["variant"] == "hopper"  # its blocks alone are short


def test_the_estimate_is_near_the_roofline_where_a_gemm_is():
    assert 1 < microseconds("linear", M=1, N=28672, K=8192) / (2 * 28672 * 8192 / 3.0e6) < 1.3
    assert 1 < microseconds("linear", M=8192, N=8192, K=8192) / (2 * 8192**3 / 989e6) < 1.45


@pytest.mark.parametrize("name", ["linear", "block_scaled_linear", "int4_linear"])
def test_a_sweep_of_the_rows_needs_few_configurations(name):
    chosen = (default(name, M=round(1.3**power), N=4096, K=4096) for power in range(35))
    # The count of split-K's parts is an argument, and needs no compile.
    assert len({tuple((each | {"split.k": 1, "split.g": 1}).items()) for each in chosen}) <= 13

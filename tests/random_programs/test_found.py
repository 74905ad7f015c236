"""Every variant of the kernels that once failed."""

import re

import pytest
import torch

from kdsl.runtime import configs
from tests.building import H100, ROOT, stock
from tests.schedules.exercising import exercise, wide

TEXT = (ROOT / "tests/random_programs/found.kspec").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", re.findall(r"^kernel (\w+)", TEXT, re.MULTILINE))
def test_it_is_right(build, device, name):
    exercise(build(TEXT), name, device, cases=1)


def test_a_bound_that_no_element_reads_does_not_set_a_loop_going_for_ever(build, device):
    x, keep = torch.ones(2, 5, device=device), torch.tensor([[True] * 5, [False] * 5], device=device)
    ends = torch.tensor([5, 2**30], device=device)
    for results in build(TEXT).results("unread_bound", {"x": x, "keep": keep, "ends": ends}):
        assert results["y"].tolist() == [[0.25] * 5, [0] * 5]


def test_nor_does_one_that_is_read_only_inside_an_empty_range(build, device):
    built = build("""
        kernel f(x: f32[M, N], ends: i64[M], lens: i32[M]) -> (y: f32[M, N], z: f32[M]):
            for m < M, n in 5..N:
                y[m, n] = sum(k < ends[m]: x[m, k])
            z[m] = sum(j < lens[m]: max(k in 1..ends[m]: x[m, k]))
    """)
    inputs = {"x": torch.ones(2, 5, device=device), "ends": torch.full((2,), 2**40, device=device)}
    for results in built.results("f", inputs | {"lens": torch.zeros(2, dtype=torch.int32, device=device)}):
        assert not results["y"].any() and not results["z"].any()


@pytest.mark.parametrize(
    "value",
    [
        "sum(j < N if wanted: sum(k < ends[m]: m))",
        "sum(k < ends[m] if keep[m, k]: 1) if keep[m, n] else 0",
        "sum(j < sum(s < N: keep[0, s]): sum(k < ends[m]: m))",
    ],
)
def test_nor_one_that_an_option_or_a_mask_leaves_unread(build, device, value):
    built = build(f"""
        kernel f(keep: bool[M, N], ends: i64[M], const wanted = false) -> (y: i32[M, N]):
            y[m, n] = {value}
    """)
    keep, ends = torch.zeros(2, 5, dtype=torch.bool, device=device), torch.full((2,), 2**40, device=device)
    for results in built.results("f", {"keep": keep, "ends": ends}):
        assert not results["y"].any()


def test_an_inner_loop_of_64_bits_compiles_after_an_outer_one_of_32(build):
    with wide():
        assert build(TEXT).compile("wide_start", {"x": torch.ones(3, 1), "first": torch.zeros(3, dtype=torch.int64)})


@pytest.mark.parametrize("keys", [0, 16])
def test_the_hopper_variant_is_not_offered_empty_keys_whose_strides_it_would_not_get(keys):
    q, k = (torch.ones(1, 1, length, 64, dtype=torch.float16) for length in (16, keys))
    trial = stock().trial("attention", {"q": q, "k": k, "v": k})
    hopper = configs.variant_of({"variant": "hopper"}, trial.built.variants)
    known = trial.binding.known | H100
    assert configs.is_legal(hopper, configs.with_defaults(hopper, {"operands": "given"}, known), known) == (keys > 0)


def test_a_sum_of_bytes_with_a_range_for_each_row_compiles(build):
    built = build("""
        kernel f(x: i8[M, K], w: i8[N, K], depth: i32[M] in 0..K + 1, scale: f32) -> (y: f32[M, N]):
            y[m, n] = sum(k < depth[m]: x[m, k] * scale * w[n, k])
    """)
    ones = torch.ones(5, 64, dtype=torch.int8)
    inputs = {"x": ones, "w": ones, "depth": torch.arange(5, dtype=torch.int32), "scale": 0.5}
    assert built.compile("f", inputs)
    assert built.module.f(**inputs)[:, 0].tolist() == [0, 0.5, 1, 1.5, 2]

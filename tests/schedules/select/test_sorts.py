"""The merge sort of loaded ranges, wide keys and weights, against PyTorch's stable sort of each row."""

import itertools

import pytest
import torch

from tests.schedules.exercising import wide
from tests.schedules.select.support import INF, NAN, SORTS, assert_same, awkward_rows, results, stable_sort


@pytest.fixture
def cu(device):
    """Segments that are empty, that end with a run and that span runs, and some rows after the last."""
    ends = [0, 0, 5, 1024, 1030, 3200, 3200, 70001] if device == "cuda" else [0, 0, 5, 1000, 1090]
    return torch.tensor(ends, dtype=torch.int32)


@pytest.fixture
def merged(build, device):
    return lambda name, **inputs: results(build(SORTS[name]), name, device, inputs, ["merged"])["merged"]


def spans(cu):
    return [slice(*each) for each in itertools.pairwise(cu.tolist())]


def drawn(high, *shape):
    return torch.randint(high, shape, generator=torch.Generator().manual_seed(high))


def wide_keys(length):
    """Many share either half."""
    halves = torch.tensor([0, 1, -1, 2**31 - 1, -(2**31), 12345])
    return halves[drawn(6, length)] << 32 | halves[drawn(5, length)] & 2**32 - 1


def cutoffs(x, w, mass):
    """For weights that add up exactly."""
    values, places = stable_sort(x, len(x) + 1)
    rank = (w.double()[places[:-1]].cumsum(0) < mass[:, None]).sum(1)
    return values[torch.where(mass != mass, len(x), rank)] + 0


def test_segments_of_wide_keys(merged, cu):
    key = wide_keys(int(cu[-1]) + 7)
    got = merged("wide_segments", key=key, cu=cu)
    for span in spans(cu):
        values, places = stable_sort(key[span])
        assert_same(got["values"][span], values, span)
        assert_same(got["places"][span], span.start + places, span)


def test_a_mass_for_each_segment(merged, cu):
    p, mass = drawn(64, int(cu[-1]) + 7) / 64, cu.diff() / 4
    got = merged("segment_nucleus", p=p, mass=mass, cu=cu)
    for span, own in zip(spans(cu), mass[:, None], strict=True):
        assert_same(got["kept"][span], p[span] * (p[span] >= cutoffs(p[span], p[span], own)), span)


@pytest.mark.gpu
def test_a_mass_for_each_point_of_a_segment(merged, cu):
    x, w = awkward_rows(int(cu[-1]))[2], drawn(8, int(cu[-1])) / 8
    mass = drawn(2**12, len(x)) / 8 * 2.0 ** (drawn(14, len(x)) - 7)
    got = merged("segment_quantiles", x=x, w=w, mass=mass, cu=cu)
    for span in spans(cu):
        assert_same(got["least"][span][:500], cutoffs(x[span], w[span], mass[span][:500]), span)


def test_weights_round_for_each_mass_as_they_do_in_a_search(build, device):
    x = torch.arange(150.0)[None].flip(1)
    w = 2.0 ** torch.linspace(-149, 127, 150)[None]
    mass = torch.cat([w.cumsum(1)[0, ::3], torch.tensor([0.0, -0.0, -1.0, INF, NAN, -NAN, 3.4e38, 1e-45, 3e-45])])
    found = results(
        build(SORTS["quantiles"]), "quantiles", device, {"x": x, "w": w, "mass": mass[None]}, ["row", "merged"]
    )
    assert_same(found["merged"]["least"], found["row"]["least"], "merged")
    assert len(found["merged"]["least"].unique()) > 40


@pytest.mark.parametrize("length", [150, 1])
@pytest.mark.sampled(2)
def test_integer_weights_of_wide_keys(merged, length):
    key, count = wide_keys(length), drawn(3, length).int() - (drawn(9, length) == 0).int()
    wanted = stable_sort(key.repeat_interleave(count.clamp(min=0)), length)[0]
    assert_same(merged("repeated", key=key, count=count)["expanded"], wanted, "expanded")


@pytest.mark.parametrize("is_wide", [False, True])
@pytest.mark.sampled(2)
def test_ranges_that_overlap_until_there_is_no_room(merged, is_wide):
    x = awkward_rows(1100)[0]
    lo, hi = torch.tensor([[9, 700, 50, 3, 0, 1099], [1000, 790, 20, 60, 40, 1100]], dtype=torch.int32)
    with wide(is_wide):
        got = merged("ranges", x=x, lo=lo, hi=hi, R=64)
    for row, (start, end) in enumerate(zip(lo, hi, strict=True)):
        values, places = stable_sort(x[start:end], 64)
        assert_same(got["values"][row], values, row)
        assert_same(got["places"][row], torch.where(places < 0, -1, start + places), row)


def test_the_ranks_of_a_paged_row_are_a_loaded_range_too(merged):
    x, table, lens = drawn(100, 20, 4).float(), drawn(20, 3, 6).int(), torch.tensor([21, 0, 7], dtype=torch.int32)
    wanted = [x[pages].flatten()[:length].sort().values[1:-1].sum() for pages, length in zip(table, lens, strict=True)]
    assert_same(merged("paged", x=x, table=table, lens=lens)["trimmed"], torch.stack(wanted), "trimmed")


def test_each_token_of_a_packed_batch_has_a_row(merged):
    score, cu = awkward_rows(4)[:4], torch.tensor([0, 1, 4], dtype=torch.int32)
    wanted = [stable_sort(row[:length], 4)[1] for row, length in zip(score, (1, 1, 2, 3), strict=True)]
    assert_same(merged("earlier", score=score, cu=cu)["places"], torch.stack(wanted), "places")


def test_sorted_rows_are_added_up_over_a_segment(merged):
    x, cu = drawn(50, 6, 9).float(), torch.tensor([0, 2, 2, 5], dtype=torch.int32)
    wanted = [stable_sort(x[span] - x[span].amax(1, keepdim=True))[0].sum(0) for span in spans(cu)]
    assert_same(merged("pooled", x=x, cu=cu)["total"], torch.stack(wanted), "total")


@pytest.mark.parametrize("x", [awkward_rows(40)[:1], wide_keys(40)[None]], ids=["f32", "i64"])
@pytest.mark.sampled(2)
def test_keys_whose_type_the_call_decides(merged, x):
    assert_same(merged("any_type", x=x)["values"], stable_sort(x)[0], "values")

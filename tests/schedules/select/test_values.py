"""Every method against PyTorch's stable sort, on the values that methods get wrong."""

import itertools
from unittest import mock

import pytest
import torch

from kdsl import reference
from kdsl.schedules.select import sampled
from tests.random_programs.strategies import numbered
from tests.random_programs.test_slice import assert_passes
from tests.schedules.exercising import scattered, wide
from tests.schedules.select.support import INF, NAN, SPECS, assert_same, awkward_rows, results, stable_sort


@pytest.mark.parametrize(
    ("length", "count", "variants"),
    [
        (37, 5, ("row", "streamed", "groups", "merged")),
        (37, 1025, ["looped"]),
        (37, 40, ("row", "streamed", "groups")),
        (1, 2, ("row", "streamed")),
        (0, 2, ("row", "groups")),
        (2201, 70, ("streamed", "groups", "filtered")),
        (37, 40, ["filtered"]),
    ],
)
@pytest.mark.sampled(2)
def test_the_best_few(build, device, length, count, variants):
    x = awkward_rows(length)
    values, places = stable_sort(x, count)
    for variant, got in results(build(SPECS["best"]), "best", device, {"x": x, "K": count}, variants).items():
        assert_same(got["places"], places, variant)
        assert_same(got["values"], values, variant)


@pytest.mark.parametrize(("length", "variants"), [(1025, ["merged"]), (9001, ["merged"]), (50, ["row"])])
@pytest.mark.sampled(2)
def test_a_sort(build, device, length, variants):
    x = awkward_rows(length)[: 6 if length < 100 else 1]
    values, places = stable_sort(x)
    for variant, got in results(build(SPECS["sort"]), "sort", device, {"x": x}, variants).items():
        assert_same(got["places"], places, variant)
        assert_same(got["values"], values, variant)


@pytest.mark.parametrize(
    ("ranks", "is_wide"), [([9, 7, 0, 20, 3, 36], False), ([-1, 37, 2**31 - 1, -(2**31), 36, 5], True)]
)
def test_a_loaded_rank(build, device, ranks, is_wide):
    x, k = awkward_rows(37), torch.tensor(ranks, dtype=torch.int32)
    at = torch.where((k >= 0) & (k < 37), k, 37).long()[:, None]
    value, place = (each.gather(1, at)[:, 0] for each in stable_sort(x, 38))
    with wide(is_wide):
        found = results(build(SPECS["kth"]), "kth", device, {"x": x, "k": k}, ("row", "radix", "looped"))
    for variant, got in found.items():
        assert_same(got["place"], place, variant)
        assert_same(got["value"], value, variant)


@pytest.mark.parametrize("misleads", [False, True])
def test_a_rank_of_a_long_row_is_right_whatever_its_sample_shows(build, device, misleads):
    x, k = awkward_rows(2049)[[0, 2, 3]], torch.tensor([40, 1500, 2049], dtype=torch.int32)
    value, place = (each.gather(1, k.long()[:, None])[:, 0] for each in stable_sort(x, 2050))
    with mock.patch.object(sampled, "_DEVIATIONS", -1.0 if misleads else sampled._DEVIATIONS):
        built = build(SPECS["kth"] + "# with a window that is too narrow\n" * misleads)
    for variant, got in results(built, "kth", device, {"x": x, "k": k}, ["filtered"]).items():
        assert_same(got["place"], place, variant)
        assert_same(got["value"], value, variant)


def test_each_segment_of_a_packed_batch_is_sorted(build, device):
    x, cu = awkward_rows(3400)[0], torch.tensor([0, 0, 5, 1024, 1030, 3200, 3200, 3350], dtype=torch.int32)
    ordered, places = torch.zeros_like(x), []
    for start, end in itertools.pairwise(cu.tolist()):
        ordered[start:end] = stable_sort(x[start:end])[0]
        best = stable_sort(x[start:end], 3)[1]
        places.append(torch.where(best < 0, -1, start + best))
    (got,) = results(build(SPECS["packed"]), "packed", device, {"x": x, "cu": cu}, ["merged"]).values()
    assert_same(got["ordered"], ordered, "ordered")
    assert_same(got["places"], torch.stack(places), "places")


@pytest.mark.parametrize("size", [9, 25])
@pytest.mark.sampled(2)
def test_a_rank_of_a_short_window(build, device, size):
    text = SPECS["windows"].replace("j < 9", f"j < {size}").replace("N + 8", f"N + {size - 1}")
    x, rank = awkward_rows(64), torch.arange(65 - size, dtype=torch.int32) % (size + 2) - 1
    values, places = stable_sort(x.unfold(1, size, 1), size + 1)
    at = (rank % (size + 1)).long()[:, None].expand(len(x), -1, 1)
    for variant, got in results(build(text), "windows", device, {"x": x, "rank": rank}).items():
        assert_same(got["value"], values.gather(2, at)[..., 0], variant)
        assert_same(got["place"], places.gather(2, at)[..., 0], variant)


@pytest.mark.parametrize("name", ["retrieved", "nearest"])
@pytest.mark.sampled(2)
def test_a_wide_product_is_selected_from_by_its_tiles_maxima(build, device, name):
    generator = torch.Generator().manual_seed(0)
    q, x = (torch.randint(-2, 3, (rows, 16), generator=generator).half() for rows in (3, 777))  # exact, with ties
    x[700, 0], allowed = NAN, torch.arange(777) % 400 > 70
    inputs, z = {"q": q, "x": x, "K": 3}, -(q[:, None] - x).float().square().sum(2)
    if name == "retrieved":
        inputs, z = inputs | {"allowed": allowed}, (q.float() @ x.float().T).where(allowed, -INF)
    (got,) = results(build(SPECS[name]), name, device, inputs, ["tile_maxima_row"]).values()
    assert_same(got["ids"], stable_sort(z, 3)[1], "ids")


def test_a_gemm_selects_in_its_epilogue(build, device):
    generator = torch.Generator().manual_seed(0)
    x, w = (torch.randint(-1, 2, (rows, 40), generator=generator).half() for rows in (19, 23))  # exact, with ties
    z = x.float() @ w.float().T
    values, places = stable_sort(z, 5)
    (got,) = results(build(SPECS["router"]), "router", device, {"x": x, "w": w, "K": 5}, ["whole_rows"]).values()
    assert_same(got["ids"], places, "ids")
    torch.testing.assert_close(got["gate"], (values - z.logsumexp(1, keepdim=True)).exp())


CUTOFFS = [  # a mass, and the least of 5, 4, 4, 2 and 1 that it takes with weights of 0, 1/4, 1/4, 3/8 and 1/8
    *[(mass, 5) for mass in (0.0, -1.0, -INF)],
    *[(mass, 4) for mass in (1e-45, 0.25, 0.5)],
    *[(mass, 2) for mass in (0.50000006, 0.875)],
    (1.0, 1),
    *[(mass, -INF) for mass in (1.0000001, 3e38, INF, NAN)],
]


@pytest.mark.parametrize("scale", [1.0, 2.0**-120])
@pytest.mark.sampled(2)
def test_a_cutoff_is_exact_where_the_weights_are(build, device, scale):
    mass, least = torch.tensor([each for each in CUTOFFS if scale == 1 or each[0] != 1e-45]).T
    x, w = (torch.tensor(each).repeat(len(mass), 1) for each in ([4.0, 1, 5, 2, 4], [0.25, 0.125, 0, 0.375, 0.25]))
    inputs, built = {"x": x, "w": w * scale, "mass": mass * scale}, build(SPECS["nucleus"])
    for variant, got in results(built, "nucleus", device, inputs, ("row", "radix", "looped")).items():
        assert_same(got["least"], least, variant)
    assert reference.expect(built.program.kernel("nucleus"), inputs).mismatch({"least": least}) is None


def test_every_method_gives_one_cutoff_of_a_long_row(build, device):
    x = awkward_rows(1100)[2:].clone()
    x[2] = x[0] * 4
    w, mass = x.softmax(1), torch.tensor([0.9, 0.3, 0.95, 0.999])
    totals = w.double().gather(1, stable_sort(x)[1]).cumsum(1)
    least = stable_sort(x)[0].gather(1, (totals < mass[:, None]).sum(1, keepdim=True))[:, 0]
    for variant, got in results(build(SPECS["nucleus"]), "nucleus", device, {"x": x, "w": w, "mass": mass}).items():
        assert_same(got["least"], least, variant)


@pytest.mark.parametrize("strays", [[], [-1, 6, 6, -(2**31), 2**31 - 1, 77, -1]])
def test_a_counting_sort_is_right_for_any_key(build, device, strays):
    ids = torch.randint(6, (1100,), generator=torch.Generator().manual_seed(0), dtype=torch.int32)
    ids[1020 : 1020 + len(strays)] = torch.tensor(strays)
    for variant, got in results(build(SPECS["bucketed"]), "bucketed", device, {"ids": ids}, ["counting"]).items():
        assert_same(got["rows"], ids.argsort(stable=True), variant)
        assert_same(got["starts"], (ids < torch.arange(7)[:, None]).sum(1), variant)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
@pytest.mark.sampled(2)
def test_integers_at_their_limits(build, device, dtype):
    least, most = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    key = torch.tensor([[3, most, least, -1, most, 0, least, most // 2, most // 2 + 1, least + 1, 3]], dtype=dtype)
    built = build(SPECS["integers"])
    for variant, got in results(built, "integers", device, {"key": key, "K": 13}, ("row", "merged")).items():
        assert_same(got["places"], stable_sort(key)[1], variant)
        assert_same(got["values"], stable_sort(key, 13)[0], variant)
        assert got["narrow"].tolist() == [-(2**15)], variant


@pytest.mark.parametrize("number", range(24))
@pytest.mark.sampled(12)
def test_a_random_program(device, number):
    assert assert_passes(numbered(2, number, "select", device == "cuda"), device).configs


@pytest.mark.parametrize("name", SPECS)
@pytest.mark.sampled(11)
def test_every_variant_matches_the_reference(build, device, name):
    built = build(SPECS[name])
    kernel = built.program.kernel(name)
    inputs = reference.make_inputs(kernel, reference.small_cases(kernel, 1)[0])
    for variant, got in results(built, name, device, scattered(inputs)).items():
        assert reference.expect(kernel, inputs).mismatch(got) is None, variant

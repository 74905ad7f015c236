"""A bound that the spec never reads is junk here, so a loop that it set going would never end."""

import pytest
import torch

from kdsl.schedules import plan_kernel
from kdsl.tuning.checking import usual_configs
from tests.building import on
from tests.schedules.exercising import watched

JUNK = 2**31 - 2**20
SIGNATURE = "x: f32[M, N], w: f32[D], keep: bool[M, N], lens: i32[M], ends: i32[M], const wanted = false"
SUM = "sum(k < ends[m]: k)"  # 3 in the first row, and junk in the second


def arguments(**changes):
    keep = torch.tensor([[False, True, True], [False] * 3])
    lens, ends = torch.tensor([2, 0]).int(), torch.tensor([3, JUNK]).int()
    return {"x": torch.ones(2, 3), "w": torch.ones(0), "keep": keep, "lens": lens, "ends": ends} | changes


@pytest.fixture
def check(build, device):
    def check(outputs, lines, wanted, **changes):
        built = build(f"kernel f({SIGNATURE}) -> ({outputs}):\n" + "".join(f"    {line}\n" for line in lines))
        with watched(device):
            results = built.results("f", on(device, arguments(**changes)))
        assert results
        for result in results:
            assert {name: result[name].tolist() for name in wanted} == wanted
        return built

    return check


@pytest.mark.parametrize(
    "value",
    [
        f"sum(d: w[d] * {SUM})",
        "sum(d: sum(k < ends[m]: w[d]))",
        "sum(d, k < ends[m]: w[d])",
        f"sum(d: w[d] * sum(j < ends[m] if j != 1: {SUM}))",
    ],
)
def test_under_a_reducer_over_an_empty_dimension(check, value):
    check("y: f32[M]", [f"y[m] = {value}"], {"y": [0, 0]})


def test_for_an_empty_output(check):
    check("y: f32[M, D]", [f"y[m, d] = w[d] * {SUM}"], {"y": [[], []]})


def test_for_an_empty_output_beside_another(check):
    lines = [f"y[m, d] = w[d] * {SUM}", "z[m] = sum(n: x[m, n])"]
    check("y: f32[M, D], z: f32[M]", lines, {"y": [[], []], "z": [3, 3]})


def test_for_attention_whose_values_have_no_features(build, device):
    built = build("""
        kernel f(q: f16[B, I, D], k: f16[B, J, D], v: f16[B, J, E], lens: i32[B]) -> (o: f16[B, I, E]):
            o[b, i, e] = attend(j < lens[b]: sum(d: q[b, i, d] * k[b, j, d]), v[b, j, e])
    """)
    q = torch.ones(1, 16, 16).half()
    inputs = {"q": q, "k": q, "v": q[..., :0], "lens": torch.tensor([JUNK]).int()}
    for result in built.results("f", on(device, inputs)):
        assert result["o"].shape == (1, 16, 0)


@pytest.mark.parametrize(
    ("value", "first_row"),
    [
        (f"{SUM} if keep[m, n] else 0", [0, 3, 3]),
        (f"{SUM} if keep[m, n] and {SUM} > n + 1 else 0", [0, 3, 0]),
        (f"sum(j < N if keep[m, j]: {SUM})", [6, 6, 6]),
        (f"sum(j < lens[m] - n: {SUM})", [6, 3, 0]),
        (f"sum(j < lens[m]: sum(i < j: {SUM}))", [3, 3, 3]),
        (f"sum(j < ends[m] if j != 1: {SUM}) if keep[m, n] else 0", [0, 6, 6]),
        (f"sum(n if keep[m, n]: {SUM} + sum(n < ends[m]: 1)) + 0 * x[m, n]", [12, 12, 12]),
    ],
)
@pytest.mark.sampled(2)
def test_under_a_condition_or_range_on_an_index_that_the_loop_lacks(check, value, first_row):
    built = check("y: f32[M, N]", [f"y[m, n] = {value}"], {"y": [first_row, [0, 0, 0]]})
    assert built.compile("f", arguments())


@pytest.mark.parametrize(
    ("value", "first_row"),
    [
        ("sum(j < lens[m]: sum(k < ends[m]: j))", [3, 3, 3]),
        ("sum(k < ends[m]: n) if x[m, n] + m != 2 else 0", [0, 3, 6]),
        (f"{SUM} if sum(j < lens[m]: 1) > 0 else 0", [3, 3, 3]),
        (f"({SUM} if lens[m] > 0 else 0) + (max(k < ends[m]: k) if keep[m, 1] else 0)", [5, 5, 5]),
        (f"{SUM} if wanted else 0", [0, 0, 0]),
    ],
)
def test_in_a_lane_that_has_no_work(check, value, first_row):
    built = check("y: f32[M, N]", [f"y[m, n] = {value}"], {"y": [first_row, [0, 0, 0]]})
    assert built.compile("f", arguments())


def test_in_a_row_of_a_tile_whose_outer_range_is_empty(check):
    check("y: i32[1]", ["y[0] = sum(m: sum(j < lens[m]: sum(k < ends[m]: j)))"], {"y": [3]})


@pytest.mark.parametrize("equation", ["for m, k < ends[m]:\n        z[m, k] = 1", f"z[m, n] = {SUM} * x[m, n]"])
def test_for_an_output_that_is_absent(check, equation):
    check("y: f32[M], z: f32[M, N] if wanted", ["y[m] = sum(n: x[m, n])", equation], {"y": [3, 3]})


def test_in_the_range_of_an_absent_output_that_is_added_to(check):
    lines = ["y[m] = sum(n: x[m, n])", "for m, k < ends[m]:", "    z[m, k % 2] += 1"]
    check("y: f32[M], z: f32[M, N] if wanted", lines, {"y": [3, 3]})


def test_in_the_range_of_equations_whose_conditions_differ(check):
    lines = ["for m if keep[m, 1]:", "    for k < ends[m]:", "        y[m, k % 2] += 1"]
    lines += ["for m if lens[m] > 0:", "    for k < ends[m]:", "        z[m, k % 2] += 2"]
    check("y: f32[M, 2], z: f32[M, 2]", lines, {"y": [[2, 1], [0, 0]], "z": [[4, 2], [0, 0]]})


def test_in_the_range_of_an_equation_through_a_reducer(build, device):
    built = build(f"""
        kernel f({SIGNATURE}) -> (y: f32[M, 2]):
            for m if keep[m, 1]:
                for j < {SUM}:
                    y[m, j % 2] += 1
    """)
    assert built.module.f(**on(device, arguments())).tolist() == [[2, 1], [0, 0]]


def test_two_loops_that_are_each_others_condition(check):
    a, b = "sum(j < lens[m]: 1)", "sum(k < ends[m]: k)"
    lines = [f"y[m] = {b} if {a} > 0 else -1", f"z[m] = {a} if {b} > 0 else -1"]
    check("y: i32[M], z: i32[M]", lines, {"y": [3, -1], "z": [2, 0]}, ends=torch.tensor([3, 2]).int())


def test_a_zero_divisor_in_a_condition_that_an_option_rules_out(build, device):
    built = build("""
        kernel f(ends: i32[M], const size = 0) -> (y: i32[M]):
            y[m] = (sum(k < ends[m]: k) if M // size > 1 and 8 % size == 0 else 1) if size != 0 else -1
    """)
    inputs = {"ends": torch.tensor([3, JUNK]).int()}
    for result in built.results("f", on(device, inputs)):
        assert result["y"].tolist() == [-1, -1]
    assert built.compile("f", inputs)


def test_a_guard_does_not_cost_a_product_the_tensor_cores(build):
    built = build("""
        kernel f(q: f16[B, I, D], k: f16[B, J, D], v: f16[B, J, E], lens: i32[B], keep: bool[B, E]) -> (
            o: f16[B, I, E], lse: f32[B, I]
        ):
            let s = sum(d: q[b, i, d] * k[b, j, d])
            o[b, i, e] = attend(j < lens[b]: s, v[b, j, e]) if keep[b, e] else 0
            lse[b, i] = logsumexp(j < lens[b]: s) if keep[b, 0] else 0
    """)
    assert plan_kernel(built.program.kernel("f")).schedule == "stream"


def outputs(built, device, inputs):
    """Of each variant, without the reference, which would go through the whole of these ranges."""
    trial = built.trial("f", on(device, inputs))
    with watched(device):
        return [trial.run(config)["y"] for config in usual_configs(trial.built.variants, trial.binding.known)]


def test_before_a_loaded_range_that_is_empty(build, device):
    built = build(f"kernel f({SIGNATURE}) -> (y: f32[M]):\n    y[m] = sum(k < ends[m], j < lens[m]: k + j)\n")
    assert {tuple(each.tolist()) for each in outputs(built, device, arguments())} == {(9, 0)}


@pytest.mark.parametrize(("dtype", "greatest"), [("i32", 2**31 - 1), ("i64", 2**63 - 1)])
@pytest.mark.parametrize(
    ("line", "term"),
    [
        ("y[b, m, n] = sum(k < lens[b] if k < N: x[b, m, k])", 1),
        ("y[b, m, n] = sum(k in -lens[b]..N if k >= 0: x[b, m, k])", 1),
        ("y[b, m, n] = sum(k < lens[b] if k < N: x[b, m, k] * x[b, n, k])", 2),
        ("for b, m < lens[b] if m < N:\n        y[b, m, n] = sum(k: x[b, m, k] * x[b, n, k])", 2),
    ],
)
def test_the_greatest_integer_as_a_length_that_a_condition_caps(build, device, dtype, greatest, line, term):
    built = build(f"kernel f(x: f16[B, N, N], lens: {dtype}[B]) -> (y: f32[B, N, N]):\n    {line}\n")
    lens = torch.tensor([greatest], dtype=torch.int32 if dtype == "i32" else torch.int64)
    results = outputs(built, device, {"x": torch.full((1, 5, 5), 2.0).half(), "lens": lens})
    assert set(torch.stack(results).flatten().tolist()) == {5 * 2**term}


@pytest.mark.parametrize(
    "line",
    [
        "y[b, m, n] = sum(k in min(j if x[b, j, 0] > 1: j)..N: x[b, m, k])",
        "y[b, m, n] = sum(k in lo[b]..hi[b]: x[b, m, k])",
        "for b, m in lo[b]..hi[b]:\n        y[b, m, n] = sum(k: x[b, m, k] * x[b, n, k])",
    ],
)
def test_an_empty_range_at_the_limits_of_its_type(build, device, line):
    built = build(f"kernel f(x: f16[B, N, N], lo: i32[B], hi: i32[B]) -> (y: f32[B, N, N]):\n    {line}\n")
    lo, hi = torch.tensor([[2**31 - 1, 100], [5, -(2**31)]]).int()
    results = outputs(built, device, {"x": torch.ones(2, 5, 5).half(), "lo": lo, "hi": hi})
    assert set(torch.stack(results).flatten().tolist()) == {0}


def test_a_bound_in_a_row_past_the_last_segment(build, device):
    built = build("""
        kernel f(starts: i32[E + 1] splits M, x: f32[M, N], count: i32[M]) -> (y: f32[M, N]):
            for e < E, m in starts[e]..starts[e + 1], n:
                y[m, n] = x[m, n] / sum(n < count[m]: x[m, n])
    """)
    inputs = {"starts": torch.arange(3).int(), "x": torch.ones(3, 4), "count": torch.tensor([4, 2, JUNK]).int()}
    assert {tuple(each[:, 0].tolist()) for each in outputs(built, device, inputs)} == {(0.25, 0.5, 0)}


def test_no_bounds_check_runs_to_a_bound_that_is_unused_or_wrong(build):
    f = build("""
        kernel f(x: f32[N], pages: i32[B, W], rows: i32[B], lens: i32[B], const S = 2) -> (y: f32[B, W]):
            for b < B, i < rows[b]:
                y[b, i] = sum(j < lens[b]: x[pages[b, j // S] * S + j - j // S * S])
    """).module.f
    x, pages, lens = torch.arange(4.0), torch.tensor([[1, 0]] * 2).int(), torch.tensor([3, JUNK]).int()
    assert f(x, pages, torch.tensor([1, 0]).int(), lens).tolist() == [[5, 0], [0, 0]]
    with pytest.raises(ValueError, match="'lens'"):
        f(x, pages, torch.tensor([1, 1]).int(), lens)

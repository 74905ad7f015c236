"""The language's corners, against results worked out from its definition."""

import pytest
import torch

from kdsl.diagnostics import SpecError
from kdsl.reference import evaluate, expect
from kdsl.reference.binding import Binding
from tests.reference.support import INF, NAN, STOCK, kernel_of, run, same


@pytest.fixture(autouse=True, params=[1, 2**16], ids=["point_by_point", "at_once"])
def chunk(request, monkeypatch):
    monkeypatch.setattr(Binding, "chunk", request.param)


@pytest.mark.parametrize(
    ("reducer", "wanted"),
    [
        ("sum(k < n[b]: x[k])", [0, 1, 4]),
        ("mean(k < n[b]: x[k])", [0, 1, 2]),
        ("max(k < n[b]: x[k])", [-INF, 1, 3]),
        ("min(k < n[b]: x[k])", [INF, 1, 1]),
        ("argmax(k < n[b]: x[k])", [-1, 0, 1]),
        ("logsumexp(k < n[b]: x[k] - inf)", [-INF, -INF, -INF]),
        ("logsumexp(k < n[b]: x[k] if k == 0 else -inf)", [-INF, 1, 1]),
        ("attend(k < n[b]: 0, x[k])", [0, 1, 2]),
        ("attend(k < n[b]: -inf if k == 0 else 5, x[k])", [0, 0, 3]),
        ("attend(k < n[b]: -1e30 if k == 0 else 5, x[k])", [0, 1, 3]),
        ("i32(max(k < n[b]: k))", [-(2**31), 0, 1]),
        ("sum(k < n[b]: 1)", [0, 1, 2]),
        ("mean(k if k < n[b]: x[k])", [0, 1, 2]),
        ("sum(i < n[b], j in i..n[b]: x[j])", [0, 1, 7]),
        ("sum(k in n[b]..1: x[0])", [4, 0, 0]),
    ],
)
def test_reducers_over_short_domains(reducer, wanted):
    signature = "(x: f32[K], n: i32[B]) -> (y: f32[B])"
    assert run(signature, f"y[b] = {reducer}", x=[1, 3, NAN], n=[-3, 1, 2]) == wanted


@pytest.mark.parametrize(("element", "limit"), [("i32", 2**31), ("i64", 2**63)])
def test_integer_extremes_of_nothing(element, limit):
    x = torch.zeros(0, dtype=getattr(torch, f"int{element[1:]}"))
    signature = "<T: i32 | i64>(x: T[K]) -> (y: i64[2])"
    assert run(signature, "y[0] = max(k: x[k])", "y[1] = min(k: x[k])", x=x) == [-limit, limit - 1]


def test_nan_propagates():
    lines = ("y[0] = max(k: x[k])", "y[1] = min(k: x[k])", "y[2] = maximum(x[1], 9)", "y[3] = logsumexp(k: x[k])")
    assert same(run("(x: f32[K]) -> (y: f32[4])", *lines, x=[1, NAN, 2]), [NAN] * 4)


def test_argmax_takes_the_first_and_counts_nan_as_greatest():
    x = [[1, 5, 5, 2], [INF, NAN, 3, NAN], [-INF] * 4]
    assert run("(x: f32[M, K]) -> (y: i64[M])", "y[m] = argmax(k: x[m, k])", x=x) == [1, 1, 0]
    assert run("(x: f32[M, K]) -> (y: i64[M])", "y[m] = argmax(k in 2..K: x[m, k])", x=x) == [2, 3, 2]


@pytest.mark.parametrize(
    ("element", "x", "wanted"),
    [
        ("bf16", [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-8 + 2**-23, INF], [1, 1 + 2**-6, 1 + 2**-7, INF]),
        ("f16", [65519, 65520, -1e9, 2**-25, 3 * 2**-25], [65504, INF, -INF, 0, 2**-23]),
        ("e4m3", [17, 19, 1e9, -INF, NAN, 2**-10], [16, 20, 448, -448, NAN, 0]),
        ("e5m2", [9, 11, 1e9, INF], [8, 12, 57344, 57344]),
        ("i8", [0.5, 1.5, -2.5, 300, -INF, NAN], [0, 2, -2, 127, -128, 0]),
        ("u8", [-3, 254.5, 300], [0, 254, 255]),
        ("i32", [2.5, -3.5, NAN], [2, -4, 0]),
        ("bool", [0, -0.0, 0.25, NAN], [0, 0, 1, 1]),
    ],
)
def test_stores_and_casts_round_alike(element, x, wanted):
    assert same(run(f"(x: f32[N]) -> (y: {element}[N])", "y[n] = x[n]", x=x), wanted)
    assert same(run("(x: f32[N]) -> (y: f32[N])", f"y[n] = {element}(x[n])", x=x), wanted)


def test_integers_narrow():
    x = [2**32 + 5, -200, 2**62 + 1]
    assert run("(x: i64[N]) -> (y: i32[N])", "y[n] = x[n]", x=x) == [5, -200, 1]
    assert run("(x: i64[N]) -> (y: i8[N])", "y[n] = x[n]", x=x) == [127, -128, 127]
    assert run("(x: i64[N]) -> (y: i64[N])", "y[n] = x[n] + 1", x=x) == [each + 1 for each in x]


@pytest.mark.parametrize(
    "expression",
    ["a // b", "a % b", "a / b", "a ** 3", "a & b", "a | b", "a ^ b", "a >> 1", "a << 2", "~a", "-abs(a)", "a < b"],
)
def test_integer_operators_follow_python(expression):
    pairs = [(7, 2), (-7, 2), (7, -2), (-7, -1), (0, 4)]
    lines = ("let a = x[n, 0]", "let b = x[n, 1]", f"y[n] = {expression}")
    wanted = [eval(expression, {"a": a, "b": b}) for a, b in pairs]
    assert run("(x: i32[N, 2]) -> (y: f32[N])", *lines, x=pairs) == wanted


def test_floats_divide_downwards():
    lines = ("y[0] = x[0] // 2", "y[1] = x[0] % 2", "y[2] = floor(x[0])", "y[3] = ceil(x[0])", "y[4] = x[0] ** -1")
    assert run("(x: f32[1]) -> (y: f32[5])", *lines, x=[-0.5]) == [-1, 1.5, -1, 0, -2]


@pytest.mark.parametrize(
    "line",
    [
        "y[b] = x[n[b]] if ok[b] else 0",
        "y[b] = 2 * (ok[b] and x[n[b]] > 0)",
        "y[b] = 2 * (not (not ok[b] or x[n[b]] < 0))",
        "y[b] = sum(k < n[b]: 2) if ok[b] else 0",
        "y[b] = sum(c < B, k < n[c] if ok[c] and c == b: x[k + 1])",
        "y[b] = sum(c < B if c == b and ok[c]: sum(k < n[c]: x[k + 1]))",
        "y[b] = 2 // n[b] if ok[b] else 0",
        "for b if ok[b]:\n        for k < n[b]:\n            y[b] += x[k + 1]",
    ],
)
def test_guarded_memory_may_be_wild(line):
    signature = "(x: f32[K], n: i64[B], ok: bool[B]) -> (y: f32[B])"
    assert run(signature, line, x=[NAN, 2], n=[2**60, 1, -(2**63), 0], ok=[False, True, False, False]) == [0, 2, 0, 0]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("y[b] = x[n[b]]", r"in x\[n\[b\]\], the subscript n\[b\] is 1000000000, outside 0..2"),
        ("y[b] = x[-n[b]]", "is -1000000000"),
        ("y[b] = sum(k < n[b]: x[k])", r"the subscript k is \d+, outside 0..2"),
        ("y[b] = sum(k < n[n[b]]: 1)", r"in n\[n\[b\]\]"),
        ("y[n[b]] += 1", r"in y\[n\[b\]\]"),
        ("y[b] = 1 // n[b]", "divides by zero"),
    ],
)
def test_a_live_access_out_of_range_is_an_error(line, message):
    with pytest.raises(SpecError, match=message):
        run("(x: f32[K], n: i32[B]) -> (y: f32[B])", line, x=[1, 2], n=[0, 10**9])


def test_an_inner_index_shadows_an_outer_one():
    assert run("(x: f32[N]) -> (y: f32[N])", "y[n] = x[n] * sum(n: x[n] - min(n: x[n]))", x=[1, 2, 4]) == [4, 8, 16]
    lines = ("for b < B, t in cu[b]..cu[b + 1]:", "    y[t] = b + sum(b < B: x[t] * cu[b])")
    signature = "(x: f32[N], cu: i32[B + 1] splits N) -> (y: f32[N])"
    assert run(signature, *lines, x=[1, 2, 3, 4], cu=[0, 1, 1, 3]) == [2, 6, 8, 0]


def test_a_bound_may_use_an_outer_index():
    assert run("(x: f32[N]) -> (y: f32[N])", "y[n] = sum(k < n + 1: x[k])", x=[1, 2, 4]) == [1, 3, 7]


def test_accumulation_rounds_once():
    signature = "(inout y: bf16[V], id: i32[N], x: f32[N])"
    assert run(signature, "y[id[t]] += x[t]", y=[256, 7], id=[0, 0, 0, 0], x=[0.5] * 4) == [258, 7]
    signature = "(id: i32[N], const V = 3) -> (count: i64[V])"
    assert run(signature, "count[id[t]] += 1", "count[0] += 2 ** 60", id=[2, 0, 2]) == [2**60 + 1, 0, 2]


def test_reads_see_memory_as_it_was():
    lines = ("x[m, 0] = x[m, 1]", "x[m, 1] = x[m, 0]")
    assert run("(inout x: f32[M, 3])", *lines, x=[[1, 2, 3]]) == [[2, 1, 3]]


def test_optional_arguments_and_outputs():
    kernel = kernel_of(
        "(x: f32[], w: f32[]?, k: i32 = 2) -> (y: f32[], z: f32[] if w)", "y = x * k + (w ?? 9)", "z = w"
    )
    x = torch.tensor([3.0])
    assert {name: each.item() for name, each in evaluate(kernel, {"x": x}).items()} == {"y": 15}
    assert {name: each.item() for name, each in evaluate(kernel, {"x": x, "w": x, "k": 1}).items()} == {"y": 6, "z": 3}
    assert expect(kernel, {"x": x}).mismatch({"y": torch.tensor(14.0)}).startswith("y[] is 14, but should be 15")


def test_a_type_option_may_be_a_dtype():
    results = evaluate(STOCK.kernel("group_quant"), {"x": torch.tensor([[1.0, -4.0]]), "group": 2, "Q": torch.int8})
    assert results["y"].tolist() == [[32, -127]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": torch.ones(2, 3)}, "'w' is missing"),
        ({"x": torch.ones(2, 3), "w": torch.ones(4)}, "'w' has a dimension of 4"),
        ({"x": torch.ones(2, 3), "w": torch.ones(3, 1)}, r"'w' has the shape \[3, 1\]"),
        ({"x": torch.ones(2, 3).int(), "w": torch.ones(3)}, "'x' is torch.int32"),
        ({"x": torch.ones(2, 3), "w": torch.ones(3), "epss": 1}, "did you mean 'eps'"),
    ],
)
def test_a_bad_call_is_an_error(arguments, message):
    with pytest.raises(SpecError, match=message):
        evaluate(STOCK.kernel("rms_norm"), arguments)

import math

import pytest
import torch

from kdsl.diagnostics import SpecError
from kdsl.reference import evaluate, make_inputs, small_cases
from kdsl.semantics import Case, load_text
from kdsl.semantics.workloads import size_fault
from tests.reference.support import STOCK, kernel_of, stock_inputs


def test_arguments_come_in_order_with_defaults_worked_out():
    arguments = stock_inputs("attention", "window", B=1, G=2, R=2, I=3, J=5, D=16, E=4)
    assert list(arguments) == [each.name for each in STOCK.kernel("attention").parameters]
    assert arguments["q"].shape == (1, 4, 3, 16)
    assert [arguments[name] for name in ("scale", "causal", "window", "cap", "slope")] == [0.25, True, 3, None, None]


def test_a_seed_decides_the_values():
    first, again, other = (stock_inputs("add_rms_norm", seed=seed, M=3, N=5) for seed in (0, 0, 1))
    assert torch.equal(first["x"], again["x"])
    assert not torch.equal(first["x"], other["x"])
    assert not torch.equal(first["x"], first["residual"])


@pytest.mark.parametrize("element", ["e4m3", "e5m2", "i8"])
def test_values_are_finite_varied_and_off_centre(element):
    x = stock_inputs("scaled_linear", Q=element, M=100, N=1, K=100)["x"].float()
    assert x.isfinite().all()
    assert x.mean() > 0.2 * x.std()
    assert len(x.unique()) > 50


def test_a_workload_gives_values_equations_and_orders():
    text = """
kernel k(x: f32[A, B, C], n: i32[A], cu: i32[A + 1], s: f32[]?, f: f32) -> (y: f32[A, B, C]):
    y[a, b, c] = x[a, b, c] * n[a] * cu[a + 1] * (s ?? 1) * f
workload k w:
    A = 3
    B = 4
    C = 5
    step = 2
    s = 0.5
    f = 7
    n[a] = step * a + 1
    cu[a] = sum(i < a: n[i])
    order x = (1, 2, 0)
"""
    (kernel,) = load_text(text).kernels
    arguments = make_inputs(kernel, kernel.cases[0])
    assert (arguments["x"].shape, arguments["x"].stride()) == ((3, 4, 5), (1, 15, 3))
    assert [arguments[name].tolist() for name in ("n", "cu", "s")] == [[1, 3, 5], [0, 1, 4, 9], 0.5]
    assert arguments["f"] == 7


@pytest.mark.parametrize(("tokens", "pages"), [(2, 3), (12, 3), (20, 3), (100, 1000)])
def test_unique_entries_differ_and_include_padding(tokens, pages):
    slot = stock_inputs("kv_write", N=tokens, G=1, D=1, E=1, P=pages, S=4)["slot"]
    used = slot[slot >= 0]
    assert slot.min() == -1 and slot.max() < 4 * pages
    assert len(used.unique()) == len(used) == min(tokens - 1, 4 * pages)


@pytest.mark.parametrize(("segments", "rows"), [(0, 4), (1, 9), (4, 9), (5, 2), (3, 0)])
def test_splits_keep_their_promise(segments, rows):
    ends = set()
    for seed in range(8):
        starts = stock_inputs("expert_linear", seed=seed, M=2, K=1, N=1, E=segments, P=rows)["starts"]
        assert starts[0] == 0 and starts[-1] <= rows and (starts.diff() >= 0).all()
        assert segments < 2 or (starts.diff() == 0).any()
        ends.add(int(starts[-1]))
    assert not segments or not rows or min(ends) < max(ends) == rows


def test_a_range_is_reached_at_both_ends():
    label = stock_inputs("cross_entropy", M=5, V=1000)["label"]
    assert (label.min(), label.max()) == (0, 999)


@pytest.mark.parametrize(
    ("line", "low", "high"),
    [
        ("y[t] = x[id[t]]", 0, 19),
        ("y[t] = x[2 * id[t] + 3]", 0, 8),
        ("y[t] = x[id[t] - 1]", 1, 20),
        ("y[t] = x[id[t] // 2]", 0, 39),
        ("y[t] = sum(k < id[t]: x[k])", 0, 20),
        ("y[t] = x[id[id[t]]]", 0, 19),
        ("y[t] = x[t // id[t] % N]", 1, 50),
        ("y[t] = x[t + id[t]] if t + id[t] < N else 0", 0, 50),
    ],
)
def test_a_range_is_inferred_from_the_uses(line, low, high):
    kernel = kernel_of("(x: f32[N], id: i32[M]) -> (y: f32[M])", line)
    arguments = make_inputs(kernel, Case("", {"N": 20, "M": 50}))
    assert (arguments["id"].min(), arguments["id"].max()) == (low, high)
    assert evaluate(kernel, arguments)["y"].any()


def test_an_offset_and_a_length_share_the_room():
    signature = "(x: f32[N], start: i32[B], n: i32[B], shift: i32) -> (y: f32[B])"
    kernel = kernel_of(signature, "y[b] = sum(k < n[b]: x[start[b] + k + shift])")
    arguments = make_inputs(kernel, Case("", {"N": 40, "B": 9}))
    start, n = int(arguments["start"].max()), int(arguments["n"].max())
    assert min(start, n) > 10 and start + n + arguments["shift"] == 40


def test_asks_for_a_range_that_it_cannot_infer():
    kernel = kernel_of("(x: f32[N], id: i32[M]) -> (y: f32[M])", "y[t] = x[id[t] - 100]")
    with pytest.raises(SpecError, match=r"(?s)valid values for 'id'.*'in lo\.\.hi'"):
        make_inputs(kernel, Case("", {"N": 20, "M": 5}))


def test_what_goes_under_a_root_is_positive():
    kernel = kernel_of("(g: f32[N], v: f32[N]) -> (y: f32[N])", "y[n] = g[n] / sqrt(0.9 * v[n] + g[n] * g[n])")
    arguments = make_inputs(kernel, Case("", {"N": 99}))
    assert arguments["g"].min() < 0 < arguments["v"].min()


@pytest.mark.parametrize("kernel", STOCK.kernels, ids=lambda kernel: kernel.name)
def test_small_cases_are_valid_and_cover_every_choice(kernel):
    cases = small_cases(kernel)
    assert cases == small_cases(kernel) and len(cases) <= 6
    choices = {each.name: each.choices for each in (*kernel.type_variables, *kernel.options)}
    for name, listed in choices.items():
        default = cases[0].values[name]
        assert {case.values[name] for case in cases} == set(
            listed or ({0, 1} if isinstance(default, bool) else {default})
        )
    for parameter in (*kernel.inputs, *kernel.scalars):
        assert {parameter.name in case.given for case in cases} == {False, parameter.optional}
    for case in cases:
        sizes = [case.values[name] for name in kernel.sizes]
        assert size_fault(kernel, case) is None
        assert len(set(sizes)) == len(sizes) and min(sizes) > 1
        assert max(each.numel() for each in make_inputs(kernel, case).values() if torch.is_tensor(each)) < 40_000


@pytest.mark.parametrize(
    "requirement",
    ["M == N", "M % 16 == 0 and N % M == 0", "N == 3 * M + 1", "N > 1000", "N & (N - 1) == 0", "M == 1", "N == M * M"],
)
def test_small_cases_meet_requirements(requirement):
    kernel = kernel_of("(x: f32[M, N]) -> (y: f32[M, N])", f"require {requirement}", "y[m, n] = x[m, n]")
    cases = small_cases(kernel, count=3)
    assert [size_fault(kernel, case) for case in cases] == [None] * 3
    assert all(math.prod(case.values.values()) < 4000 for case in cases)


def test_small_cases_leave_out_forbidden_options():
    signature = "(x: f32[N], const a = false, const b = false, const c = false) -> (y: f32[N])"
    cases = small_cases(kernel_of(signature, "require not (a and b) and not c", "y[n] = x[n]"))
    assert {tuple(case.values[name] for name in "abc") for case in cases} == {(0, 0, 0), (0, 1, 0), (1, 0, 0)}


def test_says_when_no_small_sizes_fit():
    with pytest.raises(SpecError, match="give it a workload"):
        small_cases(kernel_of("(x: f32[N]) -> (y: f32[N])", "require N * N == 2", "y[n] = x[n]"))

"""What `top`, `argtop` and `cutoff` mean, what is refused, and how much the reference lets a kernel differ."""

import pytest
import torch

from kdsl.reference import expect
from tests.reference.support import INF, NAN, kernel_of, run, same, tensors
from tests.syntax.faults import assert_fault

ROW = [1.0, NAN, -0.0, 3.0, 0.0, -INF, 3.0]


def test_values_and_places_by_rank():
    assert same(
        run("(x: f32[N]) -> (y: f32[9])", "y[r] = top(j: x[j], r - 1)", x=ROW), [-INF, NAN, 3, 3, 1, 0, 0, -INF, -INF]
    )
    assert run("(x: f32[N]) -> (y: i32[9])", "y[r] = argtop(j: x[j], r - 1)", x=ROW) == [-1, 1, 3, 6, 0, 2, 4, 5, -1]
    assert run("(x: f32[N]) -> (y: i32[3])", "y[r] = argtop(j in 2..N if j % 3 == 2: x[j], r)", x=ROW) == [2, 5, -1]


@pytest.mark.parametrize(("element", "none"), [("i32", -(2**31)), ("i16", -(2**15)), ("i8", -128), ("f32", -INF)])
def test_an_integer_past_the_end_is_the_limit_of_the_type_that_takes_it(element, none):
    assert run(f"(k: i32[N]) -> (y: {element}[3])", "y[r] = top(j: k[j], r)", k=[-5, 7]) == [7, -5, none]


def test_a_cutoff_counts_all_equal_points():
    line = "y[m] = cutoff(j: x[j], j, m)"
    assert run("(x: f32[N]) -> (y: f32[8])", line, x=[9.0, 2.0, 5.0, 2.0]) == [9, 5, 5, 2, 2, 2, 2, -INF]


def accepted(signature, line, candidates, **arguments):
    kernel = kernel_of(signature, line)
    expected = expect(kernel, tensors(kernel, arguments))
    dtype = torch.int32 if "y: i32" in signature else torch.float32
    return [each for each in candidates if expected.mismatch({"y": torch.tensor(each, dtype=dtype)}) is None]


def test_only_near_ties_of_computed_keys_may_change_places():
    signature, x = "(x: f32[N]) -> (y: i32[])", [5.0, 1.0, 1.0000001, 0.5, 1.0]
    assert accepted(signature, "y = argtop(j: x[j], 2)", range(-1, 5), x=x) == [1]
    assert accepted(signature, "y = argtop(j: exp(x[j]), 2)", range(-1, 5), x=x[:3]) == [0, 1, 2]  # as far as 2 is
    assert accepted(signature, "y = argtop(j: exp(x[j]), 0)", range(-1, 5), x=x) == [0]
    assert accepted(signature, "y = argtop(j: exp(x[j]), 4)", range(-1, 5), x=x) == [3]
    assert accepted(signature, "y = argtop(j: exp(x[j]), 5)", range(-1, 5), x=x) == [-1]


def test_a_doubtful_point_moves_only_the_ranks_behind_it():
    signature, x, values = "(x: f32[N]) -> (y: f32[])", [3.0, 0.0, -2.0, -7.0], [3, 0, -2, -7]
    assert accepted(signature, "y = top(j if exp(x[j]) != 1: x[j], 0)", values, x=x) == [3]
    assert accepted(signature, "y = top(j if exp(x[j]) != 1: x[j], 1)", values, x=x) == [0, -2]


def test_a_mass_that_rounding_could_miss_allows_the_next_point():
    signature, x = "(x: f32[N], p: f32) -> (y: f32[])", [9.0, 3.0, 1.0, -9.0]
    assert accepted(signature, "y = cutoff(j: x[j], exp(0 * x[j]), p)", x, x=x, p=1.5) == [3]
    assert accepted(signature, "y = cutoff(j: x[j], exp(0 * x[j]), p)", x, x=x, p=2.0) == [3, 1]


@pytest.mark.parametrize(
    ("line", "message", "hint"),
    [
        ("y[i] = $top(j: x[j])", "takes 2 arguments, not 1", "top(j: term, rank)"),
        ("y[i] = $cutoff(j: x[j], 1)", "takes 3 arguments, not 2", "term, weight, mass"),
        ("y[i] = top(j: x[j], $j)", "rank of 'top' cannot depend on 'j'", "another name"),
        ("y[i] = cutoff(j: x[j], 1, $x[j])", "mass of 'cutoff' cannot depend on 'j'", "another name"),
        ("y[i] = argtop(j: x[j], $x[i])", "a rank must be an integer", ""),
        ("y[i] = top($j, k < 2: x[j] * k, i)", "takes one index", "with // and %"),
        ("y[i] = $topk(x, 3)", "topk", "argtop(j: x[j], r)"),
        ("for r < N + 1:\n        $y[argtop(j: x[j], r)] = r", "may write one element", "+="),
        ("for r < N:\n        $y[argtop(j if x[j] > 0: x[j], r)] = r", "may write one element", "+="),
        ("for r < N:\n        $y[argtop(j: x[j] * r, r)] = r", "may write one element", "+="),
    ],
)
def test_a_fault_is_located(line, message, hint):
    assert_fault(f"kernel f(x: f32[N]) -> (y: f32[N]):\n    {line}", message, hint)

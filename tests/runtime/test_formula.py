import subprocess
import sys

import pytest

from kdsl.runtime import formula


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("cdiv(N, 4) * tile.n", 24),
        ("N / 5", 2),
        ("float(N) / 4.0", 2.5),
        ("-N // 4", -3),
        ("fit(N, 100)", 16),
        ("fit(N, 7)", 4),
        ("fit(0, 0)", 1),
        ("tiles(N - 20, 4)", 0),
        ("divides(1, 0)", False),
        ("1 if N > 20 and 1 / 0 else 2", 2),
    ],
)
def test_values(text, wanted):
    assert formula.evaluate(text, {"N": 10, "tile.n": 8}) == wanted


def test_division_of_sizes_is_exact():
    with pytest.raises(ArithmeticError, match="10 is not a multiple of 4"):
        formula.evaluate("N / 4", {"N": 10})


@pytest.mark.parametrize("text", ["open('x')", "N.__class__", "[N]", "(lambda: 1)()", "N[0]"])
def test_nothing_runs_as_python(text):
    with pytest.raises((KeyError, ValueError)):
        formula.evaluate(text, {"N": 10})


def test_variables_leave_out_functions():
    assert set(formula.variables("cdiv(max, tile.n) + max(N, 1)")) == {"max", "tile.n", "N"}


@pytest.mark.parametrize(
    ("text", "result", "wanted"),
    [
        ("3 * X + K", 21, 3),
        ("K / X", 3, 4),
        ("X / 2", 3, 6),
        ("K - X", 2, 10),
        ("cdiv(X, 2)", 3, None),
        ("0 * X", 0, None),
    ],
)
def test_solving(text, result, wanted):
    assert formula.solve(text, "X", result, {"K": 12}) == wanted


def test_a_long_sum_does_not_nest_too_deeply():
    assert formula.evaluate(" + ".join(["N * N"] * 250), {"N": 2}) == 1000


def test_formulas_and_choices_need_neither_torch_nor_triton():
    modules = "configs, description, formula, layout, rates, targets"
    script = f"import sys; from kdsl.runtime import {modules}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "kdsl.runtime.configs" in loaded and not {"torch", "triton"} & set(loaded)

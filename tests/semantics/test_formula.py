import random

import pytest

from kdsl.diagnostics import SpecError
from kdsl.runtime.formula import evaluate
from kdsl.semantics import build
from kdsl.semantics.expr import FALSE, ONE, TRUE, Const, Knob, Size, Term
from kdsl.semantics.formula import config, equal, fit, gpu, maximum, minimum, replaced, text, where

M, N, TILE = Size("M"), Size("N"), Knob("tile.m")


@pytest.mark.parametrize(
    ("formula", "wanted"),
    [
        (TRUE & (M > 0) & TRUE, "M > 0"),
        ((M > 0) & ((N > 0) & (M > 0)), "M > 0 and N > 0"),
        (((M > 0) | gpu.tma) & ~(N <= 4), "(M > 0 or gpu.tma) and N > 4"),
        (1 * M * (N * (TILE // 2)) + 0 * N, "M * N * (tile.m // 2)"),
        (maximum(M, maximum(N, M), 16), "max(M, N, 16)"),
        (where(FALSE, M, where(equal(config.loads, "tma"), 2, N)), "2 if config.loads == 'tma' else N"),
        (Knob("tile.if") + Size("lambda"), "tile.if_ + lambda_"),
    ],
)
def test_formulas_are_simplified_and_have_no_spare_brackets(formula, wanted):
    assert text(formula) == wanted


def random_formula(rng, values, depth):
    """With its value, which Python's own operators give."""
    if not depth:
        return rng.choice([*values.items(), *((Const(n), n) for n in (0, 1, 3))])
    (a, x), (b, y), (c, z) = (random_formula(rng, values, rng.randrange(depth)) for _ in range(3))
    return rng.choice(
        [
            (a + b, x + y),
            (a - b, x - y),
            (a * b, x * y),
            (-a % 7, -x % 7),
            (a // maximum(b, 1), x // max(y, 1)),
            (minimum(a, b, c), min(x, y, z)),
            (where(~(a < b) | equal(b, c), a, c), x if not x < y or y == z else z),
            (where((a >= b) & ((b > c) | (a <= c)), b, c), y if x >= y and (y > z or x <= z) else z),
        ]
    )


def test_the_runtime_gives_a_printed_formula_its_value():
    rng = random.Random(0)
    for _ in range(300):
        values = {each: rng.randint(-9, 40) for each in (M, N, TILE, gpu.sms)}
        formula, wanted = random_formula(rng, values, 4)
        assert evaluate(text(formula), {text(name): value for name, value in values.items()}) == wanted, text(formula)


def test_substitution_is_simultaneous_and_simplifies():
    formula = where(config.stages > 1, M, fit(N // TILE, Term("tile.m_1") * config.pieces))
    changes = {TILE: TILE // 2, config.stages: ONE, config.pieces: ONE}
    assert text(replaced(formula, changes)) == "fit(N // (tile.m // 2), tile.m_1)"


@pytest.mark.parametrize("mistake", [lambda: not gpu.tma, lambda: max(TILE, M), lambda: 0 < TILE < 64])
def test_a_condition_has_no_truth_value_before_the_call(mistake):
    with pytest.raises(TypeError, match="only a call"):
        mistake()


def test_a_long_sum_is_printed_and_a_shared_graph_is_refused():
    assert text(build.total([M] * 1500)).count("M") == 1500
    doubled = M
    for _ in range(60):
        doubled += doubled
    with pytest.raises(SpecError, match="written out in full"):
        text(doubled)

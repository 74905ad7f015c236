"""Small sizes are found for shapes that must divide exactly."""

import pytest

from kdsl.reference import small_cases
from kdsl.semantics import load_text
from kdsl.semantics.workloads import size_fault


@pytest.mark.parametrize(
    ("given", "made"),
    [
        ("H, W", "H / P * (W / P)"),
        ("D, H, W", "D / 2 * (H / P) * (W / P) + 1"),
        ("N", "N / 3, N / 5, N / 7, N / P"),
        ("N", "N / P / 3 / 5"),
        ("N, A, B, C", "N / (A * B * C * P)"),
        ("H, G, D", "H / G, D / (2 * P), G / 2"),
        ("M, N", "(M + 1) / P, M * N / 128, (N - 2) / 3"),
        ("N", "N / (P - 14) if P > 14 else N"),
    ],
)
def test_exact_divisions_are_met(given, made):
    x, y = (", ".join("0" for _ in shape.split(", ")) for shape in (given, made))
    text = f"kernel k(x: f32[{given}], const P = 14) -> (y: f32[{made}]):\n    y[{y}] = x[{x}]"
    (kernel,) = load_text(text).kernels
    cases = small_cases(kernel)
    assert len(cases) == 2
    assert [size_fault(kernel, case) for case in cases] == [None, None]


def test_one_size_divides_another_where_the_spec_divides_them():
    kernel = load_text("""kernel grouped(x: f32[H], s: f32[G]) -> (y: f32[H]):
    y[h] = x[h] * s[h // (H // G)]
""").kernel("grouped")
    assert [case.values["H"] % case.values["G"] for case in small_cases(kernel, 3)] == [0, 0, 0]

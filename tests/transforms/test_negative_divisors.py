"""A negative divisor's runs do not start at its multiples, as blocks, groups and pages do."""

import pytest

from tests.schedules.contract.support import made_up

PRODUCT = (
    "kernel f(x: f16[M, K], w: i8[N, K], s: f16[N, 8], {}) -> (y: f32[M, N]):\n    y[m, n] = sum(k: x[m, k] * {})\n"
)
ATTENTION = """kernel f(q: f16[4, M, K], k: f16[N, N, K], {}) -> (y: f32[4, M, K]):
    y[h, m, e] = attend(j < N: sum(d: q[h, m, d] * k[{}, d]), k[{}, e])
"""
SPECS = {
    "a block's scale": PRODUCT.format("{0}", "w[n, k] * s[n, k // {1} + 3]"),
    "a scale in a factor": PRODUCT.format("{0}", "f16(w[n, k] * s[n, k // {1} + 3])"),
    "a scale for several columns": PRODUCT.format("{0}", "w[n, k] * s[n // {1} + 3, k // 32]"),
    "a group of heads": ATTENTION.format("{0}", *["h // {1} + 3, j"] * 2),
    "a page": ATTENTION.format("{0}", *["j // {1} + 3, -(j % {1}) % N"] * 2),
}
DIVISORS = [("const g = -32", "g"), ("u: f16[R]", "(R - 40)"), ("u: f16[R]", "-32")]


@pytest.mark.parametrize("divisor", DIVISORS, ids=lambda each: each[1])
@pytest.mark.parametrize("case", SPECS)
@pytest.mark.sampled(5)
def test_it_matches_the_reference(build, device, case, divisor):
    built = build(SPECS[case].format(*divisor))
    built.check("f", made_up(built, "f", device, M=19, N=20, K=96))


def test_a_positive_option_keeps_the_tensor_cores(build, device):
    built = build(SPECS["a block's scale"].format("const g = 32", "g"))
    trial = built.trial("f", made_up(built, "f", device, M=19, N=20, K=96))
    config = trial.built.choose(trial.binding).config
    assert config["variant"] == "product"
    assert trial.mismatch(config) is None

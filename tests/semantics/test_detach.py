"""`detach` is the identity, and no part of the compiler but the gradients sees it."""

import re

import pytest

from kdsl.semantics import load_text
from kdsl.semantics.expr import Op, walk

HEAD = "kernel f<T: half>(x: T[M, K], w: T[N, K], at: i32[M], s: f32) -> (y: T[M, N]):\n    y[m, n] = "


@pytest.mark.parametrize(
    "value",
    [
        "sum(k: detach(x[m, k]) * w[n, k])",
        "detach(sum(k: detach(x[m, k] * w[n, k]))) * detach(s)",
        "log(detach(1 + x[m, 0])) + (detach(exp(w[n, 0])) - 1)",
        "x[detach(at[m]), detach(K - 1)] * detach(2.0) * w[n, i32(detach(s))]",
    ],
)
def test_the_equations_are_those_without_it(value):
    (kernel,), (plain,) = (load_text(HEAD + each).kernels for each in (value, re.sub("detach", "", value)))
    assert kernel.equations[0].value is plain.equations[0].value
    assert any(isinstance(each, Op) and each.op == "detach" for each in walk(kernel.differentiable[0].value))

"""Hints for what users of other tools type. Each must say what to write, and be right."""

import pytest
import torch
from torch.nn import functional

from kdsl.diagnostics import SpecError
from kdsl.semantics import load_text
from kdsl.syntax.habits import FORMULAS

HINTS = {
    "cumsum(x[i])": "sum(j <= i: x[j])",
    "cumsum(k: x[k])": "sum(j <= i: x[j])",
    "torch.cumsum(x, 0)": "sum(j <= i: x[j])",
    "softmax(j: x[j])": "attend(j: score, value)",
    "F.scaled_dot_product_attention(x, x, x)": "attend(j: score, value)",
    "f64(x[i])": "write f32",
    "double(x[i])": "write f32",
    "float32(x[i])": "write f32(x)",
    "int(x[i])": "i32(floor(x))",
    "square(x[i])": "x * x",
    "x[i] + 1e-6f": "no suffix",
    "x[i] + 1.f": "no suffix",
    "i + 1ULL": "no suffix",
    "x[i] > 0 ? 1 : 2": "a if c else b",
    "exp((i > 0) ? 1 : 2)": "a if c else b",
    "torch.rsqrt(x[i])": "write rsqrt(x), with no module",
    "tl.math.exp2(x[i])": "write exp2(x), with no module",
    "std::exp(x[i])": "write exp(x)",
    "torch.nn.functional.silu(x[i])": "x * sigmoid(x)",
    "F.softplus(x[i])": "log1p(exp(-abs(x)))",
    "np.where(i > 0, 1, 2)": "a if condition else b",
    "tl.sum(x, 0)": "sum(k: x[k])",
    "x.to(f32)": "f32(x)",
    "x[i].to(tl.float32)": "f32(x)",
    "x[i].float()": "f32(x)",
    "(x[i] + 1).exp()": "no methods: write exp(x)",
    "x[i].clamp_(0, 1)": "minimum(maximum(x, lo), hi)",
    "x.max()": "max(k: x[k])",
    "x.shape[0]": "N in x: f32[N]",
    "len(x)": "N in x: f32[N]",
    "x.T": "x[n, m]",
    "math.pi": "write pi",
    "M_PI": "write pi",
    "-np.inf": "write inf",
    "float('-inf')": "-inf",
    "nan": "isnan(x)",
    "__expf(x[i])": "write exp(x)",
    "rsqrtf(x[i])": "write rsqrt(x)",
    "fmaxf(x[i], 0)": "a if a > b or isnan(b) else b",
    "__float_as_int(x[i])": "bitcast(x, i32)",
    "(float)i": "f32(x)",
    "x[threadIdx.x]": "an index",
    "sum(x, dim=0)": "sum(k: x[m, k])",
    "sum(x[k] for k in range(N))": "sum(k < K: x[k])",
    "clamp(x[i], min=0)": "minimum(maximum",
    "x[..., i]": "no slices",
    "0 if x is None else 1": "a ?? b",
}
TYPES = {"f64": "no 64-bit floats", "torch.bfloat16": "write bf16", "int32_t": "write i32", "long": "write i64"}


def hint_for(text):
    with pytest.raises(SpecError) as caught:
        load_text(text)
    return caught.value.diagnostics[0].hint


@pytest.mark.parametrize("typed", HINTS)
def test_an_expression_from_elsewhere(typed):
    assert HINTS[typed] in hint_for(f"kernel f(x: f32[N]) -> (y: f32[N]):\n    y[i] = {typed}\n")


@pytest.mark.parametrize("typed", TYPES)
def test_a_type_from_elsewhere(typed):
    assert TYPES[typed] in hint_for(f"kernel f(x: {typed}[N]) -> (y: f32[N]):\n    y[i] = x[i]\n")


def test_formulas_agree_with_pytorch_to_f32s_digits(build):
    x = torch.tensor([3e-6, -2e-7, 0.25, -0.75, 0, -18, 30, 2.5], dtype=torch.float64)
    b = x.roll(3).clamp(-2, 2) + 0.625
    rows, wanted = [], []
    for names, formula in FORMULAS.items():
        name = names.split()[0]
        function = getattr(functional, name, None) or getattr(torch, name, None)
        if function is None or name in ("where", "masked_fill", "lerp", "clamp") or name.startswith("logical"):
            continue
        has_two = "b" in formula.replace("abs", "")
        along = name.startswith(("cum", "logcum")) or name.endswith("softmax")
        result = function(x, *([b] if has_two else [0] if along else [[0]] if name == "flip" else []))
        wanted.append((result[0] if isinstance(result, tuple) else result).double().expand(len(x)))
        rows.append((name, formula if "[" in formula else f"f_{name}(x[i], x[i], z[i])", formula))
    text = "".join(f"def f_{name}(x, a, b) = {formula}\n" for name, use, formula in rows if use != formula)
    text += f"kernel f(x: f32[N], z: f32[N]) -> (y: f32[{len(rows)}, N]):\n"
    text += "".join(f"    y[{at}, i] = {use}\n" for at, (_, use, _) in enumerate(rows))
    found = build(text).module.f(x.float(), b.float()).double()
    assert len(rows) > 40
    for (name, _, _), row, right in zip(rows, found, wanted, strict=True):
        floor = 1e-6 if name in ("gelu", "log_softmax", "logcumsumexp") else 0  # as in PyTorch's own f32
        torch.testing.assert_close(row, right, rtol=2e-5, atol=floor, equal_nan=True, msg=lambda text, n=name: n + text)

"""The tolerance must accept every correct f32 kernel, and still notice small faults."""

import functools
from pathlib import Path

import pytest
import torch

from kdsl.reference import expect
from kdsl.reference.arithmetic import MONOTONE_FUNCTIONS
from tests.reference.support import INF, NAN, STOCK, kernel_of, stock_inputs, tensors
from tests.stock_models import MODELS

LONG_ROWS = [
    ("softmax", (), {"M": 1, "N": 128256}),
    ("cross_entropy", (), {"M": 2, "V": 128256}),
    ("rms_norm", (), {"M": 4, "N": 16384}),
    ("rms_norm_backward", (), {"M": 2048, "N": 17}),
    ("add_rms_norm", (), {"M": 8, "N": 4096}),
    ("layer_norm", ("w", "bias"), {"M": 4, "N": 8191}),
    ("act_and_mul", (), {"M": 4, "N": 4096, "act": "gelu_tanh"}),
    ("group_quant", (), {"M": 16, "N": 1024}),
    ("linear", ("bias",), {"M": 4, "N": 5, "K": 14336, "act": "gelu"}),
]
ATTENTION = {"B": 1, "G": 1, "R": 2, "I": 4, "J": 2048, "D": 16, "E": 16}


def judge(name, arguments):
    return expect(STOCK.kernel(name), arguments).mismatch


@pytest.mark.parametrize(("name", "given", "sizes"), LONG_ROWS, ids=[each[0] for each in LONG_ROWS])
def test_accepts_pytorch_on_long_rows(name, given, sizes):
    for seed, element in enumerate(["f32", "bf16", "f16", "f32"]):
        arguments = stock_inputs(name, *given, seed=seed, T=element, W=element, **sizes)
        assert judge(name, arguments)(MODELS[name](**arguments)) is None


@pytest.mark.parametrize("seed", range(3))
def test_accepts_any_order_of_summation(seed):
    x = torch.rand(4096, 16, generator=torch.Generator().manual_seed(seed))
    check = expect(kernel_of("(x: f32[M, N]) -> (y: f32[N])", "y[n] = sum(m: x[m, n])"), {"x": x}).mismatch
    for rows in (x, x.flip(0), x.sort(0).values, x.view(64, 64, 16).sum(0)):
        assert check({"y": functools.reduce(torch.add, rows)}) is None
    assert check({"y": x[1:].sum(0)})


def truncate(x, bits, beside):
    step = torch.exp2(beside.abs().clamp(min=1e-30).log2().floor() - bits)
    return (x / step).trunc() * step


@pytest.mark.parametrize(("element", "bits", "step", "promote"), [("bf16", 23, 16, 4096), ("e4m3", 13, 32, 128)])
def test_accepts_accumulators_that_truncate(element, bits, step, promote):
    """Tensor cores align a step's products with the accumulator. Positive terms are their worst case."""
    dtype = torch.bfloat16 if element == "bf16" else torch.float8_e4m3fn
    x, w = torch.randn(2, 4, 4096, generator=torch.Generator().manual_seed(0)).abs().to(dtype)
    y = torch.zeros(4, 4)
    for run in (x.double()[:, None] * w.double()).split(promote, -1):
        accumulator = torch.zeros(4, 4, 1).double()
        for products in run.split(step, -1):
            terms = torch.cat([accumulator, products], -1)
            accumulator = truncate(terms, bits, terms.amax(-1, keepdim=True)).sum(-1, keepdim=True)
        y += accumulator[..., 0].float()
    kernel = kernel_of(
        f"(x: {element}[M, K], w: {element}[N, K]) -> (y: f32[M, N])", "y[m, n] = sum(k: x[m, k] * w[n, k])"
    )
    assert expect(kernel, {"x": x, "w": w}).mismatch({"y": y}) is None


@pytest.mark.parametrize("element", ["f16", "bf16"])
def test_accepts_attention_with_rounded_weights_and_a_hardware_tanh(element):
    arguments = stock_inputs("attention", "cap", T=element, causal=False, cap=30.0, scale=1.0, **ATTENTION)
    q, k, v = (arguments[name] for name in "qkv")
    exact = torch.tanh(q.float() @ k.float().mT / 30)
    scores = 30 * exact * (1 + 2**-11 * torch.sin(1e4 * exact).sign())
    weights = torch.exp2(scores * 1.442695 - scores.amax(-1, keepdim=True) * 1.442695)
    o = weights.to(v.dtype).float() @ v.float() / weights.sum(-1, keepdim=True)
    assert judge("attention", arguments)({"o": o.to(v.dtype)}) is None


@pytest.mark.parametrize(
    "expression",
    [
        *(f"{name}(a)" for name in ("exp", "exp2", "sin", "cos", "tanh", "erf", "sigmoid", "floor", "ceil")),
        *(f"{name}(abs(a))" for name in ("log", "log2", "sqrt", "rsqrt")),
        *("a / b", "a % b", "a // b", "a ** 5", "a ** -2", "abs(a) ** b", "maximum(a, b)", "(a + 1000.1) - 1000.1"),
        *("1 / (1 + exp(30 * a))", "exp(exp(a))", "log(a)"),
    ],
)
def test_each_function_is_bounded_tightly(expression):
    x = torch.randn(2, 2000, generator=torch.Generator().manual_seed(0)) * 3
    x[0, :5] = torch.tensor([0, INF, -INF, NAN, 1e-40])
    lines = ("let a = x[0, n] * 1.1", "let b = x[1, n] / 3", f"y[n] = {expression}")
    check = expect(kernel_of("(x: f32[2, N]) -> (y: f32[N])", *lines), {"x": x}).mismatch
    y = eval(expression, {**vars(torch), "a": x[0] * 1.1, "b": x[1] * (1 / 3)})
    assert check({"y": y}) is None
    assert check({"y": y * (1 + 2**-12)})


def test_tf32_is_allowed_only_where_written():
    x = torch.rand(64, generator=torch.Generator().manual_seed(0))
    results = {"y": truncate(x, 10, x)}
    assert expect(kernel_of("(x: f32[N]) -> (y: f32[N])", "y[n] = tf32(x[n])"), {"x": x}).mismatch(results) is None
    assert expect(kernel_of("(x: f32[N]) -> (y: f32[N])", "y[n] = x[n]"), {"x": x}).mismatch(results)


@pytest.mark.parametrize(
    ("element", "lines", "right", "wrong"),
    [
        ("f32", ["y[n] = 5 if a < 1 else 7"], [[5, 5], [7, 5]], [5, 7]),
        ("f32", ["y[n] = floor(a)"], [[0, 0], [1, 0]], [1, 1]),
        ("f32", ["y[n] = bf16(a * 257)"], [[256, 77], [258, 77]], [256, 77.1]),
        ("bool", ["y[n] = a >= 1 and n == 0"], [[0, 0], [1, 0]], [1, 1]),
        ("i32", ["y[n] = a * 2.5"], [[2, 1], [3, 1]], [4, 1]),
        ("i32", ["y[n] = argmax(k < 2: a if k == 0 else 1)"], [[0, 1], [1, 1]], [1, 0]),
        ("i32", ["y[n] = sum(k < 3 if k <= a: 1)"], [[1, 1], [2, 1]], [2, 2]),
        ("i32", ["y[n] = sum(k < i32(floor(a)): 1)"], [[0, 0], [1, 0]], [1, 1]),
        ("f32", ["y[n] = max(k < 3 if k <= a: 2.0 * k)"], [[0, 0], [2, 0]], [2, 2]),
        ("f32", ["y[n] = x[i32(floor(a))]"], [[10, 10], [3, 10]], [3, 3]),
        ("f32", ["for n if a >= 1:", "    y[n] = 5"], [[0, 0], [5, 0]], [5, 5]),
        ("i32", ["y[i32(floor(a))] += 1"], [[2, 0], [1, 1]], [1, 3]),
    ],
)
def test_accepts_either_side_of_a_close_call(element, lines, right, wrong):
    """`a` is within rounding of 1 in the first element, and far from it in the second."""
    kernel = kernel_of(f"(x: f32[N]) -> (y: {element}[N])", "let a = x[n] * 0.1", *lines)
    check = expect(kernel, tensors(kernel, {"x": [10, 3]})).mismatch
    dtype = {"f32": torch.float32, "i32": torch.int32, "bool": torch.bool}[element]
    assert [check({"y": torch.tensor(each).to(dtype)}) for each in right] == [None, None]
    assert check({"y": torch.tensor(wrong).to(dtype)})


def test_an_exact_tie_must_round_to_even():
    kernel = kernel_of("(x: bf16[N]) -> (y: bf16[N])", "y[n] = x[n] + 1")
    check = expect(kernel, tensors(kernel, {"x": [256]})).mismatch
    assert check({"y": torch.tensor([256]).bfloat16()}) is None
    assert check({"y": torch.tensor([258]).bfloat16()})


def test_rejects_a_dropped_cast():
    arguments = stock_inputs("add_rms_norm", T="bf16", W="bf16", M=2, N=4096)
    x, residual, w = (arguments[name] for name in ("x", "residual", "w"))
    unrounded = MODELS["rms_norm"](x.float(), w)["y"].bfloat16()
    assert judge("rms_norm", {"x": x, "w": w})({"y": unrounded})
    unit = torch.nn.functional.rms_norm(x.float() + residual.float(), (4096,), eps=1e-6)
    assert judge("add_rms_norm", arguments)({"x": unit.bfloat16() * w, "residual": x + residual})


def test_rejects_a_padded_mean():
    x = stock_inputs("layer_norm", T="bf16", M=2, N=1023)["x"]
    centred = x.float() - x.float().sum(-1, keepdim=True) / 1024
    y = centred * (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt()
    assert judge("layer_norm", {"x": x})({"y": y.bfloat16()})


@pytest.mark.parametrize(
    ("name", "values", "skipped"),
    [
        ("linear", {"T": "bf16", "M": 8, "N": 8, "K": 14336}, 32),
        ("scaled_linear", {"M": 8, "N": 8, "K": 8192}, 128),
        ("block_scaled_linear", {"M": 8, "N": 8, "K": 7168}, 128),
    ],
)
def test_rejects_a_skipped_tile_of_a_product(name, values, skipped):
    arguments = stock_inputs(name, **values)
    check = judge(name, arguments)
    arguments["x"].view(torch.uint8)[:, -skipped * arguments["x"].element_size() :] = 0
    assert check(MODELS[name](**arguments))


def test_rejects_a_skipped_tile_of_a_long_row():
    logits, label = stock_inputs("cross_entropy", T="bf16", M=1, V=128256)["logits"], torch.tensor([0])
    assert judge("cross_entropy", {"logits": logits, "label": label})(MODELS["cross_entropy"](logits[:, :-128], label))


def test_rejects_a_skipped_tile_of_keys():
    arguments = stock_inputs("attention", T="bf16", **ATTENTION)
    shorter = {name: arguments[name][:, :, 32:] for name in "kv"}
    assert judge("attention", arguments)(MODELS["attention"](**arguments | shorter))


def test_the_manual_lists_the_bounds_in_use():
    manual = (Path(__file__).parents[2] / "docs" / "checking.md").read_text()
    rows = [line.split(" | ") for line in manual.splitlines() if line.startswith("| `")]
    for name in MONOTONE_FUNCTIONS.keys() - {"hardware_tanh", "tf32"}:
        function = MONOTONE_FUNCTIONS[name]
        relative = next(row[1] for row in rows if f"`{name}`" in row[0])
        assert relative == f"{function.roundoffs}" + (f" + {function.growth} abs(x)" if function.growth else "")

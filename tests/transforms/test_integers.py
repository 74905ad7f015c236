"""Integers at the ends of their types, against Python's, which never wrap."""

import itertools
import math

import pytest
import torch

from kdsl import reference
from kdsl.reference.elements import TORCH_DTYPES
from kdsl.schedules.planner import plan_kernel
from kdsl.semantics import load_text, static
from tests.building import on
from tests.schedules.exercising import wide
from tests.schedules.nest.test_values import with_tiles

LOW, HIGH = -(2**31), 2**31 - 1
EDGES = [LOW, LOW + 1, -2_000_000_000, -65536, -1, 1, 3, 46341, 2_000_000_000, HIGH]


def i32(value):
    return (value - LOW) % 2**32 + LOW


@pytest.fixture
def check(build, device):
    """The reference and every variant must give these values."""

    def check(text, wanted, **inputs):
        built = build(text)
        (kernel,) = built.program.kernels
        for result in [reference.evaluate(kernel, inputs), *built.results(kernel.name, on(device, inputs))]:
            for name, values in wanted.items():
                found = result[name].flatten().tolist()
                assert found == (pytest.approx(values, rel=1e-5) if result[name].is_floating_point() else values), name

    return check


# Each is both a spec's expression and Python's.
EXPRESSIONS = {
    "i64": [
        "a + b", "a - b", "a * b", "-a", "abs(a)", "a ** 2", "a // b", "a << 9", "a << (b & 31)", "1 << b % 63",
        "a * s", "s + s", "a * 3000", "(a + b if a > 0 else a - b) | 1", "~(a * b)", "a * b + c", "N * N * k * k",
        "(70000 if a > 0 else 1) * k", "(a & 65535) * (b & 65535)", "u * u * u * u", "u * u * u * N * N",
        "(a if k > 0 else c) * b", "(a + b if k < 0 else b) + b", "(a if k > 0 else u) * N",
    ],
    "i32": [
        "(a + b) // 2", "(a * b) % 1000003", "(a * b) >> 32", "a * b // HIGH // 4", "minimum(maximum(a * b, -5), 5)",
        "a >> 40", "a >> u % 64", "(a << 40) & 255", "i32(a * b + 12345)", "i32(a << 28) >> 28", "cdiv(a - b, 4)",
        "u * u * u * u % 8", "cdiv(a, 7)", "cdiv(a & HIGH, 7)",
    ],
    "bool": ["a + b > 0", "a - 1 < a", "a * b == 0", "-a > 0", "abs(a) > 0", "(a & 65536) * (b & 65536)", "a + s > b"],
    "i8": ["minimum(maximum(a + b, -128), 127)"],
    "f32": ["a + b", "a * b / 3", "a * a * b", "a * a + b * b", "c * c", "c * 4 * c - c * c", "a << 50"],
}  # fmt: skip


@pytest.mark.parametrize("element", EXPRESSIONS)
def test_an_expression_does_not_wrap(check, element):
    pairs, lines = list(itertools.product(EDGES, repeat=2)), EXPRESSIONS[element]
    names = {"minimum": min, "maximum": max, "i32": i32, "cdiv": lambda a, b: -(-a // b), "HIGH": HIGH}
    names |= {"s": HIGH, "k": 50000, "N": len(pairs), "u": 255, "c": 2**40 + 1}
    convert = {"bool": bool, "f32": float}.get(element, int)
    # A kernel for each, since one that needs 64 bits would give them to the rest.
    for line in lines:
        text = f"""
            kernel f<I: int>(x: I[N], z: i32[N], w: i64[N], v: u8[N], s: i32, const k = 1) -> (y: {element}[N]):
                let a = x[n]
                let b = z[n]
                let c = w[n]
                let u = v[n]
                let HIGH = i32.max
                y[n] = {line}
        """
        x, z = torch.tensor(pairs).int().T
        inputs = {"x": x, "z": z, "w": torch.full_like(x, names["c"], dtype=torch.int64), "s": HIGH, "k": names["k"]}
        wanted = [convert(eval(line, names, {"a": a, "b": b})) for a, b in pairs]
        check(text, {"y": wanted}, **inputs, v=torch.full_like(x, 255, dtype=torch.uint8))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_reducers_of_large_integers(check, dtype):
    text = """
        kernel f<I: int>(a: I[N], len: i32[]) -> (
            total: i64[], some: i64[], half: i32[], positive: bool[], norm: f32[], mid: f32[],
            p: i64[], q: f32[], at: i32[]
        ):
            total = sum(n: a[n])
            some = sum(n < len: a[n])
            half = sum(n: a[n]) // N
            positive = sum(n < 2: a[n]) > 0
            norm = sqrt(sum(n: a[n] * a[n]))
            mid = mean(n: a[n] + a[n])
            p = prod(n < 2: a[n])
            q = prod(n < 4: a[n])
            at = argmax(n: a[n] * (n % 3))
    """
    big = 2_000_000_000
    wanted = {"total": 5 * big, "some": 2 * big, "half": big, "positive": True, "norm": big * 5**0.5, "mid": 2 * big}
    wanted |= {"p": big**2, "q": big**4, "at": 2}
    inputs = {"a": torch.full((5,), big, dtype=dtype), "len": torch.tensor(2).int()}
    check(text, {name: [value] for name, value in wanted.items()}, **inputs)


def test_a_long_sum_of_bytes(check):
    text = "kernel f(a: u8[N]) -> (y: f32[]):\n    y = sqrt(sum(n: a[n] * a[n]))"
    check(text, {"y": [57120]}, a=torch.full((224 * 224,), 255, dtype=torch.uint8))


@pytest.mark.parametrize("term", ["x[m, k] * w[n, k]", "x[m, k] * w[n, k] * s"])
def test_a_long_product_of_i8(build, device, term):
    built = build(f"kernel f(x: i8[M, K], w: i8[N, K], s: f32 = 1) -> (y: f32[M, N]):\n    y[m, n] = sum(k: {term})")
    x = torch.full((2, 2**17), -128, dtype=torch.int8, device=device)
    tiles = {"k": 2**14} if device == "cpu" else {}  # the interpreter is slow for each step
    for result in with_tiles(built, "f", {"x": x, "w": x}, **tiles):
        assert result["y"].tolist() == [[2.0**31] * 2] * 2


PRODUCTS = {
    "sum(k: (x[m, k] - c[m]) * w[n, k])": lambda x, w, c: (x - c[:, None]) @ w.T,
    "sum(k: x[m, k] * w[n, k] * c[m])": lambda x, w, c: x @ w.T * c[:, None],
    "sum(k: x[m, k] * w[n, k]) + c[m]": lambda x, w, c: x @ w.T + c[:, None],
}


@pytest.mark.parametrize("value", PRODUCTS)
def test_an_i8_product_beside_an_i32_stays_on_the_tensor_cores(check, value):
    text = f"kernel f(x: i8[M, K], w: i8[N, K], c: i32[M]) -> (y: i64[M, N]):\n    y[m, n] = {value}"
    assert plan_kernel(load_text(text).kernels[0]).schedule == "contract"
    x, c = torch.arange(17 * 40).view(17, 40).to(torch.int8), torch.tensor([LOW, HIGH] * 9)[:17]
    check(text, {"y": PRODUCTS[value](x.long(), x.long(), c).flatten().tolist()}, x=x, w=x, c=c.int())


@pytest.mark.parametrize(("element", "largest"), [("i8", 127), ("u8", 255), ("i16", 32767), ("i32", 2**27 - 1)])
def test_reducers_over_a_product_of_integers(check, element, largest):
    text = f"""
        kernel f(q: {element}[L, D], k: {element}[J, D]) -> (top: i64[L], total: i64[L]):
            let s = sum(d: q[i, d] * k[j, d])
            top[i] = max(j if j != i: s)
            total[i] = sum(j if j != i: s)
    """
    dtype = TORCH_DTYPES[element]
    q, k = (torch.full((length, 33), largest, dtype=dtype) for length in (3, 12 if element == "i32" else 300))
    score = 33 * largest**2
    check(text, {"top": [score] * 3, "total": [score * (len(k) - 1)] * 3}, q=q, k=k)


def test_the_square_of_a_score_of_i8(check):
    text = """
        kernel f(q: i8[L, D], k: i8[J, D], v: f16[J, E]) -> (o: f32[L, E]):
            let s = sum(d: q[i, d] * k[j, d])
            o[i, e] = attend(j: s * s, v[j, e])
    """
    q, k = torch.full((17, 32), 64, dtype=torch.int8), torch.tensor([[1], [64]], dtype=torch.int8).expand(2, 32)
    check(text, {"o": [1] * 17 * 16}, q=q, k=k, v=torch.tensor([[0.0], [1.0]]).half().expand(2, 16))


def test_a_window_without_limit(check):
    text = """
        kernel f(x: f32[N], w: i32) -> (y: f32[N], z: f32[N]):
            y[i] = sum(j if i - w <= j <= i + w: x[j])
            z[i] = sum(j in maximum(i - w, 0)..minimum(i + w + 1, N): x[j])
    """
    check(text, {"y": [5] * 5, "z": [5] * 5}, x=torch.ones(5), w=HIGH)


def test_a_product_in_the_domain_of_attention(check):
    text = """
        kernel f(q: f16[L, D], k: f16[L, D], v: f16[L, D], step: i32) -> (o: f32[L, D]):
            o[i, e] = attend(j if j <= i * step: sum(d: q[i, d] * k[j, d]), v[j, e])
    """
    zeros, v = torch.zeros(5, 16).half(), torch.arange(5.0).half()[:, None].expand(5, 16)
    check(text, {"o": [0] * 16 + [2] * 64}, q=zeros, k=zeros, v=v, step=2**30)


def test_a_guarded_subscript_does_not_wrap_into_range(check):
    text = "kernel f(x: f32[N], at: i32[M]) -> (y: f32[M]):\n    y[m] = x[4 * at[m]] if 4 * at[m] < N else -1"
    check(text, {"y": [4, -1]}, x=torch.arange(8.0), at=torch.tensor([1, 2**30]).int())


def test_a_cast_wraps_a_hash(check):
    text = """
        def mix(h, bits, factor) = u32((h ^ h >> bits) * factor)
        kernel f(x: u32[N]) -> (y: u32[N]):
            y[n] = mix(mix(x[n], 16, 0x85EBCA6B), 13, 0xC2B2AE35)
    """

    def mix(h, bits, factor):
        return (h ^ h >> bits) * factor % 2**32

    x = [0, 1, 2**31, 2**32 - 1]
    check(text, {"y": [mix(mix(h, 16, 0x85EBCA6B), 13, 0xC2B2AE35) for h in x]}, x=torch.tensor(x).to(torch.uint32))


@pytest.mark.parametrize(
    "line",
    [
        "y[n] = a[n] * a[n] + n",
        "y[n] = (a[n // 8] >> 4 * (n % 8) & 15) * u[n] // 3",
        "y[n] = sum(k < 64: u[k] * u[n]) > 9",
        "y[n] = maximum(u[n] + a[n] // 4, 0) if a[n] >= 0 else -a[n]",
    ],
)
def test_what_cannot_wrap_stays_in_32_bits(build, line):
    text = f"kernel f(a: i32[N], u: u8[N]) -> (y: i32[N]):\n    {line}"
    assert "int64" not in (build(text).folder / "_f.py").read_text(encoding="utf-8")
    assert all(
        static.evaluate(each, {"N": 2**24}) < 2**30 for each in plan_kernel(load_text(text).kernels[0]).magnitudes
    )


@pytest.mark.parametrize("at", ["n", "ids[n]"])
@pytest.mark.parametrize(("element", "old"), [("i64", 2**40 + 1), ("i64", 2**62 + 1), ("i32", 2**24 + 1)])
def test_adding_floats_keeps_the_old_integer(check, element, old, at):
    text = f"kernel f(inout y: {element}[N], x: f32[N], ids: i32[N]):\n    y[{at}] += x[n]"
    y = torch.full((6,), old, dtype=torch.int64 if element == "i64" else torch.int32)
    x, wanted = torch.tensor([4, 0, 0.5, 1.5, -0.5, -2.75]), [old + each for each in (4, 0, 1, 1, -1, -3)]
    check(text, {"y": wanted}, y=y, x=x, ids=torch.arange(6).int())


def test_accumulated_integers(check):
    text = """
        kernel f(a: i32[N], ids: i32[N]) -> (wide: i64[2], byte: i8[2], both: i64[2], plain: i64[]):
            wide[ids[n]] += a[n] + a[n]
            byte[ids[n]] += a[n]
            both[ids[n]] += a[n]
            both[ids[n]] += 1.5
            plain += a[n]
    """
    wanted = {"wide": [4 * HIGH, 0], "byte": [127, 0], "both": [2 * HIGH + 3, 0], "plain": [2 * HIGH]}
    check(text, wanted, a=torch.tensor([HIGH] * 2).int(), ids=torch.zeros(2).int())


@pytest.mark.parametrize("is_wide", [False, True])
def test_extremes_of_nothing(check, is_wide):
    cases = {
        "bool = max(n < len[m]: t[m, n])": False,
        "bool = min(n < len[m]: not t[m, n])": True,
        "i32 = max(n < len[m]: t[m, n])": 0,
        "f32 = 1 if max(n < len[m]: a[m, n] > 0) else 2": 2,
        "bool = max(n < len[m]: a[m, n])": False,
        "i32 = max(n < len[m]: a[m, n])": LOW,
        "i32 = min(n if n < len[m]: n)": HIGH,
        "i64 = max(n < len[m]: a[m, n] * a[m, n])": LOW,
        "i32 = max(n < len[m]: i64(a[m, n]))": LOW,
        "i32 = min(n if n < len[m]: i64(a[m, n]))": HIGH,
        "i16 = max(n < len[m]: a[m, n])": -(2**15),
        "u32 = max(n < len[m]: a[m, n])": 0,
        "u8 = min(n < len[m]: a[m, n])": 255,
        "i32 = min(n < len[m]: a[m, n] / 2)": HIGH,
        "f16 = max(n < len[m]: a[m, n]) if m == 0 else 0": -math.inf,
    }
    parts = [each.split(" = ", 1) for each in cases]
    outputs = ", ".join(f"y{at}: {element}[M]" for at, (element, _) in enumerate(parts))
    text = f"kernel f(t: bool[M, N], a: i32[M, N], len: i32[M]) -> ({outputs}):\n"
    text += "".join(f"    y{at}[m] = {value}\n" for at, (_, value) in enumerate(parts))
    inputs = {"t": torch.ones(1, 3).bool(), "a": torch.ones(1, 3).int(), "len": torch.zeros(1).int()}
    with wide(is_wide):
        check(text, {f"y{at}": [value] for at, value in enumerate(cases.values())}, **inputs)

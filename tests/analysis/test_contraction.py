"""Every spelling of one contraction gets the same schedule, the same types under autocast, and the right results."""

import random
from collections import namedtuple

import pytest
import torch

from kdsl.schedules import plan_kernel
from kdsl.semantics import load_text

# `text` has {} for the sum. Each scale is an operator and its operand.
Family = namedtuple("Family", ["text", "index", "factors", "scales", "variants", "formula"])

GEMM = "kernel f<T: float>(x: T[M, K], w: T[N, K], r: f32[N], s: f32) -> (y: T[M, N]):\n    y[m, n] = {}\n"
STREAM = """
kernel f<T: float>(x: T[M, K], w: T[N, K], v: T[N, E], r: f32[N], s: f32) -> (y: T[M, E]):
    for m, e:
        y[m, e] = {}
"""
ATTENTION = STREAM.format("attend(n if n <= m: {}, v[n, e])")
INT8_GEMM = GEMM.replace("<T: float>", "").replace("y: T", "y: f32").replace("T[", "i8[")
INT8_ATTENTION = ATTENTION.replace("x: T", "x: i8").replace("w: T", "w: i8")
OPERANDS = ("x[m, k]", "w[n, k]")
WEIGHTED = ("sigmoid(sum(k: x[m, k] * w[n, k]))", "r[n]", "v[n, e]")


def gemm(x, w, r, s):
    return -x @ w.T * s / r


def attention(x, w, v, r, s):
    return (gemm(x, w, r, s) / 4 + torch.full((len(x), len(w)), -torch.inf).triu(1)).softmax(1) @ v


def weighted(x, w, v, r, s):
    return -((x @ w.T).sigmoid() * r) @ v / s


FAMILIES = {
    "gemm": Family(GEMM, "k", OPERANDS, ("* s", "/ r[n]"), {"product"}, gemm),
    "int8_gemm": Family(INT8_GEMM, "k", OPERANDS, ("* s", "/ r[n]"), {"product"}, gemm),
    "attention": Family(ATTENTION, "k", OPERANDS, ("* s", "/ 4", "/ r[n]"), {"stream", "hopper"}, attention),
    "int8_attention": Family(INT8_ATTENTION, "k", OPERANDS, ("* s", "/ 4", "/ r[n]"), {"stream"}, attention),
    "weighted": Family(STREAM, "n", WEIGHTED, ("/ s",), {"stream"}, weighted),
}


def bracketed(parts, rng):
    """The product of parts such as `* a` and `/ b`, in a random order and with random brackets."""
    parts = list(parts)
    while len(parts) > 1:
        first, second = (parts.pop(rng.randrange(len(parts))) for _ in range(2))
        flip = {"*": "/", "/": "*"}[second[0]]  # 1 / a * b is 1 / (a / b)
        if first[0] == "/" and second[0] == "*":
            first, second = second, first
        parts.append(f"{first[0]} ({first[2:]} {flip if first[0] == '/' else second[0]} {second[2:]})")
    return parts[0][2:]


def spelling(family, seed):
    """The family's sum, negated and scaled. Seed 0 has the sign and all the scales outside."""
    rng, factors = random.Random(seed), [f"* {each}" for each in family.factors]
    inner = [each for each in family.scales if seed and rng.random() < 0.6]
    sign = rng.choice(["outside", "term", "factor"]) if seed else "outside"
    if sign == "factor":
        factors.append("* -" + factors.pop(rng.randrange(len(factors)))[2:])
    term = bracketed(factors + inner, rng)
    total = f"{'-' * (sign == 'outside')}sum({family.index}: {f'-({term})' if sign == 'term' else term})"
    return family.text.format(bracketed([f"* {total}", *(each for each in family.scales if each not in inner)], rng))


def outline(text):
    plan = plan_kernel(load_text(text).kernel("f"))
    launches = {each.name: [type(launch.body) for launch in each.launches] for each in plan.variants}
    return plan.schedule, launches, plan.warnings


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.sampled(2)
def test_spellings_get_one_schedule(name):
    family = FAMILIES[name]
    _, launches, warnings = wanted = outline(spelling(family, 0))
    assert launches.keys() >= family.variants
    assert not warnings
    for text in (spelling(family, seed) for seed in range(1, 21)):
        assert outline(text) == wanted, text


@pytest.mark.parametrize("seed", range(1, 4))
@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.sampled(3)
def test_spellings_give_one_result_under_autocast(build, device, name, seed):
    family, generator = FAMILIES[name], torch.Generator().manual_seed(seed)
    shapes = {"x": (20, 40), "w": (36, 40), "r": (36,)} | ({"v": (36, 24)} if "v:" in family.text else {})
    # bf16 holds these exactly, so autocast changes only how weights and results are rounded.
    tensors = {key: torch.randint(-4, 5, shape, generator=generator) / 8 for key, shape in shapes.items()}
    tensors["r"] += 1
    if name.startswith("int8"):
        tensors |= {key: (tensors[key] * 8).to(torch.int8) for key in ("x", "w")}
    with torch.autocast(device, torch.bfloat16):
        result = build(spelling(family, seed)).module.f(**{k: v.to(device) for k, v in tensors.items()}, s=1.5)
    assert result.dtype == (torch.float32 if name == "int8_gemm" else torch.bfloat16)
    expected = family.formula(**{key: value.double() for key, value in tensors.items()}, s=1.5)
    torch.testing.assert_close(result.cpu().double(), expected, rtol=1e-2, atol=1e-2)

"""`uniform`: its frozen bits, and the same bits from every schedule."""

import re

import pytest
import torch

from kdsl.diagnostics import SpecError
from kdsl.reference import random
from kdsl.semantics import load_text
from tests.building import build_text, on

# Counter, key and result, from Random123's kat_vectors.
PHILOX_VECTORS = [
    "00000000 00000000 00000000 00000000 00000000 00000000 6627e8d5 e169c58d bc57ac4c 9b00dbd8",
    "ffffffff ffffffff ffffffff ffffffff ffffffff ffffffff 408f276d 41c83b0e a20bc7c6 6d5451fd",
    "243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0 d16cfe09 94fdcceb 5001e420 24126ea1",
]
# The arguments, and 2**24 times the result. No release may change these.
FROZEN = {
    (0,): 1214753,
    (-1,): 12355373,
    (2**63 - 1,): 3140535,
    (0, 0): 12146941,
    (1234, 5): 7019991,
    (-(2**63), 2**33 + 2): 15112637,
    (42, 3, 1001): 14672799,
    (2**40, -1, -5): 7780141,
    (7, 2**31, 1, 2): 8883403,
    (1, 2, 3, 4, 5): 13759145,
    (2**62, 2**63 - 1, -(2**35), 2**32, 2**50 + 3): 4804783,
}

SPECS = """
kernel listed(a: i64[N, 5]) -> (u: f32[N, 5]):
    u[n, 0] = uniform(a[n, 0])
    u[n, 1] = uniform(a[n, 0], a[n, 1])
    u[n, 2] = uniform(a[n, 0], a[n, 1], a[n, 2])
    u[n, 3] = uniform(a[n, 0], a[n, 1], a[n, 2], a[n, 3])
    u[n, 4] = uniform(a[n, 0], a[n, 1], a[n, 2], a[n, 3], a[n, 4])

kernel rows(x: f32[M, N], seed: i64[]) -> (u: f32[M, N]):
    u[m, n] = x[m, n] + uniform(seed, m, n)

kernel thinned(x: bf16[M, N], seed: i64[]) -> (y: bf16[M, N]):
    y[m, n] = 2 * x[m, n] if uniform(seed, m, n) >= 0.5 else 0

kernel others(x: f32[M, N], seed: i64, skip: i32) -> (u: f32[M, N], v: f32[M, N], w: f32[M, N], c: f32[M]):
    u[m, n] = x[m, n] + uniform(seed, m * N + n)
    v[m, n] = uniform(seed, n, m)
    w[m, n] = uniform(seed + m, n + skip) - uniform(seed, n, n)
    c[m] = uniform(3, N) if uniform(7) < 0.5 else uniform(N)

kernel picked(z: f32[B, V], cu: i32[B + 1] splits V, seed: i64[]) -> (token: i32[B], most: f32[B], own: f32[B]):
    token[b] = argmax(v: z[b, v] - log(-log(uniform(seed, b, v))))
    most[b] = max(t in cu[b]..cu[b + 1]: uniform(seed, t))
    own[b] = max(t in cu[b]..cu[b + 1]: uniform(seed, t - cu[b]))

kernel linear<T: half>(x: T[M, K], w: T[N, K], seed: i64[], p: f32) -> (y: T[M, N]):
    y[m, n] = (uniform(seed, m, n) >= p) * sum(k: x[m, k] * w[n, k])

kernel dropped<T: half>(q: T[B, L, D], k: T[B, L, D], v: T[B, L, D], seed: i64[], p: f32) -> (o: T[B, L, D]):
    let s = sum(d: q[b, i, d] * k[b, j, d]) / sqrt(D)
    o[b, i, e] = attend(j <= i: s, (uniform(seed, b, i, j) >= p) * v[b, j, e]) / (1 - p)

kernel chosen<T: half>(q: T[B, L, D], k: T[B, L, D], v: T[B, L, D], seed: i64[], p: f32) -> (o: T[B, L, D]):
    let s = sum(d: q[b, i, d] * k[b, j, d]) / sqrt(D)
    o[b, i, e] = attend(j: s, 0 if uniform(seed, b, i, j) < p else v[b, j, e] / (1 - p))

kernel noisy<T: half>(q: T[B, L, D], k: T[B, L, D], v: T[B, L, D], seed: i64[]) -> (o: T[B, L, D]):
    let s = sum(d: q[b, i, d] * k[b, j, d]) / sqrt(D)
    o[b, i, e] = attend(j if i - 21 <= j <= i: s, 2 * uniform(seed, b, i, j) * v[b, j, e])
"""
SEED = torch.tensor(-(2**62) - 12345)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return build_text(SPECS, tmp_path_factory.mktemp("uniform"))


def philox(counter, key):
    """From the paper, in Python's integers."""
    for _ in range(10):
        first, second = 0xD2511F53 * counter[0], 0xCD9E8D57 * counter[2]
        counter = [second >> 32 ^ counter[1] ^ key[0], second % 2**32, first >> 32 ^ counter[3] ^ key[1], first % 2**32]
        key = [(key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32]
    return counter


def as_documented(*arguments):
    key, *others, last = arguments if len(arguments) > 1 else (2**63, *arguments)
    counter, excess = [last // 4, *reversed(others)], 0
    for each in counter:
        wrapped = (each + 2**31 + 2**63) % 2**64 - 2**63
        excess = (excess + wrapped // 2**32) * 0x9E3779B97F4A7C15
    key = (key + excess) % 2**64
    words = philox([each % 2**32 for each in (*counter, 2**31, 2**31, 2**31)][:4], [key % 2**32, key >> 32])
    return (words[last % 4] // 2**9 + 0.5) / 2**23


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def attention_inputs(length, **others):
    q, k, v = randn(3, 2, length, 64, dtype=torch.float16)
    return {"q": q, "k": k, "v": v, "seed": SEED, **others}


def wide_multiplies(compiled):
    return len(re.findall(r"mul\.(?:hi|wide)\.u32", compiled.asm["ptx"]))


@pytest.mark.parametrize("line", PHILOX_VECTORS)
def test_philox_gives_the_published_vectors(line):
    words = [int(each, 16) for each in line.split()]
    assert philox(words[:4], words[4:6]) == words[6:]
    assert torch.stack(random.philox(torch.tensor(words[:4]), torch.tensor(words[4:6]))).tolist() == words[6:]


def test_the_bits_are_frozen(built, device):
    padded = torch.tensor([[*each, 0, 0, 0, 0][:5] for each in FROZEN], device=device)
    found = built.module.listed(padded).tolist()
    for row, (arguments, wanted) in zip(found, FROZEN.items(), strict=True):
        assert row[len(arguments) - 1] == as_documented(*arguments) == wanted / 2**24
        assert random.uniform(*torch.tensor(arguments)).item() == wanted / 2**24


def test_every_bit_of_every_argument_counts():
    flips = [[1 << bit if at == place else 0 for at in range(5)] for place in range(5) for bit in range(63)]
    found = random.uniform(*torch.tensor([[0] * 5, *flips]).T).tolist()
    assert len({*found, *(as_documented(*[0] * count) for count in range(1, 5))}) == len(found) + 4


def test_the_numbers_are_uniform_and_unrelated_to_their_neighbours():
    u = random.uniform(torch.arange(4).view(4, 1, 1), torch.arange(128).view(128, 1), torch.arange(128))
    assert u.min() > 0 and u.max() < 1
    expected = u.numel() / 64
    assert 30 < ((u.histc(64, 0, 1) - expected) ** 2 / expected).sum() < 110  # chi-squared, of 63 degrees of freedom
    for dimension in range(3):
        assert ((u - 0.5) * (u.roll(1, dimension) - 0.5)).mean().abs() * 12 < 4 / u.numel() ** 0.5


@pytest.mark.sampled(2)
@pytest.mark.parametrize("shape", [(5, 24), (9, 2), (3, 37)])
def test_every_loop_nest_gives_the_reference_s_bits(built, device, shape):
    wanted = torch.tensor([[as_documented(int(SEED), m, n) for n in range(shape[1])] for m in range(shape[0])])
    for results in built.results("rows", on(device, {"x": torch.zeros(shape), "seed": SEED})):
        assert torch.equal(results["u"].cpu(), wanted)
    built.check("others", on(device, {"x": torch.zeros(shape), "seed": 2**40 + 1, "skip": -7}))


def test_reducers_give_the_reference_s_bits(built, device):
    cu = torch.tensor([0, 7, 7, 70], dtype=torch.int32)
    built.check("picked", on(device, {"z": randn(3, 75), "cu": cu, "seed": SEED}))


def test_an_epilogue_gives_the_reference_s_bits(built, device):
    inputs = {"x": randn(19, 32, dtype=torch.float16), "w": randn(44, 32, dtype=torch.float16), "seed": SEED, "p": 0.3}
    built.check("linear", on(device, inputs))


@pytest.mark.parametrize(("name", "others"), [("dropped", {"p": 0.3}), ("noisy", {})])
def test_attention_gives_the_reference_s_bits(built, device, name, others):
    assert "stream" in built.check(name, on(device, attention_inputs(45, **others)))


def test_a_value_that_is_not_chosen_may_be_nan(built, device):
    inputs = attention_inputs(21, p=0.5)
    inputs["v"][0, 3, 5] = torch.nan
    assert "stream" in built.check("chosen", on(device, inputs))
    assert 0 < built.module.chosen(**on(device, inputs)).isnan().sum() < 21
    assert "BLOCK_I" in (built.folder / "_chosen.py").read_text().partition("def chosen_looped")[0]  # a tile of queries


def test_four_neighbours_share_a_call(built):
    (compiled, *_) = built.compile("thinned", {"x": torch.zeros(4096, 4096, dtype=torch.bfloat16), "seed": SEED})
    stored = 8 * compiled.asm["ptx"].count("st.global.v4")
    assert 0 < wide_multiplies(compiled) <= 20 * stored // 4
    assert "st.shared" not in compiled.asm["ptx"]


def test_attention_with_dropout_stays_on_the_tensor_cores(built):
    compiled = [each for each in built.compile("dropped", attention_inputs(4096, p=0.1)) if wide_multiplies(each)]
    assert all("wgmma" in each.asm["ptx"] or "mma.sync" in each.asm["ptx"] for each in compiled[:2])
    assert any("setmaxnreg" in each.asm["ptx"] for each in compiled)  # the Hopper variant


@pytest.mark.parametrize(
    ("call", "message"),
    [("uniform()", "takes 1 to 5"), ("uniform(n, n, n, n, n, n)", "takes 1 to 5"), ("uniform(x[n], n)", "an integer")],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(SpecError, match=message):
        load_text(f"kernel f(x: f32[N]) -> (y: f32[N]):\n    y[n] = x[n] + {call}\n")

"""The derived backward of attention variants: the plans that it gets, and its kernels over several tiles."""

import contextlib
import functools
import re
from dataclasses import replace

import pytest
import torch

import kdsl
from kdsl import reference
from kdsl.analysis.attention_gradients import find_attention_gradients
from kdsl.gradients import with_gradients
from kdsl.runtime.internals.gpu import typical
from kdsl.runtime.invariance import is_deterministic, make_backward_deterministic
from kdsl.runtime.kernel import Kernel, kernel_of, registered
from kdsl.runtime.targets import TARGETS
from kdsl.schedules import plan_kernel
from kdsl.semantics import load_text, static
from kdsl.semantics.expr import reducers_in
from kdsl.semantics.kernel import expressions_of
from kdsl.tuning.gradients import gradient_faults
from kdsl.tuning.offline import case_binding
from kdsl.tuning.packages import built_kernel
from tests.building import Built, stock
from tests.gradients.chains import derived
from tests.ir.functions import verifying
from tests.schedules.stream.support import SMALL_TILES, SPLIT, configuration, made_up
from tests.schedules.stream.test_hopper import on_hopper

TEMPLATE = """
kernel f<T: half>(q: T[B, G * R, L, D], k: T[B, G, L, D], v: T[B, G, L, D]{parameters}) -> (o: T[B, G * R, L, D]):
    let z = sum(d: q[b, h, i, d] * k[b, h // R, j, d]) / sqrt(D)
    o[b, h, i, e] = attend({domain}: {score}, {weight}v[b, h // R, j, e])
grad f
"""
VARIANTS = {
    "window and cap": {"domain": "j if i - w < j <= i", "score": "30 * tanh(z / 30)", "parameters": ", w: i32"},
    "a mask of -inf": {"domain": "j", "score": "z if j <= i else -inf"},
    "documents": {"domain": "j <= i if doc[b, i] == doc[b, j]", "parameters": ", doc: i32[B, L]"},
    "dropout": {"weight": "(uniform(seed, b, h, i, j) >= 0.1) * ", "parameters": ", seed: i64[]"},
    "dropout as a choice": {
        "weight": "0 if uniform(seed, b, h, i, j) < 0.1 else 1.1 * ",
        "parameters": ", seed: i64[]",
    },
    "learned slopes": {"score": "z - slope[h] * (i - j)", "parameters": ", slope: f32[G * R]"},
    "sinks and a window": {"domain": "j if j <= i and (j < 4 or i - j < w)", "parameters": ", w: i32"},
    "a prefix": {"domain": "j if j <= i or j < first[b]", "parameters": ", first: i32[B]"},
    "padded keys": {"domain": "j if keeps[b, j]", "parameters": ", keeps: bool[B, L]"},
    "a bias for each score": {"score": "z + detach(bias[b, i, j])", "parameters": ", bias: T[B, L, L]"},
    "a forget gate": {"score": "z + gate[b, h, i] - gate[b, h, j]", "parameters": ", gate: f32[B, G * R, L]"},
    "a relative bias": {"score": "z + rel[h, i - j]", "parameters": ", rel: f32[G * R, L]"},
}
SPECS = {
    name: TEMPLATE.format(**{"domain": "j <= i", "score": "z", "weight": "", "parameters": ""} | parts)
    for name, parts in VARIANTS.items()
} | {
    "a ratio of heads": """
kernel f(q: bf16[B, L, H, D], k: bf16[B, L, G, D], v: bf16[B, L, G, D]) -> (o: bf16[B, L, H, D]):
    require H % G == 0
    let g = h // (H // G)
    o[b, i, h, e] = attend(j <= i: sum(d: q[b, i, h, d] * k[b, j, g, d]) * D ** -0.5, v[b, j, g, e])
grad f
""",
    "heads that take turns": """
kernel f<T: half>(q: T[B, G * R, L, D], k: T[B, G, L, D], v: T[B, G, L, D]) -> (o: T[B, G * R, L, D]):
    o[b, h, i, e] = attend(j <= i: sum(d: q[b, h, i, d] * k[b, h % G, j, d]) / sqrt(D), v[b, h % G, j, e])
grad f
""",
    "one key head, and lengths": """
kernel f<T: half>(q: T[B, H, L, D], k: T[B, L, D], v: T[B, L, D], lens: i32[B] in 0..L + 1) -> (o: T[B, H, L, D]):
    o[b, h, i, e] = attend(j < lens[b]: sum(d: q[b, h, i, d] * k[b, j, d]) / sqrt(D), v[b, j, e])
grad f
""",
    "retention": """
kernel f<T: half>(q: T[B, H, L, D], k: T[B, H, L, D], v: T[B, H, L, D]) -> (o: T[B, H, L, D]):
    let s = sum(d: q[b, h, i, d] * k[b, h, j, d]) / sqrt(D) * exp((j - i) / (h + 9))
    o[b, h, i, e] = sum(j <= i: T(s) * v[b, h, j, e])
grad f
""",
    "no softmax": """
kernel f<T: half>(q: T[B, H, L, D], k: T[B, H, L, D], v: T[B, H, L, D]) -> (o: T[B, H, L, D]):
    let s = maximum(sum(d: q[b, h, i, d] * k[b, h, j, d]) / sqrt(D), 0)
    o[b, h, i, e] = sum(j <= i: T(s * s / L) * v[b, h, j, e])
grad f
""",
    "normed queries and keys": """
kernel f<T: half>(q: T[B, L, G * R, D], k: T[B, L, G, D], v: T[B, L, G, D], g: T[D]) -> (o: T[B, L, G * R, D]):
    let query = T(q[b, i, h, d] * rsqrt(mean(d: q[b, i, h, d] ** 2) + 1e-6) * g[d])
    let key = T(k[b, j, h // R, d] * rsqrt(mean(d: k[b, j, h // R, d] ** 2) + 1e-6))
    o[b, i, h, e] = attend(j <= i: sum(d: query * key) * D ** -0.5, v[b, j, h // R, e])
grad f
""",
    "RoPE in a ragged batch": """
kernel f<T: half>(q: T[L, H, D], k: T[L, H, D], v: T[L, H, D], cu: i32[B + 1] splits L) -> (o: T[L, H, D]):
    for b < B, t in cu[b]..cu[b + 1]:
        let turned = T(q[t, h, d] * cos((t - cu[b]) / (d + 1)) + q[t, h, D - 1 - d] * 0.5)
        o[t, h, e] = attend(j in cu[b]..t + 1: sum(d: turned * T(k[j, h, d] + 0.5)) / sqrt(D), v[j, h, e])
grad f
""",
    "keys of two tensors": """
kernel f<T: half>(q: T[H, L, D], a: T[H, R, D], k: T[H, L, D], v: T[H, R + L, D]) -> (o: T[H, L, D]):
    let key = a[h, j, d] if j < R else k[h, j - R, d]
    o[h, i, e] = attend(j < R + L: sum(d < D: q[h, i, d] * key) / sqrt(D), v[h, j, e])
grad f
""",
    "a packed qkv": """
kernel f<T: half>(qkv: T[B, L, 3, H, D]) -> (o: T[B, L, H, D]):
    o[b, i, h, e] = attend(j <= i: sum(d: qkv[b, i, 0, h, d] * qkv[b, j, 1, h, d]) / sqrt(D), qkv[b, j, 2, h, e])
grad f
""",
    "a flat qkv": """
kernel f<T: half>(qkv: T[B, L, 12 * D]) -> (o: T[B, L, 4 * D]):
    let s = sum(d < D: qkv[b, i, h * D + d] * qkv[b, j, (4 + h) * D + d]) / sqrt(D)
    for h < 4, e < D:
        o[b, i, h * D + e] = attend(j <= i: s, qkv[b, j, (8 + h) * D + e])
grad f
""",
    "a flat qkv whose head size is an option": """
kernel f<T: half>(qkv: T[B, L, 3 * H * E], keeps: bool[B, L], const E = 64) -> (o: T[B, L, H * E]):
    let s = sum(d < E: qkv[b, i, h * E + d] * qkv[b, j, (H + h) * E + d]) / sqrt(E)
    for h < H, e < E:
        o[b, i, h * E + e] = attend(j if keeps[b, j]: s, qkv[b, j, (2 * H + h) * E + e])
grad f
""",
    "RoPE of a packed qkv": """
kernel f<T: half>(qkv: T[B, L, 3, H, D], c: f32[L, D]) -> (o: T[B, L, H, D]):
    let turned[t, w, d] = T(qkv[b, t, w, h, d] * c[t, d] + qkv[b, t, w, h, D - 1 - d] * 0.5)
    o[b, i, h, e] = attend(j <= i: sum(d: turned[i, 0, d] * turned[j, 1, d]) / sqrt(D), qkv[b, j, 2, h, e])
grad f -> (qkv)
""",
    "a softmax written out": """
kernel f<T: half>(q: T[H, L, D], k: T[H, L, D], v: T[H, L, D]) -> (o: T[H, L, D]):
    let s = sum(d: q[h, i, d] * k[h, j, d]) / sqrt(D)
    let p = exp(s - max(j <= i: s))
    o[h, i, e] = sum(j <= i: p * v[h, j, e]) / sum(j <= i: p)
grad f
""",
    "weights from a logsumexp": """
kernel f<T: half>(q: T[H, L, D], k: T[H, L, D], v: T[H, L, D]) -> (o: T[H, L, D]):
    let s = sum(d: q[h, i, d] * k[h, j, d]) / sqrt(D)
    o[h, i, e] = sum(j <= i: T(exp(s - logsumexp(j <= i: s))) * v[h, j, e])
grad f
""",
}
BY_HAND = """
kernel f<T: half>(
    q: T[H, L, D], k: T[H, L, D], v: T[H, L, D], do: T[H, L, D]
) -> (dq: T[H, L, D], dk: T[H, L, D], dv: T[H, L, D]):
    let p = exp(sum(d: q[h, i, d] * k[h, j, d]))
    let ds = p * sum(e: do[h, i, e] * v[h, j, e])
    dq[h, i, d] = sum(j if j <= i: T(ds) * k[h, j, d])
    dk[h, j, d] = sum(i if j <= i: T(ds) * q[h, i, d])
    dv[h, j, e] = sum(i if j <= i: T(p) * do[h, i, e])
"""
BACKWARD = "attention_backward_dq_dk_dv"


def backward_of(program, name):
    """The kernel that has dq, dk and dv."""
    kernels = (program.kernel(each.kernel) for each in program.kernel(name).derived.steps)
    return next(kernel for kernel in kernels if find_attention_gradients(kernel.equations))


@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.sampled(6)
def test_every_matmul_is_on_the_tensor_cores_and_nothing_is_quadratic(spec):
    program = derived(SPECS[spec])
    steps = program.kernel("f").derived.steps
    plans = {each.kernel: plan_kernel(program.kernel(each.kernel)) for each in steps}
    assert not any(each.scatters for each in steps) and not any(each.warnings for each in plans.values())
    variants = {each.name: each for each in plans[backward_of(program, "f").name].variants}
    for stream in (variants[name].main.body.stream for name in ("stream", "hopper")):
        is_bounded = stream.spans.looped[0].lo is not stream.column.lo
        assert is_bounded or "j <= i" not in SPECS[spec], "the first query of a tile of keys follows from the mask"
        assert not stream.has_holes or spec in ("documents", "sinks and a window")
    sizes = {"B": 1, "G": 1, "R": 1, "H": 1, "L": 2**20, "D": 64}

    def elements(tensor):
        return torch.Size(static.evaluate(each, sizes) for each in tensor.shape).numel()

    most = max(128 * 2**20, elements(program.kernel("f").inputs[0]))
    assert all(elements(output) <= most for kernel in program.kernels for output in kernel.outputs)


@pytest.mark.parametrize(
    "change",
    [
        ("sum(j if j <= i:", "sum(j if j < i:"),
        ("T(ds) * k[h, j, d]", "T(ds + 1) * k[h, j, d]"),
        ("T(ds) * k[h, j, d]", "T(ds) * v[h, j, d]"),
        ("T(ds) * k[h, j, d]", "T(ds) * e4m3(k[h, j, d])"),
        ("T(ds) * q[h, i, d]", "T(ds) * q[h, i, D - 1 - d]"),
        ("sum(j if", "sum(j < 7 if"),
        ("sum(i if j <= i: T(p)", "sum(i: T(p)"),
    ],
)
def test_dq_shares_the_loop_of_dk_only_if_it_is_its_transpose(change):
    assert find_attention_gradients(load_text(BY_HAND).kernel("f").equations) is not None
    assert find_attention_gradients(load_text(BY_HAND.replace(*change)).kernel("f").equations) is None


@pytest.mark.parametrize(
    "text",
    [
        """
kernel f<T: half>(q: T[H, L, D], qr: T[H, L, R], k: T[H, L, D], kr: T[L, R]) -> (o: T[H, L, D]):
    let s = sum(d: q[h, i, d] * k[h, j, d]) + sum(r: qr[h, i, r] * kr[j, r])
    o[h, i, e] = attend(j <= i: s / D, k[h, j, e])
grad f -> (kr)
""",
        """
kernel f<T: half>(a: T[N, D], c: T[N, D], t: f32[]) -> (loss: f32[]):
    let z[i, j] = sum(d: a[i, d] * c[j, d]) * t[] / D
    loss = mean(i: logsumexp(j: z[i, j]) - z[i, i])
grad f -> (t)
""",
    ],
    ids=["a key that heads share", "a contrastive loss's temperature"],
)
@pytest.mark.sampled(2)
def test_what_many_scores_share_gets_partial_sums_first(text, build, device):
    built = build(text)
    kernel = built.program.kernel("f")
    assert "f_backward_partial" in [each.kernel for each in kernel.derived.steps]
    assert not list(gradient_faults(kernel, built.module.f, device, reference.small_cases(kernel, 1)))


def test_a_maximum_of_scores_and_a_sink_gets_no_gradient():
    program = derived("""
kernel f(q: f16[L, D], k: f16[L, D], v: f16[L, D], sink: f32[]) -> (o: f16[L, D]):
    let s = sum(d: q[i, d] * k[j, d])
    let m = maximum(max(j <= i: s), sink[])
    o[i, e] = sum(j <= i: f16(exp(s - m)) * v[j, e]) / (sum(j <= i: exp(s - m)) + exp(sink[] - m))
grad f
""")
    backward = (program.kernel(each.kernel) for each in program.kernel("f").derived.steps)
    assert {each.kind for kernel in backward for each in reducers_in(*expressions_of(kernel.equations))} == {"sum"}


def test_the_hopper_variant_lowers_to_valid_ir(build):
    with verifying():
        built = build(SPECS["documents"])
    assert "hopper" in kernel_of(built.module.f_backward_dq_dk_dv).digests


@pytest.mark.parametrize(
    "spec", ["a flat qkv", "RoPE of a packed qkv", "a softmax written out", "normed queries and keys"]
)
@pytest.mark.sampled(3)
def test_other_spellings_have_the_gradients_of_the_reference(spec, build, device):
    built = build(SPECS[spec])
    kernel = built.program.kernel("f")
    assert not list(gradient_faults(kernel, built.module.f, device, reference.small_cases(kernel, 1)))


def test_an_input_is_saved_only_for_the_gradients_that_read_it(build, device):
    built = build("""
        kernel scaled(x: f32[M, N], w: f32[M, N]) -> (y: f32[M, N]):
            y[m, n] = x[m, n] * w[m, n]
        grad scaled
    """)
    x, w = torch.randn(3, 5, device=device, requires_grad=True), torch.randn(3, 5, device=device)
    y = built.module.scaled(x, w)
    assert [each.data_ptr() for each in y.grad_fn.saved_tensors] == [w.data_ptr()]
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], w)


def test_a_learned_slope_in_a_ragged_batch_shares_the_loop_of_dq(build, device):
    built = build("""
        kernel packed<T: half>(q: T[N, H, D], k: T[N, H, D], slope: f32[H], cu: i32[B + 1] splits N) -> (o: T[N, H, D]):
            for b < B, t in cu[b]..cu[b + 1]:
                let s = sum(d: q[t, h, d] * k[j, h, d]) / D - slope[h] * (t - j)
                o[t, h, e] = attend(j in cu[b]..t + 1: s, k[j, h, e])
        grad packed -> (q, slope)
    """)
    assert plan_kernel(built.program.kernel("packed_backward_partial_dq")).variants[0].name == "stream"
    kernel = built.program.kernel("packed")
    assert not list(gradient_faults(kernel, built.module.packed, device, reference.small_cases(kernel, 1)))


@functools.cache
def stock_with_gradients(name="attention"):
    return Built(with_gradients(stock().program, [name]), stock().folder)


@pytest.mark.parametrize("name", ["attention", "varlen_attention"])
def test_a_capped_window_over_several_tiles(name, device):
    built = stock_with_gradients(name)
    kernel = backward_of(built.program, name)
    inputs = made_up(kernel, device, B=2, G=1, I=21, J=37, N=30, L=41, D=16, E=16)
    trial = built.trial(kernel.name, inputs | {"window": 13, "cap": 2.0})
    for settings in (SMALL_TILES, SPLIT):
        assert trial.mismatch(configuration(trial, "stream", settings)) is None


def test_a_sequence_has_the_same_gradients_in_any_batch(device):
    q, k, v = (torch.randn(2, heads, 20, 16, device=device).half() for heads in (2, 1, 1))

    def gradients(count):
        leaves = [each[:count].clone().requires_grad_() for each in (q, k, v)]
        with kdsl.batch_invariant():
            return [each[0] for each in torch.autograd.grad(stock().module.attention(*leaves), leaves, q[:count])]

    assert all(map(torch.equal, gradients(1), gradients(2)))


@pytest.mark.parametrize(
    ("length", "size", "variant"), [(4096, 128, "hopper"), (4096, 256, "hopper"), (4096, 320, "stream")]
)
def test_the_default_on_hopper(length, size, variant):
    built = stock_with_gradients()
    kernel, case = built.program.kernel(BACKWARD), built.program.kernel(BACKWARD).cases[0]
    case = replace(case, values=case.values | {"B": 4, "I": length, "J": length, "D": size, "E": size})
    binding = case_binding(kernel, built_kernel(built.folder, BACKWARD), case, typical(TARGETS["sm90"]))
    assert built_kernel(built.folder, BACKWARD).choose(binding).config["variant"] == variant
    with deterministic():
        assert built_kernel(built.folder, BACKWARD).choose(binding).config["variant"] == "stream"


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.sampled(1)
def test_it_compiles_for_hopper():
    built = stock_with_gradients()
    binaries = built.compile(BACKWARD, made_up(built.program.kernel(BACKWARD), "cpu") | {"cap": 2.0})
    assert any("cp.reduce.async.bulk" in each.asm["ptx"] for each in binaries)


def faults_on_hopper(built, name, given=(), split=1, **sizes):
    """Of the gradients through the Hopper variant, against autograd of the reference."""
    kernel = built.program.kernel(name)
    (small,) = reference.small_cases(kernel, 1)
    values = {**small.values, **sizes, **dict.fromkeys({"T"} & small.values.keys(), "f16")}
    case = replace(small, values=values, given=frozenset(given))
    backward = getattr(built.module, backward_of(built.program, name).name)
    (variant,) = (each for each in kernel_of(backward).variants if each.name == "hopper")
    splits = {each.name: split for each in variant.knobs if re.fullmatch(r"split\.\D+", each.name)}
    kdsl.pin(backward, {"variant": "hopper", **splits})
    try:
        return [fault for _, fault in gradient_faults(kernel, getattr(built.module, name), "cuda", [case])]
    finally:
        kdsl.pin(backward, None)


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("spec", SPECS)
def test_the_hopper_variant_of_other_specs(spec, build):
    size = (80, 64, 160)[len(spec) % 3]
    assert faults_on_hopper(build(SPECS[spec]), "f", B=2, G=2, R=3, H=4, L=333, D=size, w=150) == []


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("attention", {"I": 700, "J": 300, "D": 128, "E": 128, "B": 12}),
        (
            "attention",
            {"I": 200, "J": 515, "D": 24, "E": 56, "window": 77, "cap": 2.0, "given": ("window", "cap", "slope")},
        ),
        ("varlen_attention", {"N": 700, "L": 900, "B": 5, "D": 64, "E": 128}),
        ("varlen_attention", {"N": 900, "L": 700, "B": 3, "D": 64, "E": 64, "split": 3}),
        ("attention", {"I": 600, "J": 600, "D": 128, "E": 128, "split": 4}),
        ("attention", {"I": 200, "J": 900, "D": 256, "E": 256, "B": 6, "R": 1}),
        ("attention", {"I": 233, "J": 315, "D": 192, "E": 128, "window": 77, "given": ("window", "slope"), "split": 2}),
        ("varlen_attention", {"N": 400, "L": 500, "B": 5, "D": 72, "E": 136}),
        ("dropout_attention", {"I": 300, "J": 300, "D": 256, "E": 256, "p": 0.25, "given": ("seed",)}),
        ("dropout_attention", {"I": 300, "J": 300, "D": 64, "E": 64, "p": 0.25, "given": ("seed",)}),
    ],
)
def test_the_hopper_variant_of_the_stock_kernels(name, sizes):
    assert faults_on_hopper(stock_with_gradients(name), name, **{"B": 2, "G": 2, "R": 3} | sizes) == []


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("size", [64, 256])
@pytest.mark.parametrize("spoilt", ["q", "k", "v", "do"])
def test_a_nan_reaches_only_the_gradients_that_depend_on_it(spoilt, size):
    built = stock_with_gradients()
    inputs = made_up(built.program.kernel(BACKWARD), "cuda", T="bf16", I=200, J=200, D=size, E=size, causal=True)
    inputs[spoilt][1, 0, 100, 3] = torch.nan
    trial = built.trial(BACKWARD, inputs)
    got, wanted = (trial.run(configuration(trial, variant, {})) for variant in ("hopper", "stream"))
    assert 0 < wanted["dq"].isnan().sum() < wanted["dq"][1].numel()
    for name, each in wanted.items():
        torch.testing.assert_close(got[name], each, atol=0.02 * each.nan_to_num().abs().max(), rtol=0, equal_nan=True)


def test_far_keys_do_not_magnify_the_rounding_of_the_output_in_a_slope_s_gradient(build, device):
    text = """
    kernel f(q: bf16[L, D], k: bf16[L, D], v: bf16[L, D], slope: f32[]) -> (o: bf16[L, D], lse: f32[L]):
        let s = sum(d: q[i, d] * k[j, d]) / sqrt(D) + slope * (i - j)
        o[i, e] = attend(j <= i: s, v[j, e])
        lse[i] = logsumexp(j <= i: s)
    grad f -> (slope)
    """
    q, k, v, do = torch.randn(4, 200, 16, generator=torch.Generator().manual_seed(0)).bfloat16().to(device)
    slope, dlse = torch.tensor(0.5, device=device, requires_grad=True), torch.full((200,), 1e-3, device=device)
    distance = torch.arange(200, device=device)[:, None] - torch.arange(200, device=device)
    scores = (q.double() @ k.double().T / 4 + slope.double() * distance).masked_fill(distance < 0, -torch.inf)
    wanted = torch.autograd.grad((scores.softmax(1) @ v.double(), scores.logsumexp(1)), slope, (do, dlse))
    found = torch.autograd.grad(build(text).module.f(q, k, v, slope), slope, (do, dlse))
    torch.testing.assert_close(found, wanted, rtol=2e-3, atol=0)


def test_a_backward_can_be_made_deterministic_by_itself(device):
    q, seen = torch.randn(1, 1, 5, 16, device=device).half().requires_grad_(), []
    o = stock().module.attention(q, q, q)
    make_backward_deterministic(o)
    with registered(lambda kernel, _: seen.append((kernel.name, is_deterministic())), Kernel.checks):
        o.sum().backward()
    assert (BACKWARD, True) in seen and not is_deterministic()
    make_backward_deterministic(o := stock().module.attention(q, q, q))
    with registered(lambda *_: 1 / 0, Kernel.checks), pytest.raises(ZeroDivisionError):
        o.sum().backward()
    assert not is_deterministic()


@pytest.mark.gpu
def test_deterministic_algorithms_give_the_same_bits_after_a_call_with_atomics():
    leaves = [torch.randn(2, 8, 2048, 64, device="cuda").bfloat16().requires_grad_() for _ in "qkv"]

    def gradients():
        return torch.autograd.grad(stock().module.attention(*leaves), leaves, leaves[0].detach())

    usual = gradients()
    with deterministic():
        first, second = gradients(), gradients()
    assert all(map(torch.equal, first, second))
    torch.testing.assert_close(first, usual, atol=0.05, rtol=0.02)

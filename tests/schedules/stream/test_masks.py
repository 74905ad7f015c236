"""Masks against plain PyTorch, with NaN in every key and value that no row sees."""

import random
from unittest import mock

import pytest
import torch

from kdsl.runtime.internals import interpreter
from kdsl.runtime.internals.compiler import compile_request
from kdsl.schedules import plan_kernel
from kdsl.semantics import load_text
from tests.building import on, stock
from tests.schedules.exercising import watched
from tests.schedules.stream.support import SMALL_TILES, SPLIT, configuration, portable_configurations
from tests.targets import nvidia_target

ROWS, COLUMNS, HEADS = 41, 70, 2
SPEC = """
kernel masked(
    q: f16[H, I, D], k: f16[J, D], v: f16[J, D], a: i32[I], c: i32[J], w: i32, const on = true
) -> (o: f32[H, I, D]):
    o[h, i, e] = attend(j if {}: 0.25 * sum(d: q[h, i, d] * k[j, d]), v[j, e])
"""
CONDITIONS = [
    "j <= i",
    "j <= i + J - I",
    "j > i - w",
    "i - j < 3 * w",
    "2 * j >= i + 5",
    "3 * j < 2 * i + w",
    "j < 4",
    "j + i >= 50",
    "j // 8 == i // 8",
    "j // 16 <= i // 16",
    "abs(i - j) <= w",
    "abs(j - 30) > 20",
    "j != i",
    "j == 2 * i",
    "j >= a[i]",
    "j < 10 * h + 25",
    "i < 30",
    "a[i] // 16 == c[j]",
    "a[i] // 16 > c[j]",
    "c[j] != 1",
    "(i - j) % 3 == 0",
    "on",
    "w > 100",
]


def random_condition(rng, depth):
    if depth == 0:
        return rng.choice(CONDITIONS)
    a, b = random_condition(rng, depth - 1), random_condition(rng, rng.randrange(depth))
    return rng.choice(
        [f"({a} and {b})", f"({a} and {b})", f"({a} or {b})", f"(not ({a}) and {b})", f"({a} if on else {b})"]
    )


def attention_of(q, k, v, seen, scale):
    scores = (scale * q.double() @ k.double().nan_to_num().mT).masked_fill(~seen, -torch.inf)
    return scores.softmax(-1).nan_to_num() @ v.double().nan_to_num()


def check_mask(build, device, condition, window=7):
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(*shape, 16, generator=generator).half() for shape in ((HEADS, ROWS), (COLUMNS,), (COLUMNS,)))
    a = torch.randint(COLUMNS, (ROWS,), generator=generator, dtype=torch.int32).sort().values
    c = (torch.arange(COLUMNS) // 18).int()
    known = {"a": a.tolist(), "c": c.tolist(), "w": window, "on": True, "I": ROWS, "J": COLUMNS}
    test = eval(f"lambda h, i, j: {condition}", known)
    seen = torch.tensor([[[test(h, i, j) for j in range(COLUMNS)] for i in range(ROWS)] for h in range(HEADS)])
    k[~seen.any(0).any(0)] = v[~seen.any(0).any(0)] = torch.nan
    tensors = {name: each.to(device) for name, each in {"q": q, "k": k, "v": v, "a": a, "c": c}.items()}
    trial = build(SPEC.format(condition)).trial("masked", tensors | {"w": window, "on": True})
    with watched(device):
        for config in portable_configurations(trial)[device == "cuda" :]:
            got = trial.run(config)["o"].cpu().double()
            torch.testing.assert_close(got, attention_of(q, k, v, seen, 0.25), atol=3e-3, rtol=0)


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.sampled(7)
def test_random_mask(build, device, seed):
    check_mask(build, device, random_condition(random.Random(seed), 1 + seed % 2))


@pytest.mark.parametrize(
    "condition",
    [
        "j < 37 or (i - j) % 3 == 0 and j < 50",
        "10 < j <= i + 25 and (j > 20 or (i + j) % 5 == 0 and j > 14)",
        "i - w < j <= i + 40 or a[i] // 16 == c[j]",
        "j <= i + 20 and (j > 3 and on or c[j] == 0)",
        "j < 37 or c[j] == 3",
    ],
)
@pytest.mark.sampled(2)
def test_a_mask_that_is_solved_in_part(build, device, condition):
    check_mask(build, device, condition)


@pytest.mark.parametrize(
    "condition",
    [
        "(i // 16 + j // 32) % 2 == 0 and j <= i + 20",
        "(i // 12 + j // 5) % 4 == 0",
        "(i // 32 + j // w) % 3 == 1 and abs(i - j) < 30",
        "(h + a[i] + (j >> 4)) % 5 == 0",
        "(i // 16 * (j // 16)) % 3 == 1 and (j < 20 or j > i + 25)",
        "(i // 16 + j // 16) % 2 == 0 and (i + j) % 3 > 0",
        "(i // 16 + j // 16) % 2 == 0 and (i // 8 + j // 24) % 3 > 0 and a[i] % 4 > 0",
    ],
)
@pytest.mark.sampled(2)
def test_a_mask_by_blocks(build, device, condition):
    assert plan_kernel(load_text(SPEC.format(condition)).kernel("masked")).variants[0].main.body.stream.spans.blocks
    check_mask(build, device, condition)


def test_only_the_blocks_that_are_kept_are_multiplied(build, device):
    """There are more tiles than one list holds. A block that was loaded would send its rows through the keys again."""
    built = build("""
        kernel sparse(q: f16[I, D], k: f16[J, D], v: f16[J, D], kept: bool[I / 16, J / 16]) -> (o: f32[I, D]):
            o[i, e] = attend(j if kept[i // 16, j // 16]: 0.25 * sum(d: q[i, d] * k[j, d]), v[j, e])
    """)
    q, k, v = torch.randn(3, 130 * 16, 16, generator=torch.Generator().manual_seed(3)).half()
    kept = torch.zeros(3, 130, dtype=torch.bool)
    kept[0, [0, 31, 32, 63, 129]] = kept[2, [63, 64]] = True
    seen = kept.repeat_interleave(16, 0).repeat_interleave(16, 1)
    k[~seen.any(0)] = v[~seen.any(0)] = torch.nan
    trial = built.trial("sparse", on(device, {"q": q[:48], "k": k, "v": v, "kept": kept}))
    with mock.patch.object(interpreter, "_dot", side_effect=interpreter._dot, autospec=True) as dots:
        got = trial.run(configuration(trial, "stream", SMALL_TILES))["o"]
    torch.testing.assert_close(got.cpu().double(), attention_of(q[:48], k, v, seen, 0.25), atol=3e-3, rtol=0)
    if device == "cpu":
        assert dots.call_count == 2 * 7
        steps = trial.built.launches(trial.binding, configuration(trial, "stream", SMALL_TILES)).steps
        assert compile_request(steps[0].request, nvidia_target(90))


@pytest.mark.parametrize("window", [0, -5, 2**31 - 1])
def test_a_window_that_is_empty_or_endless(build, device, window):
    check_mask(build, device, "j < 4 or (j <= i + 20 and j - i < w and i - j < w)", window)


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("j <= i", ["loop over j in 0..maximum(minimum(J, i_last + 1), 0)", "no mask in 0..minimum(J, i_first + 1)"]),
        ("j // 8 == i // 8", ["no mask in maximum(0, 8 * (i_last // 8))..minimum(J, 8 * (i_first // 8) + 8)"]),
        ("(i - j) % 3 == 0", ["i_group < 3", "no mask in"]),  # each phase of the rows sees its own third of the keys
        ("(i * j) % 3 == 0", ["every tile is masked"]),
        ("j < w or (i - j) % 3 == 0", ["no mask in 0..maximum(minimum(J, i64(w)), 0)", "every other tile is masked"]),
    ],
)
def test_bounds_are_explained(condition, expected):
    launch = plan_kernel(load_text(SPEC.format(condition)).kernel("masked")).variants[0].main
    described = "\n".join(launch.body.describe())
    assert [each for each in expected if each not in described] == []


@pytest.mark.parametrize("scale", [-0.5, 0.0, 1e9])
def test_any_scale(device, scale):
    q, k, v = torch.randn(3, 1, 1, 40, 16, generator=torch.Generator().manual_seed(1)).half()
    trial = stock().trial("attention", {"q": q.to(device), "k": k.to(device), "v": v.to(device), "scale": scale})
    expected = attention_of(q, k, v, torch.ones(40, 40).tril().bool(), scale)
    for config in portable_configurations(trial):
        torch.testing.assert_close(trial.run(config)["o"].cpu().double(), expected, atol=3e-3, rtol=0)


@pytest.mark.parametrize("junk", [float("nan"), float("inf")])
def test_the_scale_of_a_row_that_sees_no_key_has_no_effect(build, device, junk):
    built = build("""
        kernel heated(
            q: f16[B, I, D], k: f16[J, D], heat: f32[B], seen: bool[B, I, J]
        ) -> (o: f32[B, I, D], lse: f32[B, I]):
            let s = heat[b] * sum(d: q[b, i, d] * k[j, d])
            o[b, i, e] = attend(j if seen[b, i, j]: s, k[j, e])
            lse[b, i] = logsumexp(j if seen[b, i, j]: s)
    """)
    seen = torch.zeros(2, 3, 40, dtype=torch.bool)
    seen[1, 0] = True
    q, k = torch.ones(2, 3, 16, dtype=torch.float16), torch.ones(40, 16, dtype=torch.float16)
    inputs = {"q": q, "k": k, "heat": torch.full((2,), junk), "seen": seen}
    trial = built.trial("heated", {name: each.to(device) for name, each in inputs.items()})
    is_blind = ~seen.any(-1)
    for config in (configuration(trial, "stream", {}), configuration(trial, "stream", SPLIT)):
        o, lse = (each.cpu() for each in trial.run(config).values())
        assert o[is_blind].eq(0).all() and lse[is_blind].isneginf().all()
        assert o[1, 0].isnan().all()


@pytest.mark.parametrize("lowest", [-1e9, -1e30, torch.finfo(torch.float32).min])
def test_a_huge_additive_mask(build, device, lowest):
    """As Transformers pads on the left. A row that is all padding averages its values."""
    built = build("""
        kernel added(q: f16[I, D], k: f16[J, D], v: f16[J, D], mask: f32[I, J]) -> (o: f32[I, D]):
            o[i, e] = attend(j: sum(d: q[i, d] * k[j, d]) + mask[i, j], v[j, e])
    """)
    q, k, v = (0.5 * torch.randn(3, 40, 16, generator=torch.Generator().manual_seed(2))).half()
    mask = torch.zeros(40, 40)
    mask[:, :20] = mask[0] = lowest
    inputs = {name: each.to(device) for name, each in {"q": q, "k": k, "v": v, "mask": mask}.items()}
    trial = built.trial("added", inputs)
    expected = (q.float() @ k.float().T + mask).softmax(-1) @ v.float()
    for config in (*portable_configurations(trial)[:2], configuration(trial, "stream", SPLIT)):
        torch.testing.assert_close(trial.run(config)["o"].cpu(), expected, atol=3e-3, rtol=0)


@pytest.mark.parametrize(
    "lines",
    [
        "o[i, e] = 0 if i >= n else a",
        "o[i, e] = 2 * f32(a if i < n else 0) / 2",
        "for i if i < n:\n        o[i, e] = a\n    for i if i >= n:\n        o[i, e] = 0",
    ],
)
def test_keys_that_only_unwanted_rows_would_see_may_be_nan(build, device, lines):
    built = build(f"""kernel some_rows(q: f16[I, D], k: f16[I, D], v: f16[I, D], n: i32) -> (o: f32[I, D]):
    let a = attend(j if j <= i: sum(d: q[i, d] * k[j, d]), v[j, e])
    {lines}
""")
    q, k, v = torch.ones(3, 20, 16, dtype=torch.float16, device=device)
    k[5:] = v[5:] = torch.nan
    expected = (torch.arange(20, device=device) < 5).float()[:, None].expand(20, 16)
    torch.testing.assert_close(built.module.some_rows(q, k, v, 5), expected)

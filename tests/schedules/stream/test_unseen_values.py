"""A row's result depends only on the keys and values that it sees, NaN and infinity included."""

import math

import pytest
import torch

from tests.building import on, stock
from tests.schedules.stream.support import SMALL_TILES, SPLIT, configuration

TEXT = """
kernel signed(q: f16[I, D], k: f16[I, D], v: f16[I, D]) -> (o: f32[I, D]):
    o[i, e] = sum(j <= i: f16(sum(d: q[i, d] * k[j, d])) * v[j, e])

kernel by_head(q: f16[H, I, D], k: f16[I, D], v: f16[I, D], width: i32[H]) -> (o: f32[H, I, D]):
    o[h, i, e] = attend(j if abs(i - j) <= width[h]: sum(d: q[h, i, d] * k[j, d]), v[j, e])

kernel scaled(q: f16[I, D], k: f16[I, D], v: e5m2[I, D], scale: f32[I]) -> (o: f32[I, D]):
    o[i, e] = attend(j <= i: sum(d: q[i, d] * k[j, d]), v[j, e] * scale[j])
"""
LENGTH, KEY = 150, 77
POSITIONS = torch.arange(LENGTH)


def normal(*shape):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))) / 4).half()


def calls(build):
    """Each kernel's inputs, the view of `v` with keys first, and which elements of `o` see `KEY`."""
    heads = {"q": normal(1, 3, LENGTH, 64), "k": normal(1, 1, LENGTH, 64), "v": normal(1, 1, LENGTH, 64).flip(2)}
    packed = {name: each[0].transpose(0, 1).contiguous() for name, each in heads.items()}
    flat = {name: each[0, 0] for name, each in heads.items()}
    cu, after = torch.tensor([0, 30, 120, LENGTH], dtype=torch.int32), POSITIONS >= KEY
    document, width = (POSITIONS // 25 % 2).int(), torch.tensor([0, 9, 70], dtype=torch.int32)
    pages = {name: packed[own].view(15, 10, 1, 64) for name, own in (("kc", "k"), ("vc", "v"))}
    pages |= {"cu_q": cu[[0, 3]], "lens": cu[3:], "table": torch.arange(15, dtype=torch.int32)[None]}
    return {
        "causal": (stock(), "attention", heads, after[:, None]),
        "window": (stock(), "attention", heads | {"window": 20}, (after & (POSITIONS < KEY + 20))[:, None]),
        "sigmoid": (stock(), "sigmoid_attention", heads, after[:, None]),
        "documents": (
            stock(),
            "document_attention",
            heads | {"document": document[None], "causal": False},
            (document == document[KEY])[:, None],
        ),
        "varlen": (
            stock(),
            "varlen_attention",
            packed | {"cu_q": cu, "cu_k": cu},
            (after & (POSITIONS < 120))[:, None, None],
        ),
        "paged": (stock(), "paged_attention", pages | {"q": packed["q"]}, after[:, None, None]),
        "signed": (build(TEXT), "signed", flat, after[:, None]),
        "by_head": (
            build(TEXT),
            "by_head",
            flat | {"q": heads["q"][0], "width": width},
            ((POSITIONS - KEY).abs() <= width[:, None])[..., None],
        ),
        "scaled": (
            build(TEXT),
            "scaled",
            flat | {"v": flat["v"].to(torch.float8_e5m2), "scale": torch.ones(LENGTH)},
            after[:, None],
        ),
    }


KINDS = ["causal", "window", "sigmoid", "documents", "varlen", "paged", "signed", "by_head", "scaled"]


def check(build, kind, device, variant, settings):
    built, name, inputs, sees = calls(build)[kind]
    values = "vc" if "vc" in inputs else "v"
    poisoned = inputs[values].float()
    poisoned.view(LENGTH, 64)[KEY, :3] = torch.tensor([math.nan, math.inf, -math.inf])
    trials = [
        built.trial(name, on(device, inputs | {values: each.to(inputs[values].dtype)}))
        for each in (inputs[values], poisoned)
    ]
    config = configuration(trials[0], variant, settings)
    clean, dirty = (each.run(config)["o"].cpu() for each in trials)
    is_reached = (sees & (torch.arange(64) < 3)).expand_as(clean)
    # A run of rows whose keys start later than its tile's has other tiles of keys, and so rounds differently.
    slack = 1e-3 * (variant == "hopper" and kind in ("window", "documents"))
    torch.testing.assert_close(dirty[~is_reached], clean[~is_reached], rtol=slack, atol=slack / 4)
    first, second, third = dirty[is_reached].view(-1, 3).T
    assert first.isnan().all() and second.isinf().all() and torch.equal(third, -second)
    assert kind == "signed" or (second > 0).all()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sampled(2)
def test_rows_that_do_not_see_a_value_keep_their_bits(build, kind, device):
    check(build, kind, device, "stream", {})


@pytest.mark.parametrize("settings", [SMALL_TILES, SPLIT], ids=["small", "split"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sampled(13)
def test_the_same_in_other_configurations(build, kind, settings, device):
    check(build, kind, device, "stream", settings)


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{}, {"loads": "pointers", "grid": "dynamic"}], ids=["default", "pointers"])
@pytest.mark.parametrize("kind", KINDS[:-2])
def test_the_same_on_hopper(build, kind, settings):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    check(build, kind, "cuda", "hopper", settings)


def test_a_step_of_decoding_with_several_tokens_in_one_sequence(device):
    q, k = torch.zeros(3, 2, 16).half(), torch.zeros(2, 8, 1, 16).half()
    v = torch.ones_like(k)
    v[1, 5] = math.nan
    tables = {"cu_q": [0, 0, 3, 3], "lens": [4, 6, 4], "table": [[0], [1], [0]]}
    inputs = {"q": q, "kc": k, "vc": v} | {name: torch.tensor(each).int() for name, each in tables.items()}
    o = stock().module.paged_attention(**on(device, inputs))
    assert (o[:2] == 1).all() and o[2].isnan().all()


def test_an_infinity_in_another_document(device):
    q, v = torch.zeros(1, 1, 8, 16).half(), torch.ones(1, 1, 8, 16).half()
    v[0, 0, 6] = math.inf
    inputs = {"q": q, "k": q, "v": v, "document": (torch.arange(8) // 4).int()[None]}
    o = stock().module.document_attention(**on(device, inputs))
    assert o[0, 0, :, 0].tolist() == [1] * 6 + [math.inf] * 2


def test_a_key_that_is_not_seen(device):
    q = normal(1, 1, 20, 16)
    k = q.clone()
    k[0, 0, 10:] = math.nan
    clean, dirty = (stock().module.attention(**on(device, {"q": q, "k": each, "v": q})) for each in (q, k))
    assert torch.equal(dirty[0, 0, :10], clean[0, 0, :10]) and dirty[0, 0, 10:].isnan().all()


def test_a_product_under_a_condition_on_floats(build, device):
    built = build("""
        kernel f(p: f32[I, J], v: f32[J, E]) -> (o: f32[I, E]):
            o[i, e] = sum(j if j <= i / 2: p[i, j] * v[j, e])
    """)
    v = torch.ones(20, 20)
    v[19] = math.nan
    for result in built.results("f", on(device, {"p": torch.ones(20, 20), "v": v})):
        assert result["o"][:, 3].tolist() == [i // 2 + 1 for i in range(20)]

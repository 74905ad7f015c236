"""The Hopper variant. It has no interpreter, so without a GPU it is only compiled."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from kdsl.runtime import tables
from kdsl.runtime.choice import tuned_choices
from kdsl.runtime.internals.compiler import compile_request, resources
from kdsl.runtime.internals.gpu import typical
from kdsl.runtime.targets import TARGETS
from tests.building import stock, table_entry
from tests.schedules.exercising import wide
from tests.schedules.stream.support import configuration, made_up
from tests.schedules.stream.test_variants import TEXT

OWN = Path(__file__).with_name("hopper.kspec").read_text(encoding="utf-8")
HOPPER = typical(TARGETS["sm90"])
LARGE = {"I": 301, "J": 420, "N": 700, "L": 900, "D": 128, "E": 128, "F": 48, "S": 16, "W": 40, "P": 90, "B": 3}
on_hopper = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0), reason="needs a Hopper GPU"
)


def trial_of(built, name, device, case=0, **values):
    kernel = built.program.kernel(name)
    sizes = {size: LARGE[size] for size in kernel.sizes if size in LARGE}
    return built.trial(name, made_up(kernel, device, case, **sizes | values))


def as_on_hopper(trial):
    trial.binding = replace(trial.binding, gpu=HOPPER)
    return trial


@pytest.mark.parametrize("name", ["attention", "paged_attention", "fp8_attention"])
def test_it_compiles_and_fits(name):
    trial = as_on_hopper(trial_of(stock(), name, "cpu"))
    (step,) = trial.built.launches(trial.binding, configuration(trial, "hopper", {})).steps
    compiled = compile_request(step.request, HOPPER.target)
    assert resources(compiled).shared_bytes <= HOPPER.shared_bytes
    # One thread frees a slot for its whole warp group, so Triton must have put a barrier after their products.
    events = " ".join(re.findall(r"wgmma\.wait_group|bar\.sync|mbarrier\.arrive\.shared", compiled.asm["ptx"]))
    assert "wgmma.wait_group bar.sync mbarrier.arrive" in events
    assert "wgmma.wait_group mbarrier.arrive" not in events


def constants(trial, settings=None):
    (step,) = trial.built.launches(trial.binding, configuration(trial, "hopper", settings or {})).steps
    return dict(zip(step.request.function.arg_names, step.request.args, strict=True))


@pytest.mark.parametrize(("heads", "size", "by_tma"), [(4, 128, [1, 1]), (3, 128, [0, 0]), (1, 256, [1, 0])])
def test_tma_moves_whole_positions_where_it_has_room(heads, size, by_tma):
    found = constants(as_on_hopper(trial_of(stock(), "attention", "cpu", R=heads, D=size, E=size)))
    assert [found["TMA_QUERIES"], found["TMA_RESULT"]] == by_tma


def test_it_speculates_unless_scores_may_keep_rising_or_their_maximum_is_wanted(build):
    inputs = {name: torch.zeros(1, 2, 300, 64, dtype=torch.float16) for name in "qkv"}
    plain, capped, alibi = (
        as_on_hopper(stock().trial("attention", inputs | more))
        for more in ({"with_lse": True}, {"cap": 30.0}, {"slope": torch.ones(2)})
    )
    assert [constants(each)["SPECULATES"] for each in (plain, capped, alibi)] == [True, True, False]
    with_maximum = as_on_hopper(trial_of(build(OWN), "with_maximum", "cpu"))
    assert "SPECULATES" not in constants(with_maximum, {"softmax": "speculative"})


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize(
    ("name", "case", "values", "settings"),
    [
        ("attention", 0, {"B": 9, "R": 4}, {}),
        ("attention", 1, {"R": 7, "D": 64, "E": 64}, {"loads": "pointers", "stages": 3}),
        ("attention", 2, {"D": 96, "E": 80, "I": 500, "R": 2}, {"tile.j": 64, "softmax": "checked", "grid": "dynamic"}),
        ("attention", 3, {"D": 256, "E": 256, "B": 9}, {"weights": "after"}),
        ("attention", 0, {"D": 72, "E": 72}, {}),
        ("attention", 1, {"D": 192, "E": 128}, {"pingpong": "off"}),
        ("attention", 2, {"D": 40, "E": 24}, {"tile.i": 192}),
        ("varlen_attention", 0, {"B": 40, "N": 3000, "L": 2500, "R": 8}, {}),
        ("varlen_attention", 1, {}, {"group": 1}),
        ("paged_attention", 0, {"S": 7, "B": 30}, {}),
        ("paged_attention", 1, {"T": "bf16", "C": "bf16"}, {}),
        ("paged_attention", 0, {"T": "bf16", "C": "e4m3"}, {}),
        ("fp8_attention", 0, {"R": 2}, {}),
        ("sigmoid_attention", 0, {"B": 9}, {}),
        ("document_attention", 0, {"B": 5}, {}),
    ],
)
def test_it_is_right_every_time(name, case, values, settings):
    trial = trial_of(stock(), name, "cuda", case, **values)
    config = configuration(trial, "hopper", settings)
    assert trial.mismatch(config) is None
    first = trial.run(config)["o"]
    assert all(torch.equal(trial.run(config)["o"], first) for _ in range(20))


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize(
    "name",
    [
        *("sinks_and_window", "prefix", "padded", "biased", "ragged_cross", "linear_weights", "flat_heads"),
        *("two_products", "after_a_cache", "block_sparse", "all_in_fp8", "dropout_after_padding"),
    ],
)
def test_a_new_variant_gets_it_too(build, name):
    trial = trial_of(build(TEXT), name, "cuda")
    with wide(name == "prefix"):
        assert trial.mismatch(configuration(trial, "hopper", {})) is None


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("name", ["blocks", "cross_documents", "with_maximum", "fp8_cache"])
def test_its_other_paths_with_a_nan_that_only_some_rows_see(build, name):
    trial = trial_of(build(OWN), name, "cuda", **({"Z": 128} if name == "blocks" else {}))
    trial.inputs["v"][..., 290:291, :3] = torch.nan
    assert trial.mismatch(configuration(trial, "hopper", {})) is None


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("softmax", ["speculative", "checked"])
def test_the_shift_follows_scores_that_rise(softmax):
    """By a little in some heads, and in others by more than f32 can hold of an exponential."""
    q, k, v = torch.randn(3, 1, 8, 700, 128, generator=torch.Generator().manual_seed(0)).half().cuda()
    k *= 1 + torch.outer(2.0 ** torch.arange(8), torch.linspace(0, 1, 700) ** 2).cuda()[:, :, None]
    trial = stock().trial("attention", {"q": q, "k": k, "v": v, "with_lse": True})
    assert trial.mismatch(configuration(trial, "hopper", {"softmax": softmax})) is None


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("loads", ["tma", "pointers"])
def test_keys_that_no_row_sees_may_be_nan(loads):
    q, k, v = torch.ones(3, 400, 1, 128, dtype=torch.float16, device="cuda")
    k[:150] = v[:150] = k[333:] = v[333:] = torch.nan
    cu_q, cu_k = (torch.tensor([0, end], dtype=torch.int32, device="cuda") for end in (100, 333))
    trial = stock().trial("varlen_attention", {"q": q, "k": k, "v": v, "cu_q": cu_q, "cu_k": cu_k, "window": 84})
    for variant in ("hopper", "stream"):
        o = trial.run(configuration(trial, variant, {"loads": loads}))["o"]
        assert (o[:100].unique().tolist(), o[100:].unique().tolist()) == ([1], [0])


def test_tiles_are_dealt_out_only_on_the_shape_where_that_was_measured(tmp_path):
    measured, nearby = (
        as_on_hopper(trial_of(stock(), "attention", "cpu", B=size, I=900, J=900, D=64, E=64)) for size in (20, 24)
    )
    built, config = measured.built, dict(configuration(measured, "hopper", {"grid": "static"}))
    tables.add_entry(tmp_path, HOPPER, built.name, table_entry(built, measured.binding, config))
    choices = (
        next(tuned_choices(built.name, tmp_path, built.variants, each.binding, built.shape(each.binding)))
        for each in (measured, nearby)
    )
    assert [each.config["grid"] for each in choices] == ["static", "dynamic"]

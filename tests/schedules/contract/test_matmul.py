"""Products of many forms, against the reference."""

import re
from dataclasses import replace

import pytest
import torch

from kdsl.schedules import plan_kernel
from tests.building import stock
from tests.schedules.contract.support import COPIED, SPLIT, TEXT, configuration, made_up
from tests.schedules.exercising import scattered, watched, wide

NAMES = re.findall(r"^kernel (\w+)", TEXT, re.MULTILINE)
STOCK = ["linear", "gated_linear", "scaled_linear", "block_scaled_linear", "int4_linear", "expert_linear"]


@pytest.fixture
def built(build, name):
    return stock() if name in STOCK else build(TEXT)


@pytest.mark.parametrize("name", NAMES + STOCK)
@pytest.mark.sampled(2)
def test_it_takes_the_contract_schedule(built, name):
    plan = plan_kernel(built.program.kernel(name))
    assert (plan.schedule, plan.warnings) == ("contract", ())


@pytest.mark.parametrize("name", NAMES + STOCK)
@pytest.mark.sampled(2)
def test_aligned_tiles_are_copied(built, name, device):
    trial = built.trial(name, made_up(built, name, device))
    with watched(device):
        assert trial.mismatch(configuration(trial, COPIED)) is None


@pytest.mark.parametrize("name", NAMES + STOCK)
@pytest.mark.sampled(2)
def test_split_and_swapped_on_awkward_strides(built, name, device):
    trial = built.trial(name, scattered(made_up(built, name, device, case=1, M=19, P=21)))
    with wide(), watched(device):
        assert trial.mismatch(configuration(trial, SPLIT)) is None


@pytest.mark.parametrize("name", ["linear", "gated_linear"])
@pytest.mark.parametrize("flipped", [("x",), ("w",), ("x", "w")])
def test_transposed_views(built, name, flipped, device):
    inputs = made_up(built, name, device, T="bf16", K=80)
    trial = built.trial(name, inputs | {each: inputs[each].T.contiguous().T for each in flipped})
    with watched(device):
        assert trial.mismatch(configuration(trial, COPIED)) is None


@pytest.mark.parametrize("name", ["linear", "int4_linear", "expert_linear", "lora", "normed"])
@pytest.mark.parametrize("sizes", [{"K": 0}, {"M": 1, "N": 1, "P": 1, "E": 1}, {"N": 0}], ids=str)
def test_empty_and_single_sizes(built, name, sizes, device):
    with watched(device):
        built.check(name, made_up(built, name, device, **sizes))


@pytest.mark.parametrize("tile", [32, 64, 128])
def test_no_tile_spans_two_scales(build, device, tile):
    ones = torch.ones(1, 64, device=device).to(torch.float8_e4m3fn)
    scales = torch.tensor([[1.0, 3.0]], device=device)
    trial = build(TEXT).trial("flat_blocks", {"x": ones, "w": ones, "xs": scales, "ws": torch.ones_like(scales)})
    assert trial.run(configuration(trial, {"tile.k": tile}))["y"].item() == 128


@pytest.mark.parametrize(("group", "wanted"), [(32, 224), (6, 96 * 8.5)])
def test_a_last_tile_of_words_reads_nothing_more(device, group, wanted):
    scale = torch.tensor([1.0, 2, 4]) if group == 32 else torch.arange(1.0, 17)
    inputs = {"x": torch.ones(1, 96).half(), "w": torch.full((1, 48), 0x99).byte(), "scale": scale[:, None].half()}
    trial = stock().trial("int4_linear", {name: each.to(device) for name, each in inputs.items()})
    with watched(device):
        assert trial.run(configuration(trial, {"tile.k": 64}))["y"].item() == wanted


def test_a_term_that_a_condition_leaves_out_may_be_nan(build, device):
    a, b = torch.ones(2, 40, 40, dtype=torch.float16, device=device)
    a, b[30:] = a + torch.full_like(a, torch.nan).triu(1), torch.inf
    y = build(TEXT).module.triangular(a, b)
    assert y[:, 7].tolist() == [*range(1, 31), *[torch.inf] * 10]


@pytest.mark.parametrize("name", ["logit_loss", "with_amax", "tensor_amax"])
def test_a_reduced_product_is_never_stored(built, name):
    trial = built.trial(name, made_up(built, name, "cpu", M=256, N=256, V=256))
    program = trial.built.launches(trial.binding, configuration(trial, {}))
    assert max(each.count for name, each in program.layouts.items() if name not in trial.binding.layouts) <= 1024
    assert sum("tl.dot(" in step.launch.function.src for step in program.steps) == 1


@pytest.mark.parametrize("name", ["linear", "gated_linear", "block_scaled_linear"])
def test_a_halved_tail_covers_the_last_columns(built, name, device):
    trial = built.trial(name, made_up(built, name, device, M=20, N=232, K=128))
    trial.binding = replace(trial.binding, gpu=replace(trial.binding.gpu, sms=3))
    config = configuration(trial, COPIED | {"tile.n": 64, "tail": "halved"})
    assert [step.programs for step in trial.built.launches(trial.binding, config).steps] == [3, 2]
    outputs = trial.poisoned_outputs()
    arguments = trial.arrange(trial.inputs | outputs)
    trial.built.prepare(replace(trial.built.bind(arguments), gpu=trial.binding.gpu), config)(*arguments[:2])
    assert trial.expected.mismatch(outputs) is None


@pytest.mark.parametrize("name", ["expert_linear", "expert_combine", "normed_experts", "maybe_sorted_experts"])
@pytest.mark.parametrize("settings", [COPIED, SPLIT], ids=["copied", "split"])
def test_the_last_tile_of_a_range_may_be_half_as_high(built, name, settings, device):
    starts = torch.tensor([0, 1, 17, 17, 34, 66, 114, 163], dtype=torch.int32, device=device)
    trial = built.trial(name, made_up(built, name, device, E=7, P=165, K=64) | {"starts": starts})
    config = configuration(trial, settings | {"tail": "halved"})
    with watched(device):
        assert (config["tail"], trial.mismatch(config)) == ("halved", None)


@pytest.mark.parametrize(
    ("equation", "backs_up"), [("y[m, n] = p", True), ("z[m, n] = z[m, n] + p", False), ("z[m // 2, n] += p", False)]
)
def test_rows_are_repeated_only_where_that_is_harmless(build, device, equation, backs_up):
    ending = ") -> (y: f32[M, N]):" if backs_up else ", inout z: f32[M, N]):"
    built = build(
        f"kernel f(x: f16[M, K], w: f16[N, K]{ending}\n    let p = sum(k: x[m, k] * w[n, k])\n    {equation}\n"
    )
    trial = built.trial("f", made_up(built, "f", device, M=37))
    config = configuration(trial, COPIED)
    assert ("BACKS_UP" in trial.built.launches(trial.binding, config).steps[0].launch.function.src) == backs_up
    with watched(device):
        assert trial.mismatch(config) is None


def test_ragged_rows_that_are_contiguous_are_not_copied(build, device):
    inputs = made_up(build(TEXT), "normed_experts", device, P=48)
    trial = build(TEXT).trial("normed_experts", inputs | {"x": inputs["x"].T.contiguous().T})
    with watched(device):
        assert trial.mismatch(configuration(trial, COPIED)) is None


def test_a_store_leaves_the_rest_of_a_wider_buffer_alone(device):
    x, w = torch.ones(2, 40, 40, dtype=torch.float16, device=device)
    buffer = torch.full((40, 32), 7.0, dtype=torch.float16, device=device)
    inputs = {"x": x[:, :33], "w": w[:21, :33], "y": buffer[:, :21]}
    trial = stock().trial("linear", inputs)
    trial.built.prepare(trial.binding, configuration(trial, COPIED))(*trial.arrange(inputs)[:2])
    assert (buffer[:, :21].unique().tolist(), buffer[:, 21:].unique().tolist()) == ([33], [7])


MISSES = {
    "cannot be parted": "kernel f(a: f16[M, K], b: f16[N, K], c: f16[M, K], s: f16[K, M]) -> (y: f32[M, N, M]):\n"
    "    y[m, n, j] = sum(k: a[m, k] * b[n, k] * s[k, j])",
    "only if both are": "kernel f(a: i32[M, K], b: i32[N, K]) -> (y: i32[M, N]):\n"
    "    y[m, n] = sum(k: a[m, k] * b[n, k])",
    "its condition depends": "kernel f(a: f16[M, K], b: f16[N, K]) -> (y: f32[M, N]):\n"
    "    y[m, n] = sum(k if k < m + n: a[m, k] * b[n, k])",
    "ties its rows": "kernel f(a: f16[M, K], b: f16[M, K]) -> (y: f32[M * M]):\n"
    "    let z = sum(k: a[m, k] * b[n, k])\n    for m < M, n in m..2 * m if n < M:\n        y[m * M + n] = z",
    "updates in place": "kernel f(inout a: f16[M, K], b: f16[K, K]):\n    a[m, n] = sum(k: a[m, k] * b[n, k])",
}


@pytest.mark.parametrize("reason", MISSES)
def test_a_miss_names_its_line_and_still_runs(build, device, reason):
    built = build(MISSES[reason] + "\n")
    warning = str(plan_kernel(built.program.kernel("f")).warnings[0])
    assert reason in warning
    assert "2 | " in warning
    assert "product" not in built.check("f", made_up(built, "f", device, M=5, N=3, K=7))

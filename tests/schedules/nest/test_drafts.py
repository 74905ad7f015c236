"""Kinds of first draft that get a plan near their roofline, and the right results from it."""

import functools

import pytest
import torch
import torch.nn.functional as F

from kdsl import reference, semantics
from kdsl.gradients import with_gradients
from kdsl.package.estimates import estimate_workloads
from kdsl.runtime import configs
from kdsl.schedules import plan_kernel
from kdsl.schedules.nest.levels import levels_of
from kdsl.tuning.checking import fault_of
from tests.building import H100, ROOT, on
from tests.schedules.exercising import watched
from tests.schedules.nest.structure import access_widths, default_launches

TEXT = (ROOT / "tests/schedules/nest/drafts.kspec").read_text(encoding="utf-8")
PROGRAM = with_gradients(semantics.load_text(TEXT))


@functools.cache
def default_of(name):
    kernel = PROGRAM.kernel(name)
    return next(estimate_workloads(plan_kernel(kernel), kernel.cases, H100))


def check(trial, device, pinned):
    config = configs.with_defaults(configs.variant_of(pinned, trial.built.variants), pinned, trial.binding.known)
    with watched(device):
        assert fault_of(trial, config) is None


@pytest.mark.parametrize("name", [each.name for each in PROGRAM.kernels])
def test_the_default_is_near_the_roofline_and_its_variant_is_right(build, device, name):
    assert default_of(name).share > 0.25
    kernel = PROGRAM.kernel(name)
    trial = build(TEXT).trial(name, on(device, reference.make_inputs(kernel, reference.small_cases(kernel, 1)[0])))
    check(trial, device, {knob: value for knob, value in default_of(name).config.items() if knob.startswith("variant")})


@pytest.mark.parametrize("name", ["sparse_product", "edge_softmax"])
def test_a_program_takes_several_short_segments_of_uneven_lengths(build, device, name):
    assert default_of(name).config["variant"] == "segments"
    rows = torch.tensor([0, 0, 1, 12, 12, 15, 19], dtype=torch.int32)
    inputs = {
        "sparse_product": {"value": torch.randn(21), "column": torch.arange(21).int() % 5, "x": torch.randn(5)},
        "edge_softmax": {"s": torch.randn(21, 3)},
    }
    trial = build(TEXT).trial(name, on(device, inputs[name] | {"rows": rows}))
    check(trial, device, {"variant": "segments", "tile.e": 4, "tile.m" if name == "sparse_product" else "tile.n": 4})


@pytest.mark.parametrize("name", ["centred_gradient", "scaled_rows"])
def test_sums_share_one_pass(name):
    launches = default_of(name).variant.launches
    assert [each.fusion.purpose for each in launches].count("partials") == 1


@pytest.mark.parametrize(("name", "tensor"), [("frame_sums", "g"), ("two_kinds_of_rows", "k"), ("gated_sums", "x")])
def test_one_loop_reads_the_input(name, tensor):
    levels = (level for each in default_of(name).variant.launches for level in levels_of(each.fusion))
    assert [load.tensor.name for level in levels for load in level.loads].count(tensor) == 1


def test_complex_numbers_are_loaded_as_vectors(build):
    loads, stores = access_widths(default_launches(build(TEXT), "complex_product")[1].steps[0])
    assert max(loads) == min(stores) == 16


def test_complex_numbers_may_lie_in_two_planes(build, device):
    inputs = {"x": torch.randn(2, 3, 2, 5).bfloat16().permute(1, 2, 3, 0), "f": torch.randn(3, 6, 2)[:, 1:]}
    build(TEXT).check("complex_product", on(device, inputs))


def test_each_lane_of_a_softmax_down_columns_may_have_only_infinities(build, device):
    cost = torch.randn(11, 5).bfloat16()
    cost[:, 0], cost[1::4, 1], cost[:8, 2] = torch.inf, torch.inf, torch.inf
    trial = build(TEXT).trial("soft_argmin", on(device, {"cost": cost}))
    check(trial, device, {"variant": "looped", "tile.d": 4})


def test_the_totals_of_a_scatter_are_rounded_after_the_launch_that_adds_them_up(build, device):
    built = build("""
        kernel f(x: bf16[M, N], to: i32[N] in 0..N) -> (y: bf16[M, N], total: f32[N]):
            y[m, to[n]] += x[m, n]
            total[n] = sum(m: x[m, n])
    """)
    inputs = {"x": torch.randn(7, 5).bfloat16(), "to": torch.tensor([1, 1, 0, 4, 1], dtype=torch.int32)}
    assert "columns" in built.check("f", on(device, inputs))


def test_max_pooling_saves_its_picks_and_gives_a_tie_to_the_first(build, device):
    built = build("""
        kernel pool(x: f32[C, H, W]) -> (y: f32[C, (H + 1) // 2, (W + 1) // 2]):
            let row = 2 * h + i - 1
            let column = 2 * w + j - 1
            y[c, h, w] = max(i < 3, j < 3 if 0 <= row < H and 0 <= column < W: x[c, row, column])
        grad pool
    """)
    assert "saved_min" in [each.name for each in built.program.kernel("pool_backward").inputs]
    x = torch.randint(3, (2, 7, 6), device=device).float().requires_grad_()
    dy = torch.randn(2, 4, 3, device=device)
    ours, wanted = (torch.autograd.grad(y, x, dy) for y in (built.module.pool(x), F.max_pool2d(x, 3, 2, 1)))
    torch.testing.assert_close(ours, wanted)


def test_an_empty_range_keeps_the_reference_from_sweeping_a_bound_that_nothing_reads(build, device):
    built = build("""
        kernel f(ends: i32[M], inout y: f32[M, K, N]):
            for m < M, k < K // 2, n < ends[m]:
                y[m, k, n] += 1
    """)
    inputs = {"ends": torch.full((4096,), 2**30, dtype=torch.int32), "y": torch.zeros(4096, 1, 7)}
    assert reference.expect(built.program.kernel("f"), inputs).mismatch({"y": inputs["y"]}) is None

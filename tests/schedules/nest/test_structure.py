"""Row kernels that the stock library lacks get the structure that an expert would give them."""

import re

import pytest
import torch

from kdsl.runtime import configs
from kdsl.runtime.internals.compiler import compile_request, resources
from kdsl.runtime.launches import plan_launches
from kdsl.schedules import plan_kernel
from tests.building import H100, ROOT
from tests.schedules.nest.structure import access_widths, default_launches
from tests.targets import nvidia_target

ROWS = (ROOT / "tests/schedules/nest/rows.kspec").read_text(encoding="utf-8")


def loop_count(step):
    return step.launch.function.src.count("  for ")


def test_a_row_statistic_is_not_repeated_for_each_group(build):
    _, program = default_launches(build(ROWS), "norm_and_group_quantise")
    assert [step.programs for step in program.steps] == [8192]


@pytest.mark.parametrize(
    "name",
    [
        *("softmax_backward", "group_norm", "norm_and_rope", "norm_and_quantise", "causal_softmax", "padded_softmax"),
        *("swiglu_backward", "transpose", "embedding", "dequantise", "adam"),
    ],
)
def test_one_launch_with_no_loop_and_wide_accesses(build, name):
    _, program = default_launches(build(ROWS), name)
    (step,) = program.steps
    assert (loop_count(step), program.cleared) == (0, ())
    assert all(tensor.role != "scratch" for tensor in program.tensors)
    loads, stores = access_widths(step)
    assert (max(loads), max(stores)) == (16, 16)


@pytest.mark.parametrize("name", ["interleaved_rope", "interleaved_swiglu"])
def test_even_and_odd_elements_move_together(build, name):
    (step,) = default_launches(build(ROWS), name)[1].steps
    loads, stores = access_widths(step)
    assert {*loads, *stores} == {16}


@pytest.mark.parametrize("name", ["cross_entropy_backward", "loss_and_gradient", "divergence"])
def test_long_rows_take_one_pass_for_their_statistics(build, name):
    _, program = default_launches(build(ROWS), name)
    zeros_ignored_rows = name == "cross_entropy_backward"  # in a loop of their own
    assert [loop_count(step) for step in program.steps] == [2 + zeros_ignored_rows]


@pytest.mark.parametrize("name", ["layer_norm_backward", "bias_backward", "cast_with_amax"])
def test_sums_over_rows_share_the_pass_along_them(build, name):
    config, program = default_launches(build(ROWS), name)
    assert config["variant"] == "columns"
    _, merge = program.steps
    roles = {tensor.name: tensor.role for tensor in program.tensors}
    assert {roles[name] for name in merge.launch.tensors} == {"scratch", "output"}


@pytest.mark.parametrize("name", ["amax", "greedy", "column_sums", "mean_loss"])
def test_few_results_are_spread_over_the_gpu(build, name):
    _, program = default_launches(build(ROWS), name)
    partials, _ = program.steps
    assert partials.programs >= 132
    assert program.cleared == ()


def test_a_few_taps_are_written_out_and_a_packed_batch_is_not_cleared(build, device):
    built = build("""
        kernel taps(x: f32[N, C], w: f32[C, 3], cu: i32[B + 1] splits N) -> (y: f32[N, C]):
            for b < B, t in cu[b]..cu[b + 1]:
                y[t, c] = sum(j if t - j >= cu[b]: x[t - j, c] * w[c, j])
    """)
    x, w = torch.arange(1.0, 7, device=device)[:, None], torch.tensor([[1.0, 10, 100]], device=device)
    cu = torch.tensor([0, 2, 5], dtype=torch.int32, device=device)
    assert built.module.taps(x, w, cu, y=torch.full_like(x, torch.nan)).flatten().tolist() == [1, 12, 3, 34, 345, 0]
    plan = plan_kernel(built.program.kernel("taps"))
    assert (plan.schedule, plan.zeroed) == ("map", {})


def test_a_rows_statistic_does_not_force_its_layout_on_the_groups(build):
    built = build((ROOT / "tests/schedules/nest/rows.kspec").read_text(encoding="utf-8"))
    trial = built.trial("norm_and_group_quantise", {"x": torch.ones(2, 4096, dtype=torch.bfloat16), "Z": 128})
    values = trial.binding.known | H100
    row = configs.variant_of({"variant": "row"}, trial.built.variants)
    config = configs.with_defaults(row, {"tile.m": 1, "warps": 8}, values)
    (step,) = plan_launches(trial.built.signature, trial.binding, row, config, values).steps
    assert resources(compile_request(step.request, nvidia_target(90))).registers < 64


def projection(rows, length):
    return f"""
        kernel f(x: bf16[M, N], z: bf16[N]) -> (y: bf16[M, N]):
            let r = rsqrt(sum(n: x[m, n] ** 2))
            y[m, n] = r * (z[n] - x[m, n] * r * r * sum(n: x[m, n] * z[n]))
        workload f long:
            M = {rows}
            N = {length}
    """


def test_several_merged_sums_do_not_force_their_layout_on_the_row(build):
    config, program = default_launches(build(projection(4, 65536)), "f")
    assert config["variant"] == "split"
    assert "bar.sync" not in compile_request(program.steps[-1].request, nvidia_target(90)).asm["ptx"]


@pytest.mark.parametrize(
    ("rows", "length", "variant"), [(256, 65536, "looped"), (16, 65536, "split"), (1024, 65537, "looped")]
)
def test_a_row_that_is_read_again_is_shared_out_only_if_rows_are_few(build, rows, length, variant):
    config, program = default_launches(build(projection(rows, length)), "f")
    assert config["variant"] == variant
    assert resources(compile_request(program.steps[-1].request, nvidia_target(90))).spilled_bytes == 0


def test_few_enough_long_rows_are_under_way_to_be_read_again_from_l2(build):
    config, _ = default_launches(build(projection(4096, 65536)), "f")
    assert (config["variant"], config["cache"]) == ("looped", "bypass")
    assert config["tile.n"] >= 8192


def test_only_the_first_row_prefetches_a_vector_that_all_share(build):
    built = build("""
        kernel f(x: f32[M, N], w: f32[N], scale: f32[M]) -> (y: f32[M, N]):
            y[m, n] = x[m, n] * w[n] * scale[m]
    """)
    prefetches = re.findall(r"kl\.prefetch\((\w+)_ptr(.*)", (built.folder / "_f.py").read_text(encoding="utf-8"))
    assert {name: "pid_m == 0" in rest for name, rest in prefetches} == {"x": False, "w": True, "scale": False}


def test_one_program_prefetches_a_scalar_or_a_row_that_some_share(build):
    built = build("""
        kernel f(x: f32[B, L, N], gate: f32[B, N], scale: f32[]) -> (y: f32[B, L]):
            y[b, l] = max(n: x[b, l, n] * gate[b, n]) * scale
    """)
    row = re.search(r"def f_row\(.*?pdl_wait", (built.folder / "_f.py").read_text(encoding="utf-8"), re.DOTALL)[0]
    firsts = {
        name: set(re.findall(r"pid_(\w) == 0", rest)) for name, rest in re.findall(r"prefetch\((\w+)_ptr(.*)", row)
    }
    assert firsts == {"x": set(), "gate": {"l"}, "scale": {"b", "l"}}


@pytest.mark.parametrize("width", [128, 256, 512])
def test_short_rows_beside_a_shared_vector_are_reduced_within_one_warp(build, width):
    built = build(f"""
        kernel f(x: bf16[M, N], w: bf16[N]) -> (y: f32[M]):
            y[m] = sum(n: x[m, n] * w[n])
        workload f tall:
            M = 65536
            N = {width}
    """)
    assert default_launches(built, "f")[0]["warps"] == 1

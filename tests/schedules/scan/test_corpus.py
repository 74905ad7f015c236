"""Every variant of many recurrences, against the reference and under the watcher."""

import functools
from dataclasses import replace
from pathlib import Path

import pytest

from kdsl.cli.explain import describe_plan
from kdsl.package import render_package, write_package
from kdsl.schedules import plan_kernel
from kdsl.semantics import load_files
from tests.building import Built
from tests.schedules.exercising import compile_first_case, exercise

PROGRAM = load_files([Path(__file__).with_name("recurrences.kspec")])
each_kernel = pytest.mark.parametrize("name", [each.name for each in PROGRAM.kernels])

# By the first variant, and by whether other stages run beside it.
PLANS = {
    "scan": "suffix_max running_logsumexp ragged_prefixes discounted moving_average",
    "scan with scratch": "compacted segment_sums running_attention minimal_gru any_step both_ways counted second_half",
    "loop": "lstm tree_walk alignment_paths spiking speculative beam",
    "loop with scratch": "viterbi",
    "stepwise": "diffusion ragged_stencil",
    "chunked": "decode rwkv6 rwkv7 delta_with_resets",
    "chunked with scratch": "retention mlstm grouped_queries two_writes_a_token",
    "checkpointed_loop with scratch": "against_time",
}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    @functools.cache
    def built(name):
        program, folder = replace(PROGRAM, kernels=(PROGRAM.kernel(name),)), tmp_path_factory.mktemp(name)
        write_package(render_package(program), folder)
        return Built(program, folder)

    return built


@each_kernel
def test_the_structure_picks_the_plan(name):
    first = plan_kernel(PROGRAM.kernel(name)).variants[0]
    is_staged = any(launch.owner is not None for launch in first.launches)
    assert name in PLANS[first.name + " with scratch" * is_staged].split()


@each_kernel
@pytest.mark.sampled(5)
def test_every_variant_is_right(built, name, device):
    exercise(built(name), name, device)


@each_kernel
@pytest.mark.sampled(11)
def test_every_variant_compiles(built, name):
    assert compile_first_case(built(name), name)


def test_the_details_of_chunks_can_be_shown():
    lines = describe_plan(plan_kernel(PROGRAM.kernel("rwkv6")))
    assert any("scratch chunk_vectors[" in each and "next_power_of_2" in each for each in lines)


def test_a_sum_that_a_step_s_elements_share_runs_ahead_of_their_scan(build, device):
    built = build("""
        kernel normalised(x: f32[L, D]) -> (y: f32[L, D]):
            state s[t, d] = 0.5 * s[t - 1, d] + x[t, d] * rsqrt(sum(d: x[t, d] ** 2) + 1)
            y[t, d] = s[t, d]
    """)
    first = plan_kernel(built.program.kernel("normalised")).variants[0]
    assert first.name == "scan" and not first.main.fusion.reducers
    exercise(built, "normalised", device, cases=1)

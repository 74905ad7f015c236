"""Every variant of many recurrences, against the reference and under the watcher."""

import functools
from dataclasses import replace
from pathlib import Path

import pytest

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

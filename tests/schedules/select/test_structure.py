"""Which method a call gets, and that each compiles."""

import functools
import itertools
from dataclasses import replace

import pytest
import torch

from kdsl import reference
from kdsl.package.estimates import estimate_workloads, warnings_of
from kdsl.runtime import configs
from kdsl.runtime.internals.compiler import compile_request
from kdsl.runtime.internals.gpu import typical
from kdsl.runtime.launches import plan_launches
from kdsl.runtime.targets import TARGETS
from kdsl.schedules import plan_kernel
from kdsl.semantics import load_text
from tests.building import H100, stock
from tests.ir.functions import verifying
from tests.schedules.select.support import SORTS, SPECS


@functools.cache
def plan_of(name):
    return plan_kernel(load_text((SPECS | SORTS)[name]).kernel(name))


def default_for(plan, **values):
    small = reference.small_cases(plan.kernel, 1)[0]
    return next(estimate_workloads(plan, (replace(small, values={**small.values, **values}),), H100)).config


@pytest.mark.parametrize(
    ("name", "sizes", "variant"),
    [
        ("best", {"M": 8192, "N": 512, "K": 10}, "row"),
        ("best", {"M": 1, "N": 151936, "K": 50}, "filtered"),
        ("best", {"M": 64, "N": 151936, "K": 50}, "groups"),
        ("best", {"M": 64, "N": 151936, "K": 2048}, "filtered"),
        ("best", {"M": 1, "N": 10**7, "K": 10**5}, "merged"),
        ("sort", {"M": 4096, "N": 1000}, "row"),
        ("sort", {"M": 1, "N": 10**6}, "merged"),
        ("kth", {"M": 16, "N": 151936}, "filtered"),
        ("nucleus", {"M": 1, "N": 151936}, "radix"),
        ("nucleus", {"M": 64, "N": 151936}, "filtered"),
        ("nucleus", {"M": 4096, "N": 4096}, "row"),
        ("typical", {"M": 32, "N": 128256}, "radix"),
        ("padded", {"M": 8, "N": 10**5, "K": 8}, "groups"),
        ("bucketed", {"P": 64, "E": 128}, "row"),
        ("bucketed", {"P": 32768, "E": 128}, "counting"),
        ("bucketed", {"P": 10**6, "E": 8}, "merged"),
        ("bucketed", {"P": 32768, "E": 10**6}, "merged"),
        ("router", {"M": 4096, "E": 128, "D": 2048, "K": 8}, "staged_row"),
        ("router", {"M": 16, "E": 128, "D": 2048, "K": 8}, "whole_rows"),
        ("windows", {"M": 1080, "N": 1920}, "tiled"),
        ("packed", {"N": 10**6, "B": 1000, "K": 3}, "merged"),
        ("sparsemax", {"M": 4096, "N": 1024}, "scan"),
    ],
)
def test_the_method_follows_from_the_sizes(name, sizes, variant):
    assert default_for(plan_of(name), **sizes)["variant"] == variant


@pytest.mark.parametrize("rows", [2, 10**5])
@pytest.mark.parametrize("name", SORTS)
@pytest.mark.sampled(2)
def test_no_row_that_may_be_long_is_searched_for_each_rank(name, rows):
    sizes = {"N": 10**6 if name != "earlier" else 8192, "B": rows, "M": 1, "Q": 10**5, "P": 10**5, "L": 8192, "T": 8}
    assert "merged" in default_for(plan_of(name), **sizes, R=2000).values()


def test_keys_that_are_tested_to_be_few_are_counted_however_many():
    plan = plan_kernel(stock().program.kernel("sort_by_expert"))
    assert default_for(plan, P=10**6, E=8)["variant"] == "counting"
    launches = next(each for each in plan.variants if each.name == "counting").launches
    assert not any(each.fusion.purpose == "partials" for each in launches)  # `starts` comes from the sort's counts


def test_a_few_best_of_ranges_that_may_overlap_need_no_scratch():
    assert default_for(plan_of("ranges"), N=10**6, B=10**4, R=8)["variant"] == "streamed"


@pytest.mark.parametrize("name", ["router", "sparse_attention", "gathered"])
def test_dots_keep_the_tensor_cores(name):
    plan = plan_of(name)
    assert not plan.warnings and any(each.body is not None for each in plan.variants[0].launches)


def test_attention_under_a_top_k_mask_is_still_a_stream():
    assert default_for(plan_of("sparse_attention"), H=8, L=1024, D=64, K=32)["variant"] == "staged_stream"


def test_a_sum_over_the_rows_leaves_their_selection_to_many_programs():
    plan = plan_of("balance")
    assert default_for(plan, M=16384, E=128, K=4)["variant"].startswith("staged_")
    launches = next(each for each in plan.variants if each.name.startswith("staged_")).launches
    kinds = [{reducer.kind for reducer in each.fusion.reducers} for each in launches]
    selecting = next(at for at, each in enumerate(kinds) if "nth" in each)
    assert not any("sum_of_exp" in each for each in kinds[selecting:])  # or the keys could round in two ways


def test_rows_are_gathered_by_a_launch_of_their_own():
    assert default_for(plan_of("kept_rows"), M=256, N=196, D=1024, K=49)["variant"].startswith("staged_")


@pytest.mark.parametrize("name", ["softmax_routing", "sigmoid_routing", "grouped_routing"])
def test_routing_is_one_launch_with_no_bounds_check(name):
    (variant,) = plan_kernel(stock().program.kernel(name)).variants
    (launch,) = variant.launches
    assert not variant.checks and not launch.checks and not launch.options


def test_a_selection_that_is_far_from_the_roofline_gets_a_warning():
    workload = "workload sparse_attention long:\n    T = bf16\n    H = 32\n    L = 2048\n    D = 16\n"
    (warning,) = warnings_of(plan_kernel(load_text(SPECS["sparse_attention"] + workload).kernel("sparse_attention")))
    assert "is slow on long" in warning.message


def test_a_row_too_long_for_its_positions_is_refused(build):
    with pytest.raises(ValueError, match=r"at most 2 \*\* 31 values of 'n'"):
        build(SPECS["kth"]).module.kth(torch.zeros(1, 1).expand(1, 2**31 + 1), torch.zeros(1, dtype=torch.int32))


def test_short_rows_get_no_histograms_that_outgrow_them():
    radix = replace(plan_of("kth"), variants=tuple(each for each in plan_of("kth").variants if each.name == "radix"))
    assert default_for(radix, M=10**4, N=10**4)
    with pytest.raises(StopIteration):
        default_for(radix, M=10**6, N=8)


# Every target gets three kernels that have every method.
COMPILED = dict.fromkeys(
    [
        *itertools.product(SPECS | SORTS, ("sm90", "gfx942")),
        *itertools.product(("best", "quantiles", "bucketed"), TARGETS),
    ]
)


@pytest.mark.parametrize(("name", "target"), COMPILED)
@pytest.mark.sampled(len(COMPILED))
def test_every_variant_compiles(build, name, target):
    with verifying():
        built = build((SPECS | SORTS)[name])
    kernel, device = built.program.kernel(name), typical(TARGETS[target])
    trial = built.trial(name, reference.make_inputs(kernel, reference.small_cases(kernel, 1)[0]))
    values, binaries = trial.binding.known | device.values, []
    for variant in trial.built.variants:
        if (config := configs.variant_default(variant, values)) is not None:
            steps = plan_launches(trial.built.signature, trial.binding, variant, config, values).steps
            binaries += [compile_request(step.request, device.target) for step in steps]
    assert binaries

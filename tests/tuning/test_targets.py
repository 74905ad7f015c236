"""Every target, by compiling for it. Nothing here is run."""

import functools
import re
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from triton.backends.compiler import GPUTarget

from kdsl import reference
from kdsl.runtime.internals.gpu import Device, typical
from kdsl.runtime.launches import missing_type
from kdsl.runtime.targets import TARGETS, nearest_target
from kdsl.tuning.binaries import compile_configs
from kdsl.tuning.offline import case_binding
from kdsl.tuning.packages import built_kernel
from kdsl.tuning.pool import CompilePool
from kdsl.tuning.space import Space
from kdsl.tuning.work import operations_of
from tests.building import stock

PATIENCE = 600  # seconds for a compile, on a machine that is busy with other tests
KERNELS = [kernel.name for kernel in stock().program.kernels]


@pytest.fixture(scope="module")
def pool():
    with closing(CompilePool(1)) as pool:
        yield pool


def on_target(name, target, case):
    built = built_kernel(stock().folder, name)
    binding = case_binding(stock().program.kernel(name), built, case, typical(TARGETS[target]))
    return built, binding, Space(built.variants, binding.known, binding.gpu)


@functools.cache
def is_product(name):
    kernel = stock().program.kernel(name)
    return operations_of(kernel, reference.make_inputs(kernel, reference.small_cases(kernel)[0])) is not None


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.sampled(17)
def test_the_default_compiles_and_fits(name, target, pool):
    """At the kernel's last workload, which is among its largest. kdsl compile specs does the same for them all."""
    built, binding, space = on_target(name, target, stock().program.kernel(name).cases[-1])
    if missing_type(binding):
        assert target == "sm80"
        return
    (compiled,) = compile_configs(built, binding, [(space.default, PATIENCE)], pool)
    assert compiled.fault is None
    assert compiled.footprint.matrix_units == (is_product(name) or space.default["variant"].startswith("chunked"))


def test_amds_knobs_join_the_space_of_products_alone_and_reach_the_compiler(pool):
    case = stock().program.kernel("attention").cases[0]
    added = {target: list(on_target("attention", target, case)[2].default)[-3:] for target in TARGETS}
    assert added["gfx942"] == ["waves_per_eu", "matrix_instr_nonkdim", "kpack"]
    assert added["gfx950"][1:] == ["waves_per_eu", "matrix_instr_nonkdim"]
    assert "waves_per_eu" not in added["sm90"]
    assert "kpack" not in on_target("rms_norm", "gfx942", stock().program.kernel("rms_norm").cases[0])[2].default
    assert "kpack" in on_target("linear", "gfx942", stock().program.kernel("linear").cases[0])[2].default
    built, binding, space = on_target("attention", "gfx942", case)
    small = space.default | {"matrix_instr_nonkdim": 16}
    assert small in space.neighbours(space.default)
    (compiled,) = compile_configs(built, binding, [(small, PATIENCE)], pool)
    assert set(re.findall(r"v_mfma_f32_(\d+)x", "".join(compiled.assembly.values()))) == {"16"}


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.sampled(3)
def test_a_call_is_described_the_same_without_its_tensors(name):
    kernel = stock().program.kernel(name)
    for case in reference.small_cases(kernel):
        real = stock().trial(name, reference.make_inputs(kernel, case)).binding
        described = on_target(name, "sm90", case)[1]
        assert (described.values, described.layouts, described.supplied) == (real.values, real.layouts, real.supplied)


def test_a_call_with_a_type_that_its_gpu_lacks_is_refused():
    trial = stock().trial("group_quant", {"x": torch.ones(2, 128, dtype=torch.bfloat16)})
    with pytest.raises(TypeError, match="'y' is e4m3, a type that sm80 lacks"):
        trial.built.launches(
            replace(trial.binding, gpu=typical(TARGETS["sm80"])), trial.built.choose(trial.binding).config
        )


def test_a_gpu_that_is_not_listed_counts_as_the_one_before_it():
    assert [nearest_target("cuda", capability).name for capability in (75, 86, 120)] == ["sm75", "sm80", "sm100"]
    assert (nearest_target("hip", "gfx1100").knobs, nearest_target("hip", "gfx1100").tma) == ((), False)


def on_card(name, backend, arch, shared_bytes=65536):
    device = Device("card", 40, 32, 2048, shared_bytes, GPUTarget(backend, arch, 32))
    kernel, built = stock().program.kernel(name), built_kernel(stock().folder, name)
    return built, case_binding(kernel, built, kernel.cases[-1], device)


@pytest.mark.parametrize("name", KERNELS)
def test_a_card_without_matrix_units_is_refused_just_the_products(name):
    built, binding = on_card(name, "cuda", 75)
    if not is_product(name) and not any(each.name.startswith("chunked") for each in built.variants):
        assert built.choose(binding).source == "default"
        return
    with pytest.raises(RuntimeError, match=rf"card \(sm75\) is too old for {name}: it has no matrix units"):
        built.choose(binding)
    with pytest.raises(RuntimeError, match="too old"):
        Space(built.variants, binding.known, binding.gpu)


@pytest.mark.parametrize("card", [("cuda", 61), ("hip", "gfx803"), ("hip", "gfx906"), ("hip", "gfx1030")])
def test_an_older_card_is_refused_everything(card):
    built, binding = on_card("softmax", *card)
    with pytest.raises(RuntimeError, match="is too old for softmax: Triton does not"):
        built.choose(binding)


@pytest.mark.parametrize(
    ("name", "card"),
    [("softmax", ("cuda", 75)), ("attention", ("cuda", 86, 101376)), ("linear", ("cuda", 120, 101376))],
)
def test_the_default_fits_a_card_with_less_than_its_target(name, card, pool):
    built, binding = on_card(name, *card)
    (compiled,) = compile_configs(built, binding, [(built.choose(binding).config, PATIENCE)], pool)
    assert compiled.fault is None

"""Every target, by compiling for it. Nothing here is run."""

from contextlib import closing
from dataclasses import replace

import pytest
import torch

from kdsl import reference
from kdsl.runtime.internals.gpu import typical
from kdsl.runtime.targets import TARGETS, nearest_target
from kdsl.tuning.offline import case_binding
from kdsl.tuning.packages import built_kernel
from kdsl.tuning.pool import CompilePool
from kdsl.tuning.space import Space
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


@pytest.mark.parametrize("name", KERNELS)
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
    assert [nearest_target("cuda", capability).name for capability in (75, 86, 120)] == ["sm80", "sm80", "sm100"]
    assert (nearest_target("hip", "gfx1100").knobs, nearest_target("hip", "gfx1100").tma) == ((), False)

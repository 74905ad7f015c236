"""The kernels in examples/ agree with plain PyTorch, and get the schedules that they should."""

import pytest
import torch

from benchmarks.contest import difference
from benchmarks.examples import SPECS
from benchmarks.kernel_contest import by_keyword
from examples import formulas
from kdsl.reference import make_inputs
from kdsl.runtime.internals.compiler import compile_request, resources
from kdsl.runtime.internals.gpu import typical
from kdsl.runtime.targets import TARGETS
from kdsl.schedules import plan_kernel
from kdsl.semantics import Case, load_files
from kdsl.tuning.offline import case_binding
from kdsl.tuning.packages import built_kernel, import_package, temporary_package
from tests.building import on

PROGRAM = load_files(SPECS)
EXAMPLES = {
    "clamped_swiglu": ("map", {"T": "f32", "M": 3, "N": 37, "limit": 1.0}),
    "multimodal_rope": ("map", {"T": "f32", "N": 5, "H": 7, "G": 3, "R": 11, "P": 13, "temporal": 2, "height": 5}),
    "conv_update": ("reduce", {"T": "f32", "B": 3, "C": 37, "S": 7, "W": 4}),
    "adaptive_layer_norm": ("reduce", {"T": "f32", "B": 2, "L": 3, "D": 37}),
    "nvfp4_quantize": ("reduce", {"T": "bf16", "M": 3, "G": 7}),
    "sample_min_p": ("reduce", {"T": "f32", "B": 9, "V": 301}),
    "awq_linear": ("contract", {"T": "f16", "M": 5, "N": 40, "K": 96, "group": 32}),
    "mxfp4_experts": ("contract", {"P": 19, "E": 3, "N": 24, "K": 96}),
    "lightning_indexer": ("contract", {"I": 3, "J": 37, "H": 5, "D": 32}),
    "image_text_attention": ("stream", {"T": "f16", "B": 2, "G": 1, "R": 2, "L": 75, "D": 16, "window": 9}),
    "tree_attention": ("stream", {"T": "f16", "B": 2, "N": 5, "G": 2, "R": 3, "D": 16, "P": 37, "Z": 6, "C": 15}),
    "window_attention": ("stream", {"T": "f16", "B": 2, "W": 2, "H": 3, "D": 24, "S": 3}),
}
CONTENTS = {
    "sample_min_p": {"min_p": torch.linspace(0.1, 0.9, 9)},
    "tree_attention": {"length": torch.tensor([83, 7], dtype=torch.int32)},
}


def results(kernel, function, inputs):
    copies = {name: each.clone() if isinstance(each, torch.Tensor) else each for name, each in inputs.items()}
    return by_keyword(kernel, function)(copies)()


def test_every_example_is_listed_and_has_a_workload():
    assert {kernel.name for kernel in PROGRAM.kernels if kernel.cases} == set(EXAMPLES)


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("name", EXAMPLES)
def test_agrees_with_pytorch(name, device):
    kernel = PROGRAM.kernel(name)
    inputs = on(device, make_inputs(kernel, Case("small", EXAMPLES[name][1])) | CONTENTS.get(name, {}))
    with temporary_package(PROGRAM, (kernel,)) as folder:
        ours = results(kernel, getattr(import_package(folder), name), inputs)
    tolerance = 1e-5 if EXAMPLES[name][1].get("T") == "f32" else 5e-3
    theirs = results(kernel, getattr(formulas, name), inputs)
    assert [(each.shape, each.dtype) for each in ours] == [(each.shape, each.dtype) for each in theirs]
    assert difference(ours, theirs) < tolerance


@pytest.mark.parametrize("name", EXAMPLES)
def test_schedule(name):
    plan = plan_kernel(PROGRAM.kernel(name))
    assert (plan.schedule, plan.warnings) == (EXAMPLES[name][0], ())


def test_keys_that_fit_one_tile_compile_to_no_loop():
    kernel = PROGRAM.kernel("window_attention")
    with temporary_package(PROGRAM, (kernel,)) as folder:
        built = built_kernel(folder, kernel.name)
        binding = case_binding(kernel, built, kernel.cases[0], typical(TARGETS["sm90"]))
        step, _redo = built.launches(binding, built.choose(binding).config).steps
        assert resources(compile_request(step.request, binding.gpu.target)).registers <= 128  # 182 with a loop

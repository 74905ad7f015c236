"""The kernels in examples/ agree with plain PyTorch, and get the schedules that they should."""

import functools

import pytest
import torch

from benchmarks.contest import difference
from benchmarks.examples import SPECS, formulas_of, prepared
from benchmarks.kernel_contest import by_keyword
from kdsl.reference import make_inputs
from kdsl.runtime.configs import variant_default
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
# The planner is free to give these any schedule.
DRAFTS = {
    "causal_conv_prefill": {"T": "f16", "N": 14, "C": 20, "W": 4, "B": 4},
    "fused_moe_up": {"T": "bf16", "M": 2, "A": 2, "E": 4, "K": 32, "N": 16, "block": 16, "P": 64, "padded": 32},
    "multi_lora": {"T": "f16", "M": 12, "K": 32, "N": 24, "L": 4, "R": 16, "B": 3},
    "mla_prefill": {"T": "f16", "B": 1, "L": 21, "H": 2, "D": 32, "R": 16, "E": 16},
    "normed_linear": {"T": "f16", "M": 3, "K": 40, "N": 20},
    "qk_norm_rope": {"T": "f16", "N": 5, "H": 3, "G": 2, "R": 12, "P": 7},
    "swiglu_quantize": {"T": "f16", "M": 3, "N": 48, "group": 16},
    "sink_attention": {"T": "f16", "B": 1, "L": 21, "G": 2, "R": 2, "D": 16, "window": 5},
    "moe_combine": {"T": "f16", "M": 3, "A": 3, "P": 11, "D": 37},
    "token_log_probs": {"T": "f16", "N": 5, "K": 24, "V": 37, "temperature": 0.7},
    "distillation_loss": {"T": "f32", "N": 3, "V": 37},
    "expert_weight_gradient": {"T": "bf16", "P": 24, "N": 16, "K": 24, "E": 3},
    "adamw": {"T": "f32", "N": 37, "step": 3, "lr": 0.1},
    "vit_rope_attention": {"T": "f16", "B": 2, "N": 18, "H": 2, "R": 12},
    "patch_embed": {"T": "f16", "B": 2, "C": 3, "G": 2, "P": 3, "D": 20},
    "conv_norm_relu": {"T": "f16", "B": 1, "H": 3, "W": 5, "C": 6, "O": 7},
    "depthwise_conv": {"T": "f32", "B": 1, "C": 2, "H": 4, "W": 5, "K": 3},
    "deformable_attention": {"T": "f32", "B": 1, "S": 26, "Q": 3, "H": 2, "D": 5, "L": 2, "P": 2},
    "nhwc_group_norm": {"T": "f32", "B": 2, "P": 9, "G": 3, "C": 5},
    "channel_norm": {"T": "f32", "B": 1, "C": 7, "F": 2, "H": 3, "W": 5},
    "linear_attention": {"T": "f16", "B": 1, "L": 19, "H": 2, "D": 16},
    "strided_conv_gelu": {"T": "f16", "B": 2, "C": 6, "O": 7, "L": 9},
    "nearest_code": {"N": 9, "C": 37, "D": 12},
    "embedding_bag": {"T": "f32", "V": 11, "D": 20, "N": 9, "B": 3},
    "hstu_attention": {"T": "f16", "N": 27, "H": 2, "D": 16, "B": 3, "longest": 20},
    "triangle": {"T": "f16", "I": 18, "K": 20, "C": 3},
    "outer_product_mean": {"T": "f16", "S": 9, "I": 3, "C": 4, "Z": 7},
    "triangle_attention": {"T": "f16", "I": 5, "H": 2, "D": 16},
}
SIZES = {name: values for name, (_, values) in EXAMPLES.items()} | DRAFTS
i32 = functools.partial(torch.tensor, dtype=torch.int32)
CONTENTS = {
    "causal_conv_prefill": {"cu": i32([0, 1, 4, 8, 14])},
    "fused_moe_up": {"sorted_ids": i32([3, 0, *[4] * 14, 1, 2, *[4] * 46]), "expert_ids": i32([1, 3, 0, 0])},
    "multi_lora": {"cu": i32([0, 5, 5, 12])},
    "expert_weight_gradient": {"starts": i32([0, 8, 8, 24])},
    "adamw": {"v": torch.linspace(0.1, 2, 37)},
    "vit_rope_attention": {"cu": i32([0, 9, 18])},
    "deformable_attention": {
        "size": i32([[5, 4], [3, 2]]),
        "start": i32([0, 20]),
        "centre": torch.linspace(0.1, 0.9, 6).view(3, 2),
    },
    "embedding_bag": {"offsets": torch.tensor([0, 4, 4, 9])},
    "hstu_attention": {"cu": i32([0, 19, 20, 27])},
    "triangle_attention": {"mask": torch.ones(5, 5, dtype=torch.bool).tril()},
    "sample_min_p": {"min_p": torch.linspace(0.1, 0.9, 9)},
    "tree_attention": {"length": i32([83, 7])},
}


def results(kernel, function, inputs):
    copies = {name: each.clone() if isinstance(each, torch.Tensor) else each for name, each in inputs.items()}
    return by_keyword(kernel, function)(copies)()


def test_every_example_is_listed_and_has_a_workload():
    assert {kernel.name for kernel in PROGRAM.kernels if kernel.cases} == set(SIZES)


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("name", SIZES)
@pytest.mark.sampled(3)
def test_agrees_with_pytorch(name, device):
    kernel, contents = PROGRAM.kernel(name), CONTENTS.get(name, {})
    inputs = on(device, make_inputs(kernel, Case("small", SIZES[name] | dict.fromkeys(contents, 0))) | contents)
    with temporary_package(PROGRAM, (kernel,)) as folder:
        ours = results(kernel, getattr(import_package(folder), name), inputs)
    tolerance = 1e-5 if SIZES[name].get("T") == "f32" else 5e-3
    assert formulas_of(kernel)
    for formula in formulas_of(kernel):
        theirs = results(kernel, formula, prepared(kernel, inputs))
        assert [(each.shape, each.dtype) for each in ours] == [(each.shape, each.dtype) for each in theirs]
        assert difference(ours, theirs) < tolerance, formula.__name__


@pytest.mark.parametrize("name", EXAMPLES)
def test_schedule(name):
    plan = plan_kernel(PROGRAM.kernel(name))
    assert (plan.schedule, plan.warnings) == (EXAMPLES[name][0], ())


def test_bilinear_sampling_has_a_default_of_each_variant_and_does_not_spill():
    kernel = PROGRAM.kernel("deformable_attention")
    with temporary_package(PROGRAM, (kernel,)) as folder:
        built = built_kernel(folder, kernel.name)
        binding = case_binding(kernel, built, kernel.cases[0], typical(TARGETS["sm90"]))
        assert all(variant_default(each, binding.known) for each in built.variants)
        step = built.launches(binding, built.choose(binding).config).steps[-1]
        assert resources(compile_request(step.request, binding.gpu.target)).spilled_bytes == 0


def test_keys_that_fit_one_tile_compile_to_no_loop():
    kernel = PROGRAM.kernel("window_attention")
    with temporary_package(PROGRAM, (kernel,)) as folder:
        built = built_kernel(folder, kernel.name)
        binding = case_binding(kernel, built, kernel.cases[0], typical(TARGETS["sm90"]))
        step, _redo = built.launches(binding, built.choose(binding).config).steps
        assert resources(compile_request(step.request, binding.gpu.target)).registers <= 128  # 182 with a loop

"""The committed package, against the reference and against independently written PyTorch."""

import inspect
import re

import pytest
import torch

from kdsl import reference
from kdsl.package import render_package
from kdsl.runtime.kernel import kernel_of
from tests.building import ROOT, stock
from tests.stock_models import MODELS, assert_close

each_kernel = pytest.mark.parametrize("name", MODELS)


def call(name, inputs):
    """The outputs and inouts by name, as a model gives them."""
    kernel = stock().program.kernel(name)
    result = getattr(stock().module, name)(**inputs)
    outputs = (result,) if isinstance(result, torch.Tensor) else result or ()
    built = kernel_of(getattr(stock().module, name))
    present = built.bind(built.arrange(inputs)).layouts
    named = dict(zip((output.name for output in kernel.outputs if output.name in present), outputs, strict=True))
    return named | {tensor.name: inputs[tensor.name] for tensor in kernel.inputs if tensor.role == "inout"}


def scattered(tensor):
    """The same values, with the dimensions reversed in memory, gaps between them, and an odd address."""
    if not isinstance(tensor, torch.Tensor) or tensor.dim() == 0:
        return tensor
    backwards = tuple(reversed(range(tensor.dim())))
    room = torch.zeros([2 * size + 1 for size in tensor.shape[::-1]], dtype=tensor.dtype, device=tensor.device)
    return room[(slice(1, None, 2),) * tensor.dim()].permute(backwards).copy_(tensor)


def test_generated_is_current_and_few_kernels_are_slow():
    package, folder = render_package(stock().program), ROOT / "generated"
    files, slow = package.files, {re.match(r"'(\w+)'", each.message)[1] for each in package.warnings}
    assert all(name.startswith(("selective_scan", "block_scaled_linear_backward")) for name in slow), slow
    assert [name for name, text in files.items() if (folder / name).read_text(encoding="utf-8") != text] == [], (
        "run kdsl build specs"
    )
    assert {path.relative_to(folder).as_posix() for path in folder.rglob("*.py")} <= files.keys()


def test_every_kernel_has_a_model_and_a_workload():
    assert {kernel.name for kernel in stock().program.kernels if kernel.cases} == MODELS.keys()


@each_kernel
def test_signature_is_typed_and_documented(name):
    function, kernel = getattr(stock().module, name), stock().program.kernel(name)
    signature = inspect.signature(function)
    assert list(signature.parameters) == [each.name for each in (*kernel.parameters, *kernel.outputs)]
    assert all(parameter.annotation is not parameter.empty for parameter in signature.parameters.values())
    assert all(f"{parameter}:" in function.__doc__ for parameter in signature.parameters)


@each_kernel
@pytest.mark.sampled(7)
def test_every_variant_matches_the_reference(name, device):
    kernel = stock().program.kernel(name)
    for case in reference.small_cases(kernel):
        stock().check(name, reference.make_inputs(kernel, case, device))


@each_kernel
@pytest.mark.sampled(3)
def test_matches_pytorch_on_awkward_strides(name, device):
    kernel = stock().program.kernel(name)
    for case in reference.small_cases(kernel):
        inputs = reference.make_inputs(kernel, case, seed=1)
        wanted = MODELS[name](**{k: v.clone() if isinstance(v, torch.Tensor) else v for k, v in inputs.items()})
        moved = {k: scattered(v.to(device)) if isinstance(v, torch.Tensor) else v for k, v in inputs.items()}
        assert_close({k: v.cpu() for k, v in call(name, moved).items()}, wanted)


@each_kernel
@pytest.mark.sampled(13)
def test_every_variant_compiles_for_hopper(name):
    kernel = stock().program.kernel(name)
    compiled = stock().compile(name, reference.make_inputs(kernel, reference.small_cases(kernel)[-1]))
    assert compiled
    assert not any(".f64" in each.asm["ptx"] for each in compiled)


@pytest.mark.gpu
@each_kernel
def test_workloads_match_the_reference(name):
    kernel = stock().program.kernel(name)
    for case in kernel.cases:
        inputs = reference.make_inputs(kernel, case, "cuda")
        expected = reference.expect(kernel, inputs)
        assert expected.mismatch(call(name, inputs)) is None, case.label
        del inputs
        torch.cuda.empty_cache()

"""A kernel's `grad` lines against autograd of the reference."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from kdsl import reference
from kdsl.reference.binding import Binding, bind
from kdsl.reference.derivatives import differentiate
from kdsl.runtime.autograd import as_results
from kdsl.semantics import Case, Kernel
from kdsl.semantics.expr import Cast, Op
from kdsl.semantics.kernel import expressions_of
from kdsl.semantics.names import python_name
from kdsl.semantics.workloads import size_fault
from kdsl.tuning.results import describe_failure

_ROUNDINGS = 4  # of the narrowest type, since a backward may round in other places than its forward
_DERIVED_ROUNDINGS = 16  # the operands of its dots and a saved result are rounded, and may then cancel
_LEAST_TOLERANCE = 1e-4


def gradient_faults(
    kernel: Kernel, function: Callable[..., Any], device: str, cases: Iterable[Case] | None = None
) -> Iterator[tuple[Case, str]]:
    """Narrow types must run, but only the widest are compared: rounding makes ties, and hides small mistakes."""
    for case in reference.small_cases(kernel) if cases is None else cases:
        widest = _with_widest_types(kernel, case)
        for each in [widest] if widest is case else [widest, case]:
            inputs = reference.make_inputs(kernel, each, device)
            if (fault := _fault(kernel, function, inputs, is_compared=each is widest)) is not None:
                yield each, fault


def _with_widest_types(kernel: Kernel, case: Case) -> Case:
    changes = {
        each.name: widest
        for each in kernel.type_variables
        if case.values[each.name] in ("f16", "bf16")
        and (widest := next(name for name in ("f32", "f16", "bf16") if name in each.choices)) != case.values[each.name]
    }
    words = (f"{name}={changes[name]}" if (name := w.partition("=")[0]) in changes else w for w in case.label.split())
    widened = replace(case, label=" ".join(words), values={**case.values, **changes})
    return widened if changes and size_fault(kernel, widened) is None else case


def _fault(kernel: Kernel, function: Callable[..., Any], inputs: Mapping[str, Any], is_compared: bool) -> str | None:
    binding = bind(kernel, inputs)
    names = [name for name in kernel.gradient_inputs if name in binding.tensors and inputs[name].is_floating_point()]
    leaves = {name: inputs[name].detach().requires_grad_() for name in names}
    followed = kernel.outputs[: max((len(gradient.upstream) for gradient in kernel.gradients), default=None)]
    generator = torch.Generator().manual_seed(0)
    try:
        result = function(**{python_name(name): value for name, value in {**inputs, **leaves}.items()})
        results = zip(binding.results, as_results(result), strict=True)
        outputs = {output.name: value for output, value in results if output in followed and value.requires_grad}
        if not outputs:
            return None
        upstream = {name: torch.randn(each.shape, generator=generator).to(each) for name, each in outputs.items()}
        found = torch.autograd.grad([*outputs.values()], [*leaves.values()], [*upstream.values()], allow_unused=True)
    except Exception as failure:  # whatever the backward raises, the grad line is at fault
        return describe_failure(failure)
    if not is_compared:
        return None
    wanted, tolerance = differentiate(kernel, inputs, upstream, names), tolerance_of(binding)
    pairs = ((name, got) for name, got in zip(names, found, strict=True) if got is not None)
    return next(filter(None, (mismatch_of(name, got.double(), wanted[name], tolerance) for name, got in pairs)), None)


def tolerance_of(binding: Binding) -> float:
    nodes = list(binding.nodes(*expressions_of(binding.kernel.equations)))
    dtypes = [tensor.dtype for tensor in binding.tensors.values()]
    dtypes += [binding.dtype(each.element) for each in binding.results]
    dtypes += [binding.dtype(each.element) for each in nodes if isinstance(each, Cast)]
    dtypes += [torch.float16 for each in nodes if isinstance(each, Op) and each.op == "tf32"]  # as many bits
    roundings = _ROUNDINGS if binding.kernel.derived is None else _DERIVED_ROUNDINGS
    return max(_LEAST_TOLERANCE, *(roundings * torch.finfo(each).eps for each in dtypes if each.is_floating_point))


def mismatch_of(
    name: str, got: torch.Tensor, wanted: torch.Tensor, tolerance: float, floor: float = 1e-6
) -> str | None:
    """Where autograd itself gives no number, anything is accepted."""
    known = wanted.isfinite()
    typical = wanted[known].square().mean().sqrt()
    wrong = known & ~((got - wanted).abs() <= tolerance * (wanted.abs() + typical) + floor)
    if not wrong.any():
        return None
    at = wrong.nonzero()[0].tolist()
    return (
        f"the gradient of {name}{at} is {got[tuple(at)]:.6g}, but autograd of the reference gives "
        f"{wanted[tuple(at)]:.6g}; {int(wrong.sum())} of its {wrong.numel()} elements differ"
    )

"""Runs a derived backward in the reference, which checks the derivation and costs no compilation."""

import torch

from kdsl import reference
from kdsl.gradients import with_gradients
from kdsl.reference.binding import bind
from kdsl.reference.derivatives import differentiate
from kdsl.semantics import load_text
from kdsl.tuning.gradients import mismatch_of, tolerance_of

NO_GRADIENT = "it has no floating input with a gradient, or a result that is not a number or is near f32's limit"
_CANCELLED = 2e-5  # what f32 leaves of terms that add up to 0
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def derived(text):
    return with_gradients(load_text(text))


def by_the_derived_kernels(program, kernel, arguments, upstream):
    gradient = kernel.derived
    known = arguments | dict.fromkeys(gradient.switches, True)
    known |= reference.evaluate(program.kernel(gradient.forward), known)
    known |= {name: upstream.get(output) for output, name in gradient.upstream}
    (output, name), *_ = gradient.upstream
    if known[name] is None and output in known:  # as the runtime does for an output that this call makes an integer
        known[name] = torch.zeros_like(known[output])
    is_empty = not any(each.numel() for each in upstream.values())
    for step in (program.kernel(each.kernel) for each in gradient.steps if not is_empty):
        known |= reference.evaluate(
            step, {each.name: known[each.name] for each in step.parameters if each.name in known}
        )
    return {name: known.get(result) for name, result in gradient.results}


def _is_comparable(result):
    """A logsumexp may be -inf. Near f32's limit a gradient's terms overflow, or cancel to less than their errors."""
    return ((result.float().abs() < 1e36) | (result.float() == -torch.inf)).all()


def disagreement(program, name, arguments, with_junk=None):
    """How the derived gradients differ from autograd's. `with_junk` differs only where the spec does not read."""
    kernel, generator = program.kernel(name), torch.Generator().manual_seed(0)
    outputs = {name: each for name, each in reference.evaluate(kernel, arguments).items() if each.is_floating_point()}
    upstream = {name: torch.randn(each.shape, generator=generator).to(each.dtype) for name, each in outputs.items()}
    inputs = [each for each in kernel.gradient_inputs if getattr(arguments.get(each), "dtype", None) in _FLOATS]
    if not inputs or not all(map(_is_comparable, outputs.values())):
        return NO_GRADIENT
    wanted = differentiate(kernel, arguments, upstream, inputs)
    found = by_the_derived_kernels(program, kernel, with_junk or arguments, upstream)
    tolerance = tolerance_of(bind(kernel, arguments))
    for each in inputs:
        got = torch.zeros_like(wanted[each]) if found[each] is None else found[each].double().view(wanted[each].shape)
        if fault := mismatch_of(each, got, wanted[each], tolerance, _CANCELLED):
            return fault
    return None

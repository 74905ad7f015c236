"""Adds the derived kernels to a program. Each is written as a spec, and then checked as any other is."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from kdsl.diagnostics import ErrorList, SpecError, error
from kdsl.gradients.derivation import derive
from kdsl.gradients.forward import Forward
from kdsl.gradients.writer import write_kernel
from kdsl.ir.names import numbered
from kdsl.semantics import Case, Kernel, Program, load_text, static
from kdsl.semantics.dtypes import ValueType
from kdsl.semantics.expr import Tensor
from kdsl.semantics.graph import descend
from kdsl.semantics.kernel import DerivedGradient, GradientRequest
from kdsl.semantics.names import python_name
from kdsl.semantics.ops import BUILTINS
from kdsl.syntax import parse, tree


def with_gradients(program: Program, names: Collection[str] | None = None) -> Program:
    """The program with a backward for each `grad NAME` line. Each derived kernel follows the one that it is for.

    Given the names of some kernels, derived ones or not, it derives no more than those need.
    """
    named = (each for each in program.kernels if names is None or any(name.startswith(each.name) for name in names))
    wanted = {each for each in descend(named, lambda x: map(program.kernel, x.gradient_kernels)) if each.request}
    taken, errors = {python_name(each.name) for each in program.kernels}, ErrorList()
    kernels: list[Kernel] = []
    for kernel in program.kernels:
        with errors.attempt(kernel.request.span if kernel.request else None):
            kernels += (
                _with_backward(kernel, kernel.request, taken) if kernel.request and kernel in wanted else [kernel]
            )
    errors.raise_if_any()
    return replace(program, kernels=tuple(kernels)) if wanted else program


def derived_text(program: Program, kernels: Sequence[Kernel]) -> str:
    """A spec of all that was derived from these kernels, in the order in which it runs."""
    sources = {each.derived_from: each.equations[0].span.source for each in program.kernels}
    items = [item for kernel in kernels for item in parse(sources[kernel.name]).items]
    definitions = {each.name.text: each.span.text.rstrip() for each in items if isinstance(each, tree.Function)}
    texts = (each.span.text.rstrip() for each in items if isinstance(each, tree.Kernel))
    return "\n\n".join(filter(None, ("\n".join(definitions.values()), *texts))) + "\n"


def _with_backward(kernel: Kernel, request: GradientRequest, taken: set[str]) -> list[Kernel]:
    def claim(name: str) -> str:
        name = next(each for each in numbered(name) if python_name(each) not in taken)
        taken.add(python_name(name))
        return name

    forward = Forward(kernel, request.span)
    backward = derive(forward, _inputs(kernel, request), claim)
    reserved = {*forward.taken, *request.definitions}
    texts = [write_kernel(each, forward.names, reserved) for each in backward.kernels]
    for name in (each for each in request.definitions if each in BUILTINS):
        if any(re.search(rf"\b{name}\(", text) for text in texts):
            raise error(f"the backward needs the built-in '{name}', which a def hides", request.span, "rename the def")
    definitions = "".join(f"{each}\n" for each in request.definitions.values())
    try:
        derived = load_text("\n".join(filter(None, (definitions, *texts))), Path(f"<kdsl grad {kernel.name}>")).kernels
    except SpecError as failure:
        first = failure.diagnostics[0]
        message = f"the backward of '{kernel.name}' cannot be built: {first.message}"
        raise error(message, request.span, "split the kernel, or write its backward by hand") from failure
    forward_outputs = backward.kernels[0].outputs if backward.gradient.forward != kernel.name else kernel.outputs

    def inheriting(each: Kernel) -> Kernel:
        cases = tuple(_inherited(case, each, forward_outputs, backward.gradient) for case in kernel.cases)
        return replace(each, span=request.span, derived_from=kernel.name, cases=cases)

    return [replace(kernel, request=None, derived=backward.gradient), *map(inheriting, derived)]


def _inputs(kernel: Kernel, request: GradientRequest) -> list[Tensor]:
    """With no list, each floating input that no other `grad` line has."""
    written = {name for line in kernel.gradients for name in line.inputs}
    floating = (each for each in kernel.inputs if ValueType.F32 in each.element.value_types)
    inputs = [each for each in floating if each.name in (request.inputs or [each.name]) and each.name not in written]
    if not inputs:
        raise error(f"'{kernel.name}' has no floating input that needs a gradient", request.span, "remove this line")
    return inputs


def _inherited(case: Case, kernel: Kernel, outputs: tuple[Tensor, ...], gradient: DerivedGradient) -> Case:
    """A workload of the forward, with the tensors that the forward's call would leave, and their gradients."""
    existing = {each.name for each in outputs if static.evaluate(each.condition, case.values, case.given)}
    existing |= {name for output, name in gradient.upstream if output in existing}
    values = {each.name: each.default for each in kernel.options} | dict(case.values)
    return replace(case, values=values, given=case.given | existing.intersection(kernel.optional_names))

"""What a kernel's `grad` lines cannot differentiate, and what to say of it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from kdsl.runtime import symbolic
from kdsl.runtime.description import Gradient

if TYPE_CHECKING:
    from kdsl.runtime.kernel import Kernel


def unfollowed(kernel: Kernel, gradient: Gradient, inputs: Collection[str]) -> list[str]:
    """The outputs that depend on these inputs, but whose gradients the backward kernel is not given."""
    outputs = [each.name for each in kernel.signature.tensors if each.role == "output"]
    if not kernel.sources:  # then only an output that no line names can be one
        return outputs[max(len(each.upstream) for each in kernel.gradients) :]
    passed = {source for _, source in gradient.arguments}
    followed = {output for output, name in zip(outputs, gradient.upstream, strict=False) if name in passed}
    return [name for name, sources in kernel.sources if name not in followed and set(sources) & set(inputs)]


def left_out(kernel: Kernel, gradient: Gradient, scalars: Sequence[Any], values: Mapping[str, Any]) -> str | None:
    """A parameter of both kernels that the call has set and the line does not pass. A build now refuses such lines."""
    omitted = set(kernel.parameters) & set(kernel.sibling(gradient.backward).parameters)
    omitted -= {name for name, _ in gradient.arguments}
    signature = kernel.signature
    changed = [each.name for each in signature.tensors if each.name in omitted and values[f"given.{each.name}"]]
    changed += [each.name for each in signature.options if each.name in omitted and values[each.name] != each.default]
    for scalar, value in zip(signature.scalars, scalars, strict=True):
        is_set = scalar.name in omitted and value is not None
        if is_set and (scalar.default is None or value != symbolic.evaluate(scalar.default, values)):
            changed.append(scalar.name)
    return next(iter(changed), None)


def left_out_fault(kernel: Kernel, gradient: Gradient, name: str) -> str:
    return f"the grad line of {kernel.name} does not pass '{name}' to {gradient.backward}; pass it, and build again"


def unfollowed_fault(kernel: Kernel, output: str) -> str:
    advice = f"pass its gradient in the grad line, or use {output}.detach()"
    return f"{kernel.name} has no backward through its output '{output}'; {advice}"


def missing_fault(kernel: Kernel, name: str) -> str:
    if any(each.role == "inout" for each in kernel.signature.tensors):
        return in_place_fault(kernel.name)
    line = f"grad {kernel.name}(dy) -> ({name}) = BACKWARD(dy, ...)"
    fault = f"{kernel.name} has no backward for '{name}'; write one in its spec, and bind it with: {line}"
    forwards = (each.name for each in kernel.siblings() for line in each.gradients if line.backward == kernel.name)
    return next((f"{each} has gradients of the first order only, since {fault}" for each in forwards), fault)


def in_place_fault(name: str) -> str:
    return f"{name} updates a tensor in place, so it has no backward; give it outputs instead, and a grad line"

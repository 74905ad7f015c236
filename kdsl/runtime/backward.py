"""What a kernel's `grad` lines cannot differentiate, and what to say of it."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

from kdsl.runtime.description import Gradient

if TYPE_CHECKING:
    from kdsl.runtime.kernel import Kernel


def unfollowed(kernel: Kernel, gradient: Gradient, inputs: Collection[str]) -> list[str]:
    """The outputs that depend on these inputs, but whose gradients the backward kernel is not given."""
    outputs = [each.name for each in kernel.signature.tensors if each.role == "output"]
    passed = {source for _, source in gradient.arguments}
    followed = {output for output, name in zip(outputs, gradient.upstream, strict=False) if name in passed}
    return [name for name, sources in kernel.sources if name not in followed and set(sources) & set(inputs)]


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

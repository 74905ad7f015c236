"""Puts a call on the autograd graph, with the backward kernels that its spec's `grad` lines name."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from kdsl.runtime.binding import Binding
from kdsl.runtime.call import Call
from kdsl.runtime.description import Gradient, Signature


@dataclass(frozen=True)
class RecordedCall:
    """Stands in for a call some of whose tensors require gradients."""

    name: str
    signature: Signature
    gradients: tuple[Gradient, ...]
    binding: Binding
    call: Call
    # Calls a kernel of the same package. It gives a result for each output, None for one that is absent.
    call_sibling: Callable[[str, Mapping[str, Any]], list[torch.Tensor | None]]

    def __call__(self, tensors: Sequence[Any], scalars: Sequence[Any]) -> Any:
        if not torch.is_grad_enabled():
            return self.call(tensors, scalars)
        updated = []
        for described, tensor in zip(self.signature.tensors, tensors, strict=True):
            if described.role == "output" and tensor is not None:
                fault = f"autograd cannot follow a result into the buffer '{described.name}'"
                raise ValueError(f"{self.name}: {fault}; leave it out, or use torch.no_grad()")
            if described.role == "inout" and tensor is not None:
                if tensor.requires_grad and (tensor if tensor._base is None else tensor._base).is_leaf:
                    fault = (
                        f"'{described.name}' is a leaf that requires grad, or a view of one, so it cannot be updated"
                    )
                    raise ValueError(f"{self.name}: {fault}; use torch.no_grad()")
                updated.append(tensor)
        # One at a time, since autograd allows no other result beside a view. First, so that a refusal writes nothing.
        for tensor in updated:
            _DeadEnd.apply(tensor, _in_place_fault(self.name), *(each for each in tensors if each is not tensor))
        results = _Function.apply(self, scalars, *tensors)
        return results[0] if len(results) == 1 else results or None

    @property
    def output_names(self) -> list[str]:
        return [
            each.name for each in self.signature.tensors if each.role == "output" and each.name in self.binding.layouts
        ]


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recorded: RecordedCall, scalars: Sequence[Any], *tensors: Any) -> tuple[torch.Tensor, ...]:
        signature, binding = recorded.signature, recorded.binding
        result = recorded.call(tensors, scalars)
        outputs = (result,) if isinstance(result, torch.Tensor) else result or ()
        named = {each.name: tensor for each, tensor in zip(signature.tensors, tensors, strict=True)}
        named.update(zip(recorded.output_names, outputs, strict=True))
        wanted = {source for gradient in recorded.gradients for _, source in gradient.arguments}
        ctx.saved_names = [name for name in named if name in wanted]
        ctx.save_for_backward(*(named[name] for name in ctx.saved_names))
        ctx.recorded = recorded
        ctx.constants = {option.name: binding.values[option.name] for option in signature.options}
        for scalar, value in zip(signature.scalars, scalars, strict=True):
            ctx.constants[scalar.name] = value if scalar.optional else binding.defaults.get(scalar.name, value)
        ctx.shapes = {name: tensor.shape for name, tensor in named.items() if tensor is not None}
        # An output that no `grad` line names a gradient for is a saved statistic.
        followed = max((len(gradient.upstream) for gradient in recorded.gradients), default=len(signature.tensors))
        declared = [each.name for each in signature.tensors if each.role == "output"]
        ctx.mark_non_differentiable(*(named[name] for name in declared[followed:] if named[name] is not None))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        recorded: RecordedCall = ctx.recorded
        tensors = recorded.signature.tensors
        needed = [each.name for each, needs in zip(tensors, ctx.needs_input_grad[2:], strict=True) if needs]
        if any(each.role == "inout" for each in tensors):
            raise RuntimeError(_in_place_fault(recorded.name))
        for name in needed:
            if not any(name in gradient.inputs for gradient in recorded.gradients):
                line = f"grad {recorded.name}(dy) -> ({name}) = BACKWARD(dy, ...)"
                raise RuntimeError(
                    f"{recorded.name} has no backward for '{name}'; write one in its spec, and bind it with: {line}"
                )
        by_output = dict(zip(recorded.output_names, upstream, strict=True))
        saved = ctx.saved_tensors
        found: dict[str, torch.Tensor] = {}
        with torch.no_grad():
            for gradient in (each for each in recorded.gradients if set(needed) & set(each.inputs)):
                known = ctx.constants | dict(zip(ctx.saved_names, saved, strict=True))
                outputs = (each.name for each in tensors if each.role == "output")
                known.update(zip(gradient.upstream, map(by_output.get, outputs), strict=False))
                arguments = {
                    name: known[each] if isinstance(each, str) else each[0] for name, each in gradient.arguments
                }
                for name, result in zip(
                    gradient.inputs, recorded.call_sibling(gradient.backward, arguments), strict=True
                ):
                    if name in needed and result is not None:
                        found[name] = _shaped(result, ctx.shapes[name])
        if torch.is_grad_enabled():  # once_differentiable would miss a dependence through a saved tensor
            for result in found.values():
                _DeadEnd.apply(result, f"{recorded.name} has gradients of the first order only", *upstream, *saved)
        return (None, None, *(found.get(each.name) for each in tensors))


class _DeadEnd(torch.autograd.Function):
    """Records that a tensor depends on others in a way that cannot be differentiated."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, fault: str, *sources: torch.Tensor | None) -> torch.Tensor:
        ctx.fault = fault
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> NoReturn:
        raise RuntimeError(ctx.fault)


def _in_place_fault(name: str) -> str:
    return f"{name} updates a tensor in place, so it has no backward; give it outputs instead, and a grad line"


def _shaped(gradient: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """The backward kernel may not know the leading dimensions, nor those of a tensor of one element."""
    if gradient.dim() != len(shape) and gradient.numel() == shape.numel():
        return gradient.view(shape).detach()
    return gradient

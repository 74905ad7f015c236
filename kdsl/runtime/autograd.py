"""Puts a call on the autograd graph, with the backward kernels that its spec's `grad` lines name."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from kdsl.runtime.binding import exists
from kdsl.runtime.refusal import refuse_gradient

if TYPE_CHECKING:
    from kdsl.runtime.kernel import Kernel


def as_results(result: Any) -> tuple[Any, ...]:
    return (result,) if isinstance(result, torch.Tensor) else result or ()


def packed(results: Sequence[torch.Tensor | None]) -> Any:
    """Those that exist, as a generated function returns them."""
    present = tuple(each for each in results if each is not None)
    return present[0] if len(present) == 1 else present or None


@dataclass(frozen=True)
class RecordedCall:
    """Stands in for a call some of whose tensors require gradients."""

    kernel: Kernel
    values: Mapping[str, Any]  # as in a Binding
    defaults: Mapping[str, Any]
    call: Callable[[Sequence[Any], Sequence[Any]], Any]

    def __call__(self, tensors: Sequence[Any], scalars: Sequence[Any]) -> Any:
        if not torch.is_grad_enabled():
            return self.call(tensors, scalars)
        updated = []
        for described, tensor in zip(self.kernel.signature.tensors, tensors, strict=True):
            if described.role == "output" and tensor is not None:
                fault = f"autograd cannot follow a result into the buffer '{described.name}'"
                raise ValueError(f"{self.kernel.name}: {fault}; leave it out, or use torch.no_grad()")
            if described.role == "inout" and tensor is not None:
                if tensor.requires_grad and (tensor if tensor._base is None else tensor._base).is_leaf:
                    fault = (
                        f"'{described.name}' is a leaf that requires grad, or a view of one, so it cannot be updated"
                    )
                    raise ValueError(f"{self.kernel.name}: {fault}; use torch.no_grad()")
                updated.append(tensor)
        # One at a time, since autograd allows no other result beside a view. First, so that a refusal writes nothing.
        for tensor in updated:
            _DeadEnd.apply(tensor, _in_place_fault(self.kernel.name), *(each for each in tensors if each is not tensor))
        return packed(_Function.apply(self, scalars, *tensors))

    @property
    def output_names(self) -> list[str]:
        tensors = self.kernel.signature.tensors
        return [each.name for each in tensors if each.role == "output" and exists(each, self.values)]


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recorded: RecordedCall, scalars: Sequence[Any], *tensors: Any) -> tuple[torch.Tensor, ...]:
        kernel, signature = recorded.kernel, recorded.kernel.signature
        outputs = as_results(recorded.call(tensors, scalars))
        named = {each.name: tensor for each, tensor in zip(signature.tensors, tensors, strict=True)}
        named.update(zip(recorded.output_names, outputs, strict=True))
        wanted = {source for gradient in kernel.gradients for _, source in gradient.arguments}
        ctx.saved_names = [name for name in named if name in wanted]
        ctx.save_for_backward(*(named[name] for name in ctx.saved_names))
        ctx.recorded = recorded
        ctx.constants = {option.name: recorded.values[option.name] for option in signature.options}
        for scalar, value in zip(signature.scalars, scalars, strict=True):
            ctx.constants[scalar.name] = value if scalar.optional else recorded.defaults.get(scalar.name, value)
        ctx.kinds = {name: (tensor.shape, tensor.dtype) for name, tensor in named.items() if tensor is not None}
        # An output that no `grad` line names a gradient for is a saved statistic.
        followed = max((len(gradient.upstream) for gradient in kernel.gradients), default=len(signature.tensors))
        declared = [each.name for each in signature.tensors if each.role == "output"]
        ctx.mark_non_differentiable(*(named[name] for name in declared[followed:] if named[name] is not None))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        recorded: RecordedCall = ctx.recorded
        kernel, tensors = recorded.kernel, recorded.kernel.signature.tensors
        needed = [each.name for each, needs in zip(tensors, ctx.needs_input_grad[2:], strict=True) if needs]
        found: dict[str, torch.Tensor] = {}
        for name in needed:
            if not any(name in gradient.inputs for gradient in kernel.gradients):
                found[name] = refuse_gradient(upstream[0], *ctx.kinds[name], _missing_fault(kernel, name))
        by_output = dict(zip(recorded.output_names, upstream, strict=True))
        saved = ctx.saved_tensors
        with torch.no_grad():
            for gradient in (each for each in kernel.gradients if set(needed) & set(each.inputs)):
                known = ctx.constants | dict(zip(ctx.saved_names, saved, strict=True))
                outputs = (each.name for each in tensors if each.role == "output")
                known.update(zip(gradient.upstream, map(by_output.get, outputs), strict=False))
                arguments = {
                    name: known[each] if isinstance(each, str) else each[0] for name, each in gradient.arguments
                }
                for name, result in zip(
                    gradient.inputs, kernel.call_sibling(gradient.backward, arguments), strict=True
                ):
                    if name in needed and result is not None:
                        found[name] = _shaped(result, ctx.kinds[name][0])
        if torch.is_grad_enabled():  # once_differentiable would miss a dependence through a saved tensor
            for result in found.values():
                _DeadEnd.apply(result, f"{kernel.name} has gradients of the first order only", *upstream, *saved)
        return (None, None, *(found.get(each.name) for each in tensors))


class _DeadEnd(torch.autograd.Function):
    """Records that a tensor depends on others in a way that cannot be differentiated."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, fault: str, *sources: torch.Tensor | None) -> torch.Tensor:
        ctx.fault = fault
        ctx.kinds = [each if each is None else (each.shape, each.dtype) for each in (tensor, None, *sources)]
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        pairs = zip(ctx.kinds, ctx.needs_input_grad, strict=True)
        return tuple(refuse_gradient(upstream[0], *kind, ctx.fault) if needs else None for kind, needs in pairs)


def _missing_fault(kernel: Kernel, name: str) -> str:
    if any(each.role == "inout" for each in kernel.signature.tensors):
        return _in_place_fault(kernel.name)
    line = f"grad {kernel.name}(dy) -> ({name}) = BACKWARD(dy, ...)"
    return f"{kernel.name} has no backward for '{name}'; write one in its spec, and bind it with: {line}"


def _in_place_fault(name: str) -> str:
    return f"{name} updates a tensor in place, so it has no backward; give it outputs instead, and a grad line"


def _shaped(gradient: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """The backward kernel may not know the leading dimensions, nor those of a tensor of one element."""
    if gradient.dim() != len(shape) and gradient.numel() == shape.numel():
        return gradient.view(shape).detach()
    return gradient

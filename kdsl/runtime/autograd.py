"""Puts a call on the autograd graph, with the backward kernels that its spec's `grad` lines name."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kdsl.runtime.binding import Binding
from kdsl.runtime.call import Call
from kdsl.runtime.description import Gradient, Signature


@dataclass(frozen=True)
class RecordedCall:
    """Stands in for a call some of whose tensors require gradients."""

    name: str
    package: str
    signature: Signature
    gradients: tuple[Gradient, ...]
    binding: Binding
    call: Call

    def __call__(self, tensors: Sequence[Any], scalars: Sequence[Any]) -> Any:
        if not torch.is_grad_enabled():
            return self.call(tensors, scalars)
        for described, tensor in zip(self.signature.tensors, tensors, strict=True):
            if described.role == "output" and tensor is not None:
                fault = f"autograd cannot follow a result into the buffer '{described.name}'"
                raise ValueError(f"{self.name}: {fault}; leave it out, or use torch.no_grad()")
            if described.role == "inout" and tensor is not None and tensor.requires_grad and tensor.is_leaf:
                fault = f"'{described.name}' is a leaf that requires grad, so it cannot be updated in place"
                raise ValueError(f"{self.name}: {fault}; use torch.no_grad()")
        results = _Function.apply(self, scalars, *tensors)[: len(self.output_names)]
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
        updated = [
            named[each.name] for each in signature.tensors if each.role == "inout" and named[each.name] is not None
        ]
        ctx.mark_dirty(*updated)
        # An output that no `grad` line names a gradient for is a saved statistic.
        followed = max((len(gradient.upstream) for gradient in recorded.gradients), default=len(signature.tensors))
        declared = [each.name for each in signature.tensors if each.role == "output"]
        ctx.mark_non_differentiable(*(named[name] for name in declared[followed:] if named[name] is not None))
        return (*outputs, *updated)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        recorded: RecordedCall = ctx.recorded
        tensors = recorded.signature.tensors
        needed = [each.name for each, needs in zip(tensors, ctx.needs_input_grad[2:], strict=True) if needs]
        for name in needed:
            if not any(name in gradient.inputs for gradient in recorded.gradients):
                line = f"grad {recorded.name}(dy) -> ({name}) = BACKWARD(dy, ...)"
                raise RuntimeError(
                    f"{recorded.name} has no backward for '{name}'; write one in its spec, and bind it with: {line}"
                )
        by_output = dict(zip(recorded.output_names, upstream, strict=False))
        found: dict[str, torch.Tensor] = {}
        for gradient in (each for each in recorded.gradients if set(needed) & set(each.inputs)):
            known = ctx.constants | dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True))
            outputs = (each.name for each in tensors if each.role == "output")
            known.update(zip(gradient.upstream, map(by_output.get, outputs), strict=False))
            found |= _run(gradient, known, recorded.package)
        return (None, None, *(found.get(each.name) if each.name in needed else None for each in tensors))


def _run(gradient: Gradient, known: dict[str, Any], package: str) -> dict[str, torch.Tensor]:
    backward = getattr(importlib.import_module(package), gradient.backward)
    result = backward(**{name: known[each] if isinstance(each, str) else each[0] for name, each in gradient.arguments})
    results = (result,) if isinstance(result, torch.Tensor) else result
    # An output that depends on an optional input is left out along with it.
    inputs = (
        gradient.inputs
        if len(results) == len(gradient.inputs)
        else [n for n in gradient.inputs if known.get(n, True) is not None]
    )
    return dict(zip(inputs, results, strict=True))

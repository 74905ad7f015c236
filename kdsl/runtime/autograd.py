"""Puts a call on the autograd graph, with the backward kernels that its spec's `grad` lines name."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from kdsl.runtime import derived
from kdsl.runtime.binding import exists
from kdsl.runtime.description import Gradient
from kdsl.runtime.internals import tracing
from kdsl.runtime.refusal import refuse_gradient, refuse_unless_zero

if TYPE_CHECKING:
    from kdsl.runtime.kernel import Kernel


def as_results(result: Any) -> tuple[Any, ...]:
    return (result,) if isinstance(result, torch.Tensor) else result or ()


def packed(results: Sequence[torch.Tensor | None]) -> Any:
    """Those that exist, as a generated function returns them."""
    present = tuple(each for each in results if each is not None)
    return present[0] if len(present) == 1 else present or None


@dataclass(slots=True)  # one is made for each new size, and a frozen one takes longer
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
            others = (each for each in tensors if each is not tensor)
            _apply(_DeadEnd, tensor, _in_place_fault(self.kernel.name), *others)
        return packed(_apply(_Function, self, scalars, *tensors)[: len(self.output_names)])

    @property
    def output_names(self) -> list[str]:
        return [each.name for each in self.kernel.signature.outputs if exists(each, self.values)]


def _apply(function: Any, *args: Any) -> Any:
    return tracing.apply_at_one_level(function, *args) if tracing.is_transforming() else function.apply(*args)


class _Function(torch.autograd.Function):
    """What a derived forward saves is returned too, so that a second derivative knows what that depends on."""

    @staticmethod
    def forward(ctx: Any, recorded: RecordedCall, scalars: Sequence[Any], *tensors: Any) -> tuple[torch.Tensor, ...]:
        kernel, signature = recorded.kernel, recorded.kernel.signature
        named = {each.name: tensor for each, tensor in zip(signature.tensors, tensors, strict=True)}
        ctx.constants = {option.name: recorded.values[option.name] for option in signature.options}
        ctx.constants |= {each.name: value for each, value in zip(signature.scalars, scalars, strict=True)}
        wanted = {source for gradient in kernel.gradients for _, source in gradient.arguments}
        needed = [name for name, needs in zip(named, ctx.needs_input_grad[2:], strict=True) if needs]
        read = derived.needed_steps(kernel, kernel.derived, needed)[1] if kernel.derived else set()
        with tracing.outer_levels_recording() if tracing.is_transforming() else nullcontext():
            if kernel.derived and read and derived.saves_more(kernel, kernel.derived):
                results = derived.run_forward(kernel, kernel.derived, named | ctx.constants)
            else:
                results = dict(zip(recorded.output_names, as_results(recorded.call(tensors, scalars)), strict=True))
        outputs = [*recorded.output_names, *(each for each in results if each in read - {*recorded.output_names})]
        named |= {name: results[name] for name in outputs}
        ctx.saved_names = [name for name in named if name in wanted | read]
        ctx.save_for_backward(*(named[name] for name in ctx.saved_names))
        ctx.set_materialize_grads(False)
        ctx.recorded = recorded
        ctx.callees = kernel.gradient_kernels  # imported here, since compiled autograd cannot trace an import
        ctx.kinds = {name: (tensor.shape, tensor.dtype) for name, tensor in named.items() if tensor is not None}
        constant = (name for name, sources in kernel.sources if not sources and named[name] is not None)
        ctx.mark_non_differentiable(*(named[name] for name in constant))
        return tuple(named[name] for name in outputs)

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        kernel, tensors = ctx.recorded.kernel, ctx.recorded.kernel.signature.tensors
        needed = [each.name for each, needs in zip(tensors, ctx.needs_input_grad[2:], strict=True) if needs]
        pairs = zip(ctx.recorded.output_names, upstream, strict=False)
        arrived = {name: gradient for name, gradient in pairs if gradient is not None}
        found: dict[str, torch.Tensor] = {}
        if arrived:
            known = ctx.constants | dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True))
            found |= _derive(ctx, needed, arrived, dict(known)) if kernel.derived else {}
            any_upstream = next(iter(arrived.values()))
            for name in needed:
                if name not in found and not any(name in gradient.inputs for gradient in kernel.gradients):
                    found[name] = refuse_gradient(any_upstream, *ctx.kinds[name], _missing_fault(kernel, name))
            left_out = (each.name for each in kernel.signature.scalars if not each.optional)
            known |= {name: ctx.recorded.defaults.get(name, known[name]) for name in left_out}
            for gradient in kernel.gradients:
                if inputs := [name for name in gradient.inputs if name in needed]:
                    found |= _follow(ctx, gradient, inputs, arrived, dict(known))
        return (None, None, *(found.get(each.name) for each in tensors))


def _derive(
    ctx: Any, inputs: list[str], arrived: dict[str, torch.Tensor], known: dict[str, Any]
) -> dict[str, torch.Tensor]:
    """Runs the derived backward. Only the first of its upstream gradients has to be there, if only as zeros."""
    kernel, device = ctx.recorded.kernel, next(iter(arrived.values())).device

    def blank(name: str) -> torch.Tensor | None:
        if name not in ctx.kinds:
            return None
        shape, dtype = ctx.kinds[name]
        return torch.empty((), dtype=dtype, device=device).expand(shape)

    known |= {name: arrived.get(output) for output, name in kernel.derived.upstream}
    output, name = kernel.derived.upstream[0]
    known[name] = _arrived_or_zeros(ctx, arrived, output)
    return derived.run_backward(kernel, kernel.derived, inputs, known, blank)


def _arrived_or_zeros(ctx: Any, arrived: dict[str, torch.Tensor], output: str) -> torch.Tensor | None:
    """None for an output that does not exist."""
    if output in arrived or output not in ctx.kinds:
        return arrived.get(output)
    shape, dtype = ctx.kinds[output]
    return torch.zeros(shape, dtype=dtype, device=next(iter(arrived.values())).device)


def _follow(
    ctx: Any, gradient: Gradient, inputs: list[str], arrived: dict[str, torch.Tensor], known: dict[str, Any]
) -> dict[str, torch.Tensor]:
    """Runs one `grad` line. With `create_graph` the call is recorded like any other, for a second derivative."""
    kernel: Kernel = ctx.recorded.kernel
    checked_zeros = [
        refuse_unless_zero(arrived[name].detach(), _unfollowed_fault(kernel, name))
        for name in _unfollowed(kernel, gradient, inputs)
        if name in arrived
    ]
    outputs = (each.name for each in kernel.signature.outputs)
    for name, output in zip(gradient.upstream, outputs, strict=False):
        known[name] = _arrived_or_zeros(ctx, arrived, output)
    arguments = {name: known[each] if isinstance(each, str) else each[0] for name, each in gradient.arguments}
    results = zip(gradient.inputs, kernel.sibling(gradient.backward).call_by_name(arguments), strict=True)
    found = {name: _shaped(each, ctx.kinds[name][0]) for name, each in results if name in inputs and each is not None}
    for zero in checked_zeros:  # a compiled graph would drop a check whose result is not used
        found = {name: each.float().add(zero).to(each.dtype) for name, each in found.items()}
    return found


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


def _shaped(gradient: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """The backward kernel may not know the leading dimensions, nor those of a tensor of one element."""
    if gradient.dim() != len(shape) and gradient.numel() == shape.numel():
        return gradient.view(shape)
    return gradient


def _unfollowed(kernel: Kernel, gradient: Gradient, inputs: Collection[str]) -> list[str]:
    """The outputs that depend on these inputs, but whose gradients the backward kernel is not given."""
    outputs = [each.name for each in kernel.signature.outputs]
    passed = {source for _, source in gradient.arguments}
    followed = {output for output, name in zip(outputs, gradient.upstream, strict=False) if name in passed}
    return [name for name, sources in kernel.sources if name not in followed and set(sources) & set(inputs)]


def _unfollowed_fault(kernel: Kernel, output: str) -> str:
    advice = f"pass its gradient in the grad line, or use {output}.detach()"
    return f"{kernel.name} has no backward through its output '{output}'; {advice}"


def _missing_fault(kernel: Kernel, name: str) -> str:
    if any(each.role == "inout" for each in kernel.signature.tensors):
        return _in_place_fault(kernel.name)
    advice = f"list it in the line `grad {kernel.name} -> (...)`" if kernel.derived else f"add `grad {kernel.name}`"
    line = f"grad {kernel.name}(dy) -> ({name}) = BACKWARD(dy, ...)"
    fault = f"{kernel.name} has no backward for '{name}'; in its spec, {advice}, or write one and bind it with: {line}"
    forwards = (each.name for each in kernel.sibling_descriptions() if kernel.name in each.gradient_kernels)
    return next((f"{each} has gradients of the first order only, since {fault}" for each in forwards), fault)


def _in_place_fault(name: str) -> str:
    return f"{name} updates a tensor in place, so it has no backward; give it outputs instead, and a grad line"

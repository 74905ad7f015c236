"""Gradients of a spec, by PyTorch's autograd through the reference."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kdsl.reference.approx import Approx
from kdsl.reference.arithmetic import operate
from kdsl.reference.binding import bind
from kdsl.reference.elements import widen
from kdsl.reference.frames import Context, Frame, Points, sweep
from kdsl.semantics import Kernel
from kdsl.semantics.expr import BOOL, Cast, Expr, Load, Op, Reduce
from kdsl.semantics.kernel import Equation
from kdsl.semantics.primitives import EXTREMES


def differentiate(
    kernel: Kernel, arguments: Mapping[str, Any], upstream: Mapping[str, Tensor], inputs: Collection[str]
) -> dict[str, Tensor]:
    """The gradients of these inputs in f64, given those of some outputs."""
    binding = bind(replace(kernel, equations=kernel.differentiable), arguments)
    leaves = {name: binding.tensors[name].double().requires_grad_() for name in inputs}
    binding = replace(binding, tensors={**binding.tensors, **leaves})
    root = Points(_DifferentiableFrame(Context(binding)))
    with torch.enable_grad():
        # The sum of each output times its gradient, in which every leaf takes part.
        loss = torch.stack([0 * leaf.sum() for leaf in leaves.values()]).sum()
        for equation in (each for each in binding.kernel.equations if each.target.name in upstream):
            weights = widen(upstream[equation.target.name]).reshape(binding.shape(equation.target))
            loss = loss + (weights * _written_by(equation, root, weights)).sum()
        return dict(zip(leaves, torch.autograd.grad(loss, list(leaves.values())), strict=True))


def _written_by(equation: Equation, root: Points, like: Tensor) -> Tensor:
    """What the equation leaves in its target. With `=`, the points that reach one element all give it one value."""
    places = torch.arange(like.numel(), device=like.device).view(like.shape)
    totals, counts = like.new_zeros(like.numel()), like.new_zeros(like.numel())
    for points in sweep(root, equation.indices, equation.predicate) if like.numel() else ():
        points = points.where(equation.predicate)
        frame, live = points.frame, points.live()
        inside = places.new_ones((), dtype=torch.bool) if points.inside is None else points.inside.value
        at = _element(places, [frame.value(each, live).value for each in equation.subscripts])
        parts = (at, frame.value(equation.value, live).value.double(), inside.expand(frame.shape))
        at, values, inside = torch.broadcast_tensors(*parts)
        totals = totals.index_add(0, at[inside], values[inside])
        counts += torch.bincount(at[inside], minlength=like.numel())
    return (totals if equation.accumulates else totals / counts.clamp(min=1)).view(like.shape)


class _DifferentiableFrame(Frame):
    """Loads stay on the autograd graph, and a cast rounds its value but passes gradients on unchanged."""

    def _compute(self, node: Expr, live: Tensor | None) -> Approx:
        binding = self.context.binding
        tensor = binding.tensors.get(node.tensor.name) if isinstance(node, Load) else None
        if isinstance(node, Load) and tensor is not None and tensor.requires_grad:
            at = [self.value(each, live).value for each in node.subscripts]
            return Approx(_element(tensor.reshape(binding.shape(node.tensor)), at))
        result = super()._compute(node, live)
        if isinstance(node, Cast) and result.is_float and (exact := self.value(node.value, live).value).requires_grad:
            return Approx(result.value.detach() + (exact - exact.detach()).nan_to_num(0.0))
        if isinstance(node, Reduce) and node.kind in EXTREMES and result.value.requires_grad:
            return Approx(result.value.detach() + self._change_of_first_extreme(node, result.value.detach(), live))
        return result

    def _operation(self, node: Op, live: Tensor | None) -> Approx:
        operands = [self.value(each, live).value for each in node.args]
        if not any(each.requires_grad for each in operands) or node.types == BOOL:
            return super()._operation(node, live)
        if node.op in ("maximum", "minimum"):  # a tie goes to a constant, or else to the first
            first, second = operands if node.op == "maximum" else operands[::-1]
            is_first = first >= second if operands[1].requires_grad else first > second
            return Approx(torch.where(is_first, operands[0], operands[1]))
        return Approx(_without_idle_nan(node.op, [each.clone() for each in torch.broadcast_tensors(*operands)]))

    def _change_of_first_extreme(self, node: Reduce, extreme: Tensor, live: Tensor | None) -> Tensor:
        """Zero, with the gradient of the first point that has the extreme. PyTorch would share it among ties."""
        change, is_found = torch.zeros_like(extreme), torch.zeros_like(extreme, dtype=torch.bool)
        for points in sweep(Points(self), node.indices, node.predicate, live):
            points = points.where(node.predicate, live)
            terms, depth = points.frame.value(node.body, points.live(live)).value, len(node.indices)
            is_best = (terms == extreme) & ~is_found & (True if points.inside is None else points.inside.value)
            shape = torch.broadcast_shapes(is_best.shape, points.frame.shape[:depth] + (1,) * len(self.shape))
            order = (*reversed(range(depth)), *range(depth, len(shape)))  # the last index is the first dimension
            terms, is_best = (each.expand(shape).permute(order).flatten(0, depth - 1) for each in (terms, is_best))
            is_first = is_best & (is_best.cumsum(0) == 1)
            change = change + torch.where(is_first, terms - terms.detach(), 0).nan_to_num(0.0).sum(0)
            is_found = is_found | is_best.any(0)
        return change


def _without_idle_nan(name: str, operands: list[Tensor]) -> Tensor:
    """An operation that passes nothing on where its result has no gradient, as on a branch that is not taken."""
    result, arrived = operate(name, *map(Approx, operands)).value, list[Tensor]()
    if result.requires_grad:
        result.register_hook(arrived.append)
        for operand in (each for each in operands if each.requires_grad):
            operand.register_hook(lambda gradient: gradient.where(arrived[-1] != 0, 0))
    return result


def _element(tensor: Tensor, subscripts: list[Tensor]) -> Tensor:
    """Points outside the domain may have any subscripts."""
    if not tensor.numel():
        return tensor.sum()
    return tensor[tuple(each.clamp(0, size - 1) for each, size in zip(subscripts, tensor.shape, strict=True))]

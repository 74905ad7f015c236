"""Gradients of a spec, by PyTorch's autograd through the reference."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kdsl.reference.approx import Approx
from kdsl.reference.binding import bind
from kdsl.reference.elements import widen
from kdsl.reference.frames import Context, Frame, Points, sweep
from kdsl.semantics import Kernel
from kdsl.semantics.expr import Cast, Expr, Load


def differentiate(
    kernel: Kernel, arguments: Mapping[str, Any], upstream: Mapping[str, Tensor], inputs: Collection[str]
) -> dict[str, Tensor]:
    """The gradients of these inputs in f64, given those of some outputs."""
    binding = bind(kernel, arguments)
    leaves = {name: binding.tensors[name].double().requires_grad_() for name in inputs}
    binding = replace(binding, tensors={**binding.tensors, **leaves})
    root = Points(_DifferentiableFrame(Context(binding)))
    with torch.enable_grad():
        # The sum of each output times its gradient, in which every leaf takes part.
        loss = torch.stack([0 * leaf.sum() for leaf in leaves.values()]).sum()
        for equation in (each for each in kernel.equations if each.target.name in upstream):
            weights = widen(upstream[equation.target.name]).reshape(binding.shape(equation.target))
            for points in sweep(root, equation.indices, equation.predicate):
                points = points.where(equation.predicate)
                frame, live = points.frame, points.live()
                at = [frame.value(each, live).value for each in equation.subscripts]
                terms = (_element(weights, at) * frame.value(equation.value, live).value).expand(frame.shape)
                loss = loss + (terms if points.inside is None else torch.where(points.inside.value, terms, 0)).sum()
        return dict(zip(leaves, torch.autograd.grad(loss, list(leaves.values())), strict=True))


class _DifferentiableFrame(Frame):
    """Loads stay on the autograd graph, and a cast rounds its value but passes gradients on unchanged."""

    def _compute(self, node: Expr, live: Tensor | None) -> Approx:
        binding = self.context.binding
        if isinstance(node, Load) and (tensor := binding.tensors[node.tensor.name]).requires_grad:
            at = [self.value(each, live).value for each in node.subscripts]
            return Approx(_element(tensor.reshape(binding.shape(node.tensor)), at))
        result = super()._compute(node, live)
        if isinstance(node, Cast) and result.is_float and (exact := self.value(node.value, live).value).requires_grad:
            return Approx(result.value.detach() + (exact - exact.detach()).nan_to_num(0.0))
        return result


def _element(tensor: Tensor, subscripts: list[Tensor]) -> Tensor:
    """Points outside the domain may have any subscripts."""
    if not tensor.numel():
        return tensor.sum()
    return tensor[tuple(each.clamp(0, size - 1) for each, size in zip(subscripts, tensor.shape, strict=True))]

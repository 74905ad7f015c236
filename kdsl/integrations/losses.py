"""A loss on logits, summed over rows, in three GEMMs and without holding the logits.

The gradient of a sum is known up to a factor before the backward starts. So the forward works it out, for one slab of
rows at a time, while that slab's logits are still there.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from kdsl import kernels

_SLAB_LOGITS = 2**27  # enough for a GEMM to run at full speed
_TILE = 256  # rows
_MOST_ROUNDINGS = 16  # of a bf16 sum of the slabs' shares, before it joins an f32 total
TYPES = (torch.bfloat16, torch.float32)

Loss = Callable[..., Tensor]


def linear_loss(loss: Loss, x: Tensor, w: Tensor, *per_row: Tensor) -> Tensor:
    """`loss(x @ w.T, *per_row).sum()`, in f32, with gradients for `x` and `w` alone.

    `x` is [rows, width] and `w` is [vocabulary, width]. Each of `per_row`, such as the labels, has the rows first.
    `loss` must treat each row by itself.
    """
    if torch.is_autocast_enabled(kind := x.device.type):
        x, w = (each.to(torch.get_autocast_dtype(kind)) for each in (x, w))
    if x.dim() != 2 or x.shape[1:] != w.shape[1:] or any(each.shape[:1] != x.shape[:1] for each in per_row):
        shapes = ", ".join(str(list(each.shape)) for each in (x, w, *per_row))
        raise ValueError(f"linear_loss takes [rows, width], [vocabulary, width] and any of [rows, ...], got {shapes}")
    if x.dtype != w.dtype or x.dtype not in TYPES:
        advice = "f16 needs its loss scale before the gradients are summed, as kernels.linear_cross_entropy has it"
        raise ValueError(f"linear_loss takes two tensors of bf16 or of f32, got {x.dtype} and {w.dtype}; {advice}")
    if not torch.is_grad_enabled():
        x, w = x.detach(), w.detach()
    elif _learns_more(loss, x, w, per_row):
        raise ValueError("linear_loss has gradients only for x and w, but the loss reads another tensor that needs one")
    total: Tensor = _LinearLoss.apply(loss, x, w, *per_row)
    return total


def _learns_more(loss: Loss, x: Tensor, w: Tensor, per_row: Sequence[Tensor]) -> bool:
    """Whether one of `per_row`, or a tensor that the loss holds, would lose its gradient."""
    return loss(x.new_zeros(len(x[:1]), len(w)), *(each[:1] for each in per_row)).requires_grad


class _LinearLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Loss, x: Tensor, w: Tensor, *per_row: Tensor) -> Tensor:
        ctx.loss = loss
        ctx.save_for_backward(x, w, *per_row)
        total, ctx.gradients = _by_slabs(loss, x, w, per_row, *ctx.needs_input_grad[1:3])
        return total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        """It gives its gradients away, so a retained graph's next backward works them out again."""
        if torch.is_grad_enabled():
            raise RuntimeError("linear_loss has gradients of the first order only")
        x, w, *per_row = ctx.saved_tensors
        gradients = ctx.gradients or _by_slabs(ctx.loss, x, w, per_row, *ctx.needs_input_grad[1:3])[1]
        ctx.gradients = None
        for each in (each for each in gradients if each is not None):
            kernels.rescale(each, upstream)
        return None, *gradients, *[None] * len(per_row)


def _by_slabs(
    loss: Loss, x: Tensor, w: Tensor, per_row: Sequence[Tensor], want_dx: bool, want_dw: bool
) -> tuple[Tensor, tuple[Tensor | None, ...]]:
    """The sum, and its gradients or None."""
    step = max(_SLAB_LOGITS // max(len(w), 1) // _TILE, 1) * _TILE
    starts, total = range(0, max(len(x), 1), step), x.new_zeros((), dtype=torch.float32)
    dx, dw = (each.new_empty(each.shape) if wanted else None for each, wanted in ((x, want_dx), (w, want_dw)))
    wide = torch.zeros_like(w, dtype=torch.float32) if want_dw and len(starts) > _MOST_ROUNDINGS else None
    for number, start in enumerate(starts):
        rows = slice(start, start + step)
        share, dlogits = _slab(loss, x[rows] @ w.T, [each[rows] for each in per_row], want_dx or want_dw)
        total += share
        if dx is not None:
            torch.mm(dlogits, w, out=dx[rows])
        if dw is not None:
            if wide is not None and number and not number % _MOST_ROUNDINGS:
                wide += dw
            dw.addmm_(dlogits.T, x[rows], beta=int(number % _MOST_ROUNDINGS > 0))
        del dlogits  # or two slabs' would be held at once
    return total, (dx, dw if dw is None or wide is None else dw.add_(wide))


def _slab(loss: Loss, logits: Tensor, per_row: Sequence[Tensor], with_gradient: bool) -> tuple[Tensor, Any]:
    """Its graph is used at once, so the caller's checkpointing or offloading must not take what it saves."""
    with torch.set_grad_enabled(with_gradient), saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        share = loss(logits.requires_grad_(with_gradient), *per_row).sum(dtype=torch.float32)
    return share.detach(), torch.autograd.grad(share, logits)[0] if with_gradient else None

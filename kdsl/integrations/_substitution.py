"""When a kernel may stand in for a module's own code, and how gradients then flow."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from kdsl.runtime.internals.modules import are_functions_intercepted, is_plain_tensor

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_Function = Callable[..., torch.Tensor]


def are_plain(*tensors: Any) -> bool:
    """Whether kernels can take these floating tensors, each in its own type. Any but the first may be None."""
    if not is_plain_tensor(tensors[0]) or are_functions_intercepted():
        return False
    device = tensors[0].device
    for each in tensors:
        if each is not None and (not is_plain_tensor(each) or each.device != device or each.dtype not in _DTYPES):
            return False
    return device.type in ("cpu", "cuda")


def operands(*tensors: Any, autocast: bool = False) -> list[Any] | None:
    """The tensors in one type, or None if a kernel should not take them.

    With `autocast`, they are converted as for one of PyTorch's matmuls.
    """
    if not are_plain(*tensors):
        return None
    if autocast and torch.is_autocast_enabled(kind := tensors[0].device.type):
        return [None if each is None else each.to(torch.get_autocast_dtype(kind)) for each in tensors]
    return list(tensors) if all(each is None or each.dtype == tensors[0].dtype for each in tensors) else None


def needs_gradient(tensors: Iterable[torch.Tensor | None]) -> bool:
    return torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)


def substitute(kernel: _Function, own: _Function, is_training: bool, *tensors: Any, is_linear: bool = False) -> Any:
    """`kernel(*tensors)`. Outside training, and for a second derivative, the gradients are those of `own(*tensors)`.

    If it `is_linear` in the first tensor, that is saved only for the others' gradients.
    """
    if not needs_gradient(tensors) or torch.compiler.is_compiling():  # Dynamo cannot trace the backward below
        return kernel(*tensors)
    with torch.set_grad_enabled(is_training):
        result = kernel(*tensors)
    return _Recomputed.apply(own, is_linear and not needs_gradient(tensors[1:]), result, *tensors)


class _Recomputed(torch.autograd.Function):
    """Passes a gradient on to the kernel's result where that will do, and otherwise runs `own`."""

    @staticmethod
    def forward(ctx: Any, own: _Function, forgets: bool, result: torch.Tensor, first: Any, *others: Any) -> Any:
        ctx.own = own
        ctx.save_for_backward(first.new_zeros(()).expand_as(first).requires_grad_() if forgets else first, *others)
        return result.detach()  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> Any:
        is_needed, create_graph = ctx.needs_input_grad[3:], torch.is_grad_enabled()
        if ctx.needs_input_grad[2] and not create_graph:
            return None, None, upstream, *[None] * len(is_needed)
        with torch.enable_grad():
            # Each alias ends the graph, in case one input was computed from another.
            inputs = [None if each is None else each.view_as(each) for each in ctx.saved_tensors]
            wanted = [each for each, needed in zip(inputs, is_needed, strict=True) if needed and each is not None]
            found = iter(torch.autograd.grad(ctx.own(*inputs), wanted, upstream, create_graph=create_graph))
        return None, None, None, *(next(found) if needed else None for needed in is_needed)

"""When a kernel may stand in for a module's own code, and how gradients then flow."""

from collections.abc import Callable
from typing import Any

import torch

from kdsl.runtime.internals.modules import are_functions_intercepted, is_plain_tensor

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_Function = Callable[..., torch.Tensor]


def operands(is_training: bool, *tensors: Any, autocast: bool = False) -> list[Any] | None:
    """The tensors as a kernel takes them, or None if it should not. Any but the first may be None.

    With `autocast`, they are converted as for one of PyTorch's matmuls.
    """
    if not is_plain_tensor(tensors[0]) or are_functions_intercepted():
        return None
    device, dtype, is_mixed = tensors[0].device, tensors[0].dtype, False
    for each in tensors[1:]:
        if each is not None:
            if not is_plain_tensor(each) or each.device != device or each.dtype not in _DTYPES:
                return None
            is_mixed |= each.dtype != dtype
    if dtype not in _DTYPES or (kind := device.type) not in ("cpu", "cuda"):
        return None
    # `substitute` would work each layer out twice, and Dynamo cannot trace its backward.
    if (is_training or torch.compiler.is_compiling()) and _needs_gradient(tensors):
        return None
    if autocast and torch.is_autocast_enabled(kind):
        return [None if each is None else each.to(torch.get_autocast_dtype(kind)) for each in tensors]
    return None if is_mixed else list(tensors)


def substitute(kernel: _Function, own: _Function, *tensors: torch.Tensor | None) -> torch.Tensor:
    """`kernel(*tensors)`, with the gradients of `own(*tensors)`."""
    if not _needs_gradient(tensors):
        return kernel(*tensors)
    result: torch.Tensor = _Recomputed.apply(kernel, own, *tensors)
    return result


def _needs_gradient(tensors: Any) -> bool:
    return torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: _Function, own: _Function, *tensors: torch.Tensor | None) -> torch.Tensor:
        ctx.own = own
        ctx.save_for_backward(*tensors)
        return kernel(*tensors).detach()  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> Any:
        is_needed, create_graph = ctx.needs_input_grad[2:], torch.is_grad_enabled()
        with torch.enable_grad():
            # Each alias ends the graph, in case one input was computed from another.
            inputs = [None if each is None else each.view_as(each) for each in ctx.saved_tensors]
            wanted = [each for each, needed in zip(inputs, is_needed, strict=True) if needed and each is not None]
            found = iter(torch.autograd.grad(ctx.own(*inputs), wanted, upstream, create_graph=create_graph))
        return None, None, *(next(found) if needed else None for needed in is_needed)

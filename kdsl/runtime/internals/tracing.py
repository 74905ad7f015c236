"""What PyTorch's dispatcher and tracers need that it has no public name for."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._compile import _disable_dynamo
from torch._subclasses import FakeTensor

# Not zero under torch.export, make_fx and whatever else watches each op.
dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack
is_any_autocast_enabled: Callable[[], bool] = torch._C._is_any_autocast_enabled
untraced: Callable[[Callable[..., Any]], Callable[..., Any]] = _disable_dynamo  # the public one imports all of Dynamo

AUTOCAST_KEYS = ("AutocastCPU", "AutocastCUDA")
_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU).add(torch._C.DispatchKey.AutocastCUDA)


def is_shape_only(value: object) -> bool:
    return isinstance(value, FakeTensor) or (isinstance(value, torch.Tensor) and value.is_meta)


def example_size(size: int | torch.SymInt) -> int | None:
    """What a size was in the call that is being traced, with no guard on it. None if it depends on data."""
    example: int | None = size.node.hint if isinstance(size, torch.SymInt) else size
    return example


def below_autograd(op: Any, keys: Any, args: Sequence[Any]) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return op.redispatch(keys & torch._C._after_autograd_keyset, *args)


def below_autocast(op: Any, args: Sequence[Any]) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
        return op(*args)

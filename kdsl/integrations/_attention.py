"""What the attention wrappers share."""

from collections.abc import Callable
from typing import Any, SupportsInt

import torch

from kdsl.integrations._substitution import needs_gradient

_WIDEST_WINDOW = 2**30  # wider than any sequence, and still safe to add to a position


def refuse(function: str, **is_used: bool) -> None:
    if lacking := [name for name, used in is_used.items() if used]:
        raise NotImplementedError(f"{function}: kdsl does not support this value of {', '.join(map(repr, lacking))}")


def window_of(left: SupportsInt) -> int | None:
    """From the number of keys before a query's own, which is negative for no limit."""
    before = ahead_of(left)
    return None if before is None else before + 1


def ahead_of(right: SupportsInt) -> int | None:
    count = int(right)  # it may be a tensor's element
    return count if 0 <= count < _WIDEST_WINDOW else None


def attend_by_token(kernel: Callable[..., Any], q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **named: Any) -> Any:
    """Takes [batch, head, token, feature], and gives the output as a contiguous [batch, token, head, feature]."""
    if needs_gradient((q, k, v, *(each for each in named.values() if isinstance(each, torch.Tensor)))):
        buffer = None  # autograd could not follow a result into it
    else:
        device = q.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else q.dtype
        buffer = q.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[3], dtype=dtype).transpose(1, 2)
    result = kernel(q, k, v, **named, o=buffer)
    if isinstance(result, tuple):
        return result[0].transpose(1, 2).contiguous(), *result[1:]
    return result.transpose(1, 2).contiguous()

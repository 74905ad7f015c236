"""Which arguments torch.autocast converts, and to what."""

from collections.abc import Sequence
from typing import Any

import torch

from kdsl.runtime.description import Signature
from kdsl.runtime.dtypes import TORCH_TYPES

_FLOATS = {torch.float32, torch.float16, torch.bfloat16}


def state() -> tuple[torch.dtype | None, ...]:
    return _lower_type("cuda"), _lower_type("cpu")


def conversions(signature: Signature, multiplied: Sequence[str], tensors: Sequence[Any]) -> dict[int, torch.dtype]:
    """By position. Matmuls drop from f32, as PyTorch's do. Other tensors change only if they must."""
    groups: dict[str, list[int]] = {}
    for at, (described, tensor) in enumerate(zip(signature.tensors, tensors, strict=True)):
        if isinstance(tensor, torch.Tensor) and tensor.dtype in _FLOATS:
            groups.setdefault(described.element, []).append(at)
    variables, found = dict(signature.types), dict[int, torch.dtype]()
    for element, group in groups.items():
        if (lower := _lower_type(tensors[group[0]].device.type)) is None:
            continue
        choices = [TORCH_TYPES[name] for name in variables.get(element, (element,)) if name in TORCH_TYPES]
        dtypes = {tensors[at].dtype for at in group}
        written = [tensors[at].dtype for at in group if signature.tensors[at].role != "input"]
        kept = dtypes - {torch.float32} if element in multiplied else dtypes
        fallbacks = (lower, torch.float32) if element in multiplied else (torch.float32, lower)
        preferred = written or [*(kept if len(dtypes) == 1 else ()), *fallbacks, *choices]
        if (target := next((each for each in preferred if each in choices and each in _FLOATS), None)) is not None:
            found |= {
                at: target for at in group if signature.tensors[at].role == "input" and tensors[at].dtype != target
            }
    return found


def converted(tensors: Sequence[Any], dtypes: dict[int, torch.dtype]) -> list[Any]:
    return [tensor.to(dtypes[at]) if at in dtypes else tensor for at, tensor in enumerate(tensors)]


def _lower_type(device: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device) if device in ("cuda", "cpu") and torch.is_autocast_enabled(device) else None

"""The kernels of recommenders.kspec in plain PyTorch."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def embedding_bag(table: Tensor, ids: Tensor, offsets: Tensor, weight: Tensor) -> Tensor:
    return F.embedding_bag(ids, table, offsets, mode="sum", per_sample_weights=weight, include_last_offset=True)


def prepare_hstu_attention(q: Tensor, cu: Tensor, **_: Any) -> dict[str, Any]:
    """Where each history goes in a padded batch, and the way back. Padding comes last, so no real token sees it."""
    place = torch.arange(int(cu.diff().max()), device=q.device)
    padded = (cu[:-1, None] + place).clamp(max=len(q) - 1)
    return {"padded": padded, "packed": (place < cu.diff()[:, None]).nonzero()}


def hstu_attention(q: Tensor, k: Tensor, v: Tensor, cu: Tensor, longest: int, padded: Tensor, packed: Tensor) -> Tensor:
    q, k, v = (each[padded].transpose(1, 2) for each in (q, k, v))
    weights = F.silu((q @ k.mT).float() / math.sqrt(q.shape[-1])) / longest
    return (weights.tril().to(v.dtype) @ v)[packed[:, 0], :, packed[:, 1]]

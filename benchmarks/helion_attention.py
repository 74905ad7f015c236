"""Attention without a mask, written for Helion's autotuner."""

import math
from typing import Any

import helion  # type: ignore[import-not-found, unused-ignore]
import helion.language as hl  # type: ignore[import-not-found, unused-ignore]
import torch


def _attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    heads, queries, keys = q.size(0), q.size(1), k.size(1)
    size = hl.specialize(q.size(2))
    scale = 1.4426950408889634 / math.sqrt(size)
    out, columns = torch.empty_like(q), k.transpose(1, 2)
    for head, rows in hl.tile([heads, queries]):
        peak = hl.full([head, rows], float("-inf"), dtype=torch.float32)
        total = hl.zeros([head, rows], dtype=torch.float32)
        mixed = hl.zeros([head, rows, size], dtype=torch.float32)
        query = q[head, rows, :]
        for step in hl.tile(keys):
            score = hl.dot(query, columns[head, :, step], out_dtype=torch.float32)
            raised = torch.maximum(peak, torch.amax(score, -1) * scale)
            weight, shrink = torch.exp2(score * scale - raised[:, :, None]), torch.exp2(peak - raised)
            total = total * shrink + torch.sum(weight, -1)
            mixed = torch.baddbmm(mixed * shrink[:, :, None], weight.to(v.dtype), v[head, step, :])
            peak = raised
        out[head, rows, :] = (mixed / total[:, :, None]).to(out.dtype)
    return out


def attention_kernel(budget: int) -> Any:
    """It takes tensors of [heads, length, size], and is compiled for their exact shapes."""
    return helion.kernel(_attention, static_shapes=True, autotune_budget_seconds=budget)

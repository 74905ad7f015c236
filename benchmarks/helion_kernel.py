"""Attention without a mask, written for Helion's autotuner."""

import math
import os
from typing import Any

import helion  # type: ignore[import-not-found, unused-ignore]
import helion.language as hl  # type: ignore[import-not-found, unused-ignore]
import torch

_SEEDED = {"num_stages": 3, "loop_orders": [[1, 0]]}  # a head's programs run together, and share its keys in L2


def _attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    heads, queries, keys = q.size(0), q.size(1), k.size(1)
    size = hl.specialize(q.size(2))
    scale = 1.4426950408889634 / math.sqrt(size)
    out = torch.empty_like(q)
    # One head at a time keeps the tiles flat. With a dimension for heads, Triton 3.6 fails on most good tile sizes.
    for head, rows in hl.tile([heads, queries], block_size=[1, None]):
        peak = hl.full([rows], float("-inf"), dtype=torch.float32)
        total = hl.zeros([rows], dtype=torch.float32)
        mixed = hl.zeros([rows, size], dtype=torch.float32)
        query = q[head.begin, rows, :]
        for step in hl.tile(keys):
            score = hl.dot(query, k[head.begin, step, :].T, out_dtype=torch.float32)
            raised = torch.maximum(peak, torch.amax(score, -1) * scale)
            weight, shrink = torch.exp2(score * scale - raised[:, None]), torch.exp2(peak - raised)
            total = total * shrink + torch.sum(weight, -1)
            mixed = hl.dot(weight.to(v.dtype), v[head.begin, step, :], acc=mixed * shrink[:, None])
            peak = raised
        out[head.begin, rows, :] = (mixed / total[:, None]).to(out.dtype)
    return out


def settings(budget: int) -> dict[str, Any]:
    """For Helion's best within a short budget. Its own suit a search of about ten minutes."""
    return {
        "static_shapes": True,
        "autotune_budget_seconds": budget,
        # The full effort first compiles 100 random configurations, whatever the budget, and may time none of them.
        "autotune_effort": "quick",
        # The quick one climbs from small tiles, so it also gets the usual tiles, as kdsl's search gets its defaults.
        "autotune_seed_configs": [
            {"block_sizes": [rows, step], "num_warps": warps, "indexing": indexing, **_SEEDED}
            for rows, step, warps in ((128, 128, 8), (128, 64, 8), (64, 64, 4))
            for indexing in ("pointer", "tensor_descriptor")
        ],
        "autotune_max_generations": 20,  # or it would stop after 5, with budget left
        "autotune_compile_timeout": 15,  # each generation waits for its slowest compile
        "autotune_precompile_jobs": len(os.sched_getaffinity(0)),  # it would count cores that a container lacks
        "autotune_ignore_errors": True,  # or one candidate's unfamiliar error would end the search
        "autotune_progress_bar": False,
    }


def attention_kernel(budget: int) -> Any:
    """It takes tensors of [heads, length, size], and is compiled for their exact shapes."""
    return helion.kernel(_attention, **settings(budget))

"""FlashAttention-2's two main functions, forward only."""

from collections.abc import Sequence
from typing import Any

import torch

from kdsl import kernels
from kdsl.integrations._attention import ahead_of, attend_by_token, refuse, window_of

__all__ = ["flash_attn_func", "flash_attn_varlen_func"]


def flash_attn_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over [batch, token, head, feature]. `return_attn_probs` gives (output, logsumexp, an empty tensor)."""
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if tensor.dim() != 4:
            fault = f"'{name}' has shape {list(tensor.shape)}, expected [batch, token, head, feature]"
            raise ValueError(f"flash_attn_func: {fault}")
    named = _scoring("flash_attn_func", dropout_p, softmax_scale, window_size, softcap, alibi_slopes)
    result = attend_by_token(
        kernels.attention,
        *(each.transpose(1, 2) for each in (q, k, v)),
        **named,
        causal=bool(causal),
        ahead=None if causal else ahead_of(window_size[1]),
        with_lse=bool(return_attn_probs),
    )
    return (*result, q.new_empty(0)) if return_attn_probs else result


def flash_attn_varlen_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: torch.Tensor | None = None,
) -> Any:
    """Attention over packed [token, head, feature]. With a block table, k and v are [page, slot, head, feature]."""
    name = "flash_attn_varlen_func"
    refuse(name, return_attn_probs=return_attn_probs)
    named = _scoring(name, dropout_p, softmax_scale, window_size, softcap, alibi_slopes)
    if block_table is not None:
        refuse(f"{name} with a block_table", causal=not causal and window_size[1] != 0)
        return kernels.paged_attention(q, k, v, cu_seqlens_q, cu_seqlens_k.diff(), block_table, **named)
    ahead = None if causal else ahead_of(window_size[1])
    return kernels.varlen_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, **named, causal=bool(causal), ahead=ahead)


def _scoring(
    function: str, dropout: float, scale: float | None, window: Sequence[int], cap: float, slopes: torch.Tensor | None
) -> dict[str, Any]:
    refuse(function, dropout_p=dropout != 0)
    if slopes is not None and slopes.dim() == 2:
        if len(slopes) != 1 and slopes.stride(0) != 0:
            raise NotImplementedError(f"{function}: kdsl takes 'alibi_slopes' for each head, not for each sequence too")
        slopes = slopes[0]
    return {"scale": scale, "window": window_of(window[0]), "cap": cap if cap > 0 else None, "slope": slopes}

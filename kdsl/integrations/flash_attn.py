"""FlashAttention-2's functions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from kdsl import kernels
from kdsl.integrations._attention import ahead_of, attend_by_token, refuse, window_of
from kdsl.integrations._substitution import needs_gradient
from kdsl.runtime.invariance import make_backward_deterministic

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

_Window = Sequence[int] | torch.Tensor


class _Scoring(NamedTuple):
    """FlashAttention's options, as the stock kernels name them."""

    scale: float | None
    causal: bool
    window: int | None
    ahead: int | None
    cap: float | None
    slope: torch.Tensor | None  # [head], or [sequence, head] if they differ

    @property
    def has_slopes_by_sequence(self) -> bool:
        return self.slope is not None and self.slope.dim() == 2

    def named(self) -> dict[str, Any]:
        return dict(zip(self._fields, self, strict=True))

    def by_sequence(self, count: int) -> dict[str, Any]:
        """For the general kernels."""
        if self.slope is None or self.has_slopes_by_sequence:
            return self.named()
        return self.named() | {"slope": self.slope.expand(count, -1)}


def flash_attn_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over [batch, token, head, feature]. `return_attn_probs` gives (output, logsumexp, an empty tensor)."""
    _check_batched("flash_attn_func", q=q, k=k, v=v)
    scoring, with_lse = _scoring(softmax_scale, causal, window_size, softcap, alibi_slopes), bool(return_attn_probs)
    if (dropout := _dropout("flash_attn_func", dropout_p, q)) or needs_gradient((q, k, v)):
        result = kernels.dropout_attention(q, k, v, **dropout, **scoring.by_sequence(len(q)), with_lse=with_lse)
    elif scoring.has_slopes_by_sequence:
        if k.shape[:2] != v.shape[:2]:
            raise ValueError(f"flash_attn_func: 'k' has shape {list(k.shape)}, but 'v' has {list(v.shape)}")
        packed = (each.flatten(0, 1) for each in (q, k, v))
        result = kernels.general_varlen_attention(*packed, _starts(q), _starts(k), **scoring.named(), with_lse=with_lse)
        result = _unpacked(result, q)
    else:
        by_head = (each.transpose(1, 2) for each in (q, k, v))
        result = attend_by_token(kernels.attention, *by_head, **scoring.named(), with_lse=with_lse)
    return _returned(result, with_lse, deterministic)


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
    window_size: _Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: torch.Tensor | None = None,
) -> Any:
    """Attention over packed [token, head, feature]. With a block table, k and v are [page, slot, head, feature]."""
    refuse("flash_attn_varlen_func with a block table", dropout_p=dropout_p != 0 and block_table is not None)
    scoring, with_lse = _scoring(softmax_scale, causal, window_size, softcap, alibi_slopes), bool(return_attn_probs)
    if block_table is not None:
        result = _over_pages(q, k, v, cu_seqlens_q, cu_seqlens_k.diff(), block_table, scoring, with_lse)
    elif dropout := _dropout("flash_attn_varlen_func", dropout_p, q):
        named = dropout | scoring.by_sequence(len(cu_seqlens_q) - 1)
        result = kernels.varlen_dropout_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, **named, with_lse=with_lse)
    elif with_lse or scoring.has_slopes_by_sequence:
        named = scoring.by_sequence(len(cu_seqlens_q) - 1)
        result = kernels.general_varlen_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, **named, with_lse=with_lse)
    else:
        result = kernels.varlen_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, **scoring.named())
    return _returned(result, with_lse, deterministic)


def _returned(result: Any, with_lse: bool, deterministic: bool) -> Any:
    o = result[0] if with_lse else result
    if deterministic:
        make_backward_deterministic(o)
    return (*result, o.new_empty(0)) if with_lse else result


def flash_attn_qkvpacked_func(qkv: torch.Tensor, *args: Any, **named: Any) -> Any:
    """`flash_attn_func` of [batch, token, 3, head, feature]."""
    q, k, v = qkv.unbind(2)
    return flash_attn_func(q, k, v, *args, **named)


def flash_attn_kvpacked_func(q: torch.Tensor, kv: torch.Tensor, *args: Any, **named: Any) -> Any:
    """`flash_attn_func` with keys and values as [batch, token, 2, head, feature]."""
    k, v = kv.unbind(2)
    return flash_attn_func(q, k, v, *args, **named)


def flash_attn_varlen_qkvpacked_func(
    qkv: torch.Tensor, cu_seqlens: torch.Tensor, max_seqlen: int, *args: Any, **named: Any
) -> Any:
    """`flash_attn_varlen_func` of [token, 3, head, feature]."""
    q, k, v = qkv.unbind(1)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **named)


def flash_attn_varlen_kvpacked_func(q: torch.Tensor, kv: torch.Tensor, *args: Any, **named: Any) -> Any:
    """`flash_attn_varlen_func` with keys and values as [token, 2, head, feature]."""
    k, v = kv.unbind(1)
    return flash_attn_varlen_func(q, k, v, *args, **named)


def flash_attn_with_kvcache(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    k: torch.Tensor | None = None,
    v: torch.Tensor | None = None,
    rotary_cos: torch.Tensor | None = None,
    rotary_sin: torch.Tensor | None = None,
    cache_seqlens: int | torch.Tensor | None = None,
    cache_batch_idx: torch.Tensor | None = None,
    cache_leftpad: torch.Tensor | None = None,
    block_table: torch.Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: torch.Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Appends `k` and `v` to the caches, then attends to those. The rotation is of `q` and the new keys."""
    name = "flash_attn_with_kvcache"
    _check_batched(name, q=q, k_cache=k_cache, v_cache=v_cache, k=k, v=v)
    if (k is None) != (v is None) or (k is not None and cache_seqlens is None):
        raise ValueError(f"{name}: 'k' and 'v' go together, and need 'cache_seqlens'")
    if (rotary_cos is None) != (rotary_sin is None) or (rotary_cos is not None and k is None):
        raise ValueError(f"{name}: 'rotary_cos' and 'rotary_sin' go together, and need 'k' and 'v'")
    if block_table is not None and cache_batch_idx is not None:
        raise ValueError(f"{name}: give 'block_table' or 'cache_batch_idx', not both")
    scoring = _scoring(softmax_scale, causal, window_size, softcap, alibi_slopes)
    (batch, queries), page_size = q.shape[:2], k_cache.shape[1]
    if (table := block_table) is None:  # each sequence has one long page
        table = (_arange(batch, q) if cache_batch_idx is None else cache_batch_idx)[:, None]
    capacity, added = table.shape[1] * page_size, 0 if k is None else k.shape[1]
    lens = capacity if cache_seqlens is None else cache_seqlens
    # Lengths on a GPU are not waited for. There the indexing below fails, or the result is NaN.
    is_known = (isinstance(lens, int) or lens.is_cpu) and not torch.compiler.is_compiling()
    if is_known and (torch.as_tensor(lens, device="cpu") + added > capacity).any():
        holder = "k_cache" if block_table is None else "block_table"
        raise RuntimeError(f"{name}: 'cache_seqlens' and the new keys exceed the {capacity} that '{holder}' holds")
    if isinstance(lens, int):
        lens = q.new_full((batch,), lens, dtype=torch.int32)

    if k is not None and v is not None:
        positions = lens[:, None].long() + _arange(added, q)
        if rotary_cos is not None and rotary_sin is not None:
            # With no mask, every query has the position of the first new key.
            is_masked = scoring.causal or scoring.window is not None or scoring.ahead is not None
            own = lens[:, None] + _arange(queries, q) * is_masked
            q = _rotated(q, rotary_cos[own], rotary_sin[own], rotary_interleaved)
            k = _rotated(k, rotary_cos[positions], rotary_sin[positions], rotary_interleaved)
        slots = table.gather(1, positions // page_size), positions % page_size
        k_cache[slots], v_cache[slots] = k, v
        lens = lens + added
    if queries == 1:  # no key lies ahead of the last query
        scoring = scoring._replace(causal=True, ahead=None)
    with_lse = bool(return_softmax_lse)
    result = _over_pages(q.flatten(0, 1), k_cache, v_cache, _starts(q), lens, table, scoring, with_lse, cache_leftpad)
    return _unpacked(result, q)


def _scoring(scale: float | None, causal: bool, window: _Window, cap: float, slopes: torch.Tensor | None) -> _Scoring:
    if slopes is not None and slopes.dim() == 2 and (len(slopes) == 1 or slopes.stride(0) == 0):
        slopes = slopes[0]
    ahead = None if causal else ahead_of(window[1])
    scale, cap = None if scale is None else float(scale), float(cap)  # FlashAttention takes tensors of one element too
    return _Scoring(scale, bool(causal), window_of(window[0]), ahead, cap if cap > 0 else None, slopes)


def _dropout(function: str, p: float, q: torch.Tensor) -> dict[str, Any]:
    """The seed comes from the device's generator, which checkpointing restores and a CUDA graph advances."""
    if not 0 <= p < 1:
        raise ValueError(f"{function}: 'dropout_p' is {p}, expected at least 0 and less than 1")
    return {"p": float(p), "seed": torch.randint(2**63 - 1, (), device=q.device)} if p else {}


def _over_pages(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_q: torch.Tensor,
    lens: torch.Tensor,
    table: torch.Tensor,
    scoring: _Scoring,
    with_lse: bool,
    first: torch.Tensor | None = None,
) -> Any:
    scale, causal, window, ahead, cap, slope = scoring
    if (causal or ahead == 0) and not (with_lse or scoring.has_slopes_by_sequence) and first is None:
        return kernels.paged_attention(q, k, v, cu_q, lens, table, scale, window=window, cap=cap, slope=slope)
    named = scoring.by_sequence(len(lens))
    return kernels.general_paged_attention(q, k, v, cu_q, lens, table, **named, first=first, with_lse=with_lse)


def _check_batched(function: str, **tensors: torch.Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and tensor.dim() != 4:
            fault = f"'{name}' has shape {list(tensor.shape)}, expected [batch, token, head, feature]"
            raise ValueError(f"{function}: {fault}")


def _arange(count: int, beside: torch.Tensor) -> torch.Tensor:
    return torch.arange(count, dtype=torch.int32, device=beside.device)


def _starts(batched: torch.Tensor) -> torch.Tensor:
    """Of each sequence, once [batch, token] is flattened."""
    return _arange(batched.shape[0] + 1, batched) * batched.shape[1]


def _unpacked(result: Any, q: torch.Tensor) -> Any:
    """A packed batch's output as [batch, token, head, feature], and any logsumexp as [batch, head, token]."""
    if isinstance(result, tuple):
        return _unpacked(result[0], q), result[1].unflatten(1, q.shape[:2]).transpose(0, 1).contiguous()
    return result.unflatten(0, q.shape[:2])


def _rotated(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, interleaved: bool) -> torch.Tensor:
    """`cos` and `sin` have a row for each token of `x`."""
    x, table = x.clone(memory_format=torch.contiguous_format), torch.cat([cos, sin], -1).flatten(0, 1)
    kernels.rope(x.flatten(0, 1), torch.arange(len(table), device=x.device), table, neox=not interleaved)
    return x

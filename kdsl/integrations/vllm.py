"""vLLM's Triton attention function, with its signature as of vLLM 0.36."""

from collections.abc import Sequence
from typing import Any

import torch

from kdsl import kernels
from kdsl.integrations._attention import refuse, window_of

__all__ = ["unified_attention"]

_UNQUANTIZED, _FP8_PER_TENSOR, _INT8_PER_TOKEN_HEAD, _FP8_PER_TOKEN_HEAD = range(4)  # of vLLM's KVQuantMode
_HALF = (torch.float16, torch.bfloat16)


def unified_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    max_seqlen_q: int,
    seqused_k: torch.Tensor,
    max_seqlen_k: int,
    softmax_scale: float,
    causal: bool | torch.Tensor,
    window_size: Sequence[int] | torch.Tensor,
    block_table: torch.Tensor,
    softcap: float,
    q_descale: torch.Tensor | None,
    k_descale: torch.Tensor | None,
    v_descale: torch.Tensor | None,
    seq_threshold_3D: int | None = None,
    num_par_softmax_segments: int | None = None,
    softmax_segm_output: torch.Tensor | None = None,
    softmax_segm_max: torch.Tensor | None = None,
    softmax_segm_expsum: torch.Tensor | None = None,
    alibi_slopes: torch.Tensor | None = None,
    output_scale: torch.Tensor | None = None,
    qq_bias: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    mm_prefix_range: torch.Tensor | None = None,
    rswa_prefix_lens: torch.Tensor | None = None,
    rswa_window: int | None = None,
    use_alibi_sqrt: bool = False,
    kv_quant_mode: int = _UNQUANTIZED,
    k_scale_cache: torch.Tensor | None = None,
    v_scale_cache: torch.Tensor | None = None,
    chunk_lookback: int = -1,
    use_td: bool = False,
    mm_prefix_clamp_sliding_window: bool = False,
    window_aware_segments: bool = True,
) -> None:
    """Attention over a paged cache of [page, slot, head, feature], into `out`.

    The maximum lengths, the scratch buffers and the switches for splitting and for descriptors steer vLLM's launch
    and never the result. kdsl chooses its own launch.
    """
    refuse("unified_attention", kv_quant_mode=kv_quant_mode > _FP8_PER_TOKEN_HEAD)
    count, window = len(seqused_k), window_of(window_size[0])
    batch = _first_rows(cu_seqlens_q, count + 1), _first_rows(seqused_k, count), _first_rows(block_table, count)
    named: dict[str, Any] = {
        "scale": softmax_scale,
        "window": window,
        "cap": softcap if softcap > 0 else None,
        "slope": _f32(alibi_slopes),
        "sink": _f32(sinks),
    }
    general: dict[str, Any] = {}  # what `paged_attention` lacks

    # vLLM passes descales for every cache, but they belong to one that has a single scale.
    is_fp8_query = q.itemsize == 1
    if kv_quant_mode in (_INT8_PER_TOKEN_HEAD, _FP8_PER_TOKEN_HEAD):
        if k_scale_cache is None or v_scale_cache is None:
            raise ValueError("unified_attention: this 'kv_quant_mode' needs 'k_scale_cache' and 'v_scale_cache'")
        k, v = k[..., : q.shape[2]], v[..., : out.shape[2]]  # the scales may be stored after the features
        general |= {"k_scales": k_scale_cache, "v_scales": v_scale_cache}
    elif kv_quant_mode == _FP8_PER_TENSOR or (k.itemsize == 1 and not is_fp8_query):
        k_scale, q_scale = _one_scale(k_descale), _one_scale(q_descale) if is_fp8_query else None
        if q_scale is not None:
            k_scale = q_scale if k_scale is None else k_scale * q_scale
        named |= {"k_scale": k_scale, "v_scale": _one_scale(v_descale)}
    if is_fp8_query:
        q = q.to(out.dtype if out.dtype in _HALF else torch.bfloat16)  # either holds every fp8 value
    if qq_bias is not None:
        general |= {"bias": _f32(qq_bias), "drafts": len(qq_bias)}
    if use_alibi_sqrt and alibi_slopes is not None:
        general["alibi"] = "root"

    if isinstance(causal, torch.Tensor):
        general["is_causal"] = _first_rows(causal, count)
    elif not causal:
        general["causal"] = False
    if window is not None and chunk_lookback >= 0:
        if window <= chunk_lookback:
            raise ValueError(f"unified_attention: 'window_size' is too small for {chunk_lookback + 1} chunks")
        general |= {"window": None, "chunk": window // (chunk_lookback + 1), "lookback": chunk_lookback}
    if rswa_window is not None and rswa_prefix_lens is not None:
        general |= {"window": rswa_window, "prefix": _first_rows(rswa_prefix_lens, count)}
    if window is not None and "window" not in general and ("causal" in general or "is_causal" in general):
        general["ahead"] = window - 1  # vLLM reads only the window's left side, and mirrors it
    if mm_prefix_range is not None and mm_prefix_range.numel():
        limit = window if mm_prefix_clamp_sliding_window else None
        general["span"] = _spans(mm_prefix_range, len(q), batch[0], batch[1], limit)

    kernel: Any = kernels.paged_attention
    if general or q.dtype not in _HALF or k.dtype in (torch.float32, torch.int8):
        kernel = kernels.general_paged_attention
        if alibi_slopes is not None:
            named |= {"alibi": "signed", "slope": named["slope"].expand(count, -1)}
    result = kernel(q, k, v, *batch, **named | general, o=out if out.dtype == q.dtype else None)
    if (divisor := _one_scale(output_scale)) is not None:
        result.div_(divisor)
    if out.itemsize == 1:  # PyTorch's conversion does not saturate
        result.clamp_(torch.finfo(out.dtype).min, torch.finfo(out.dtype).max)
    if out.dtype != q.dtype:
        out.copy_(result)


def _first_rows(integers: torch.Tensor, count: int) -> torch.Tensor:
    """As i32. vLLM's buffers may have room for more sequences than a call has."""
    integers = integers if len(integers) == count else integers[:count]
    return integers if integers.dtype == torch.int32 else integers.int()


def _f32(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else tensor.float()


def _one_scale(scale: torch.Tensor | None) -> torch.Tensor | None:
    """A scale may come as [sequence, head], of which vLLM reads the first element alone."""
    return None if scale is None or not scale.numel() else scale[(0,) * scale.dim()].float()


def _spans(
    ranges: torch.Tensor, tokens: int, cu_q: torch.Tensor, lens: torch.Tensor, window: int | None
) -> torch.Tensor:
    """The keys that each query sees because a range of [sequence, range, (first, last)] holds them both."""
    if ranges.dim() != 3:
        raise ValueError(
            f"unified_attention: 'mm_prefix_range' has shape {list(ranges.shape)}, expected [B, ranges, 2]"
        )
    token = torch.arange(tokens, dtype=torch.int32, device=ranges.device)
    sequence = torch.searchsorted(cu_q[1:-1].contiguous(), token, right=True)
    position = ((lens - cu_q[1:])[sequence] + token)[:, None]
    first, last = ranges[sequence].unbind(2)
    holds = (first < last) & (first <= position) & (position <= last)
    if window is not None:
        first = first.maximum(position - (window - 1))
    return torch.stack([first.where(holds, position).amin(1), (last + 1).where(holds, 0).amax(1)], 1).int()

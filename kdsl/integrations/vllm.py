"""vLLM's Triton attention function, with its signature as of vLLM 0.35."""

from collections.abc import Sequence

import torch

from kdsl import kernels
from kdsl.integrations._attention import refuse, window_of

__all__ = ["unified_attention"]

_UNQUANTIZED, _FP8_PER_TENSOR = 0, 1  # of vLLM's KVQuantMode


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
    window_size: Sequence[int],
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
    """Causal attention over a paged cache of [page, slot, head, feature], into `out`.

    The maximum lengths, the scratch buffers and the switches for splitting and for descriptors steer vLLM's launch
    and never the result. kdsl chooses its own launch.
    """
    refuse(
        "unified_attention",
        causal=isinstance(causal, torch.Tensor) or not causal,
        q_descale=q_descale is not None,
        output_scale=output_scale is not None,
        qq_bias=qq_bias is not None,
        mm_prefix_range=mm_prefix_range is not None,
        rswa_window=rswa_window is not None and rswa_prefix_lens is not None,
        use_alibi_sqrt=use_alibi_sqrt,
        kv_quant_mode=kv_quant_mode not in (_UNQUANTIZED, _FP8_PER_TENSOR),
        k_scale_cache=k_scale_cache is not None,
        v_scale_cache=v_scale_cache is not None,
        chunk_lookback=chunk_lookback >= 0,
    )
    # vLLM passes descales for every cache, but they belong to a quantised one only.
    is_quantized = kv_quant_mode == _FP8_PER_TENSOR or k.itemsize == 1
    kernels.paged_attention(
        q,
        k,
        v,
        cu_seqlens_q,
        seqused_k,
        block_table,
        scale=softmax_scale,
        k_scale=_one_scale("k_descale", k_descale) if is_quantized else None,
        v_scale=_one_scale("v_descale", v_descale) if is_quantized else None,
        window=window_of(window_size[0]),
        cap=softcap if softcap > 0 else None,
        slope=alibi_slopes,
        sink=None if sinks is None else sinks.float(),
        o=out,
    )


def _one_scale(name: str, scale: torch.Tensor | None) -> torch.Tensor | None:
    """vLLM expands one number to [sequence, head]."""
    if scale is None or not scale.numel():
        return None
    if any(size > 1 and stride for size, stride in zip(scale.shape, scale.stride(), strict=True)):
        raise NotImplementedError(f"unified_attention: kdsl takes one '{name}' for the whole cache, or a view of one")
    return scale[(0,) * scale.dim()]

"""flash-linear-attention's functions for the gated delta rule. Each call runs in chunks or as a loop, as suits it."""

from typing import Any

import torch

from kdsl import kernels
from kdsl.integrations._attention import refuse

__all__ = ["chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule"]

_Results = tuple[torch.Tensor, torch.Tensor | None]
_HINTS = ("cu_seqlens_cpu", "chunk_size")  # they change no result


def chunk_gated_delta_rule(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    scale: float | None = None,
    initial_state: torch.Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: torch.Tensor | None = None,
    **others: Any,
) -> _Results:
    """Over [batch, token, head, feature]. The last state is [sequence, head, key, value], in f32."""
    name = "chunk_gated_delta_rule"
    refuse(name, **{key: each is not None and each is not False for key, each in others.items() if key not in _HINTS})
    o, last = _delta_rule(name, q, k, v, g, None, beta, scale, initial_state, use_qk_l2norm_in_kernel, cu_seqlens)
    return o, last if output_final_state else None


def fused_recurrent_gated_delta_rule(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor | None = None,
    gk: torch.Tensor | None = None,
    gv: torch.Tensor | None = None,
    beta: torch.Tensor | None = None,
    scale: float | None = None,
    initial_state: torch.Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: torch.Tensor | None = None,
) -> _Results:
    """As `chunk_gated_delta_rule`. `gk` is the logarithm of a decay for each key feature."""
    name = "fused_recurrent_gated_delta_rule"
    refuse(name, gv=gv is not None, beta=beta is not None and beta.dim() == 4)
    o, last = _delta_rule(name, q, k, v, g, gk, beta, scale, initial_state, use_qk_l2norm_in_kernel, cu_seqlens)
    return o, last if output_final_state else None


def _delta_rule(
    name: str,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor | None,
    gk: torch.Tensor | None,
    beta: torch.Tensor | None,
    scale: float | None,
    first: torch.Tensor | None,
    normalise: bool,
    cu: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    for label, each, rank in (("v", v, 4), ("q", q, 4), ("k", k, 4), ("g", g, 3), ("gk", gk, 4), ("beta", beta, 3)):
        if each is not None and (each.dim() != rank or each.shape[:2] != v.shape[:2]):
            wanted = f"{rank} dimensions, starting with the batch and the tokens of 'v'"
            raise ValueError(f"{name}: '{label}' has shape {list(each.shape)}, but needs {wanted}")
    batch, length, heads, _ = v.shape
    if cu is None:
        cu = torch.arange(batch + 1, dtype=torch.int32, device=v.device) * length
    elif batch != 1:
        raise ValueError(f"{name}: with 'cu_seqlens' the batch must be 1, not {batch}")
    g = v.new_zeros((), dtype=torch.float32).expand(batch, length, heads) if g is None else g.float()
    beta = v.new_ones(()).expand(batch, length, heads) if beta is None else beta
    kernel = kernels.gated_delta_rule
    if gk is not None:
        kernel, g = kernels.kimi_delta_attention, gk + g[..., None]
        q, k = (each.repeat_interleave(heads // each.shape[2], 2) for each in (q, k))
    packed = (each.flatten(0, 1) for each in (q, k, v, g, beta))
    o, last = kernel(*packed, cu.int(), None if first is None else first.float(), scale, bool(normalise))
    return o.unflatten(0, (batch, length)), last

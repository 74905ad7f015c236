"""flash-linear-attention's functions for the gated delta rule. Each call runs in chunks or as a loop, as suits it."""

from typing import Any

import torch
import torch.nn.functional as F

from kdsl import kernels
from kdsl.integrations._attention import refuse

__all__ = ["chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule"]

_Results = tuple[torch.Tensor, torch.Tensor | None]
_HINTS = ("cu_seqlens_cpu", "chunk_indices", "chunk_size", "disable_recompute", "use_graph", "max_num_seqs")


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
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: torch.Tensor | None = None,
    *,
    use_gate_in_kernel: bool = False,
    A_log: torch.Tensor | None = None,
    dt_bias: torch.Tensor | None = None,
    **others: Any,
) -> _Results:
    """Over [batch, token, head, feature]. The last state is [sequence, head, key, value], in f32.

    Keywords that change no result, such as `chunk_size`, are ignored.
    """
    name = "chunk_gated_delta_rule"
    refuse(name, **{key: each is not None and each is not False for key, each in others.items() if key not in _HINTS})
    gate = _log_decays(name, g, A_log, dt_bias) if use_gate_in_kernel else g
    rate = _rates(name, beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    o, last = _delta_rule(
        name, q, k, v, gate, None, rate, scale, initial_state, state_v_first, use_qk_l2norm_in_kernel, cu_seqlens
    )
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
    use_gate_in_kernel: bool = False,
    A_log: torch.Tensor | None = None,
    dt_bias: torch.Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: torch.Tensor | None = None,
) -> _Results:
    """As `chunk_gated_delta_rule`. `gk` is the logarithm of a decay for each key feature."""
    name = "fused_recurrent_gated_delta_rule"
    refuse(name, gv=gv is not None, beta=beta is not None and beta.dim() == 4)
    gate = _log_decays(name, g, A_log, dt_bias) if use_gate_in_kernel else g
    beta = v.new_ones(()).expand(v.shape[:3]) if beta is None else beta
    rate = _rates(name, beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    o, last = _delta_rule(
        name, q, k, v, gate, gk, rate, scale, initial_state, state_v_first, use_qk_l2norm_in_kernel, cu_seqlens
    )
    return o, last if output_final_state else None


def _log_decays(
    name: str, g: torch.Tensor | None, log_rate: torch.Tensor | None, bias: torch.Tensor | None
) -> torch.Tensor:
    if g is None or log_rate is None:
        raise ValueError(f"{name}: 'use_gate_in_kernel' needs 'g' and 'A_log'")
    return -log_rate.float().exp() * F.softplus(g.float() if bias is None else g.float() + bias)


def _rates(name: str, beta: torch.Tensor, is_logit: bool, is_doubled: bool) -> torch.Tensor:
    if is_doubled and not is_logit:
        raise ValueError(f"{name}: 'allow_neg_eigval' needs 'use_beta_sigmoid_in_kernel'")
    rates = beta.float().sigmoid() if is_logit else beta
    return 2 * rates if is_doubled else rates


def _delta_rule(
    name: str,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor | None,
    gk: torch.Tensor | None,
    beta: torch.Tensor,
    scale: float | None,
    first: torch.Tensor | None,
    is_transposed: bool,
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
    kernel = kernels.gated_delta_rule
    if gk is not None:
        kernel, g = kernels.kimi_delta_attention, gk + g[..., None]
        q, k = (each.repeat_interleave(heads // each.shape[2], 2) for each in (q, k))
    packed = (each.flatten(0, 1) for each in (q, k, v, g, beta))
    if first is not None:
        first = first.float().mT if is_transposed else first.float()
    o, last = kernel(*packed, cu.int(), first, scale, bool(normalise))
    return o.unflatten(0, (batch, length)), last.mT.contiguous() if is_transposed else last

"""The kernels of serving.kspec in plain PyTorch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention


def _sequence_of_each(tokens: Tensor, cu: Tensor) -> Tensor:
    return (torch.arange(len(tokens), device=cu.device)[:, None] >= cu[1:]).sum(-1)


def prepare_causal_conv_prefill(x: Tensor, cu: Tensor, **_: Any) -> dict[str, Any]:
    sequence = _sequence_of_each(x, cu)
    return {"sequence": sequence, "place": torch.arange(len(x), device=x.device) - cu[sequence]}


def causal_conv_prefill(
    x: Tensor, w: Tensor, bias: Tensor, cu: Tensor, state: Tensor, sequence: Tensor, place: Tensor
) -> tuple[Tensor, Tensor]:
    kept = w.shape[1] - 1
    total = bias.float() + x.float() * w[:, kept].float()
    for back in range(1, kept + 1):
        own = F.pad(x, (0, 0, back, 0))[: len(x)]
        old = state[sequence, (place - back + kept).clamp(max=kept - 1)]
        total = total + torch.where((place >= back)[:, None], own, old).float() * w[:, kept - back].float()
    start = cu[:-1, None].long()
    last = cu[1:, None].long() - kept + torch.arange(kept, device=x.device)
    moved = state[torch.arange(len(state), device=x.device)[:, None], (last - start + kept).clamp(max=kept - 1)]
    return F.silu(total).to(x.dtype), torch.where((last >= start)[..., None], x[last.clamp(min=0)], moved)


def prepare_fused_moe_up(
    x: Tensor, w: Tensor, sorted_ids: Tensor, expert_ids: Tensor, padded: Tensor, A: int, block: int
) -> dict[str, Any]:
    """The same routing, in the layout that grouped_mm takes."""
    used = (sorted_ids < len(x) * A) & (torch.arange(len(sorted_ids), device=x.device) < padded)
    ids = sorted_ids[used].long()
    ends = expert_ids.repeat_interleave(block)[used].long().bincount(minlength=len(w)).cumsum(0).int()
    return {"token": ids // A, "ends": ends, "inverse": ids.argsort()}


def fused_moe_up(x: Tensor, w: Tensor, token: Tensor, ends: Tensor, inverse: Tensor, **_: Any) -> Tensor:
    gate, up = F.grouped_mm(x[token], w.mT, offs=ends)[inverse].float().chunk(2, -1)
    return (F.silu(gate) * up).to(x.dtype)


def prepare_multi_lora(x: Tensor, up: Tensor, cu: Tensor, adapter: Tensor, **_: Any) -> dict[str, Any]:
    return {"stacked_up": up.mT.flatten(0, 1).contiguous(), "token_adapter": adapter[_sequence_of_each(x, cu)]}


def multi_lora(
    x: Tensor, base: Tensor, down: Tensor, scaling: Tensor, stacked_up: Tensor, token_adapter: Tensor, **_: Any
) -> Tensor:
    """Every adapter's shrink as one product, with the other adapters' columns zeroed."""
    keep = (token_adapter[:, None] == torch.arange(len(down), device=x.device)) * scaling
    shrunk = (x @ down.flatten(0, 1).T).view(len(x), len(down), -1) * keep[..., None]
    return torch.addmm(base, shrunk.to(x.dtype).flatten(1), stacked_up)


def mla_prefill(q: Tensor, kv: Tensor, k_rope: Tensor, E: int) -> Tensor:
    k = torch.cat([kv[..., :-E], k_rope[:, :, None].expand(-1, -1, q.shape[2], -1)], -1)
    q, k, v = (each.transpose(1, 2) for each in (q, k, kv[..., -E:]))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


def normed_linear(x: Tensor, g: Tensor, w: Tensor) -> Tensor:
    return F.linear(F.rms_norm(x, g.shape, g, 1e-6), w)


def qk_norm_rope(
    qkv: Tensor, q_weight: Tensor, k_weight: Tensor, position: Tensor, cos: Tensor, sin: Tensor, H: int, eps: float
) -> tuple[Tensor, Tensor]:
    c, s = cos[position, None], sin[position, None]

    def rotated(x: Tensor, weight: Tensor) -> Tensor:
        first, second = F.rms_norm(x.float(), weight.shape, weight.float(), eps).chunk(2, -1)
        return torch.cat([first * c - second * s, second * c + first * s], -1).to(x.dtype)

    return rotated(qkv[:, :H], q_weight), rotated(qkv[:, H:].chunk(2, 1)[0], k_weight)


def swiglu_quantize(x: Tensor, group: int) -> tuple[Tensor, Tensor]:
    gate, up = x.float().chunk(2, -1)
    groups = (F.silu(gate) * up).unflatten(-1, (-1, group))
    scale = groups.abs().amax(-1).clamp(min=1e-10) / 448
    return (groups / scale[..., None]).flatten(1).to(torch.float8_e4m3fn), scale


def prepare_sink_attention(q: Tensor, window: int, **_: Any) -> dict[str, Any]:
    def sees(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return (j <= i) & (j > i - window)

    return {"mask": create_block_mask(sees, None, None, q.shape[1], q.shape[1], device=q.device)}


def sink_attention(q: Tensor, k: Tensor, v: Tensor, sink: Tensor, window: int, mask: BlockMask) -> Tensor:
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    o, extra = flex_attention(q, k, v, block_mask=mask, enable_gqa=True, return_aux=AuxRequest(lse=True))
    assert extra.lse is not None
    return (o * torch.sigmoid(extra.lse - sink[:, None])[..., None]).to(q.dtype).transpose(1, 2)


def moe_combine(routed: Tensor, row: Tensor, weight: Tensor, shared: Tensor) -> Tensor:
    return (shared + (routed[row] * weight[..., None]).sum(1)).to(shared.dtype)


def moe_combine_as_unrolled(routed: Tensor, row: Tensor, weight: Tensor, shared: Tensor) -> Tensor:
    terms = (routed[row[:, a]] * weight[:, a, None] for a in range(row.shape[1]))
    return sum(terms, shared.float()).to(shared.dtype)

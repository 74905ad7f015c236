"""The kernels of this folder's specs in plain PyTorch, written for torch.compile.

Each takes its kernel's arguments, and whatever `prepare_NAME` makes of them: things that a model works out once for
all its layers, such as a block mask. `NAME_as_...` is another way to write the same, which may be faster.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention


def clamped_swiglu(x: Tensor, alpha: float = 1.702, limit: float = 7.0) -> Tensor:
    gate, linear = x[..., ::2].float().clamp(max=limit), x[..., 1::2].float().clamp(-limit, limit)
    return (gate * torch.sigmoid(alpha * gate) * (linear + 1)).to(x.dtype)


def multimodal_rope(
    q: Tensor, k: Tensor, position: Tensor, cos_sin: Tensor, temporal: int = 16, height: int = 24
) -> None:
    def by_section(table: Tensor) -> Tensor:
        sections = table[0, :, :temporal], table[1, :, temporal : temporal + height], table[2, :, temporal + height :]
        return torch.cat(sections, -1)[:, None].float()

    cos, sin = map(by_section, cos_sin[position].chunk(2, -1))
    for x in (q, k):
        first, second = x.chunk(2, -1)
        x.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], -1))


def conv_update(x: Tensor, state: Tensor, slot: Tensor, w: Tensor, bias: Tensor) -> Tensor:
    inputs = torch.cat([state[slot], x[:, None]], 1)
    state[slot] = inputs[:, 1:]
    return F.silu((inputs.float() * w.T).sum(1) + bias).to(x.dtype)


def adaptive_layer_norm(
    x: Tensor, branch: Tensor, gate: Tensor, scale: Tensor, shift: Tensor, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    residual = torch.addcmul(x, gate[:, None], branch)
    normed = F.layer_norm(residual.float(), x.shape[-1:], eps=eps)
    return residual, (normed * (1 + scale[:, None].float()) + shift[:, None]).to(x.dtype)


def nvfp4_quantize(x: Tensor, global_scale: Tensor) -> tuple[Tensor, Tensor]:
    blocks = x.float().unflatten(-1, (-1, 16))
    scales = (blocks.abs().amax(-1) * global_scale / 6).clamp(max=448).to(torch.float8_e4m3fn)
    scaled = blocks * torch.where(scales.float() > 0, global_scale / scales.float(), 0)[..., None]
    size = scaled.abs()
    # The format's steps are 0.5 up to 2, then 1 up to 4, then 2.
    code = torch.where(size < 2, size * 2, torch.where(size < 4, size + 2, size / 2 + 4)).round().clamp(max=7)
    code = (code + 8 * (scaled < 0)).to(torch.uint8).flatten(-2)
    return code[:, ::2] | code[:, 1::2] << 4, scales


def sample_min_p(logits: Tensor, temperature: Tensor, min_p: Tensor, noise: Tensor) -> Tensor:
    p = (logits.float() / temperature[:, None]).softmax(-1)
    return (p.masked_fill(p < min_p[:, None] * p.amax(-1, keepdim=True), 0) / noise).argmax(-1)


def awq_linear(x: Tensor, qweight: Tensor, qzeros: Tensor, scales: Tensor, group: int = 128) -> Tensor:
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=x.device).view(2, 4).T.flatten()
    codes, zeros = ((words[..., None] >> shifts & 15).flatten(1) for words in (qweight, qzeros))
    w: Tensor = (codes.unflatten(0, (-1, group)) - zeros[:, None]) * scales[:, None]
    return x @ w.flatten(0, 1)


def mxfp4_experts(x: Tensor, starts: Tensor, blocks: Tensor, scales: Tensor, bias: Tensor) -> Tensor:
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=x.device)
    codes = torch.stack([blocks & 15, blocks >> 4], -1).view(*scales.shape, 32)
    values = torch.cat([magnitudes, -magnitudes])[codes.int()]
    w = (values * torch.exp2(scales.float() - 127)[..., None]).flatten(-2).to(x.dtype)
    rows = torch.arange(len(x), dtype=torch.int32, device=x.device)
    y = F.grouped_mm(x, w.mT, offs=starts[1:]) + bias[(rows[:, None] >= starts[1:-1]).sum(1)]
    return torch.where(rows[:, None] < starts[-1], y, 0)


def lightning_indexer(q: Tensor, k: Tensor, k_scale: Tensor, weight: Tensor) -> Tensor:
    return ((q.bfloat16() @ k.bfloat16().T).relu() * weight[..., None]).sum(1) * k_scale


def prepare_image_text_attention(image: Tensor, window: int, **_: Any) -> dict[str, Any]:
    def sees(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return (j <= i) & (j > i - window) | (image[b, i] >= 0) & (image[b, i] == image[b, j])

    batch, length = image.shape
    return {"mask": create_block_mask(sees, batch, None, length, length, device=image.device)}


def image_text_attention(q: Tensor, k: Tensor, v: Tensor, image: Tensor, window: int, mask: BlockMask) -> Tensor:
    return flex_attention(q, k, v, block_mask=mask, enable_gqa=True)


def tree_attention(q: Tensor, k: Tensor, v: Tensor, pages: Tensor, length: Tensor, ancestor: Tensor) -> Tensor:
    drafts, groups = q.shape[1], k.shape[2]
    keys, values = (cache[pages].flatten(1, 2).transpose(1, 2) for cache in (k, v))
    draft = torch.arange(keys.shape[2], device=q.device) - (length[:, None] - drafts)
    sees = ((draft < 0) | (draft < drafts) & ancestor[:, draft.clamp(0, drafts - 1)]).transpose(0, 1)
    # A group's heads go in as further queries, since SDPA's kernels for a mask do not take grouped heads.
    queries = q.transpose(1, 2).unflatten(1, (groups, -1))
    mask = sees.repeat(1, queries.shape[2], 1)[:, None]
    o = F.scaled_dot_product_attention(queries.flatten(2, 3), keys, values, mask)
    return torch.unflatten(o, 2, (-1, drafts)).flatten(1, 2).transpose(1, 2)


def window_attention(qkv: Tensor, table: Tensor, region: Tensor, S: int = 7) -> Tensor:
    patch = torch.arange(S * S, device=qkv.device)
    down, across = (each[:, None] - each + S - 1 for each in (patch // S, patch % S))
    bias = table[down * (2 * S - 1) + across].permute(2, 0, 1)
    bias = torch.where((region[:, :, None] == region[:, None])[:, None], bias, -torch.inf)
    q, k, v = qkv.permute(3, 0, 1, 4, 2, 5).flatten(2, 3)
    o = F.scaled_dot_product_attention(q, k, v, bias.flatten(0, 1)[None])
    return torch.unflatten(o, 1, (len(region), -1)).transpose(2, 3)

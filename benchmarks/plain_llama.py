"""The decoder of examples/llama.py in plain PyTorch, on the same weights.

It has every advantage: fused projections, a dense cache, and lengths that are fixed, so attention needs no mask.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from examples.llama import Config, Layer, Model


def _attention(q: Tensor, keys: Tensor, values: Tensor, packed: bool) -> Tensor:
    """Of a prompt, or of one token. Some backends decode faster `packed`, with a GQA group's heads as queries."""
    if packed:
        queries = q.reshape(len(q), keys.shape[1], -1, q.shape[3])
        return F.scaled_dot_product_attention(queries, keys, values).reshape(q.shape)
    return F.scaled_dot_product_attention(q, keys, values, is_causal=q.shape[2] > 1, enable_gqa=True)


def layer_forward(
    config: Config,
    layer: Layer,
    x: Tensor,
    residual: Tensor,
    rotations: Tensor,
    keys: Tensor,
    values: Tensor,
    backend: SDPBackend = SDPBackend.MATH,
    packed: bool = False,
) -> tuple[Tensor, Tensor]:
    """The tokens fill the end of the cache. The last sum is left to the next layer, which can fuse it with its norm."""
    batch, count = x.shape[:2]
    residual = residual + x
    qkv = F.linear(_norm(residual, layer.attention_norm, config.eps), layer.qkv).view(
        batch, count, -1, config.head_size
    )
    q, k, v = qkv.split([config.heads, config.kv_heads, config.kv_heads], 2)
    # By index, since a compiled assignment to a slice may rewrite the whole cache.
    slots = torch.arange(keys.shape[2] - count, keys.shape[2], device=x.device)
    keys[:, :, slots], values[:, :, slots] = _rotated(k, rotations).transpose(1, 2), v.transpose(1, 2)
    with sdpa_kernel(backend):  # inside the compiled graph, so that every cache tells the backends apart
        mixed = _attention(_rotated(q, rotations).transpose(1, 2), keys, values, packed)
    residual = residual + F.linear(mixed.transpose(1, 2).flatten(2), layer.out)
    return feed_forward(config, layer, _norm(residual, layer.mlp_norm, config.eps)), residual


def feed_forward(config: Config, layer: Layer, x: Tensor) -> Tensor:
    if not config.experts:
        gate, up = F.linear(x, layer.gate_up).chunk(2, -1)
        return F.linear(F.silu(gate) * up, layer.down)
    rows = x.flatten(0, -2)
    best, ids = F.linear(rows, layer.router).float().topk(config.choices)
    experts, pairs = ids.flatten().sort()
    ends = torch.searchsorted(experts, torch.arange(config.experts, device=x.device), right=True, out_int32=True)
    gate, up = F.grouped_mm(rows[pairs // config.choices], layer.gate_up.mT, offs=ends).chunk(2, -1)
    results = F.grouped_mm(F.silu(gate) * up, layer.down.mT, offs=ends)
    unsorted = torch.empty_like(results).index_copy(0, pairs, results).unflatten(0, ids.shape)
    mixed: Tensor = (unsorted * best.softmax(-1)[..., None]).sum(1)
    return mixed.to(x.dtype).view(x.shape)


def head_forward(config: Config, x: Tensor, residual: Tensor, norm: Tensor, head: Tensor) -> Tensor:
    return F.linear(_norm(residual[:, -1] + x[:, -1], norm, config.eps), head)


def forward(
    model: Model,
    tokens: Tensor,
    cache: list[tuple[Tensor, Tensor]],
    dtype: torch.dtype = torch.bfloat16,
    parts: tuple[Callable[..., tuple[Tensor, Tensor]], Callable[..., Tensor]] = (layer_forward, head_forward),
) -> Tensor:
    """Tokens are [sequence, token], and keys and values [sequence, head, position, feature]."""
    length = cache[0][0].shape[2]
    rotations = model.rotations[length - tokens.shape[1] : length]
    x = model.embedding[tokens].to(dtype)
    residual = torch.zeros_like(x)
    for layer, (keys, values) in zip(model.layers, cache, strict=True):
        weights = Layer(*(each.to(dtype) for each in layer))
        x, residual = parts[0](model.config, weights, x, residual, rotations, keys.to(dtype), values.to(dtype))
    return parts[1](model.config, x, residual, model.norm.to(dtype), model.head.to(dtype))


def _norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x.float(), weight.shape, eps=eps).to(x.dtype) * weight


def _rotated(x: Tensor, rotations: Tensor) -> Tensor:
    (cos, sin), (first, second) = rotations[:, None].chunk(2, -1), x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)

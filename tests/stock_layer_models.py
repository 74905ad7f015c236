"""Plain PyTorch versions of the stock kernels for dropout, experts and Transformers' layers."""

import itertools
import math

import torch
import torch.nn.functional as F

from kdsl.reference.random import uniform
from tests.stock_models import ACTIVATIONS, model


def kept(seed, p, *shape, first=()):
    """tests/semantics/test_uniform.py holds the generator to its definition."""
    indices = torch.meshgrid(*(torch.arange(size, device=seed.device) for size in shape), indexing="ij")
    return uniform(seed.reshape(()), *map(seed.new_tensor, first), *indices) >= torch.tensor(p, dtype=torch.float32)


@model
def dropout(x, seed, p=0.5):
    mask = kept(seed, p, math.prod(x.shape[:-1]), x.shape[-1]).view(x.shape)
    return {"y": torch.where(mask, x.float() / (1 - p), 0).to(x.dtype)}


def attend_with_dropout(q, k, v, b, seed, p, scale=None, causal=True, window=None, ahead=None, cap=None, slope=None):
    """Sequence number `b`, as [token, head, feature]. Gives the output and the logsumexp in f32."""
    k, v = (each.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q.float(), k) * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = scores if cap is None else cap * torch.tanh(scores / cap)
    age = (torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))).to(q.device)
    scores = scores if slope is None else scores - slope[b, :, None, None] * age.abs()
    hidden = (age < 0) & causal
    hidden = hidden if window is None else hidden | (age >= window)
    hidden = hidden if ahead is None else hidden | (-age > ahead)
    scores = scores.masked_fill(hidden, -math.inf)
    weights = scores.masked_fill(hidden.all(-1, keepdim=True), 0).softmax(-1).masked_fill(hidden, 0)
    weights = weights if seed is None else weights * kept(seed, p, *weights.shape, first=[b])
    return torch.einsum("hij,jhe->ihe", weights, v) / (1 - p), scores.logsumexp(-1)


@model
def dropout_attention(q, k, v, seed=None, p=0.0, with_lse=False, **options):
    sequences = [attend_with_dropout(q[b], k[b], v[b], b, seed, p, **options) for b in range(len(q))]
    o, lse = map(torch.stack, zip(*sequences, strict=True))
    return {"o": o.to(q.dtype), "lse": lse} if with_lse else {"o": o.to(q.dtype)}


@model
def varlen_dropout_attention(q, k, v, cu_q, cu_k, seed, p=0.1, with_lse=False, **options):
    o, lse = q.new_zeros(*q.shape[:2], v.shape[-1]), q.new_zeros(q.shape[1], len(q), dtype=torch.float32)
    for b in range(len(cu_q) - 1):
        queries, keys = slice(*cu_q[b : b + 2].tolist()), slice(*cu_k[b : b + 2].tolist())
        o[queries], lse[:, queries] = attend_with_dropout(q[queries], k[keys], v[keys], b, seed, p, **options)
    return {"o": o, "lse": lse} if with_lse else {"o": o}


@model
def grouped_linear(x, w, starts, bias=None):
    y = x.new_zeros(len(x), w.shape[1])
    for e, (start, stop) in enumerate(itertools.pairwise(starts.tolist())):
        y[start:stop] = F.linear(x[start:stop].float(), w[e].float(), None if bias is None else bias[e].float())
    return {"y": y}


@model
def gated_experts(x, w, starts, pair, choices=2, act="silu"):
    gate, up = grouped_linear(x[(pair // choices).clamp(0, len(x) - 1)].float(), w, starts)["y"].chunk(2, -1)
    return {"y": (ACTIVATIONS[act](gate) * up).to(x.dtype)}


@model
def combine_experts(x, place, gate):
    return {"y": (x[place.long()].float() * gate[..., None].float()).sum(1).to(x.dtype)}


@model
def gathered_gated(x, w, ids, act="silu"):
    gate, up = torch.einsum("mk,mrnk->mrn", x.float(), w[ids.long().clamp(0, len(w) - 1)].float()).chunk(2, -1)
    return {"y": torch.where(((ids >= 0) & (ids < len(w)))[..., None], ACTIVATIONS[act](gate) * up, 0).to(x.dtype)}


@model
def gathered_combine(x, w, ids, gate, bias=None):
    experts = ids.long().clamp(0, len(w) - 1)
    results = torch.einsum("mrk,mrnk->mrn", x.float(), w[experts].float()) + (
        0 if bias is None else bias[experts].float()
    )
    return {"y": torch.where((ids == experts)[..., None], gate[..., None].float() * results, 0).sum(1).to(x.dtype)}


@model
def glu(gate, up, act="silu"):
    return {"y": ACTIVATIONS[act](gate.float()).to(gate.dtype) * up}


@model
def rotary(x, cos, sin):
    first, second = x.float().chunk(2, -1)
    return {"y": (x.float() * cos[:, :, None] + torch.cat([-second, first], -1) * sin[:, :, None]).to(x.dtype)}


@model
def sink_attention(q, k, v, sink, bias, scale=None):
    k, v = (each.float().repeat_interleave(q.shape[1] // k.shape[1], dim=1) for each in (k, v))
    scores = q.float() @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale) + bias[:, None]
    scores = torch.cat([scores, sink.float().view(-1, 1, 1).expand(*scores.shape[:3], 1)], -1)
    return {"o": (scores.softmax(-1)[..., :-1] @ v).to(q.dtype)}

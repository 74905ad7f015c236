"""The kernels of diffusion.kspec in plain PyTorch."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def nhwc_group_norm(x: Tensor, w: Tensor) -> Tensor:
    variance, mean = torch.var_mean(x.float(), (1, 3), correction=0, keepdim=True)
    return F.silu((x - mean) * (variance + 1e-5).rsqrt() * w).to(x.dtype)


def channel_norm(x: Tensor, gamma: Tensor) -> Tensor:
    return F.silu(F.normalize(x.float(), dim=1) * math.sqrt(len(gamma)) * gamma[:, None, None, None]).to(x.dtype)


def linear_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Eight more features of each value are 1, so that the same products give the denominator from aligned rows."""
    q, k, v = (each.transpose(1, 2) for each in (q.relu(), k.relu(), F.pad(v, (0, 8), value=1)))
    o = (q @ (k.mT @ v)).float()
    return (o[..., :-8] / (o[..., -1:] + 1e-15)).to(q.dtype).transpose(1, 2).contiguous()

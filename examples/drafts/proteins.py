"""The kernels of proteins.kspec in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import flex_attention


def triangle(a: Tensor, b: Tensor) -> Tensor:
    return (a.permute(2, 0, 1).contiguous() @ b.permute(2, 0, 1).contiguous().mT).permute(1, 2, 0).contiguous()


def outer_product_mean(a: Tensor, b: Tensor, w: Tensor, bias: Tensor) -> Tensor:
    outer = torch.einsum("sic,sje->ijce", a, b) / len(a)
    return F.linear(outer.flatten(2), w.flatten(1), bias)


def triangle_attention(q: Tensor, k: Tensor, v: Tensor, gate: Tensor, bias: Tensor, mask: Tensor) -> Tensor:
    by_head = bias.permute(2, 0, 1).contiguous()

    def biased(score: Tensor, i: Tensor, h: Tensor, j: Tensor, n: Tensor) -> Tensor:
        return torch.where(mask[i, n], score + by_head[h, j, n], -torch.inf)

    o = flex_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), biased)
    return gate.sigmoid() * o.transpose(1, 2)


def triangle_attention_as_sdpa(q: Tensor, k: Tensor, v: Tensor, gate: Tensor, bias: Tensor, mask: Tensor) -> Tensor:
    biases = torch.where(mask[:, None, None], bias.permute(2, 0, 1), -torch.inf).contiguous()
    o = F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), biases)
    return gate.sigmoid() * o.transpose(1, 2)

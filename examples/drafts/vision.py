"""The kernels of vision.kspec in plain PyTorch."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor


def vit_rope_attention(qkv: Tensor, cos: Tensor, sin: Tensor, cu: Tensor) -> Tensor:
    """Relies on images of one size, as the kernel does not."""
    first, second = qkv[:, :2].float().chunk(2, -1)
    c, s = cos[:, None, None], sin[:, None, None]
    q, k = torch.cat([first * c - second * s, second * c + first * s], -1).to(qkv.dtype).unbind(1)
    q, k, v = (torch.unflatten(each, 0, (len(cu) - 1, -1)).transpose(1, 2) for each in (q, k, qkv[:, 2]))
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(0, 1)


def patch_embed(image: Tensor, w: Tensor, position: Tensor) -> Tensor:
    return F.conv2d(image, w, stride=w.shape[-1]).flatten(2).mT + position


def patch_embed_as_linear(image: Tensor, w: Tensor, position: Tensor) -> Tensor:
    side = w.shape[-1]
    patches = image.unfold(2, side, side).unfold(3, side, side).permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2)
    padding = (0, -patches.shape[-1] % 8)  # cuBLAS's fastest kernels need rows of whole 16 bytes
    return F.linear(F.pad(patches, padding), F.pad(w.flatten(1), padding)) + position


def conv_norm_relu(x: Tensor, w: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    y = F.conv2d(x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2), padding=1).permute(0, 2, 3, 1)
    return (y * scale + shift).relu().to(x.dtype)


def depthwise_conv(x: Tensor, w: Tensor, bias: Tensor) -> Tensor:
    return F.conv2d(x, w[:, None], bias, padding=w.shape[-1] // 2, groups=len(w))


def depthwise_conv_as_channels_last(x: Tensor, w: Tensor, bias: Tensor) -> Tensor:
    return depthwise_conv(x.contiguous(memory_format=torch.channels_last), w, bias).contiguous()


def deformable_attention(
    value: Tensor, size: Tensor, start: Tensor, centre: Tensor, offset: Tensor, weight: Tensor
) -> Tensor:
    """By gathers, which compile to faster code than the model's own grid_sample of each level."""
    x, y = (centre[:, None, None, None] * size[:, None] + offset - 0.5).unbind(-1)
    width, height = size[:, None].unbind(-1)
    batch = torch.arange(len(value), device=value.device).view(-1, 1, 1, 1, 1)
    head = torch.arange(value.shape[2], device=value.device).view(-1, 1, 1)
    terms = []
    for i, j in itertools.product(range(2), repeat=2):
        row, column = y.floor().int() + i, x.floor().int() + j
        inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
        share = weight * (1 - (x - column).abs()) * (1 - (y - row).abs()) * inside
        terms.append(share[..., None] * value[batch, (start[:, None] + row * width + column) * inside, head])
    return sum(terms[1:], terms[0]).sum((3, 4)).to(value.dtype)

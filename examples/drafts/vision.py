"""The kernels of vision.kspec in plain PyTorch."""

from typing import Any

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


def prepare_deformable_attention(size: Tensor, start: Tensor, **_: Any) -> dict[str, Any]:
    return {"levels": [(first, *sides) for first, sides in zip(start.tolist(), size.tolist(), strict=True)]}


def deformable_attention(
    value: Tensor,
    size: Tensor,
    start: Tensor,
    centre: Tensor,
    offset: Tensor,
    weight: Tensor,
    levels: list[tuple[int, int, int]],
) -> Tensor:
    grids = (2 * (centre[:, None, None, None] + offset / size[:, None]) - 1).transpose(1, 2).flatten(0, 1)
    weights, totals = weight.transpose(1, 2).flatten(0, 1), []
    for level, (first, width, height) in enumerate(levels):
        features = value[:, first : first + width * height].permute(0, 2, 3, 1).flatten(0, 1)
        samples = F.grid_sample(torch.unflatten(features, 2, (height, width)), grids[:, :, level], align_corners=False)
        totals.append((samples * weights[:, None, :, level]).sum(-1))
    return torch.unflatten(sum(totals[1:], totals[0]), 0, (len(value), -1)).permute(0, 3, 1, 2).contiguous()

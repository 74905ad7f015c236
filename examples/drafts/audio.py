"""The kernels of audio.kspec in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor


def strided_conv_gelu(x: Tensor, w: Tensor, bias: Tensor, position: Tensor) -> Tensor:
    return (F.gelu(F.conv1d(x, w, bias, stride=2, padding=1)).mT + position).contiguous()


def strided_conv_gelu_as_linear(x: Tensor, w: Tensor, bias: Tensor, position: Tensor) -> Tensor:
    windows = F.pad(x, (1, 0)).unfold(2, 3, 2).transpose(1, 2).flatten(2)
    return F.gelu(F.linear(windows, w.flatten(1), bias)) + position


def nearest_code(x: Tensor, codebook: Tensor) -> Tensor:
    return torch.argmin(codebook.square().sum(-1) - 2 * (x @ codebook.T), -1)

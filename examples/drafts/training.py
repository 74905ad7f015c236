"""The kernels of training.kspec in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor


def token_log_probs(x: Tensor, w: Tensor, token: Tensor, temperature: float) -> Tensor:
    return -F.cross_entropy(F.linear(x, w).float() / temperature, token, reduction="none")


def distillation_loss(student: Tensor, teacher: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    log_q, log_p = ((each.float() / temperature).log_softmax(-1) for each in (student, teacher))
    gradient = (log_q.exp() - log_p.exp()) / temperature
    return (log_p.exp() * (log_p - log_q)).sum(-1), gradient.to(student.dtype)


def expert_weight_gradient(dy: Tensor, x: Tensor, starts: Tensor) -> Tensor:
    return F.grouped_mm(dy.T, x, offs=starts[1:])


def adamw(
    p: Tensor,
    m: Tensor,
    v: Tensor,
    g: Tensor,
    step: Tensor,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    decay: float,
) -> Tensor:
    m.lerp_(g.float(), 1 - beta1)
    v.lerp_(g.float().square(), 1 - beta2)
    update = m / (1 - torch.pow(beta1, step)) / ((v / (1 - torch.pow(beta2, step))).sqrt() + eps)
    return p.mul_(1 - lr * decay).sub_(lr * update).to(g.dtype)

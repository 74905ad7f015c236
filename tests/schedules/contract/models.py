"""PyTorch models of `linear`'s backward kernels and the batched product, in the form of tests/stock_models.py."""

import functools

import torch
import torch.nn.functional as F

ACTIVATIONS = {
    "identity": lambda z: z,
    "relu": F.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}


def _upstream_of_product(dy, x, w, bias, act):
    z = F.linear(x.float(), w.float(), None if bias is None else bias.float()).requires_grad_()
    (dz,) = torch.autograd.grad(ACTIVATIONS[act](z), z, dy.float())
    return dz.to(dy.dtype).float()


def linear_input_gradient(dy, x, w, bias=None, act="identity"):
    return {"dx": (_upstream_of_product(dy, x, w, bias, act) @ w.float()).to(x.dtype)}


def linear_weight_gradient(dy, x, w, bias=None, act="identity"):
    dz = _upstream_of_product(dy, x, w, bias, act).reshape(-1, len(w))
    dw = (dz.T @ x.float().reshape(len(dz), -1)).to(w.dtype)
    return {"dw": dw} if bias is None else {"dw": dw, "dbias": dz.sum(0).to(w.dtype)}


def batched_product(a, b):
    return {"y": (a.float() @ b.float()).to(a.dtype)}


MODELS = {each.__name__: each for each in (linear_input_gradient, linear_weight_gradient, batched_product)}

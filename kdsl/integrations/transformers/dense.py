"""Norms and MLPs."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from kdsl import kernels
from kdsl.integrations._lengths import for_every_length
from kdsl.integrations._substitution import operands, substitute
from kdsl.integrations.transformers.families import Family
from kdsl.integrations.transformers.layer import (
    Layer,
    Overlay,
    activation_of,
    has_stock_forward,
    is_plain_linear,
    lengths_of,
)

_ROWS = ("M",)  # the size that counts tokens


class Norm(Layer):
    def forward(self: Any, *args: Any, **named: Any) -> Any:
        is_usual = len(args) == 1 and not named and has_stock_forward(self.stock)
        if not is_usual or (tensors := operands(args[0], self.weight)) is None:
            return self.stock.forward(self, *args, **named)
        adds_one = self.family.adds_one
        eps = self.eps if adds_one else self.variance_epsilon
        if isinstance(eps, torch.Tensor) or tensors[1].shape != tensors[0].shape[-1:]:
            return self.stock.forward(self, *args)
        kind = (tensors[0].device, tensors[0].dtype, tensors[1].shape, adds_one)
        return substitute(
            for_every_length(lambda x, w: kernels.rms_norm(x, w, eps, adds_one), _ROWS, lengths_of(self), kind),
            lambda x, weight: self.stock.forward(Overlay(self, weight=weight), x),
            self.training,
            *tensors,
        )


class MLP(Layer):
    """In training only the gating is a kernel, so the projections may have adapters or hooks."""

    @classmethod
    def serves(cls, family: Family) -> bool:
        return family.has_dense_mlp

    def forward(self: Any, *args: Any, **named: Any) -> Any:
        is_usual = len(args) == 1 and not named and has_stock_forward(self.stock)
        if not is_usual or (activation := activation_of(self.act_fn)) is None:
            return self.stock.forward(self, *args, **named)
        linears = self.gate_proj, self.up_proj, self.down_proj
        if self.training or (torch.is_grad_enabled() and torch.compiler.is_compiling()):
            return self.down_proj(_gate(self.act_fn, activation, self.gate_proj(args[0]), self.up_proj(args[0])))
        if not all(map(is_plain_linear, linears)):
            return self.stock.forward(self, *args)
        tensors = operands(
            args[0], *(each for linear in linears for each in (linear.weight, linear.bias)), autocast=True
        )
        if tensors is None or _is_broadcast(tensors[1:]):
            return self.stock.forward(self, *args)
        x, gate, bias, *_ = tensors
        kind = (x.device, x.dtype, gate.shape, bias is None, activation)
        fused = for_every_length(functools.partial(_mlp, activation), _ROWS, lengths_of(self), kind)
        return substitute(fused, functools.partial(_own_mlp, self.act_fn.forward), False, *tensors)


def _gate(module: Any, activation: str, gate: Any, up: Any) -> Any:
    def own(gate: torch.Tensor, up: torch.Tensor) -> Any:
        return module.forward(gate) * up

    if operands(gate, up) is None or gate.shape != up.shape:
        return own(gate, up)
    return substitute(functools.partial(kernels.glu, act=activation), own, True, gate, up)


def _is_broadcast(parameters: list[Any]) -> bool:
    """As when one gate or one bias serves every neuron."""
    weights, biases = parameters[::2], parameters[1::2]
    return weights[0].shape != weights[1].shape or any(
        bias is not None and bias.shape != weight.shape[:1] for weight, bias in zip(weights, biases, strict=True)
    )


def _mlp(activation: str, x: torch.Tensor, *parameters: Any) -> Any:
    gate, gate_bias, up, up_bias, down, down_bias = parameters
    width = gate.shape[0]
    both = x.new_empty(*x.shape[:-1], 2 * width)
    kernels.linear(x, gate, gate_bias, y=both[..., :width])
    kernels.linear(x, up, up_bias, y=both[..., width:])
    return kernels.linear(kernels.act_and_mul(both, activation), down, down_bias)


def _own_mlp(activation: Callable[..., torch.Tensor], x: torch.Tensor, *parameters: Any) -> torch.Tensor:
    gate, gate_bias, up, up_bias, down, down_bias = parameters
    return F.linear(activation(F.linear(x, gate, gate_bias)) * F.linear(x, up, up_bias), down, down_bias)

"""Puts kdsl's norm, MLP and attention into a Hugging Face Transformers model.

Each such layer gets a subclass of its class, whose forward runs kernels only while the layer is plain. The config is
never changed, so masks, caches and generation are prepared as for the unpatched model.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import torch
import torch.nn.functional as F
from torch import nn

from kdsl import kernels
from kdsl.integrations._attention import attend_by_token
from kdsl.integrations._substitution import operands, substitute
from kdsl.runtime.internals.modules import has_hooks, is_plain_tensor

try:
    from transformers import AttentionInterface
    from transformers.activations import ACT2FN
except ImportError as failure:
    raise ImportError(f"{__name__} needs Transformers 5: pip install 'transformers>=5'") from failure

__all__ = ["patch"]

_Model = TypeVar("_Model", bound=nn.Module)

# The prefix of each family's class names, by its configuration's `model_type`.
_FAMILIES = {
    "llama": "Llama",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "gemma": "Gemma",
    "gemma2": "Gemma2",
    "gemma3_text": "Gemma3",
}
_ACTIVATIONS = {
    type(ACT2FN["silu"]): "silu",
    type(ACT2FN["swish"]): "silu",
    type(ACT2FN["gelu"]): "gelu",
    type(ACT2FN["gelu_new"]): "gelu_tanh",
    type(ACT2FN["gelu_pytorch_tanh"]): "gelu_tanh",
}
_INTERFACE = "kdsl_patch"
_OWN_PACKAGES = ("torch", "transformers", "kernels")  # Transformers wraps its attention layers with the last


def patch(model: _Model) -> _Model:
    """Changes the model in place and returns it. Its config, parameters and state dict stay as they are."""
    kind = getattr(getattr(model, "config", None), "model_type", type(model).__name__)
    if kind not in _FAMILIES:
        raise NotImplementedError(f"kdsl cannot patch a '{kind}' model, only {', '.join(_FAMILIES)}")
    for module in model.modules():
        if type(module) in _PATCHED:
            module.__class__ = _PATCHED[type(module)]
    return model


class _Overlay:
    """Stands for an object, but for some attributes."""

    def __init__(self, underlying: Any, **attributes: Any) -> None:
        self.underlying = underlying
        for name, value in attributes.items():
            setattr(self, name, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.underlying, name)


class _Layer:
    stock: ClassVar[Any]  # Transformers' class
    modeling: ClassVar[Any]  # and the Python module that it is in

    def forward(self, *args: Any, **named: Any) -> Any:
        result = self.forward_on_kernels(*args, **named) if _has_stock_forward(self.stock) else None
        return self.stock.forward(self, *args, **named) if result is None else result

    def forward_on_kernels(self, *args: Any, **named: Any) -> Any:
        """None if they might not give what the layer's own code would."""
        raise NotImplementedError


class _Norm(_Layer):
    def forward_on_kernels(self: Any, *args: Any, **named: Any) -> Any:
        if len(args) != 1 or named or (tensors := operands(self.training, args[0], self.weight)) is None:
            return None
        is_gemma = self.stock.__name__.startswith("Gemma")
        eps = self.eps if is_gemma else self.variance_epsilon
        return substitute(
            lambda x, weight: kernels.rms_norm(x, weight, eps, is_gemma),
            lambda x, weight: self.stock.forward(_Overlay(self, weight=weight), x),
            *tensors,
        )


class _MLP(_Layer):
    def forward_on_kernels(self: Any, *args: Any, **named: Any) -> Any:
        linears, activation = (self.gate_proj, self.up_proj, self.down_proj), self.act_fn
        if len(args) != 1 or named or type(activation) not in _ACTIVATIONS or not _is_plain(activation):
            return None
        if not all(type(each) is nn.Linear and _is_plain(each) for each in linears):
            return None
        parameters = [tensor for each in linears for tensor in (each.weight, each.bias)]
        if (tensors := operands(self.training, args[0], *parameters, autocast=True)) is None:
            return None
        fused = functools.partial(_mlp, _ACTIVATIONS[type(activation)])
        return substitute(fused, functools.partial(_own_mlp, activation.forward), *tensors)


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


class _Attention(_Layer):
    """Transformers' forward still calls the projections and the cache. Only its attention function is replaced."""

    def forward_on_kernels(self: Any, *args: Any, **named: Any) -> Any:
        implementation = self.config._attn_implementation
        if implementation not in ("sdpa", "eager"):
            return None
        # Eager attention also returns its weights, which a hook may read. That is how `output_attentions` works.
        if implementation == "eager" and (has_hooks(self) or "forward" in self.__dict__):
            return None
        own = self.modeling.ALL_ATTENTION_FUNCTIONS.get(implementation, self.modeling.eager_attention_forward)
        if own not in _STOCK_ATTENTION:
            return None
        config = _Overlay(self.config, _attn_implementation=_INTERFACE)
        return self.stock.forward(_Overlay(self, config=config, own_attention=own), *args, **named)


def _attention(layer: _Overlay, q: Any, k: Any, v: Any, attention_mask: Any, **named: Any) -> Any:
    module, mask = layer.underlying, attention_mask
    is_eager = module.config._attn_implementation == "eager"
    own = functools.partial(layer.own_attention, module, **named)
    # SDPA has no cap: it ignores one or refuses it, by Transformers' version.
    extras = ("position_bias",) if is_eager else ("position_bias", "softcap")
    if named.get("dropout") or named.get("output_attentions") or any(named.get(each) is not None for each in extras):
        return own(q, k, v, mask)
    if mask is not None and not _is_usual_mask(mask, q, k, is_eager):
        return own(q, k, v, mask)
    if (tensors := operands(module.training, q, k, v, mask if is_eager else None, autocast=True)) is None:
        return own(q, k, v, mask)
    is_causal = module.is_causal if named.get("is_causal") is None else named["is_causal"]
    fused = functools.partial(_attend, named.get("scaling"), named.get("softcap"), is_causal and not is_eager)
    return substitute(fused, lambda *inputs: own(*inputs)[0], *tensors[:3], tensors[3] if is_eager else mask), None


def _is_usual_mask(mask: Any, q: torch.Tensor, k: torch.Tensor, is_eager: bool) -> bool:
    """Eager attention's is additive. SDPA's is boolean, and the same for every head."""
    if not is_plain_tensor(mask) or mask.dim() != 4 or mask.shape[3] != k.shape[2] or mask.device != q.device:
        return False
    return is_eager or (mask.dtype == torch.bool and mask.shape[1] == 1)


def _attend(scale: float | None, cap: float | None, is_causal: bool, q: Any, k: Any, v: Any, mask: Any) -> Any:
    """The mask holds the padding, the window and any packing. `is_causal` counts only without one, as in SDPA."""
    (batch, heads, queries, _), bias = q.shape, None
    if causal := bool(mask is None and is_causal and queries > 1):
        k, v = k[:, :, :queries], v[:, :, :queries]  # any more keys are the unfilled part of a static cache
    if mask is None and q.dtype != torch.float32:
        return attend_by_token(kernels.attention, q, k, v, scale=scale, causal=causal, cap=cap)
    keys = k.shape[2]
    if mask is not None and mask.dtype == torch.bool:
        seen = mask[:, 0]
    else:
        seen = q.new_ones(queries, keys, dtype=torch.bool).tril() if causal else q.new_ones(keys, dtype=torch.bool)
        bias = None if mask is None else mask.expand(batch, heads, queries, keys)
    seen = seen.expand(batch, queries, keys)
    return attend_by_token(kernels.masked_attention, q, k, v, mask=seen, scale=scale, cap=cap, bias=bias)


def _has_stock_forward(kind: Any) -> bool:
    return kind.forward is _STOCK_FORWARDS.get(kind)


def _is_plain(module: nn.Module) -> bool:
    """Whether calling it would run its class's stock forward, and nothing else."""
    return "forward" not in module.__dict__ and not has_hooks(module) and _has_stock_forward(type(module))


def _subclasses() -> dict[type, Any]:
    """They keep their classes' names, by which Transformers and accelerate find layers. Pickle finds them here."""
    made = {}
    for model_type, family in _FAMILIES.items():
        folder = model_type.removesuffix("_text")
        modeling = importlib.import_module(f"transformers.models.{folder}.modeling_{folder}")
        for suffix, layer in (("RMSNorm", _Norm), ("MLP", _MLP), ("Attention", _Attention)):
            name = family + suffix
            if isinstance(stock := getattr(modeling, name), type):
                members = {"stock": stock, "modeling": modeling, "__module__": __name__}
                made[stock] = globals()[name] = type(name, (layer, stock), members)
    return made


def _is_stock(function: Any) -> bool:
    """Goes by the code's own globals, since `functools.wraps` copies a function's name and module."""
    package = getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]
    return package in _OWN_PACKAGES and (not hasattr(function, "__wrapped__") or _is_stock(function.__wrapped__))


_PATCHED = _subclasses()
# Other libraries replace these for the whole process, before this module is imported or after.
_STOCK_FORWARDS = {kind: kind.forward for kind in (*_PATCHED, *_ACTIVATIONS, nn.Linear) if _is_stock(kind.forward)}
_STOCK_ATTENTION = tuple(
    filter(
        _is_stock,
        [AttentionInterface()["sdpa"], *(each.modeling.eager_attention_forward for each in _PATCHED.values())],
    )
)
AttentionInterface.register(_INTERFACE, _attention)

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
from kdsl.integrations._lengths import for_every_length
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
_ROWS = ("M",)  # the size that counts tokens, in the norm's and the MLP's kernels
_INTERFACE = "kdsl_patch"
_OWN_PACKAGES = ("torch", "transformers", "kernels")  # Transformers wraps its attention layers with the last


def patch(model: _Model, precompile: int = 8192) -> _Model:
    """Changes the model in place and returns it. Its config, parameters and state dict stay as they are.

    Its first call on a GPU compiles for every count of tokens up to `precompile`. With 0, each compiles what it needs.
    """
    lengths = range(1, precompile + 1)
    kind = getattr(getattr(model, "config", None), "model_type", type(model).__name__)
    if kind not in _FAMILIES:
        raise NotImplementedError(f"kdsl cannot patch a '{kind}' model, only {', '.join(_FAMILIES)}")
    for module in model.modules():
        if type(module) in _PATCHED:
            module.__class__ = _PATCHED[type(module)]
        if isinstance(module, _Layer):
            module.kdsl_lengths = lengths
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
    kdsl_lengths = range(0)  # those that its first call compiles for


class _Norm(_Layer):
    def forward(self: Any, *args: Any, **named: Any) -> Any:
        is_usual = len(args) == 1 and not named and _has_stock_forward(self.stock)
        if not is_usual or (tensors := operands(self.training, args[0], self.weight)) is None:
            return self.stock.forward(self, *args, **named)
        is_gemma = self.stock.__name__.startswith("Gemma")
        eps = self.eps if is_gemma else self.variance_epsilon
        if isinstance(eps, torch.Tensor) or tensors[1].shape != tensors[0].shape[-1:]:
            return self.stock.forward(self, *args)
        kind = (tensors[0].device, tensors[0].dtype, tensors[1].shape, is_gemma)
        return substitute(
            for_every_length(lambda x, w: kernels.rms_norm(x, w, eps, is_gemma), _ROWS, self.kdsl_lengths, kind),
            lambda x, weight: self.stock.forward(_Overlay(self, weight=weight), x),
            *tensors,
        )


class _MLP(_Layer):
    def forward(self: Any, *args: Any, **named: Any) -> Any:
        is_usual = len(args) == 1 and not named and _has_stock_forward(self.stock)
        parameters = _plain_parameters(self) if is_usual else None
        tensors = None if parameters is None else operands(self.training, args[0], *parameters, autocast=True)
        if tensors is None or _is_broadcast(tensors[1:]):
            return self.stock.forward(self, *args, **named)
        activation, (x, gate, bias, *_) = _ACTIVATIONS[type(self.act_fn)], tensors
        kind = (x.device, x.dtype, gate.shape, bias is None, activation)
        fused = for_every_length(functools.partial(_mlp, activation), _ROWS, self.kdsl_lengths, kind)
        return substitute(fused, functools.partial(_own_mlp, self.act_fn.forward), *tensors)


def _plain_parameters(mlp: Any) -> list[Any] | None:
    """Each projection's weight and bias, unless calling the MLP's modules might do more than use them."""
    linears, activation = (mlp.gate_proj, mlp.up_proj, mlp.down_proj), mlp.act_fn
    if type(activation) not in _ACTIVATIONS or any(type(each) is not nn.Linear for each in linears):
        return None
    if not all(_is_bare(each) and _has_stock_forward(type(each)) for each in (*linears, activation)):
        return None
    return [tensor for each in linears for tensor in (each.weight, each.bias)]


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


class _DecoderLayer(_Layer):
    """It drops eager attention's weights, but a hook may read them. That is how `output_attentions` works."""

    def forward(self: Any, *args: Any, **named: Any) -> Any:
        if _has_stock_forward(self.stock) and _is_plain_attention(self.self_attn):
            named["needs_weights"] = False
        return self.stock.forward(self, *args, **named)


def _is_plain_attention(module: Any) -> bool:
    """Whether its caller's arguments and its results meet no code in between."""
    return isinstance(module, _Attention) and _has_stock_forward(type(module)) and _is_bare(module)


class _Attention(_Layer):
    """Transformers' forward still calls the projections and the cache. Only its attention function is replaced."""

    def forward(self: Any, *args: Any, needs_weights: bool = True, **named: Any) -> Any:
        implementation, layer = self.config._attn_implementation, self
        if implementation == "sdpa" or (implementation == "eager" and not needs_weights):
            own = self.modeling.ALL_ATTENTION_FUNCTIONS.get(implementation, self.modeling.eager_attention_forward)
            if own in _STOCK_ATTENTION and _has_stock_forward(self.stock):
                layer = _Overlay(self, config=_Overlay(self.config, _attn_implementation=_INTERFACE), own_attention=own)
        return self.stock.forward(layer, *args, **named)


def _attention(layer: _Overlay, q: Any, k: Any, v: Any, attention_mask: Any, **named: Any) -> Any:
    module, mask = layer.underlying, attention_mask
    is_eager = module.config._attn_implementation == "eager"
    own = functools.partial(layer.own_attention, module, **named)
    # SDPA has no cap: it ignores one or refuses it, by Transformers' version.
    extras = ("position_bias",) if is_eager else ("position_bias", "softcap")
    if named.get("dropout") or named.get("output_attentions") or any(named.get(each) is not None for each in extras):
        return own(q, k, v, mask)
    scale, cap = named.get("scaling"), named.get("softcap")
    is_learned = isinstance(scale, torch.Tensor) or isinstance(cap, torch.Tensor)
    if is_learned or (mask is not None and not _is_usual_mask(mask, q, k, is_eager)):
        return own(q, k, v, mask)
    if (tensors := operands(module.training, q, k, v, mask if is_eager else None, autocast=True)) is None:
        return own(q, k, v, mask)
    is_causal = module.is_causal if named.get("is_causal") is None else named["is_causal"]
    fused: Callable[..., Any] = functools.partial(_attend, scale, cap, is_causal and not is_eager)
    kind = (q.device, tensors[0].dtype, q.shape[:2], k.shape[1], q.shape[3], mask is None, cap is None, is_eager)
    if q.shape[2] == 1:
        fused = for_every_length(fused, ("J",), module.kdsl_lengths, kind)
    else:
        fused = for_every_length(fused, ("I", "J"), module.kdsl_lengths[1:], kind)
    return substitute(fused, lambda *inputs: own(*inputs)[0], *tensors[:3], mask), None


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
        bias = None if mask is None else mask.to(q.dtype).expand(batch, heads, queries, keys)
    seen = seen.expand(batch, queries, keys)
    return attend_by_token(kernels.masked_attention, q, k, v, mask=seen, scale=scale, cap=cap, bias=bias)


def _has_stock_forward(kind: Any) -> bool:
    return kind.forward is _STOCK_FORWARDS.get(kind)


def _is_bare(module: Any) -> bool:
    """Whether calling it would run its class's forward, and nothing else."""
    return "forward" not in module.__dict__ and not has_hooks(module)


def _subclass(layer: Any, stock: Any, modeling: Any) -> Any:
    """Transformers, accelerate and quantisers go by a layer's class name and signature, so it keeps them."""

    @functools.wraps(stock.forward, assigned=("__doc__",), updated=())
    def forward(self: Any, *args: Any, **named: Any) -> Any:
        return layer.forward(self, *args, **named)

    members = {"stock": stock, "modeling": modeling, "forward": forward, "__module__": __name__}
    return type(stock.__name__, (layer, stock), members)


def _subclasses() -> dict[Any, Any]:
    layers = {"RMSNorm": _Norm, "MLP": _MLP, "Attention": _Attention, "DecoderLayer": _DecoderLayer}
    made = {}
    for model_type, family in _FAMILIES.items():
        folder = model_type.removesuffix("_text")
        modeling = importlib.import_module(f"transformers.models.{folder}.modeling_{folder}")
        for suffix, layer in layers.items():
            stock = getattr(modeling, family + suffix)
            if isinstance(stock, type) and stock.__module__ == modeling.__name__:
                made[stock] = _subclass(layer, stock, modeling)
    return made


def _is_stock(function: Any) -> bool:
    """Goes by the code's own globals, since `functools.wraps` copies a function's name and module."""
    package = getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]
    return package in _OWN_PACKAGES and (not hasattr(function, "__wrapped__") or _is_stock(function.__wrapped__))


_PATCHED = _subclasses()
globals().update({each.__name__: each for each in _PATCHED.values()})  # where pickle looks for them
# Other libraries replace these for the whole process, before this module is imported or after.
_STOCK_FORWARDS = {kind: kind.forward for kind in (*_PATCHED, *_ACTIVATIONS, nn.Linear) if _is_stock(kind.forward)}
_STOCK_FORWARDS |= {kind: kind.forward for kind in _PATCHED.values()}
_EAGER_ATTENTION = {each.modeling.eager_attention_forward for each in _PATCHED.values()}
_STOCK_ATTENTION = tuple(filter(_is_stock, [AttentionInterface()["sdpa"], *_EAGER_ATTENTION]))
AttentionInterface.register(_INTERFACE, _attention)

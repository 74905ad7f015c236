"""Attention, through Transformers' `AttentionInterface`."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers import AttentionInterface

from kdsl import kernels
from kdsl.integrations._attention import attend_by_token
from kdsl.integrations._lengths import for_every_length
from kdsl.integrations._substitution import are_plain, needs_gradient, operands, substitute
from kdsl.integrations.transformers.families import Family
from kdsl.integrations.transformers.layer import Layer, Overlay, has_stock_forward, is_bare, lengths_of
from kdsl.integrations.transformers.redirection import is_stock
from kdsl.runtime.internals.modules import is_plain_tensor

_INTERFACE = "kdsl_patch"
_STOCK_SDPA = tuple(filter(is_stock, [AttentionInterface()["sdpa"]]))


class DecoderLayer(Layer):
    """It drops eager attention's weights, but a hook may read them. That is how `output_attentions` works."""

    def forward(self: Any, *args: Any, **named: Any) -> Any:
        attention = getattr(self, "self_attn", None)
        if has_stock_forward(self.stock) and isinstance(attention, Attention) and is_bare(attention):
            named["needs_weights"] = False
        return self.stock.forward(self, *args, **named)


class Attention(Layer):
    """Transformers' forward still calls the projections and the cache. In training, RoPE is a kernel too."""

    stock_functions: tuple[Any, ...]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.stock_functions = (*_STOCK_SDPA, *filter(is_stock, [cls.modeling.eager_attention_forward]))

    @classmethod
    def replacements(cls, family: Family) -> Mapping[str, Callable[..., Any]]:
        return {"apply_rotary_pos_emb": _rotate} if family.rotates_halves else {}

    def forward(self: Any, *args: Any, needs_weights: bool = True, **named: Any) -> Any:
        implementation, layer = self.config._attn_implementation, self
        if implementation == "sdpa" or (implementation == "eager" and not needs_weights):
            own = self.modeling.ALL_ATTENTION_FUNCTIONS.get(implementation, self.modeling.eager_attention_forward)
            if own in self.stock_functions and has_stock_forward(self.stock):
                layer = Overlay(self, config=Overlay(self.config, _attn_implementation=_INTERFACE), own_attention=own)
        return (self.redirection if self.training else self.stock).forward(layer, *args, **named)


def _rotate(own: Callable[..., Any], q: Any, k: Any, cos: Any, sin: Any, *args: Any, **named: Any) -> Any:
    """q and k are [batch, head, token, feature], and the others [batch or 1, token, feature]."""
    is_usual = not args and not named and are_plain(q, k, cos, sin) and q.dim() == k.dim() == 4 and cos.dim() == 3
    if not is_usual or not cos.shape[1:] == sin.shape[1:] == q.shape[2:] == k.shape[2:] or q.shape[3] % 2:
        return own(q, k, cos, sin, *args, **named)
    if cos.dtype != sin.dtype or not (q.dtype == k.dtype == cos.dtype or torch.is_autocast_enabled(q.device.type)):
        return own(q, k, cos, sin)  # it gives the wider type, which only autocast's attention narrows again

    def rotated(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> Any:
        return kernels.rotary(x.transpose(1, 2), cos.expand(len(x), -1, -1), sin.expand(len(x), -1, -1)).transpose(1, 2)

    def own_rotated(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> Any:
        return own(x, x, cos, sin)[0].to(x.dtype)

    return tuple(substitute(rotated, own_rotated, True, x, cos, sin, is_linear=True) for x in (q, k))


def _attention(layer: Overlay, q: Any, k: Any, v: Any, attention_mask: Any, **named: Any) -> Any:
    module, mask = layer.underlying, attention_mask
    is_eager, sink = module.config._attn_implementation == "eager", module.sinks if module.family.has_sinks else None
    tensors = operands(q, k, v, mask if is_eager else None, sink, autocast=True)
    if tensors is None or not _is_usual(q, k, mask, sink, is_eager, named):
        return layer.own_attention(module, q, k, v, mask, **named)

    def own(q: Any, k: Any, v: Any, mask: Any, sink: Any) -> Any:
        return layer.own_attention(module if sink is None else Overlay(module, sinks=sink), q, k, v, mask, **named)[0]

    scale, cap = named.get("scaling"), named.get("softcap")
    is_causal = module.is_causal if named.get("is_causal") is None else named["is_causal"]
    attend = functools.partial(_attend, scale, cap, is_causal and not is_eager, module.training)
    kind = (q.device, tensors[0].dtype, q.shape[:2], k.shape[1], q.shape[3], mask is None, cap is None, is_eager)
    sizes, lengths = (("J",), lengths_of(module)) if q.shape[2] == 1 else (("I", "J"), lengths_of(module)[1:])
    fused = for_every_length(attend, sizes, lengths, (*kind, sink is None))
    return substitute(fused, own, module.training, *tensors[:3], mask, tensors[4]), None


def _is_usual(q: torch.Tensor, k: torch.Tensor, mask: Any, sink: Any, is_eager: bool, named: dict[str, Any]) -> bool:
    """Whether a kernel does all that the call asks. Dropout stays Transformers', so that a seed drops what it did."""
    # SDPA has no cap: it ignores one or refuses it, by Transformers' version.
    extras = ("position_bias",) if is_eager and sink is None else ("position_bias", "softcap")
    if named.get("dropout") or named.get("output_attentions") or any(named.get(each) is not None for each in extras):
        return False
    if isinstance(named.get("scaling"), torch.Tensor) or isinstance(named.get("softcap"), torch.Tensor):
        return False
    if mask is None:
        return sink is None
    if not is_plain_tensor(mask) or mask.dim() != 4 or mask.shape[3] != k.shape[2] or mask.device != q.device:
        return False
    if sink is not None:
        return is_eager and sink.shape == q.shape[1:2] and mask.shape[1] == 1 and not needs_gradient([mask])
    return is_eager or (mask.dtype == torch.bool and mask.shape[1] == 1)  # the one is additive


def _attend(scale: float | None, cap: float | None, is_causal: bool, is_training: bool, *tensors: Any) -> Any:
    """The mask holds the padding, the window and any packing. `is_causal` counts only without one, as in SDPA."""
    q, k, v, mask, sink = tensors
    (batch, heads, queries, _), bias = q.shape, None
    if sink is not None:
        bias = mask[:, 0].to(q.dtype).expand(batch, queries, -1)
        return attend_by_token(kernels.sink_attention, q, k, v, sink=sink, bias=bias, scale=scale)
    if causal := bool(mask is None and is_causal and queries > 1):
        k, v = k[:, :, :queries], v[:, :, :queries]  # any more keys are the unfilled part of a static cache
    if mask is None and q.dtype != torch.float32:
        if is_training:  # a transposed copy of the output would be saved beside it
            by_token = (each.transpose(1, 2) for each in (q, k, v))
            return kernels.dropout_attention(*by_token, scale=scale, causal=causal, cap=cap)
        return attend_by_token(kernels.attention, q, k, v, scale=scale, causal=causal, cap=cap)
    keys = k.shape[2]
    if mask is not None and mask.dtype == torch.bool:
        seen = mask[:, 0]
    else:
        seen = q.new_ones(queries, keys, dtype=torch.bool).tril() if causal else q.new_ones(keys, dtype=torch.bool)
        bias = None if mask is None else mask.to(q.dtype).expand(batch, heads, queries, keys)
    seen = seen.expand(batch, queries, keys)
    return attend_by_token(kernels.masked_attention, q, k, v, mask=seen, scale=scale, cap=cap, bias=bias)


AttentionInterface.register(_INTERFACE, _attention)

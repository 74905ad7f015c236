"""Puts kdsl's norm, MLP and attention into a Hugging Face Transformers model, for inference."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from kdsl import kernels
from kdsl.integrations._attention import attend_by_token, refuse

try:
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.masking_utils import sdpa_mask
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
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def patch(model: _Model) -> _Model:
    """Changes the model in place and returns it. Its parameters and state dict stay as they are."""
    host: Any = model
    kind = getattr(getattr(host, "config", None), "model_type", type(model).__name__)
    if kind not in _FAMILIES:
        raise NotImplementedError(f"kdsl cannot patch a '{kind}' model, only {', '.join(_FAMILIES)}")
    # Every module is looked at before any is changed, so a refusal leaves the model whole.
    forwards = {module: _forward_of(name, module, _FAMILIES[kind]) for name, module in model.named_modules()}
    host.set_attn_implementation("kdsl")
    for module, forward in forwards.items():
        if forward is not None:
            module.forward = forward
    return model


def _forward_of(name: str, module: Any, family: str) -> Callable[..., torch.Tensor] | None:
    if type(module).__name__ == f"{family}RMSNorm":
        gemma = family.startswith("Gemma")
        forward = functools.partial(_norm, module, module.eps if gemma else module.variance_epsilon, gemma)
    elif type(module).__name__ == f"{family}MLP":
        activation = getattr(module.config, "hidden_activation", None) or module.config.hidden_act
        if activation not in _ACTIVATIONS:
            raise NotImplementedError(f"kdsl cannot patch {name}: its activation is {activation}")
        for part in ("gate_proj", "up_proj", "down_proj"):
            if (kind := type(getattr(module, part))) is not nn.Linear:
                raise NotImplementedError(
                    f"kdsl cannot patch {name}.{part}: it is a {kind.__qualname__}, not nn.Linear"
                )
        forward = functools.partial(_mlp, module, _ACTIVATIONS[activation])
    else:
        return None
    if getattr(vars(module).get("forward", forward), "func", None) is not forward.func:
        raise NotImplementedError(f"kdsl cannot patch {name}: its forward is replaced already, as by a device_map")
    return forward


def _norm(module: Any, eps: float, gemma: bool, hidden: torch.Tensor) -> Any:
    return kernels.rms_norm(hidden, module.weight, eps, gemma)


def _mlp(module: Any, activation: str, hidden: torch.Tensor) -> Any:
    gate, up, down = module.gate_proj, module.up_proj, module.down_proj
    if torch.is_grad_enabled() or torch.is_autocast_enabled(hidden.device.type):
        both = torch.cat([kernels.linear(hidden, each.weight, each.bias) for each in (gate, up)], -1)
    else:
        both = hidden.new_empty(*hidden.shape[:-1], 2 * gate.out_features)
        kernels.linear(hidden, gate.weight, gate.bias, y=both[..., : gate.out_features])
        kernels.linear(hidden, up.weight, up.bias, y=both[..., gate.out_features :])
    return kernels.linear(kernels.act_and_mul(both, activation), down.weight, down.bias)


def _attention(
    module: Any,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    output_attentions: bool | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """The mask is the one that PyTorch's SDPA would get, so it holds the padding, the window and any packing."""
    refuse("attention", dropout=dropout != 0, output_attentions=bool(output_attentions))
    mask, (batch, _heads, queries, _features) = attention_mask, q.shape
    if mask is None:
        causal = (module.is_causal if is_causal is None else is_causal) and queries > 1
        if causal:  # any more keys are the unfilled part of a static cache
            k, v = k[:, :, :queries], v[:, :, :queries]
        if q.dtype != torch.float32:
            return attend_by_token(kernels.attention, q, k, v, scale=scaling, causal=bool(causal), cap=softcap), None
        mask = q.new_ones(1, 1, queries, k.shape[2], dtype=torch.bool)
        mask = mask.tril() if causal else mask
    if mask.dtype != torch.bool or mask.dim() != 4 or mask.shape[1] != 1:
        fault = f"got {mask.dtype} {list(mask.shape)}"
        raise NotImplementedError(f"attention: kdsl takes a mask of bool [batch, 1, query, key], {fault}")
    mask = mask[:, 0].expand(batch, queries, k.shape[2])
    return attend_by_token(kernels.masked_attention, q, k, v, mask=mask, scale=scaling, cap=softcap), None


AttentionInterface.register("kdsl", _attention)
AttentionMaskInterface.register("kdsl", sdpa_mask)

"""The recurrences of Gated DeltaNet and Mamba-2. Transformers' forward still runs the convolution, gates and cache."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F

from kdsl import kernels
from kdsl.integrations import fla
from kdsl.integrations._substitution import are_plain, needs_gradient, operands
from kdsl.integrations.transformers.families import Family
from kdsl.integrations.transformers.layer import Layer

_Function = Callable[..., Any]


class Recurrent(Layer):
    @classmethod
    def replacements(cls, family: Family) -> Mapping[str, _Function]:
        return {
            "torch_chunk_gated_delta_rule": _gated_delta_rule,
            "torch_recurrent_gated_delta_rule": _gated_delta_rule,
            "mamba2_chunk_scan": _state_space_scan,
            "mamba2_selective_state_update": _state_space_step,
        }

    def forward(self: Any, *args: Any, **named: Any) -> Any:
        return self.redirection.forward(self, *args, **named)


def _is_packed(named: Mapping[str, Any]) -> bool:
    """Whether the convolution keeps packed sequences apart is for Transformers to say."""
    return named.get("cu_seqlens") is not None or named.get("seq_idx") is not None


def _gated_delta_rule(own: _Function, *args: Any, **named: Any) -> Any:
    g, beta, first = (named.get(each) for each in ("g", "beta", "initial_state"))
    if len(args) != 3 or g is None or beta is None or _is_packed(named):
        return own(*args, **named)
    if operands(*args, beta) is None or not are_plain(args[0], g, first):
        return own(*args, **named)
    switches = {each: named.get(each, False) for each in ("output_final_state", "use_qk_l2norm_in_kernel")}
    return fla.chunk_gated_delta_rule(*args, g=g, beta=beta, initial_state=first, **switches)


def _state_space_scan(own: _Function, *args: Any, **named: Any) -> Any:
    skip, bias, first = (named.get(each) for each in ("D", "dt_bias", "initial_states"))
    if len(args) != 5 or not _suits_state_space(*args, skip, bias, first, named=named):
        return own(*args, **named)
    x, dt, rate, keys, queries = args
    dt = _step_sizes(dt, bias, named).clamp(*named.get("dt_limit", (0.0, math.inf)))
    y, last = _state_space(x, dt, rate, keys, queries, skip, first)
    return (y.float(), last) if named.get("return_final_states") else y.float()


def _state_space_step(own: _Function, *args: Any, **named: Any) -> Any:
    """One token. What a head's features share comes as a broadcast view."""
    if len(args) != 7:
        return own(*args, **named)
    (state, x, dt, rate, keys, queries, skip), bias = args, named.get("dt_bias")
    if not _suits_state_space(x, dt, rate, keys, queries, skip, bias, state, named=named) or needs_gradient(args):
        return own(*args, **named)
    shared = (dt.stride(2), *rate.stride()[1:], *(each.stride(1) for each in (skip, bias) if each is not None))
    if any(shared):
        return own(*args, **named)
    skip, bias = (None if each is None else each[:, 0] for each in (skip, bias))
    dt = _step_sizes(dt[:, None, :, 0], bias, named)
    y, last = _state_space(x[:, None], dt, rate[:, 0, 0], keys[:, None], queries[:, None], skip, state)
    state.copy_(last)
    return y[:, 0]


def _suits_state_space(
    x: Any, dt: Any, rate: Any, keys: Any, queries: Any, *others: Any, named: dict[str, Any]
) -> bool:
    is_usual = named.get("z") is None and not _is_packed(named)
    return is_usual and operands(x, keys, queries) is not None and are_plain(x, dt, rate, *others)


def _step_sizes(dt: torch.Tensor, bias: torch.Tensor | None, named: Mapping[str, Any]) -> torch.Tensor:
    dt = dt.float() if bias is None else dt.float() + bias
    return F.softplus(dt) if named.get("dt_softplus") else dt


def _state_space(x: Any, dt: Any, rate: Any, keys: Any, queries: Any, skip: Any, first: Any) -> tuple[Any, Any]:
    """Takes [batch, token, ...]. The rates are negative."""
    batch, length = x.shape[:2]
    starts = torch.arange(batch + 1, dtype=torch.int32, device=x.device) * length
    x, dt, keys, queries = (each.flatten(0, 1) for each in (x, dt, keys, queries))
    skip, first = (None if each is None else each.float() for each in (skip, first))
    y, last = kernels.state_space_dual(x, dt, rate.float().neg().log(), keys, queries, starts, skip, first)
    return y.unflatten(0, (batch, length)), last

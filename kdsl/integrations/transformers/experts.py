"""The experts of an MoE layer. They are in Transformers' `ExpertsInterface` as "kdsl", for any model that uses that."""

from typing import Any

import torch
from transformers.integrations import moe

from kdsl.integrations._substitution import are_plain, operands
from kdsl.integrations.moe import mix_experts
from kdsl.integrations.transformers.layer import Layer, Overlay, activation_of, has_stock_forward
from kdsl.integrations.transformers.redirection import is_stock
from kdsl.runtime.internals.modules import is_plain_tensor

_INTERFACE = "kdsl"
_DEFAULT_GATE = getattr(moe, "_default_apply_gate", NotImplemented)
_IN_PYTORCH = {name: moe.ALL_EXPERTS_FUNCTIONS.get(name) for name in ("eager", "auto", "grouped_mm", "batched_mm")}
_STOCK_FUNCTIONS = {name: each for name, each in _IN_PYTORCH.items() if each is None or is_stock(each)}


class Experts(Layer):
    def forward(self: Any, *args: Any, **named: Any) -> Any:
        implementation, layer = self.config._experts_implementation, self
        is_usual = len(args) == 3 and not named and has_stock_forward(self.stock) and implementation in _STOCK_FUNCTIONS
        if is_usual and moe.ALL_EXPERTS_FUNCTIONS.get(implementation) is _STOCK_FUNCTIONS[implementation]:
            layer = Overlay(self, config=Overlay(self.config, _experts_implementation=_INTERFACE))
        return self.stock.forward(layer, *args, **named)


def _experts(module: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
    routed = hidden_states, top_k_index, top_k_weights
    if (tensors := _operands(module, *routed)) is None:
        if isinstance(module, Overlay):
            return module.stock.forward(module.underlying, *routed)
        return moe.grouped_mm_experts_forward(module, *routed)
    x, gate_up, down, *biases = tensors
    gate_up, down = (gate_up.mT, down.mT) if module.is_transposed else (gate_up, down)
    is_default = getattr(module._apply_gate, "__func__", None) is _DEFAULT_GATE
    act = (activation_of(module.act_fn) if is_default else None) or module._apply_gate
    return mix_experts(x, top_k_index, top_k_weights, gate_up, down, act, *biases).to(hidden_states.dtype)


def _operands(module: Any, x: Any, ids: Any, gate: Any) -> list[Any] | None:
    """x, the two weights and the two biases, unless the layer does more than `mix_experts`."""
    is_unusual = getattr(module, "has_post_expert_norm", False) or getattr(module, "_is_expert_parallel", False)
    if is_unusual or not getattr(module, "has_gate", True) or not are_plain(x, gate) or not is_plain_tensor(ids):
        return None
    if ids.dtype not in (torch.int32, torch.int64) or x.dim() != 2 or ids.shape != gate.shape:
        return None
    biases = (module.gate_up_proj_bias, module.down_proj_bias) if module.has_bias else (None, None)
    return operands(x, module.gate_up_proj, module.down_proj, *biases, autocast=True)


moe.ExpertsInterface.register(_INTERFACE, _experts)

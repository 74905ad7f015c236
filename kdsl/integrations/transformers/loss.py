"""A causal language model's loss, without its logits."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from transformers.loss.loss_utils import ForCausalLMLoss

from kdsl import kernels
from kdsl.integrations import losses
from kdsl.integrations._substitution import are_plain
from kdsl.integrations.transformers.layer import Layer, Overlay, has_stock_forward, is_plain_linear


class CausalLM(Layer):
    """Transformers' forward passes the hidden states to the loss in place of logits, and the result has none."""

    def forward(self: Any, *args: Any, **named: Any) -> Any:
        if not _can_fuse(self) or named.get("labels") is None or named.get("return_dict") is False:
            return self.stock.forward(self, *args, **named)
        weight, cap = self.lm_head.weight, getattr(self.config, "final_logit_softcapping", None)
        model = Overlay(
            self,
            config=Overlay(self.config, final_logit_softcapping=None),
            lm_head=_Identity(self.lm_head),
            loss_function=functools.partial(_loss, weight, cap),
        )
        result = self.stock.forward(model, *args, **named)
        return type(result)(**{name: value for name, value in result.items() if name != "logits"})


class _Identity(Overlay):
    def __call__(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden


def _can_fuse(model: Any) -> bool:
    head = model.lm_head
    if not (model.training and model.config.return_dict and has_stock_forward(model.stock) and is_plain_linear(head)):
        return False
    return head.bias is None and are_plain(head.weight) and model.loss_function is ForCausalLMLoss


def _loss(
    weight: torch.Tensor,
    cap: float | None,
    logits: torch.Tensor,
    labels: torch.Tensor,
    vocab_size: int,
    num_items_in_batch: torch.Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: torch.Tensor | None = None,
    **_: Any,
) -> torch.Tensor:
    """After the weight and the cap, it has the parameters of Transformers' own."""
    if shift_labels is None:
        shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
    hidden, targets = logits.flatten(0, -2).to(weight.dtype), shift_labels.flatten().to(weight.device, torch.int64)
    device = weight.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    if cap is None and dtype in losses.TYPES and not torch.compiler.is_compiling():
        total = losses.linear_loss(
            functools.partial(kernels.cross_entropy, ignore=ignore_index), hidden, weight, targets
        )
    else:
        total = kernels.linear_cross_entropy(hidden, weight, targets, ignore_index, softcap=cap).sum()
    count = (targets != ignore_index).sum() if num_items_in_batch is None else num_items_in_batch
    return total / (count.to(total.device) if isinstance(count, torch.Tensor) else count)

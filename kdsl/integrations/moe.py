"""The experts of an MoE layer, on stock kernels. Nothing is read on the host, so a CUDA graph can hold them."""

from collections.abc import Callable

import torch

from kdsl import kernels
from kdsl.integrations._substitution import needs_gradient

__all__ = ["mix_experts"]

# Of the GEMVs' sums, which they hold in registers. Beside larger experts, the sort takes no time to speak of.
_MOST_WIDTH, _MOST_HIDDEN = 2048, 8192


def mix_experts(
    x: torch.Tensor,
    ids: torch.Tensor,
    gate: torch.Tensor,
    gate_up: torch.Tensor,
    down: torch.Tensor,
    act: str | Callable[[torch.Tensor], torch.Tensor] = "silu",
    gate_up_bias: torch.Tensor | None = None,
    down_bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """Sends each row of x [token, width] to its experts `ids` [token, choice], and adds their results times `gate`.

    The weights are [expert, 2 * hidden, width] and [expert, width, hidden]. `act` names the activation of the first
    half, which gates the second, or is a function from both halves to the hidden values.
    """
    if x.dim() != 2 or ids.dim() != 2 or len(ids) != len(x):
        shapes = f"'x' has shape {list(x.shape)} and 'ids' has {list(ids.shape)}"
        raise ValueError(f"mix_experts: {shapes}, expected [token, width] and [token, choice]")
    choices, experts = ids.shape[1], len(gate_up)
    is_fused = isinstance(act, str) and gate_up_bias is None and not needs_gradient((x, gate_up))
    are_small = x.shape[1] <= _MOST_WIDTH and choices * down.shape[-1] <= _MOST_HIDDEN
    if len(x) == 1 and is_fused and are_small and not needs_gradient((gate, down, down_bias)):  # nothing to sort
        hidden = kernels.gathered_gated(x, gate_up, ids, act)
        alone: torch.Tensor = kernels.gathered_combine(hidden, down, ids, gate, down_bias)
        return alone
    pairs, place, starts = kernels.sort_by_expert(ids.flatten(), experts)
    if is_fused:
        hidden = kernels.gated_experts(x, gate_up, starts, pairs, choices, act)
    else:  # autograd saves both halves, which spares the backward a matmul
        both = kernels.grouped_linear(x[pairs // choices], gate_up, starts, gate_up_bias)
        hidden = kernels.act_and_mul(both, act) if isinstance(act, str) else act(both).to(both.dtype)
    results = kernels.grouped_linear(hidden, down, starts, down_bias)
    mixed: torch.Tensor = kernels.combine_experts(results, place.view(ids.shape), gate)
    return mixed

"""flash-linear-attention's functions, against the plain loop."""

import pytest
import torch

from kdsl.integrations.fla import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from tests.stock_models import MODELS


def inputs(device, batch=2, length=20):
    generator = torch.Generator().manual_seed(0)
    q, k = torch.randn(2, batch, length, 1, 8, generator=generator).to(device)
    v = torch.randn(batch, length, 2, 6, generator=generator).to(device)
    g, beta = torch.rand(2, batch, length, 2, generator=generator).to(device)
    return q, k, v, -g, beta


def packed(*tensors):
    return (each.flatten(0, 1) for each in tensors)


def test_a_batch_and_the_same_packed(device):
    tensors, first, cu = inputs(device), torch.ones(2, 2, 8, 6, device=device), torch.tensor([0, 20, 40], device=device)
    wanted = MODELS["gated_delta_rule"](*packed(*tensors), cu, first)
    options = {"initial_state": first, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    o, last = chunk_gated_delta_rule(*tensors, **options)
    torch.testing.assert_close((o, last), (wanted["o"].view(2, 20, 2, 6), wanted["last"]))
    o, last = chunk_gated_delta_rule(*(each[None] for each in packed(*tensors)), cu_seqlens=cu, **options)
    torch.testing.assert_close((o[0], last), (wanted["o"], wanted["last"]))


def test_the_recurrent_form_has_optional_gates(device):
    q, k, v, g, beta = inputs(device, length=2)
    cu, gk = torch.tensor([0, 2, 4]), -q.abs().expand(-1, -1, 2, -1)
    o, last = fused_recurrent_gated_delta_rule(q, k, v, scale=2.0)
    wanted = MODELS["gated_delta_rule"](*packed(q, k, v, 0 * g, 1 + 0 * beta), cu, scale=2.0, normalise=False)
    assert last is None
    torch.testing.assert_close(o.flatten(0, 1), wanted["o"])
    o, _ = fused_recurrent_gated_delta_rule(q, k, v, g, gk, beta=beta)
    wanted = MODELS["kimi_delta_attention"](*packed(q, k, v, gk + g[..., None], beta), cu, normalise=False)
    torch.testing.assert_close(o.flatten(0, 1), wanted["o"])


@pytest.mark.parametrize("function", [chunk_gated_delta_rule, fused_recurrent_gated_delta_rule])
def test_raw_gates_and_a_state_with_the_values_first(device, function):
    q, k, v, g, beta = inputs(device, length=2)
    first, (log_rate, bias) = torch.arange(192.0, device=device).view(2, 2, 6, 8) / 99, beta[0]
    gates = -log_rate.exp() * (g + bias).exp().log1p(), 2 / (1 + (-beta).exp())
    wanted = MODELS["gated_delta_rule"](*packed(q, k, v, *gates), torch.tensor([0, 2, 4]), first.mT)
    switches = "use_gate_in_kernel use_beta_sigmoid_in_kernel allow_neg_eigval state_v_first use_qk_l2norm_in_kernel"
    options = dict.fromkeys([*switches.split(), "output_final_state"], True)
    o, last = function(q, k, v, g, beta=beta, initial_state=first, A_log=log_rate, dt_bias=bias, **options)
    torch.testing.assert_close((o.flatten(0, 1), last), (wanted["o"], wanted["last"].mT))
    with pytest.raises(ValueError, match="'use_gate_in_kernel' needs"):
        function(q, k, v, g, beta=beta, use_gate_in_kernel=True)
    with pytest.raises(ValueError, match="'allow_neg_eigval' needs"):
        function(q, k, v, g, beta=beta, allow_neg_eigval=True)


def test_what_is_not_supported_is_named():
    q, k, v, g, beta = inputs("cpu")
    with pytest.raises(NotImplementedError, match="'head_first'"):
        chunk_gated_delta_rule(q, k, v, g, beta, head_first=True)
    with pytest.raises(NotImplementedError, match="'gv'"):
        fused_recurrent_gated_delta_rule(q, k, v, gv=v)
    with pytest.raises(ValueError, match="the batch must be 1, not 2"):
        chunk_gated_delta_rule(q, k, v, g, beta, cu_seqlens=torch.tensor([0, 40]))
    with pytest.raises(ValueError, match=r"'g' has shape \[20, 2, 2\]"):
        chunk_gated_delta_rule(q, k, v, g.transpose(0, 1), beta)

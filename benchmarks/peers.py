"""The row kernels as PyTorch, torch.compile and Liger-Kernel compute them.

A peer gets for free whatever its own forward pass or its caller would have prepared, such as the saved
statistics of a norm, and may write in place or not, as suits it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from liger_kernel.ops import cross_entropy, fused_add_rms_norm, layer_norm, rms_norm, rope, softmax, swiglu
from torch import Tensor

Inputs = dict[str, Any]
Peer = Callable[[Inputs], Any]


@dataclass(frozen=True)
class Peers:
    """Each returns the kernel's outputs, or its inouts, in order."""

    pytorch: Peer
    # Plain functions for torch.compile, with the names of their arguments.
    formulas: tuple[tuple[Callable[..., Any], tuple[str, ...]], ...]
    liger: Peer | None = None
    prepare: Callable[[Inputs], Inputs] = field(default=lambda _: {})


def _rms_norm(x: Tensor, w: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return w * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)


def _saved_by_rms_norm(a: Inputs) -> Inputs:
    _, _, rstd, block, warps, mode = rms_norm.rms_norm_forward(a["x"], a["w"], a["eps"], 0.0, "llama", None)
    return {"rstd": rstd[:, None], "settings": (mode, block, warps)}


def _rms_norm_backward(dy: Tensor, x: Tensor, w: Tensor, rstd: Tensor) -> tuple[Tensor, Tensor]:
    unit, scaled = x.float() * rstd, dy.float() * w.float()
    dx = rstd * (scaled - unit * (scaled * unit).mean(-1, keepdim=True))
    return dx.to(x.dtype), (dy.float() * unit).sum(0).to(w.dtype)


def _add_rms_norm(x: Tensor, residual: Tensor, w: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = x + residual
    return _rms_norm(total, w, eps), total


def _add_rms_norm_in_place(x: Tensor, residual: Tensor, w: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    normed, total = _add_rms_norm(x, residual, w, eps)
    return x.copy_(normed), residual.copy_(total)


def _layer_norm(x: Tensor, w: Tensor, bias: Tensor, eps: float) -> Tensor:
    return F.layer_norm(x, w.shape, w, bias, eps)


def _softmax(x: Tensor) -> Tensor:
    return torch.softmax(x, -1)


def _cross_entropy(logits: Tensor, label: Tensor) -> Tensor:
    return F.cross_entropy(logits, label, reduction="none")


def _cross_entropy_as_logsumexp(logits: Tensor, label: Tensor) -> Tensor:
    picked = logits.gather(1, label.clamp(min=0)[:, None])[:, 0]
    return torch.where(label != -100, torch.logsumexp(logits.float(), -1) - picked, 0.0)


def _liger_cross_entropy_launch(a: Inputs) -> Inputs:
    """Its wrapper reads the labels on the host, which a graph cannot capture, so only its kernel is timed."""
    with mock.patch.object(cross_entropy, "liger_cross_entropy_kernel", mock.MagicMock()) as kernel:
        cross_entropy.cross_entropy_forward(a["logits"], a["label"], None, -100, 0.0, 0.0, "none", None, False)
    return {"launch": kernel.__getitem__.return_value.call_args.kwargs}


def _liger_cross_entropy(a: Inputs) -> Any:
    cross_entropy.liger_cross_entropy_kernel[(len(a["label"]),)](**a["launch"])
    return a["launch"]["loss_ptr"]


def _act_and_mul(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def _rope(x: Tensor, pos: Tensor, table: Tensor) -> Tensor:
    cos, sin = table[pos][:, None].chunk(2, -1)
    first, second = x.chunk(2, -1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), -1)


def _rope_in_place(x: Tensor, pos: Tensor, table: Tensor) -> Tensor:
    return x.copy_(_rope(x, pos, table))


def _liger_rope_inputs(a: Inputs) -> Inputs:
    """It takes queries and keys, so each is half of the heads. The table's rows are looked up beforehand."""
    halves = [half.contiguous()[None].transpose(1, 2) for half in a["x"].chunk(2, 1)]
    return {"liger": (*halves, *(half.repeat(1, 2)[None] for half in a["table"][a["pos"]].chunk(2, -1)))}


def _group_quant(x: Tensor) -> tuple[Tensor, Tensor]:
    groups = x.unflatten(1, (-1, 128)).float()
    scale = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
    return (groups / scale).to(torch.float8_e4m3fn).flatten(1), scale[..., 0]


def _kv_write(k: Tensor, v: Tensor, kc: Tensor, vc: Tensor, slot: Tensor) -> tuple[Tensor, Tensor]:
    """With no test for padding, which the workload has none of."""
    return kc.index_copy_(0, slot, k), vc.index_copy_(0, slot, v)


PEERS = {
    "rms_norm": Peers(
        lambda a: F.rms_norm(a["x"], a["w"].shape, a["w"], a["eps"]),
        ((_rms_norm, ("x", "w", "eps")),),
        lambda a: rms_norm.LigerRMSNormFunction.apply(a["x"], a["w"], a["eps"]),
    ),
    "rms_norm_backward": Peers(
        lambda a: torch.ops.aten._fused_rms_norm_backward(
            a["dy"], a["x"], a["w"].shape, a["rstd"], a["w"], [True, True]
        ),
        ((_rms_norm_backward, ("dy", "x", "w", "rstd")),),
        lambda a: rms_norm.rms_norm_backward(
            a["dy"], a["x"], a["w"], a["rstd"][:, 0], 0.0, *a["settings"], False, None
        ),
        _saved_by_rms_norm,
    ),
    "add_rms_norm": Peers(
        lambda a: (F.rms_norm(a["residual"].add_(a["x"]), a["w"].shape, a["w"], a["eps"]), a["residual"]),
        ((_add_rms_norm, ("x", "residual", "w", "eps")), (_add_rms_norm_in_place, ("x", "residual", "w", "eps"))),
        lambda a: fused_add_rms_norm.LigerFusedAddRMSNormFunction.apply(a["x"], a["residual"], a["w"], a["eps"]),
    ),
    "layer_norm": Peers(
        lambda a: _layer_norm(a["x"], a["w"], a["bias"], a["eps"]),
        ((_layer_norm, ("x", "w", "bias", "eps")),),
        lambda a: layer_norm.LigerLayerNormFunction.apply(a["x"], a["w"], a["bias"], a["eps"]),
    ),
    "softmax": Peers(
        lambda a: _softmax(a["x"]),
        ((_softmax, ("x",)),),
        lambda a: softmax.LigerSoftmaxFunction.apply(a["x"]),
    ),
    "cross_entropy": Peers(
        lambda a: _cross_entropy(a["logits"], a["label"]),
        ((_cross_entropy, ("logits", "label")), (_cross_entropy_as_logsumexp, ("logits", "label"))),
        _liger_cross_entropy,
        _liger_cross_entropy_launch,
    ),
    "act_and_mul": Peers(
        lambda a: _act_and_mul(a["x"]),
        ((_act_and_mul, ("x",)),),
        lambda a: swiglu.swiglu_fused_gate_up_forward(a["x"])[1],
    ),
    "rope": Peers(
        lambda a: _rope(a["x"], a["pos"], a["table"]),
        ((_rope, ("x", "pos", "table")), (_rope_in_place, ("x", "pos", "table"))),
        lambda a: [half[0].transpose(0, 1) for half in rope.rope_forward(*a["liger"])[:2]],
        _liger_rope_inputs,
    ),
    "group_quant": Peers(lambda a: _group_quant(a["x"]), ((_group_quant, ("x",)),)),
    "kv_write": Peers(
        lambda a: _kv_write(a["k"], a["v"], a["k_slots"], a["v_slots"], a["slot"]),
        ((_kv_write, ("k", "v", "k_slots", "v_slots", "slot")),),
        prepare=lambda a: {"k_slots": a["kc"].flatten(0, 1), "v_slots": a["vc"].flatten(0, 1)},
    ),
}

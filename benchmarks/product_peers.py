"""What a PyTorch user has in place of each stock product. The first peer of a kernel is the one to compare with."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

Inputs = Mapping[str, Any]
Peer = Callable[[Inputs], torch.Tensor]


@dataclass(frozen=True)
class Peers:
    calls: dict[str, Peer]
    prepare: Callable[[Inputs], Inputs] = lambda _: {}  # the layouts that the peers want, which is not timed
    limits: tuple[str, ...] = ()  # those that do less work, and so give another result


@functools.cache
def _compiled_gate() -> Callable[[torch.Tensor], torch.Tensor]:
    def gate(z: torch.Tensor) -> torch.Tensor:
        return F.silu(z[:, : z.shape[1] // 2]) * z[:, z.shape[1] // 2 :]

    return torch.compile(gate, dynamic=False)


def _scaled(t: Inputs) -> torch.Tensor:
    scales = t["x_scale"][:, None], t["w_scale"][None, :]
    return torch._scaled_mm(t["x"], t["w"].T, *scales, out_dtype=torch.bfloat16, use_fast_accum=t["fast"])


def _block_scales(t: Inputs) -> Inputs:
    return {"by_column": t["x_scale"].T.contiguous().T, "one": torch.ones((), device=t["x"].device)}


def _block_scaled(t: Inputs) -> torch.Tensor:
    return torch._scaled_mm(t["x"], t["w"].T, t["by_column"], t["w_scale"].T, out_dtype=torch.bfloat16)


def _unscaled_fp8(t: Inputs) -> torch.Tensor:
    return torch._scaled_mm(t["x"], t["w"].T, t["one"], t["one"], out_dtype=torch.bfloat16, use_fast_accum=True)


def _int4_layouts(t: Inputs) -> Inputs:
    w, scale = t["w"], t["scale"]
    codes = torch.stack([w & 15, w >> 4], -1).flatten(1)
    group = codes.shape[1] // len(scale)
    return {
        "dequantised": (codes.to(scale.dtype) - 8) * scale.T.repeat_interleave(group, 1),
        "packed": torch._convert_weight_to_int4pack(w << 4 | w >> 4, 8),
        "scales_and_zeros": torch.stack([scale, torch.zeros_like(scale)], -1),
        "group": group,
    }


def _int4_packed(t: Inputs) -> torch.Tensor:
    return torch._weight_int4pack_mm(t["x"], t["packed"], t["group"], t["scales_and_zeros"])


def _grouped(t: Inputs) -> torch.Tensor:
    return torch._grouped_mm(t["x"].index_select(0, t["token"]), t["w"].mT, offs=t["ends"])


PEERS = {
    "linear": Peers({"cuBLAS": lambda t: F.linear(t["x"], t["w"])}),
    "linear_input_gradient": Peers({"cuBLAS": lambda t: t["dy"] @ t["w"]}),
    "linear_weight_gradient": Peers({"cuBLAS": lambda t: t["dy"].T @ t["x"]}),
    "batched_product": Peers({"cuBLAS": lambda t: torch.bmm(t["a"], t["b"])}),
    "gated_linear": Peers({"cuBLAS, compiled gate": lambda t: _compiled_gate()(F.linear(t["x"], t["w"]))}),
    "scaled_linear": Peers({"_scaled_mm": _scaled}),
    "block_scaled_linear": Peers(
        {"_scaled_mm in blocks": _block_scaled, "fp8 limit": _unscaled_fp8}, _block_scales, ("fp8 limit",)
    ),
    "int4_linear": Peers(
        {"cuBLAS on bf16": lambda t: F.linear(t["x"], t["dequantised"]), "_weight_int4pack_mm": _int4_packed},
        _int4_layouts,
    ),
    "expert_linear": Peers({"gather, _grouped_mm": _grouped}, lambda t: {"ends": t["starts"][1:].clone()}),
}

"""The study's two kernels, their shapes, and what PyTorch and the vendor's libraries do in their place."""

import itertools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

Inputs = dict[str, Any]
UNFUSED = "unfused PyTorch"


@dataclass(frozen=True)
class Study:
    kernel: str
    common: str
    shapes: tuple[str, ...]  # the first is the one whose space is compiled
    # Each returns pieces that make the kernel's first result when they are laid end to end.
    rivals: dict[str, Callable[[Inputs], list[Tensor]]]
    # What the rivals' callers would know on the host.
    prepare: Callable[[Inputs], Inputs] = lambda _: {}


def read_timed(folder: Path) -> dict[str, Any]:
    """The stored results by GPU, then kernel."""
    found = (json.loads(path.read_text(encoding="utf-8")) for path in sorted(folder.glob("study-*.json")))
    return {each["gpu"]: each["kernels"] for each in found}


def _lengths(a: Inputs) -> Inputs:
    return {"lengths": a["cu_q"].diff().tolist()}


def _dense_batches(a: Inputs) -> Iterator[list[Tensor]]:
    """Views of q, k and v for each run of sequences of one length, as [batch, heads, length, size]."""
    start = 0
    for length, run in itertools.groupby(a["lengths"]):
        count = len(list(run))
        yield [a[name][start : start + count * length].unflatten(0, (count, length)).transpose(1, 2) for name in "qkv"]
        start += count * length


def _flash(a: Inputs) -> list[Tensor]:
    longest = max(a["lengths"])
    packed = (a[name] for name in ("q", "k", "v", "cu_q", "cu_k"))
    return [torch.ops.aten._flash_attention_forward(*packed, longest, longest, 0.0, True, False)[0]]


def _cudnn(a: Inputs) -> list[Tensor]:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return [
            F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)
            for q, k, v in _dense_batches(a)
        ]


def _unfused_attention(a: Inputs) -> list[Tensor]:
    pieces = []
    for q, k, v in _dense_batches(a):
        k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
        hidden = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool, device=q.device).triu(1)
        scores = ((q * a["scale"]) @ k.transpose(2, 3)).masked_fill_(hidden, -torch.inf)
        pieces.append((scores.softmax(-1) @ v).transpose(1, 2))
    return pieces


def _library_norm(a: Inputs) -> list[Tensor]:
    return [F.rms_norm(a["residual"].add_(a["x"]), a["w"].shape, a["w"], a["eps"])]


def _unfused_norm(a: Inputs) -> list[Tensor]:
    total = a["residual"].add_(a["x"]).float()
    return [a["w"] * (total * torch.rsqrt(total.square().mean(-1, keepdim=True) + a["eps"])).to(a["x"].dtype)]


# The first half of a batch has the full length, and the rest half of it.
_OFFSETS = "minimum(b, long) * length + maximum(b - long, 0) * (length // 2)"
STUDIES = (
    Study(
        "varlen_attention",
        "T = f16; G = 8; R = 4; D = 128; E = 128; long = (B + 1) // 2; N = (B + long) * (length // 2); L = N; "
        f"cu_q[b] = {_OFFSETS}; cu_k[b] = {_OFFSETS}",
        ("B = 8; length = 2048", "B = 1; length = 512", "B = 64; length = 512", "B = 2; length = 4096"),
        {"FlashAttention-2": _flash, "cuDNN": _cudnn, UNFUSED: _unfused_attention},
        _lengths,
    ),
    Study(
        "add_rms_norm",
        "T = f16; W = f16; N = 4096",
        ("M = 4096", "M = 16", "M = 512", "M = 32768"),
        {"add and F.rms_norm": _library_norm, UNFUSED: _unfused_norm},
    ),
)

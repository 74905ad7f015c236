"""Attention as cuDNN, FlashAttention-2, FlexAttention and vLLM's Triton kernel compute it.

Each function takes one set of inputs, prepares for free whatever the peer's caller would have, such as a block mask,
and returns the peer.
"""

import importlib.util
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel, varlen
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

Inputs = dict[str, Any]
Peer = Callable[[Inputs], Tensor]

_VLLM_SPLIT_BELOW, _VLLM_SEGMENTS = 16, 16  # what vLLM sets for 8 key heads


def _sdpa(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)


def cudnn(_: Inputs) -> Peer:
    return lambda a: _sdpa(SDPBackend.CUDNN_ATTENTION, a["q"], a["k"], a["v"], a["causal"])


def flash(_: Inputs) -> Peer:
    return lambda a: _sdpa(SDPBackend.FLASH_ATTENTION, a["q"], a["k"], a["v"], a["causal"])


def cudnn_unpaged(inputs: Inputs) -> Peer:
    """On the same sequences, gathered beforehand into dense tensors."""
    batch = len(inputs["lens"])
    dense: dict[int, list[Tensor]] = {}

    def peer(a: Inputs) -> Tensor:
        if a["q"].data_ptr() not in dense:
            keys, values = (a[name][a["table"]].flatten(1, 2) for name in ("kc", "vc"))
            tensors = (a["q"].unflatten(0, (batch, -1)), keys, values)
            dense[a["q"].data_ptr()] = [each.transpose(1, 2).contiguous() for each in tensors]
        q, k, v = dense[a["q"].data_ptr()]
        return _sdpa(SDPBackend.CUDNN_ATTENTION, q, k, v, True).transpose(1, 2)

    return peer


def flex(inputs: Inputs) -> Peer:
    window, cap, slope, document = (inputs.get(name) for name in ("window", "cap", "slope", "document"))

    def is_seen(b: Tensor, _h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        seen = j <= i if window is None else (j <= i) & (j > i - window)
        return seen if document is None else seen & (document[b, i] == document[b, j])

    def score(s: Tensor, _b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        s = s if cap is None else cap * torch.tanh(s / cap)
        return s if slope is None else s + slope[h] * (j - i)

    batch, _, length, _ = inputs["q"].shape
    mask = create_block_mask(is_seen, None if document is None else batch, None, length, length)
    compiled = torch.compile(flex_attention, dynamic=False, mode="max-autotune-no-cudagraphs")
    modifier = None if cap is None and slope is None else score
    return lambda a: compiled(a["q"], a["k"], a["v"], score_mod=modifier, block_mask=mask, enable_gqa=True)


def torch_varlen(inputs: Inputs) -> Peer:
    longest = int(inputs["cu_q"].diff().max())
    grouped = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters else {}
    attend: Callable[..., Tensor] = varlen.varlen_attn  # type: ignore[assignment]
    return lambda a: attend(
        a["q"], a["k"], a["v"], a["cu_q"], a["cu_k"], longest, longest, window_size=(-1, 0), **grouped
    )


def load_vllm(folder: Path) -> Callable[[Inputs], Peer]:
    """From two files of vLLM's wheel, in `vllm/v1/attention/ops`, with its look-ups of the platform answered here."""
    platform = mock.Mock(
        **{f"{name}.return_value": False for name in ("is_rocm", "is_xpu", "is_device_capability_family")}
    )
    platform.fp8_dtype.return_value = torch.float8_e4m3fn
    stubs = {
        "vllm": mock.Mock(envs=mock.Mock(VLLM_BATCH_INVARIANT=False)),
        "vllm.logger": mock.Mock(),
        "vllm.platforms": mock.Mock(current_platform=platform),
        "vllm.triton_utils": mock.Mock(tl=tl, triton=triton),
        "vllm.v1.kv_cache_interface": mock.Mock(KVQuantMode=mock.Mock(NONE=0)),
    }
    sys.modules |= stubs | {"vllm.envs": stubs["vllm"].envs}
    for name in ("triton_attention_helpers", "triton_unified_attention"):
        spec = importlib.util.spec_from_file_location(f"vllm.v1.attention.ops.{name}", folder / f"{name}.py")
        assert spec is not None and spec.loader is not None
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)

    def prepare(inputs: Inputs) -> Peer:
        most_queries, most_keys = int(inputs["cu_q"].diff().max()), int(inputs["lens"].max())
        shape = (_VLLM_SPLIT_BELOW, inputs["q"].shape[1], _VLLM_SEGMENTS)
        scratch = [torch.empty(*shape, *last, device="cuda") for last in (inputs["q"].shape[2:], (), ())]

        def peer(a: Inputs) -> Tensor:
            o = torch.empty_like(a["q"])
            lengths = (a["cu_q"], most_queries, a["lens"], most_keys)
            options = (a["scale"], True, (-1, -1), a["table"], 0, None, None, None, _VLLM_SPLIT_BELOW, _VLLM_SEGMENTS)
            module.unified_attention(a["q"], a["kc"], a["vc"], o, *lengths, *options, *scratch)
            return o

        return peer

    return prepare

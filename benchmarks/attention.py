"""The stock attention kernels against cuDNN, FlashAttention-2 and 3, FlexAttention and vLLM's Triton kernel."""

import functools
import importlib.metadata
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from unittest import mock

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel, varlen
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks.contest import OURS, Call, Case, Contender, Inputs, calling
from benchmarks.kernel_contest import STOCK, KernelContest, resized, stock_program
from benchmarks.results import family_of
from kdsl import semantics
from kdsl.semantics import Kernel
from kdsl.tuning.packages import import_package

_FLASH, _FLASH_3, _IN_BF16 = "FlashAttention-2", "FlashAttention-3", "kdsl in bf16"
_VLLM_SPLIT_BELOW, _VLLM_SEGMENTS = 16, 16  # what vLLM sets for 8 KV heads
_EXACT_LENGTH = 4096  # of the shape whose error against f64 is given


def _sdpa(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)


def _flash_3(pack_gqa: bool, a: Inputs) -> Call:
    attend = importlib.import_module("flash_attn_interface").flash_attn_func
    q, k, v = (a[name].transpose(1, 2) for name in "qkv")
    return lambda: attend(q, k, v, causal=a["causal"], pack_gqa=pack_gqa).transpose(1, 2)


def _dequantised(a: Inputs, dtype: torch.dtype) -> list[Tensor]:
    by_kv_head = (a[name].unflatten(1, (a["k"].shape[1], -1)).float() for name in "qkv")
    scales = (a[f"{name}_scale"][:, :, None, None, None] for name in "qkv")
    return [(each * scale).flatten(1, 2).to(dtype) for each, scale in zip(by_kv_head, scales, strict=True)]


def _in_bf16(a: Inputs) -> Call:
    return functools.partial(import_package(STOCK).attention, *_dequantised(a, torch.bfloat16), causal=a["causal"])


def _cudnn_unpaged(a: Inputs) -> Call:
    """On the same sequences, gathered beforehand into dense tensors."""
    keys, values = (a[name][a["table"]].flatten(1, 2) for name in ("kc", "vc"))
    q, k, v = (each.transpose(1, 2).contiguous() for each in (a["q"].unflatten(0, (len(keys), -1)), keys, values))
    return lambda: _sdpa(SDPBackend.CUDNN_ATTENTION, q, k, v, True).transpose(1, 2)


def _flex(a: Inputs) -> Call:
    window, cap, slope, document, rel = (a.get(name) for name in ("window", "cap", "slope", "document", "rel"))

    def is_seen(b: Tensor, _h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        seen = j <= i if window is None else (j <= i) & (j > i - window)
        return seen if document is None else seen & (document[b, i] == document[b, j])

    def score(s: Tensor, _b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        s = s if cap is None else cap * torch.tanh(s / cap)
        s = s if rel is None else s + rel[h, (i - j).abs()]
        return s if slope is None else s + slope[h] * (j - i)

    batch, _, length, _ = a["q"].shape
    mask = create_block_mask(is_seen, None if document is None else batch, None, length, length, a["q"].device)
    compiled = torch.compile(flex_attention, dynamic=False, mode="max-autotune-no-cudagraphs")
    modifier = None if cap is None and slope is None and rel is None else score
    return lambda: compiled(a["q"], a["k"], a["v"], score_mod=modifier, block_mask=mask, enable_gqa=True)


def _varlen(a: Inputs) -> Call:
    longest = int(a["cu_q"].diff().max())
    gqa = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters else {}
    attend: Callable[..., Tensor] = varlen.varlen_attn  # type: ignore[assignment]
    return lambda: attend(a["q"], a["k"], a["v"], a["cu_q"], a["cu_k"], longest, longest, window_size=(-1, 0), **gqa)


@functools.cache
def _vllm_module() -> ModuleType:
    """Two of vLLM's files, with their look-ups of the platform answered here, so that it needs no dependencies."""
    distribution = importlib.metadata.distribution("vllm")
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
    stubs["vllm.envs"] = stubs["vllm"].envs
    sys.modules |= stubs
    for name in ("triton_attention_helpers", "triton_unified_attention"):
        path = str(distribution.locate_file(f"vllm/v1/attention/ops/{name}.py"))
        spec = importlib.util.spec_from_file_location(f"vllm.v1.attention.ops.{name}", path)
        assert spec is not None and spec.loader is not None
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    for name in stubs:  # Dynamo and Inductor run in this process too, and look through its modules
        del sys.modules[name]
    return module


def _vllm(a: Inputs) -> Call:
    attend, q = _vllm_module().unified_attention, a["q"]
    lengths = (a["cu_q"], int(a["cu_q"].diff().max()), a["lens"], int(a["lens"].max()))
    options = (a["scale"], True, (-1, -1), a["table"], 0, None, None, None, _VLLM_SPLIT_BELOW, _VLLM_SEGMENTS)
    scratch = _vllm_scratch(q.shape[1], q.shape[2], q.device)

    def call() -> Tensor:
        o = torch.empty_like(q)
        attend(q, a["kc"], a["vc"], o, *lengths, *options, *scratch)
        return o

    return call


@functools.cache
def _vllm_scratch(heads: int, size: int, device: torch.device) -> list[Tensor]:
    """All calls share it, as in vLLM, so it stays in L2."""
    return [torch.empty(_VLLM_SPLIT_BELOW, heads, _VLLM_SEGMENTS, *last, device=device) for last in ((size,), (), ())]


PEERS: dict[str, Contender] = {
    "cuDNN": calling(functools.partial(_sdpa, SDPBackend.CUDNN_ATTENTION), "q", "k", "v", "causal"),
    _FLASH: calling(functools.partial(_sdpa, SDPBackend.FLASH_ATTENTION), "q", "k", "v", "causal"),
    f"{_FLASH_3}: a head to a tile": functools.partial(_flash_3, False),
    f"{_FLASH_3}: packed GQA": functools.partial(_flash_3, True),
    _IN_BF16: _in_bf16,
    "FlexAttention": _flex,
    "PyTorch's varlen": _varlen,
    "dense cuDNN": _cudnn_unpaged,
    "vLLM": _vllm,
}

# Each group's contenders, of which its mean is against the first, and its workloads by title. FlexAttention is the
# slowest to compile, so its cases come early.
_GROUPS = {
    "Prefill against FlashAttention-3": (
        (_FLASH_3, "cuDNN", _FLASH),
        [
            ("Causal", "attention llama3_8b_prompt"),
            ("Causal", "attention llama3_8b_prefill"),
            ("Not causal", "attention bidirectional"),
        ],
    ),
    "Prefill in fp8": (
        (_IN_BF16,),
        [("In fp8", "fp8_attention llama3_8b_prefill"), ("In fp8, not causal", "fp8_attention bidirectional")],
    ),
    "Attention with a soft cap": (("FlexAttention",), [("Soft cap of 30", "attention capped")]),
    "Attention with a window, ALiBi or document mask": (
        ("FlexAttention",),
        [
            ("Window of 1024", "attention windowed"),
            ("ALiBi", "attention alibi"),
            ("Documents", "document_attention llama3_8b_packed"),
        ],
    ),
    "Attention with head size 64": (("cuDNN",), [("Head size 64", "attention llama3_1b_prefill")]),
    "Ragged attention": (
        ("PyTorch's varlen",),
        [("Varlen, equal", "varlen_attention llama3_8b_equal"), ("Varlen, mixed", "varlen_attention llama3_8b_mixed")],
    ),
    "Paged prefill": (("dense cuDNN",), [("Paged prefill", "paged_attention llama3_8b_prefill")]),
    "Chunked prefill among decodes": (
        ("vLLM",),
        [("Paged, two chunks of 1024 among 62 decodes", "paged_attention llama3_8b_mixed")],
    ),
    "": (
        (),
        [
            ("Gemma 2's window and cap, head size 256", "attention gemma2_9b_prefill"),
            ("Sigmoid weights", "sigmoid_attention llama3_8b_prefill"),
            ("Dense mask of 1024 keys", "masked_attention llama3_8b_padded"),
        ],
    ),
}
# Batch, query heads, KV heads, length, the head sizes of keys and of values, and whether it is causal.
_MODELS = {
    "BERT-large": (32, 16, 16, 512, 64, 64, False),
    "Whisper-large": (8, 20, 20, 1500, 64, 64, False),
    "Qwen2.5-0.5B": (8, 14, 2, 3000, 64, 64, True),
    "SigLIP-so400m": (32, 16, 16, 729, 72, 72, False),
    "Phi-2": (4, 32, 32, 2048, 80, 80, True),
    "Phi-3-mini": (2, 32, 32, 4096, 96, 96, True),
    "Qwen2.5-7B": (3, 28, 4, 2500, 128, 128, True),
    "Qwen3-32B": (1, 64, 8, 6000, 128, 128, True),
    "FLUX.1": (1, 24, 24, 4608, 128, 128, False),
    "DeepSeek-V3, an eighth of its heads": (2, 16, 16, 4096, 192, 128, True),
    "Gemma-3-4B": (4, 8, 4, 4096, 256, 256, True),
    "Qwen3-Next": (1, 16, 2, 8192, 256, 256, True),
}


class _Attention(KernelContest):
    def __init__(self, kernel: Kernel, workload: semantics.Case, names: tuple[str, ...], device: str) -> None:
        peers = {name: each for name, each in PEERS.items() if family_of(name) in names}
        super().__init__(kernel, workload, device, peers)
        self.uncompared = (_IN_BF16,)  # weights in e4m3 differ by more; the note has both errors

    def note(self) -> str:
        a, peer = self.inputs, next((name for name in (_FLASH, _IN_BF16) if name in self.contenders), None)
        if peer is None or a["q"].shape[2] != _EXACT_LENGTH or not a["causal"]:
            return ""
        whole = _dequantised(a, torch.float32) if peer == _IN_BF16 else [a[name] for name in "qkv"]
        q, k, v = (each[:1, :heads].double() for each, heads in zip(whole, (8, 2, 2), strict=True))
        exact = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        errors = {name: self.run(name)[0][:1, :8] - exact for name in (OURS, peer)}
        shown = (f"{name} {e.abs().max():.1e} and {_rms(e):.2e}" for name, e in errors.items())
        against = f"f64, whose own root mean square is {_rms(exact):.2e}"
        return f"The largest and the root mean square error against {against}: {'; '.join(shown)}."


def _rms(tensor: Tensor) -> float:
    return float(tensor.square().mean().sqrt())


def _batch_by_length(values: Inputs) -> str:
    length = values["W"] * values["S"] if "W" in values else values.get("I") or values.get("length") or values["N"]
    return f"{values['B']} × {length}"


def _model_cases() -> Iterator[Case]:
    kernel, names = stock_program().kernel("attention"), ("cuDNN",)
    for model, (batch, heads, kv_heads, length, key_size, value_size, causal) in _MODELS.items():
        sizes = {"B": batch, "G": kv_heads, "R": heads // kv_heads, "I": length, "J": length}
        workload = resized(kernel.cases[0], **sizes, D=key_size, E=value_size, causal=causal)
        label = f"{model}, {_batch_by_length(sizes)}, head size {key_size}"
        yield Case(label, "Attention of 12 real models", names, functools.partial(_Attention, kernel, workload, names))


def cases() -> Iterator[Case]:
    yield from _model_cases()
    for group, (names, workloads) in _GROUPS.items():
        for title, named in workloads:
            kernel = stock_program().kernel(named.split()[0])
            for each in (each for each in kernel.cases if each.label.split()[0] == named.split()[1]):
                build = functools.partial(_Attention, kernel, each, names)
                yield Case(f"{title}, {_batch_by_length(each.values)}", group, names[:1], build)

"""Decode from a paged cache: latent attention against FlashMLA, and grouped-query attention against a copy."""

import functools
import importlib
from collections.abc import Iterator, Mapping

import torch

from benchmarks.attention import PEERS
from benchmarks.contest import COPY, Call, Case, Contender, Inputs
from benchmarks.kernel_contest import KernelContest, resized, stock_program
from kdsl import semantics

_FLASH_MLA = "FlashMLA"
_LATENT_KEYS = 4096
_LATENT = ((16, 16), (64, 16), (16, 128), (64, 128))  # batch and heads
_LATENT_MIXED = ((64, 16), (64, 128))
# KV heads, the size of their groups, and batches with their keys. An fp8 cache has twice as many.
_PAGED = {
    "Llama-3-8B": (8, 4, ((64, 1024), (40, 4096))),
    "Qwen2.5-7B": (4, 7, ((32, 4096), (150, 2048))),
    "Llama-3-70B": (8, 8, ((10, 8192), (128, 2048))),
}
_CACHES = {"bf16": ("llama3_8b_decode", 1), "fp8": ("llama3_8b_fp8", 2)}


def _flash_mla(a: Inputs) -> Call:
    """Its first call makes the schedule, which the later ones get for free."""
    flash_mla = importlib.import_module("flash_mla")
    schedule, _ = flash_mla.get_mla_metadata()
    operands = a["q"][:, None], a["cache"][:, :, None], a["table"], a["lens"], a["E"], schedule
    attend = functools.partial(flash_mla.flash_mla_with_kvcache, softmax_scale=a["scale"], use_legacy=True)
    return lambda: attend(*operands)[0][:, 0]


class _Decode(KernelContest):
    def __init__(
        self, name: str, workload: semantics.Case, peers: Mapping[str, Contender], is_mixed: bool, device: str
    ) -> None:
        super().__init__(stock_program().kernel(name), workload, device, peers)
        lens, longest = self.inputs["lens"], int(self.inputs["lens"].max())
        if is_mixed:
            lens.copy_(torch.randint(longest // 8, longest + 1, lens.shape, generator=torch.Generator().manual_seed(0)))
        caches = (self.inputs[each] for each in ("kc", "vc", "cache") if each in self.inputs)
        self.copied = sum(each.nbytes for each in caches) * int(lens.sum()) // (longest * len(lens))


def _workload(name: str, label: str, batch: int, keys: int, **sizes: int) -> semantics.Case:
    workload = next(each for each in stock_program().kernel(name).cases if each.label.startswith(label))
    pages = keys // int(workload.values["S"])
    return resized(workload, B=batch, W=pages, P=batch * pages, **sizes)


def _latent_cases() -> Iterator[Case]:
    for group, shapes in (("Latent decode", _LATENT), ("Latent decode of mixed lengths", _LATENT_MIXED)):
        for batch, heads in shapes:
            workload = _workload("latent_decode", "deepseek_v3", batch, _LATENT_KEYS, H=heads)
            is_mixed = shapes is _LATENT_MIXED
            build = functools.partial(_Decode, "latent_decode", workload, {_FLASH_MLA: _flash_mla}, is_mixed)
            label = f"Latent, {heads} heads, {batch} × {'up to ' * is_mixed}{_LATENT_KEYS}"
            yield Case(label, group, (_FLASH_MLA,), build)


def _paged_cases() -> Iterator[Case]:
    for cache, (label, longer) in _CACHES.items():
        peers = {"vLLM": PEERS["vLLM"]} if cache == "bf16" else {}
        for model, (kv_heads, group, shapes) in _PAGED.items():
            for batch, keys in shapes:
                workload = _workload("paged_attention", label, batch, keys * longer, N=batch, G=kv_heads, R=group)
                build = functools.partial(_Decode, "paged_attention", workload, peers, False)
                title = f"{model}, groups of {group}, {cache}, {batch} × {keys * longer}"
                yield Case(title, f"Paged decode, {cache} cache", (COPY,), build)


def cases() -> Iterator[Case]:
    yield from _latent_cases()
    yield from _paged_cases()

"""Derived gradients, forward plus backward: attention against its peers."""

import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import kdsl
from benchmarks import attention
from benchmarks.contest import OURS, Call, Case, Contender, Contest, Inputs, WrongResult
from benchmarks.kernel_contest import resized, stock_program
from benchmarks.results import family_of
from kdsl import kernels, reference, semantics
from kdsl.gradients import with_gradients
from kdsl.semantics import Kernel
from kdsl.tuning.gradients import gradient_faults

_SPEC = Path(__file__).with_suffix(".kspec")
_FLASH_2, _FLASH_3 = "FlashAttention-2", "FlashAttention-3"
_FLASH_3_SIZE = 128  # the one head size that it is built for; it would pad others
_UPSTREAM = "upstream"
_EXACT_LENGTH = 4096  # of the shape whose error against f64 is given
# Batch, KV heads, query heads for each, length and head size.
_CAUSAL = [(4, 8, 4, 4096, 128), (8, 16, 1, 2048, 128), (1, 8, 4, 16384, 128), (4, 8, 4, 4096, 64)]
_VARIANTS = {
    "Soft cap of 30": ("attention", "capped"),
    "Window of 1024": ("attention", "windowed"),
    "Documents": ("document_attention", "llama3_8b_packed"),
    "A learned relative bias": ("relative_attention", "llama3_8b_prefill"),
}


def _by_keyword(function: Callable[..., Tensor]) -> Contender:
    return lambda a: functools.partial(function, **{name: each for name, each in a.items() if name != _UPSTREAM})


def _with_backward(forward: Contender, names: list[str]) -> Contender:
    def contender(inputs: Inputs) -> Call:
        leaves = {name: inputs[name].detach().requires_grad_() for name in names}
        call = forward({**inputs, **leaves})
        return lambda: torch.autograd.grad(call(), list(leaves.values()), inputs[_UPSTREAM])

    return contender


class _Training(Contest):
    def __init__(self, kernel: Kernel, workload: semantics.Case, peers: Mapping[str, Contender], device: str) -> None:
        self._kernel, self._function = kernel, getattr(_package_of(kernel.name), kernel.name)
        inputs: dict[str, Any] = reference.make_inputs(kernel, workload, device)
        inputs[_UPSTREAM] = torch.randn_like(self._function(**inputs))
        names = [name for name in kernel.gradient_inputs if inputs[name] is not None]
        forwards = {OURS: _by_keyword(self._function), **peers}
        super().__init__(device, inputs, {name: _with_backward(each, names) for name, each in forwards.items()})

    def check(self) -> None:
        """At the full size, `warm_up` has compared the gradients with each peer's."""
        for _, fault in gradient_faults(
            self._kernel, self._function, self.device, reference.small_cases(self._kernel, 1)
        ):
            raise WrongResult(fault)

    def figures(self) -> dict[str, str]:
        peaks = {name: self.peak_bytes(each(self.inputs)) for name, each in self.contenders.items()}
        return {"Peak MB": ", ".join(f"{name} {peak / 1e6:.0f}" for name, peak in peaks.items())}

    def note(self) -> str:
        if _FLASH_2 not in self.contenders or self.inputs["q"].shape[2] != _EXACT_LENGTH:
            return ""
        group = self.inputs["q"].shape[1] // self.inputs["k"].shape[1]
        heads = {"q": group, "k": 1, "v": 1, _UPSTREAM: group}
        q, k, v, upstream = (self.inputs[name][:1, :count].double().requires_grad_() for name, count in heads.items())
        o = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        exact = torch.autograd.grad(o, (q, k, v), upstream)

        def errors(name: str) -> str:
            pairs = zip(self.run(name), exact, strict=True)
            return ", ".join(f"{(got[:1, : x.shape[1]] - x).abs().max():.1e}" for got, x in pairs)

        return f"The largest errors of dq, dk and dv against f64: {OURS} {errors(OURS)}; {_FLASH_2} {errors(_FLASH_2)}."


@functools.cache
def _package_of(name: str) -> ModuleType:
    return kernels if hasattr(kernels, name) else kdsl.load(_SPEC)


def _case(label: str, group: str, kernel: Kernel, workload: semantics.Case, peers: Mapping[str, Contender]) -> Case:
    return Case(label, group, tuple(peers)[:1], functools.partial(_Training, kernel, workload, peers))


@functools.cache
def _kernel(name: str) -> Kernel:
    stock = stock_program() if hasattr(kernels, name) else semantics.load_files([_SPEC])
    return with_gradients(stock, [name]).kernel(name)


def cases() -> Iterator[Case]:
    for title, (name, label) in _VARIANTS.items():
        workload = next(each for each in _kernel(name).cases if each.label == label)
        peers = {"FlexAttention": attention.PEERS["FlexAttention"]}
        yield _case(title, "Training attention variants", _kernel(name), workload, peers)
    for batch, groups, members, length, size in _CAUSAL:
        workload = resized(
            _kernel("attention").cases[0], B=batch, G=groups, R=members, I=length, J=length, D=size, E=size
        )
        names = ("cuDNN", _FLASH_2, *[_FLASH_3] * (size == _FLASH_3_SIZE))
        peers = {name: each for family in names for name, each in attention.PEERS.items() if family_of(name) == family}
        label = f"Causal, {batch} × {length}, head size {size}"
        yield _case(label, "Training causal attention", _kernel("attention"), workload, peers)

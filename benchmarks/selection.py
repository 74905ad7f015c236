"""Top-k against `torch.topk`, sampling against FlashInfer, and routing against `torch.compile`."""

import functools
import importlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.contest import Case, Contender, calling
from benchmarks.kernel_contest import KernelContest, caption, package_of, resized, stock_program
from kdsl import semantics

_SPECS = Path(__file__).with_suffix(".kspec")
_TOP_K, _TOP_P = 50, 0.9


def _flashinfer(name: str, *limits: float) -> Contender:
    def sample(probabilities: Tensor) -> Tensor:
        sampling = importlib.import_module("flashinfer.sampling")  # optional; without it the peer drops out
        return getattr(sampling, name)(probabilities, *limits, seed=0, offset=0)  # type: ignore[no-any-return]

    return calling(sample, "p")


def _route(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    best, ids = logits.float().topk(count)
    return ids.int(), best.softmax(-1)


def _from_probabilities(
    kernel: semantics.Kernel, workload: semantics.Case, peers: Mapping[str, Contender], device: str
) -> KernelContest:
    contest = KernelContest(kernel, workload, device, peers, package_of(_SPECS))
    contest.inputs["p"].copy_(contest.inputs["p"].mul(3).softmax(-1))
    contest.uncompared = ["FlashInfer", "torch.topk: unsorted"]  # other random numbers, and another order
    return contest


def _routing(kernel: semantics.Kernel, workload: semantics.Case, device: str) -> KernelContest:
    compiled = functools.partial(torch.compile(_route, dynamic=False), count=int(workload.values["K"]))
    contest = KernelContest(kernel, workload, device, {"torch.compile": calling(compiled, "logits")})
    contest.uncompared = ["torch.compile"]  # bf16 logits have many ties, which `topk` orders as it likes
    return contest


def _peers(kernel: semantics.Kernel, workload: semantics.Case) -> dict[str, Contender]:
    if kernel.name.startswith("top_p"):
        return {"FlashInfer": _flashinfer("top_p_sampling_from_probs", _TOP_P)}
    if kernel.name == "top_k_top_p":
        return {"FlashInfer": _flashinfer("top_k_top_p_sampling_from_probs", _TOP_K, _TOP_P)}
    topk = functools.partial(torch.topk, k=int(workload.values["K"]))
    unsorted = functools.partial(topk, sorted=False)
    return {"torch.topk: sorted": calling(topk, "p"), "torch.topk: unsorted": calling(unsorted, "p")}


def cases() -> Iterator[Case]:
    for kernel in semantics.load_files([_SPECS]).kernels:
        group, against = ("Top-k", "torch.topk") if kernel.name == "best" else ("Sampling", "FlashInfer")
        for workload in kernel.cases:
            build = functools.partial(_from_probabilities, kernel, workload, _peers(kernel, workload))
            label = caption(kernel, workload) + (f" K={workload.values['K']}" if "K" in workload.values else "")
            yield Case(label, group, (against,), build)
    kernel = stock_program().kernel("softmax_routing")
    for workload in (resized(each, M=rows) for each in kernel.cases[::2] for rows in (16, 256, 2048, 8192)):
        yield Case(
            caption(kernel, workload), "Routing", ("torch.compile",), functools.partial(_routing, kernel, workload)
        )

"""The stock GEMMs against what a PyTorch user has in their place, and GEMMs that no table covers."""

import functools
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import models
from benchmarks.contest import OURS, Call, Case, Contender, Inputs, calling
from benchmarks.kernel_contest import KernelContest, caption, package_of, resized, stock_program
from kdsl import semantics
from kdsl.semantics import Kernel
from kdsl.tuning.space import Space

_FORMS = Path(__file__).with_name("gemm_forms.kspec")
_GEMM_VARIANTS = ("whole_rows", "kept", "product")
_ROWS_BETWEEN = (100, 160, 272, 400, 600, 700, 1100)
_DRAWN_FP8 = {"scaled_linear": 10, "block_scaled_linear": 4}  # shapes
_SCALED_MM = "`_scaled_mm`"
_FP8_LIMIT = "fp8 limit"  # it does less work, and so gives another result


def _gate(z: Tensor) -> Tensor:
    return F.silu(z[:, : z.shape[1] // 2]) * z[:, z.shape[1] // 2 :]


def _gated(a: Inputs) -> Call:
    gate = torch.compile(_gate, dynamic=False)
    return lambda: gate(F.linear(a["x"], a["w"]))


def _scaled_mm(a: Inputs, x_scale: Tensor, w_scale: Tensor, fast: bool) -> Call:
    return lambda: torch._scaled_mm(a["x"], a["w"].T, x_scale, w_scale, out_dtype=torch.bfloat16, use_fast_accum=fast)


def _block_scaled_mm(a: Inputs) -> Call:
    """cuBLAS wants the scales of x by column, and the rows of those of w padded to 16 bytes."""
    blocks = a["w_scale"].shape[1]
    w_scale = F.pad(a["w_scale"], (0, -blocks % 4))[:, :blocks]
    return _scaled_mm(a, a["x_scale"].T.contiguous().T, w_scale.T, fast=False)


def _unscaled_fp8(a: Inputs) -> Call:
    one = torch.ones((), device=a["x"].device)
    return _scaled_mm(a, one, one, fast=True)


def _dequantised(a: Inputs) -> Call:
    w, scale = a["w"], a["scale"]
    codes = torch.stack([w & 15, w >> 4], -1).flatten(1)
    weights = (codes.to(scale.dtype) - 8) * scale.T.repeat_interleave(codes.shape[1] // len(scale), 1)
    return lambda: F.linear(a["x"], weights)


def _int4_packed(a: Inputs) -> Call:
    x, w, scale = a["x"], a["w"], a["scale"]
    packed = torch._convert_weight_to_int4pack(w << 4 | w >> 4, 8)
    scales_and_zeros = torch.stack([scale, torch.zeros_like(scale)], -1)
    return lambda: torch._weight_int4pack_mm(x, packed, 2 * w.shape[1] // len(scale), scales_and_zeros)


def _grouped(a: Inputs) -> Call:
    ends = a["starts"][1:].clone()
    return lambda: torch._grouped_mm(a["x"].index_select(0, a["token"]), a["w"].mT, offs=ends)


# A kernel's mean is against its first peer.
PEERS: dict[str, dict[str, Contender]] = {
    "linear": {"cuBLAS": calling(F.linear, "x", "w")},
    "linear_input_gradient": {"cuBLAS": calling(torch.matmul, "dy", "w")},
    "linear_weight_gradient": {"cuBLAS": lambda a: lambda: a["dy"].T @ a["x"]},
    "batched_product": {"cuBLAS": calling(torch.bmm, "a", "b")},
    "gated_linear": {"cuBLAS with a compiled gate": _gated},
    "scaled_linear": {_SCALED_MM: lambda a: _scaled_mm(a, a["x_scale"][:, None], a["w_scale"][None, :], a["fast"])},
    "block_scaled_linear": {
        _SCALED_MM: _block_scaled_mm,
        _FP8_LIMIT: _unscaled_fp8,
    },
    "int4_linear": {"cuBLAS on bf16": _dequantised, "`_weight_int4pack_mm`": _int4_packed},
    "expert_linear": {"gather and `_grouped_mm`": _grouped},
}


def _stock(kernel: Kernel, workload: semantics.Case, device: str) -> KernelContest:
    contest = KernelContest(kernel, workload, device, PEERS[kernel.name])
    contest.uncompared = (_FP8_LIMIT,)
    return contest


def _form(kernel: Kernel, workload: semantics.Case, device: str) -> KernelContest:
    """With no peer: the default against the other GEMM variants' defaults."""
    contest = KernelContest(kernel, workload, device, {}, package_of(_FORMS))
    for config in Space(contest.trial.built.variants, contest.trial.binding.known).defaults:
        if config["variant"] in _GEMM_VARIANTS and config["variant"] != contest.configs[OURS]["variant"]:
            contest.enter(f"`{config['variant']}`", config)
    return contest


def _stock_case(kernel: Kernel, workload: semantics.Case, group: str) -> Case:
    build = functools.partial(_stock, kernel, workload)
    return Case(caption(kernel, workload), group, tuple(PEERS[kernel.name])[:1], build)


def cases() -> Iterator[Case]:
    for kernel in map(stock_program().kernel, PEERS):
        yield from (_stock_case(kernel, each, f"`{kernel.name}`") for each in kernel.cases)
    linear = stock_program().kernel("linear")
    square = next(each for each in linear.cases if each.label.startswith("llama3_8b_out"))
    for rows in _ROWS_BETWEEN:
        yield _stock_case(linear, resized(square, M=rows), "`linear` between its tuned shapes")
    for name, count in _DRAWN_FP8.items():
        for number in range(count):
            kernel, workload, _ = models.drawn(name, number).load()
            yield _stock_case(kernel, workload, "fp8 products, on shapes drawn from real models")
    for kernel in semantics.load_files([_FORMS]).kernels:
        yield from (
            Case(caption(kernel, each), "", (), functools.partial(_form, kernel, each)) for each in kernel.cases
        )

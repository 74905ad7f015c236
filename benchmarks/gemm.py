"""The stock GEMMs against what a PyTorch user has in their place, and GEMMs that no table covers."""

import functools
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import defaults, models
from benchmarks.contest import OURS, Call, Case, Contender, Inputs, calling
from benchmarks.cost.subjects import Subject
from benchmarks.cost.sweep import Effort
from benchmarks.kernel_contest import KernelContest, caption, package_of, resized, stock_program
from kdsl import semantics
from kdsl.runtime.configs import Config
from kdsl.semantics import Kernel
from kdsl.tuning.space import Space

Peers = dict[str, Contender]

_FORMS = Path(__file__).with_name("gemm_forms.kspec")
_GEMM_VARIANTS = ("whole_rows", "kept", "product")
_ROWS_BETWEEN = (100, 160, 272, 400, 600, 700, 1100)
# How many shapes of each kernel are drawn from real models, by their group.
_DRAWN = {
    "`linear`": {"linear": 24},
    "`linear`'s gradients": {"linear_input_gradient": 3, "linear_weight_gradient": 3},
    "`expert_linear`": {"expert_linear": 6},
    "fp8 products": {"scaled_linear": 10, "block_scaled_linear": 4},
}
_EFFORT = Effort(candidates=8, climbs=0)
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


def _deep_gemm(a: Inputs) -> Call:
    """It takes the scales of x by column."""
    import deep_gemm

    x, w = (a["x"], deep_gemm.get_mn_major_tma_aligned_tensor(a["x_scale"])), (a["w"], a["w_scale"])

    def call() -> Tensor:
        y = torch.empty(len(a["x"]), len(a["w"]), dtype=torch.bfloat16, device=a["x"].device)
        deep_gemm.fp8_gemm_nt(x, w, y, compiled_dims="nk")
        return y

    return call


def _humming(a: Inputs) -> Call:
    """It repacks the weights first."""
    from humming.layer import HummingLayer

    x, w, scale = a["x"], a["w"], a["scale"]
    config = {"dtype": "uint4", "group_size": x.shape[1] // len(scale)}
    layer = HummingLayer(len(w), x.shape[1], weight_config=config, torch_dtype=x.dtype).to(x.device)
    layer.load_from_tensors({"weight": w.view(torch.int32), "weight_scale": scale.T})
    layer.transform()
    return lambda: layer(x)


# What serving engines run, with the counts of rows. Each compiles anew for every weight, so it gets just one.
_FASTEST: dict[str, tuple[str, Contender, tuple[int, ...]]] = {
    "block_scaled_linear": ("DeepGEMM", _deep_gemm, (16, 256, 4096)),
    "int4_linear": ("Humming", _humming, (1, 16, 128, 2048)),
}
# A kernel's mean is against its first peer.
PEERS: dict[str, Peers] = {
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


def _stock(kernel: Kernel, workload: semantics.Case, peers: Peers, device: str) -> KernelContest:
    contest = KernelContest(kernel, workload, device, peers)
    contest.uncompared = (_FP8_LIMIT,)
    return contest


def _form(kernel: Kernel, workload: semantics.Case, device: str) -> KernelContest:
    """With no peer: the default against the other GEMM variants' defaults."""
    contest = KernelContest(kernel, workload, device, {}, package_of(_FORMS))
    for config in Space(contest.trial.built.variants, contest.trial.binding.known).defaults:
        if config["variant"] in _GEMM_VARIANTS and config["variant"] != contest.configs[OURS]["variant"]:
            contest.enter(f"`{config['variant']}`", config)
    return contest


def _stock_case(kernel: Kernel, workload: semantics.Case, group: str, peers: Peers | None = None) -> Case:
    peers = peers or PEERS[kernel.name]
    return Case(caption(kernel, workload), group, tuple(peers)[:1], functools.partial(_stock, kernel, workload, peers))


def _beside_fastest_peers() -> Iterator[tuple[Case, Subject]]:
    for name, (peer, contender, counts) in _FASTEST.items():
        for subject in (Subject(name, {"M": rows}) for rows in counts):
            case = _stock_case(*subject.load()[:2], f"`{name}` against its fastest peer", {peer: contender})
            yield replace(case, label=f"{case.label}, beside {peer}"), subject


def _drawn(group: str) -> Iterator[tuple[Case, Subject]]:
    subjects = (models.drawn(name, number) for name, count in _DRAWN[group].items() for number in range(count))
    for subject in {str(each): each for each in subjects}.values():  # a shape may be drawn twice
        yield _stock_case(*subject.load()[:2], f"{group}, on shapes drawn from real models"), subject


def search(labels: Collection[str]) -> dict[str, Config]:
    """For the tuned figures of shapes that the stock table lacks."""
    searched = (*_beside_fastest_peers(), *_drawn("`linear`"))
    return defaults.winners({case.label: subject for case, subject in searched if case.label in labels}, _EFFORT)


def cases() -> Iterator[Case]:
    for kernel in map(stock_program().kernel, PEERS):
        yield from (_stock_case(kernel, each, f"`{kernel.name}`") for each in kernel.cases)
    linear = stock_program().kernel("linear")
    square = next(each for each in linear.cases if each.label.startswith("llama3_8b_out"))
    for rows in _ROWS_BETWEEN:
        yield _stock_case(linear, resized(square, M=rows), "`linear` between its tuned shapes")
    yield from (case for case, _ in _beside_fastest_peers())
    yield from (case for group in _DRAWN for case, _ in _drawn(group))
    for kernel in semantics.load_files([_FORMS]).kernels:
        yield from (
            Case(caption(kernel, each), "", (), functools.partial(_form, kernel, each)) for each in kernel.cases
        )

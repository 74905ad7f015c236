"""The stock map and reduce kernels against PyTorch, torch.compile, Liger-Kernel and a copy.

A peer gets for free whatever its own forward pass or its caller would have prepared, such as the saved
statistics of a norm, and may write in place or not, as suits it.
"""

import functools
import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.contest import OURS, Call, Case, Contender, Inputs, calling
from benchmarks.kernel_contest import KernelContest, caption, resized, stock_program
from kdsl import kernels, semantics
from kdsl.semantics import Kernel

_PYTORCH, _COMPILE, _LIGER = "PyTorch", "torch.compile", "Liger"
_PDL = {"triton.enable_pdl": True}
_COMPILE_MODES = {
    "default": {},
    "PDL": _PDL,
    "max-autotune": {"max_autotune": True, "coordinate_descent_tuning": True, **_PDL},
}
_FEWEST_ROWS = 16  # that the peers are compiled for
_BACKWARD = ("layer_norm_backward", "act_and_mul_backward", "softmax_backward", "cross_entropy_backward")  # no peers
# Rows and widths of ViT's scores, BERT, DeepSeek-V3 and GPT-2's vocabulary.
_VIT, _BERT, _DEEPSEEK, _GPT2 = (64 * 12 * 197, 197), (32 * 512, 768), (4096, 7168), (2048, 50257)
_OTHER_WIDTHS = {
    "rms_norm": (_VIT, _BERT, _DEEPSEEK, _GPT2),
    "layer_norm": (_VIT, _BERT, _DEEPSEEK, _GPT2),
    "softmax": (_VIT, _BERT, _DEEPSEEK, _GPT2),
    "cross_entropy": (_VIT, _GPT2),
    "rms_norm_backward": (_BERT, _DEEPSEEK),
    "add_rms_norm": (_BERT, _DEEPSEEK),
    "act_and_mul": (_BERT,),
}


@dataclass(frozen=True)
class _Peers:
    """Each returns the kernel's outputs, or its inouts, in order."""

    arguments: Callable[[Inputs], tuple[Any, ...]]
    pytorch: Callable[..., Any]
    formulas: tuple[Callable[..., Any], ...]  # for torch.compile
    liger: Contender | None = None


def _named(*names: str) -> Callable[[Inputs], tuple[Any, ...]]:
    return lambda inputs: tuple(inputs[name] for name in names)


def _liger(name: str) -> Any:
    return importlib.import_module(f"liger_kernel.ops.{name}")


def _liger_function(module: str, function: str, *names: str) -> Contender:
    return lambda inputs: calling(getattr(_liger(module), function).apply, *names)(inputs)


def _rms_norm(x: Tensor, w: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return w * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)


def _with_saved_rstd(a: Inputs) -> tuple[Tensor, ...]:
    return a["dy"], a["x"], a["w"], torch.rsqrt(a["x"].float().square().mean(-1, keepdim=True) + a["eps"])


def _rms_norm_backward(dy: Tensor, x: Tensor, w: Tensor, rstd: Tensor) -> tuple[Tensor, Tensor]:
    unit, scaled = x.float() * rstd, dy.float() * w.float()
    dx = rstd * (scaled - unit * (scaled * unit).mean(-1, keepdim=True))
    return dx.to(x.dtype), (dy.float() * unit).sum(0).to(w.dtype)


def _liger_rms_norm_backward(a: Inputs) -> Call:
    liger = _liger("rms_norm")
    _, _, rstd, block, warps, mode = liger.rms_norm_forward(a["x"], a["w"], a["eps"], 0.0, "llama", None)
    return lambda: liger.rms_norm_backward(a["dy"], a["x"], a["w"], rstd, 0.0, mode, block, warps, False, None)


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


def _liger_cross_entropy(a: Inputs) -> Call:
    """Its wrapper reads the labels on the host, which a graph cannot capture, so only its kernel is timed."""
    liger = _liger("cross_entropy")
    with mock.patch.object(liger, "liger_cross_entropy_kernel", mock.MagicMock()) as kernel:
        liger.cross_entropy_forward(a["logits"], a["label"], None, -100, 0.0, 0.0, "none", None, False)
    arguments = kernel.__getitem__.return_value.call_args.kwargs

    def call() -> Any:
        liger.liger_cross_entropy_kernel[(len(a["label"]),)](**arguments)
        return arguments["loss_ptr"]

    return call


def _act_and_mul(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def _liger_act_and_mul(a: Inputs) -> Call:
    forward = _liger("swiglu").swiglu_fused_gate_up_forward
    return lambda: forward(a["x"])[1]


def _rope(x: Tensor, pos: Tensor, table: Tensor) -> Tensor:
    cos, sin = table[pos][:, None].chunk(2, -1)
    first, second = x.chunk(2, -1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), -1)


def _rope_in_place(x: Tensor, pos: Tensor, table: Tensor) -> Tensor:
    return x.copy_(_rope(x, pos, table))


def _liger_rope(a: Inputs) -> Call:
    """It takes queries and keys, so each is half of the heads. The table's rows are looked up beforehand."""
    forward = _liger("rope").rope_forward
    q, k = (half.contiguous()[None].transpose(1, 2) for half in a["x"].chunk(2, 1))
    cos, sin = (half.repeat(1, 2)[None] for half in a["table"][a["pos"]].chunk(2, -1))

    def call() -> Call:
        halves = forward(q, k, cos, sin)[:2]
        return lambda: torch.cat([half[0].transpose(0, 1) for half in halves], 1)

    return call


def _group_quant(x: Tensor) -> tuple[Tensor, Tensor]:
    groups = x.unflatten(1, (-1, 128)).float()
    scale = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
    return (groups / scale).to(torch.float8_e4m3fn).flatten(1), scale[..., 0]


def _kv_write(k: Tensor, v: Tensor, kc: Tensor, vc: Tensor, slot: Tensor) -> tuple[Tensor, Tensor]:
    """With no test for padding, which the workload has none of."""
    return kc.index_copy_(0, slot, k), vc.index_copy_(0, slot, v)


# Reductions are the slowest to autotune, so they come first.
_PEERS = {
    "rms_norm": _Peers(
        _named("x", "w", "eps"),
        lambda x, w, eps: F.rms_norm(x, w.shape, w, eps),
        (_rms_norm,),
        _liger_function("rms_norm", "LigerRMSNormFunction", "x", "w", "eps"),
    ),
    "rms_norm_backward": _Peers(
        _with_saved_rstd,
        lambda dy, x, w, rstd: torch.ops.aten._fused_rms_norm_backward(dy, x, w.shape, rstd, w, [True, True]),
        (_rms_norm_backward,),
        _liger_rms_norm_backward,
    ),
    "add_rms_norm": _Peers(
        _named("x", "residual", "w", "eps"),
        lambda x, residual, w, eps: (F.rms_norm(residual.add_(x), w.shape, w, eps), residual),
        (_add_rms_norm, _add_rms_norm_in_place),
        _liger_function("fused_add_rms_norm", "LigerFusedAddRMSNormFunction", "x", "residual", "w", "eps"),
    ),
    "layer_norm": _Peers(
        _named("x", "w", "bias", "eps"),
        _layer_norm,
        (_layer_norm,),
        _liger_function("layer_norm", "LigerLayerNormFunction", "x", "w", "bias", "eps"),
    ),
    "softmax": _Peers(_named("x"), _softmax, (_softmax,), _liger_function("softmax", "LigerSoftmaxFunction", "x")),
    "cross_entropy": _Peers(
        _named("logits", "label"), _cross_entropy, (_cross_entropy, _cross_entropy_as_logsumexp), _liger_cross_entropy
    ),
    "group_quant": _Peers(_named("x"), _group_quant, (_group_quant,)),
    "rope": _Peers(_named("x", "pos", "table"), _rope, (_rope, _rope_in_place), _liger_rope),
    "act_and_mul": _Peers(_named("x"), _act_and_mul, (_act_and_mul,), _liger_act_and_mul),
    "kv_write": _Peers(
        lambda a: (a["k"], a["v"], a["kc"].flatten(0, 1), a["vc"].flatten(0, 1), a["slot"]), _kv_write, (_kv_write,)
    ),
}


def _contenders(peers: _Peers) -> dict[str, Contender]:
    def contender(function: Callable[..., Any]) -> Contender:
        return lambda inputs: functools.partial(function, *peers.arguments(inputs))

    found = {_PYTORCH: contender(peers.pytorch)}
    for formula in peers.formulas:
        for mode, options in _COMPILE_MODES.items():
            compiled = torch.compile(formula, dynamic=False, fullgraph=True, options=dict(options))
            found[f"{_COMPILE}: {formula.__name__}, {mode}"] = contender(compiled)
    return found | ({_LIGER: peers.liger} if peers.liger else {})


class _Rows(KernelContest):
    def __init__(self, kernel: Kernel, workload: semantics.Case, device: str) -> None:
        super().__init__(kernel, workload, device, _contenders(_PEERS[kernel.name]))
        self.copied = self.work.moved

    def figures(self) -> dict[str, str]:
        outputs = sum(each.nbytes for each in self.trial.poisoned_outputs().values())
        scratch = self.peak_bytes(self.contenders[OURS](self.fresh_inputs())) - outputs
        return super().figures() | {"Scratch, KiB": f"{scratch / 1024:.0f}" if scratch > 0 else ""}


def _warm_call(kernel: Kernel, workload: semantics.Case, device: str) -> KernelContest:
    """On a shape so small that the GPU is never what a call waits for."""
    contest, shape = KernelContest(kernel, workload, device, {}), (int(workload.values["N"]),)
    contest.contenders = {
        OURS: calling(kernels.rms_norm, "x", "w", "eps"),
        _PYTORCH: lambda a: functools.partial(F.rms_norm, a["x"], shape, a["w"], a["eps"]),
    }
    return contest


def _case(kernel: Kernel, workload: semantics.Case, group: str) -> Case:
    build = functools.partial(_Rows, kernel, workload)
    return Case(caption(kernel, workload), group, (_PYTORCH, _COMPILE, _LIGER), build)


def cases() -> Iterator[Case]:
    for kernel in map(stock_program().kernel, _OTHER_WIDTHS):
        for shape in _OTHER_WIDTHS[kernel.name]:
            workload = resized(kernel.cases[0], **dict(zip(kernel.sizes, shape, strict=True)))
            yield _case(kernel, workload, "Row kernels of widths 197, 768, 7168 and 50257")
    alone = []
    for kernel in map(stock_program().kernel, (*_PEERS, *_BACKWARD)):
        for each in kernel.cases:
            if kernel.name in _PEERS and int(each.values[kernel.sizes[0]]) >= _FEWEST_ROWS:
                yield _case(kernel, each, "Ten norm, softmax, activation and cache kernels")
            else:
                alone.append(Case(caption(kernel, each), "", (), functools.partial(KernelContest, kernel, each)))
    yield from alone
    kernel = stock_program().kernel("rms_norm")
    small = next(each for each in kernel.cases if each.values["M"] == _FEWEST_ROWS)
    label = f"Host time of a warm call, {caption(kernel, small)}"
    yield Case(label, label, (_PYTORCH,), functools.partial(_warm_call, kernel, small), on_host=True)

"""The stock recurrences against flash-linear-attention, FlashInfer, torch.compile and a copy."""

import functools
import importlib
import itertools
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from triton.runtime import Autotuner, Heuristics

from benchmarks.contest import OURS, Call, Case, Contest, Inputs, WrongResult, calling, difference
from benchmarks.kernel_contest import STOCK, KernelContest, caption, package_of, resized, stock_program
from benchmarks.results import fastest_of_families
from kdsl import kernels, semantics

_FLA, _FLASHINFER, _COMPILE = "flash-linear-attention", "FlashInfer", "torch.compile"
_BATCHES = {
    "1 × 8192": [8192],
    "8 × 4096": [4096] * 8,
    "ragged": [7001, 130, 4096, 1, 2500, 9000, 613, 3333],
}
# By stock kernel: the peer's module and function, and whether each key feature has a gate.
_RULES = {
    "gated_delta_rule": ("gated_delta_rule", "chunk_gated_delta_rule", False),
    "state_space_dual": ("simple_gla", "chunk_simple_gla", False),
    "gated_linear_attention": ("gla", "chunk_gla", True),
    "kimi_delta_attention": ("kda", "chunk_kda", True),
}
_TRAINED = "gated_delta_rule", "gated_linear_attention"
_FROM_PAPERS = Path(__file__).with_suffix(".kspec")
_CHECKED_STEPS = 200
_LONGER = 10  # times
_ERRORS = "Error, ours and theirs"


@functools.cache
def _fla(module: str, name: str) -> Callable[..., tuple[Tensor, Tensor]]:
    """Its kernels are tuned for each batch. As they come, all get the tiles that suited the first."""
    function = getattr(importlib.import_module(f"fla.ops.{module}"), name)
    modules = [each for path, each in sys.modules.items() if path.startswith("fla.")]
    for kernel in (each for own in modules for each in vars(own).values()):
        tuner = kernel.fn if isinstance(kernel, Heuristics) else kernel
        if isinstance(tuner, Autotuner):
            tuner.keys = list(dict.fromkeys([*tuner.keys, "T", "IS_VARLEN"]))
    return function  # type: ignore[no-any-return]


class Rule(Contest):
    def __init__(
        self, name: str, lengths: Sequence[int], trains: bool, device: str, heads: int = 32, size: int = 128
    ) -> None:
        self._name, self._trains, shape = name, trains, (sum(lengths), heads, size)
        random = functools.partial(torch.randn, generator=torch.Generator(device).manual_seed(0), device=device)
        q, k, v = (F.normalize(random(shape), dim=-1).bfloat16() for _ in "qkv")
        inputs = {"q": q, "k": k, "v": v, "g": F.logsigmoid(random(shape[: 2 + _RULES[name][2]])) / 8}
        inputs |= {"beta": random(shape[:2]).sigmoid().bfloat16()} if "delta" in name else {}
        self._cu = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
        self._upstream = random(shape).bfloat16()
        contenders = {OURS: self._ours, f"{_FLA}: packed": self._theirs}
        if len(set(lengths)) == 1:
            contenders[f"{_FLA}: batched"] = functools.partial(self._theirs, batch=len(lengths))
        if name == "gated_delta_rule" and not trains:
            contenders[_FLASHINFER] = self._flashinfer
        super().__init__(device, inputs, contenders)
        self.copied = sum(each.nbytes for each in (*inputs.values(), v))

    def _arguments(self, a: Inputs, cu: Tensor) -> dict[str, Any]:
        if self._name != "state_space_dual":
            return {**a, "cu": cu, "scale": 1.0} | ({"normalise": False} if "beta" in a else {})
        # With a rate of 1, Mamba-2's time step is the gate's negative, and scales the value too.
        return {
            "x": a["v"],
            "dt": -a["g"],
            "log_rate": a["g"].new_zeros(a["g"].shape[1]),
            "k": a["k"],
            "q": a["q"],
            "cu": cu,
        }

    def _ours(self, a: Inputs) -> Call:
        return self._step(functools.partial(getattr(kernels, self._name), **self._arguments(a, self._cu)), a)

    def _theirs(self, a: Inputs, batch: int | None = None) -> Call:
        function = _fla(*_RULES[self._name][:2])
        own = {**a, "v": (a["v"] * -a["g"][..., None]).bfloat16()} if self._name == "state_space_dual" else a
        cu = None if batch else self._cu.long()

        def forward(**leaves: Tensor) -> Any:
            batched = {key: each.unflatten(0, (batch or 1, -1)) for key, each in {**own, **leaves}.items()}
            return function(**batched, scale=1.0, output_final_state=True, cu_seqlens=cu)

        return self._step(forward, a)

    def _flashinfer(self, a: Inputs) -> Call:
        """It takes the decays themselves, which are worked out ahead."""
        function = importlib.import_module("flashinfer.gdn_prefill").chunk_gated_delta_rule
        args = a["q"], a["k"], a["v"], a["g"].exp(), a["beta"].float()
        return functools.partial(function, *args, scale=1.0, cu_seqlens=self._cu.long())

    def _step(self, forward: Callable[..., tuple[Tensor, Tensor]], a: Inputs) -> Call:
        def call() -> Any:
            # Autograd must first see a leaf on the stream that a CUDA graph captures.
            leaves = {key: each.detach().requires_grad_() for key, each in a.items() if self._trains}
            o = forward(**leaves)[0].view_as(a["v"])
            return torch.autograd.grad(o, list(leaves.values()), self._upstream) if leaves else o

        return call

    def _by_a_loop(self, steps: int) -> Sequence[Tensor]:
        """The first head's first steps, in f64."""
        a = {key: each[:steps, 0].detach().double().requires_grad_() for key, each in self.inputs.items()}
        values = a["v"] * -a["g"][:, None] if self._name == "state_space_dual" else a["v"]
        state, rows = a["k"].new_zeros(a["k"].shape[1], values.shape[1]), []
        for t, (q, k, v, g) in enumerate(zip(a["q"], a["k"], values, a["g"], strict=True)):
            state = g.exp().view(-1, 1) * state
            state = state + k.outer(a["beta"][t] * (v - k @ state) if "beta" in a else v)
            rows.append(q @ state)
        o = torch.stack(rows)
        return (
            torch.autograd.grad(o, list(a.values()), self._upstream[:steps, 0].double())
            if self._trains
            else [o.detach()]
        )

    @functools.cached_property
    def _errors(self) -> dict[str, float]:
        """With no gradient from later steps, the first ones need no others."""
        steps, upstream = min(_CHECKED_STEPS, int(self._cu[1])), self._upstream
        self._upstream = upstream * (torch.arange(len(upstream), device=self.device) < steps).view(-1, 1, 1)
        results = {name: [each[:steps, 0].detach() for each in self.run(name)] for name in self.contenders}
        self._upstream, exact = upstream, self._by_a_loop(steps)
        return fastest_of_families({name: difference(own, exact) for name, own in results.items()})

    def check(self) -> None:
        _require_accuracy(self._errors, self._errors.get(_FLA, 0.005))

    def _peak_megabytes(self, call: Call) -> float:
        """Autograd's thread may drop a call's gradients only during the next, whose peak would then seem lower."""
        _kept = call()
        return self.peak_bytes(call) / 1e6

    def figures(self) -> dict[str, str]:
        peaks = {name: self._peak_megabytes(contender(self.inputs)) for name, contender in self.contenders.items()}
        return {
            _ERRORS: ", ".join(f"{each:.2%}" for each in self._errors.values()),
            "Peak MB, ours and theirs": ", ".join(f"{each:.0f}" for each in fastest_of_families(peaks).values()),
        }


class RunningSum(KernelContest):
    def __init__(self, kernel: semantics.Kernel, workload: semantics.Case, device: str) -> None:
        compiled = torch.compile(lambda x: torch.cumsum(x, -1), dynamic=False)
        super().__init__(kernel, workload, device, {_COMPILE: calling(compiled, "x")})

    @functools.cached_property
    def _errors(self) -> dict[str, float]:
        exact = self.inputs["x"].double().cumsum(-1)
        return {name: float((self.run(name)[0] - exact).norm() / exact.norm()) for name in self.contenders}

    def check(self) -> None:
        super().check()
        _require_accuracy(self._errors, self._errors.get(_COMPILE, math.inf))

    def figures(self) -> dict[str, str]:
        return {_ERRORS: ", ".join(f"{each:.1e}" for each in self._errors.values()), **super().figures()}


def _require_accuracy(errors: Mapping[str, float], theirs: float) -> None:
    if not errors[OURS] <= 2 * theirs:
        raise WrongResult(f"the errors against f64 are {errors}")


def cases() -> Iterator[Case]:
    for name, trains in (*((each, False) for each in _RULES), *((each, True) for each in _TRAINED)):
        group = f"`{name}`, {'forward and backward' if trains else 'forward'}"
        for label, lengths in _BATCHES.items():
            yield Case(f"{group}, {label}", group, (_FLA,), functools.partial(Rule, name, lengths, trains))
        (length,) = (_LONGER * each for each in _BATCHES["1 × 8192"])
        yield Case(f"{group}, 1 × {length}", "", (), functools.partial(_alone, name, [length], trains))
    kernel = stock_program().kernel("cumsum")
    for each in kernel.cases:
        yield Case(caption(kernel, each), "Running sums", (_COMPILE,), functools.partial(RunningSum, kernel, each))
    longer = resized(kernel.cases[0], N=_LONGER * int(kernel.cases[0].values["N"]))
    yield Case(caption(kernel, longer), "", (), functools.partial(RunningSum, kernel, longer))
    for kernel in map(stock_program().kernel, ("varlen_cumsum", "selective_scan")):
        yield Case(caption(kernel, kernel.cases[-1]), "", (), functools.partial(_against_a_copy, kernel, None))
    kernel = stock_program().kernel("gated_delta_rule")
    yield Case("`gated_delta_rule`, a decode step of 64", "", (), functools.partial(_against_a_copy, kernel, None))
    for kernel in semantics.load_files([_FROM_PAPERS]).kernels:
        yield Case(caption(kernel, kernel.cases[-1]), "", (), functools.partial(_against_a_copy, kernel, _FROM_PAPERS))


def _alone(name: str, lengths: Sequence[int], trains: bool, device: str) -> Contest:
    contest = Rule(name, lengths, trains, device)
    contest.contenders = {OURS: contest.contenders[OURS]}
    return contest


def _against_a_copy(kernel: semantics.Kernel, spec: Path | None, device: str) -> Contest:
    """On the last workload of a kernel, which is a stock one unless a spec is given."""
    contest = KernelContest(kernel, kernel.cases[-1], device, package=package_of(spec) if spec else STOCK)
    contest.copied = contest.work.moved
    return contest

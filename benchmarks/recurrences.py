"""The stock recurrences against flash-linear-attention, torch.compile and a copy, with 32 heads of 128."""

import functools
import importlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.contest import OURS, Call, Case, Contest, Inputs, WrongResult, calling, difference
from benchmarks.kernel_contest import STOCK, KernelContest, caption, package_of, stock_program
from kdsl import kernels, semantics

_FLA, _COMPILE = "flash-linear-attention", "torch.compile"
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
        super().__init__(device, inputs, {OURS: self._ours, _FLA: self._theirs})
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

    def _theirs(self, a: Inputs) -> Call:
        module, name, _ = _RULES[self._name]
        function = getattr(importlib.import_module(f"fla.ops.{module}"), name)
        own = {**a, "v": (a["v"] * -a["g"][..., None]).bfloat16()} if self._name == "state_space_dual" else a
        cu = self._cu.long()

        def forward(**leaves: Tensor) -> Any:
            batched = {key: each[None] for key, each in {**own, **leaves}.items()}
            return function(**batched, scale=1.0, output_final_state=True, cu_seqlens=cu)

        return self._step(forward, a)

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
        return {name: difference(own, exact) for name, own in results.items()}

    def check(self) -> None:
        if not self._errors[OURS] <= 2 * self._errors.get(_FLA, 0.005):
            raise WrongResult(f"the errors against an f64 loop are {self._errors}")

    def figures(self) -> dict[str, str]:
        peaks = (self.peak_bytes(contender(self.inputs)) for contender in self.contenders.values())
        return {
            "Error, ours and theirs": ", ".join(f"{each:.2%}" for each in self._errors.values()),
            "Peak MB, ours and theirs": ", ".join(f"{each / 1e6:.0f}" for each in peaks),
        }


def _cumsum(inputs: Inputs) -> Call:
    return calling(torch.compile(lambda x: torch.cumsum(x, -1), dynamic=False), "x")(inputs)


def cases() -> Iterator[Case]:
    for name, trains in (*((each, False) for each in _RULES), *((each, True) for each in _TRAINED)):
        group = f"`{name}`, {'forward and backward' if trains else 'forward'}"
        for label, lengths in _BATCHES.items():
            yield Case(f"{group}, {label}", group, (_FLA,), functools.partial(Rule, name, lengths, trains))
    for label, trains in (("forward", False), ("forward and backward", True)):
        longer = functools.partial(Rule, "gated_delta_rule", [81920], trains)
        yield Case(f"`gated_delta_rule`, {label}, 1 × 81920", "", (_FLA,), longer)
    kernel = stock_program().kernel("cumsum")
    for each in kernel.cases:
        build = functools.partial(KernelContest, kernel, each, peers={_COMPILE: _cumsum})
        yield Case(caption(kernel, each), "Running sums", (_COMPILE,), build)
    kernel = stock_program().kernel("gated_delta_rule")
    yield Case("`gated_delta_rule`, a decode step of 64", "", (), functools.partial(_against_a_copy, kernel, None))
    for kernel in semantics.load_files([_FROM_PAPERS]).kernels:
        yield Case(caption(kernel, kernel.cases[-1]), "", (), functools.partial(_against_a_copy, kernel, _FROM_PAPERS))


def _against_a_copy(kernel: semantics.Kernel, spec: Path | None, device: str) -> Contest:
    """On the last workload of a kernel, which is a stock one unless a spec is given."""
    contest = KernelContest(kernel, kernel.cases[-1], device, package=package_of(spec) if spec else STOCK)
    contest.copied = contest.work.moved
    return contest

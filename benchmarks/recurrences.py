"""The stock recurrences against flash-linear-attention, torch.compile and a copy, with 32 heads of 128."""

import functools
import importlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.contest import OURS, Call, Case, Contest, Inputs, WrongResult, calling, difference
from benchmarks.kernel_contest import KernelContest, caption, stock_program
from kdsl import kernels, reference, semantics

_FLA, _COMPILE = "flash-linear-attention", "torch.compile"
_BATCHES = {
    "1 × 8192": [8192],
    "8 × 4096": [4096] * 8,
    "ragged": [7001, 130, 4096, 1, 2500, 9000, 613, 3333],
    "1 × 81920": [81920],
}
# By stock kernel: the peer's module and function, and whether each key feature has a gate.
_RULES = {
    "gated_delta_rule": ("gated_delta_rule", "chunk_gated_delta_rule", False),
    "state_space_dual": ("simple_gla", "chunk_simple_gla", False),
    "gated_linear_attention": ("gla", "chunk_gla", True),
    "kimi_delta_attention": ("kda", "chunk_kda", True),
}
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
        leaves = {key: each.requires_grad_(trains) for key, each in inputs.items()}
        super().__init__(device, leaves, {OURS: self._ours, _FLA: self._theirs})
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
        batched, cu = {key: each[None] for key, each in own.items()}, self._cu.long()
        return self._step(lambda: function(**batched, scale=1.0, output_final_state=True, cu_seqlens=cu), a)

    def _step(self, forward: Callable[[], tuple[Tensor, Tensor]], a: Inputs) -> Call:
        def call() -> Any:
            o = forward()[0].view_as(a["v"])
            return torch.autograd.grad(o, list(a.values()), a["v"].detach()) if self._trains else o

        return call

    def check(self) -> None:
        """The first steps against the reference's f64 loop, to within twice the peer's error."""
        if self._trains:
            return
        steps = min(_CHECKED_STEPS, int(self._cu[1]))
        arguments = self._arguments(
            {key: each[:steps, :1] for key, each in self.inputs.items()}, self._cu.new_tensor([0, steps])
        )
        widened = {
            key: each.float() if torch.is_tensor(each) and key != "cu" else each for key, each in arguments.items()
        }
        exact, _ = reference.evaluate(stock_program().kernel(self._name), widened).values()
        errors = {name: difference([self.run(name)[0][:steps, :1]], [exact]) for name in self.contenders}
        if not errors[OURS] <= 2 * errors.get(_FLA, 0.005):
            raise WrongResult(f"the errors against an f64 loop are {errors}")

    def figures(self) -> dict[str, str]:
        peaks = {name: self.peak_bytes(contender(self.inputs)) for name, contender in self.contenders.items()}
        return {"Peak MB": ", ".join(f"{name} {peak / 1e6:.0f}" for name, peak in peaks.items())}


def _cumsum(inputs: Inputs) -> Call:
    return calling(torch.compile(lambda x: torch.cumsum(x, -1), dynamic=False), "x")(inputs)


def cases() -> Iterator[Case]:
    for name, trains in (
        *((each, False) for each in _RULES),
        ("gated_delta_rule", True),
        ("gated_linear_attention", True),
    ):
        group = f"`{name}`, {'forward and backward' if trains else 'forward'}"
        for label, lengths in _BATCHES.items():
            yield Case(f"{group}, {label}", group, (_FLA,), functools.partial(Rule, name, lengths, trains))
    kernel = stock_program().kernel("cumsum")
    for each in kernel.cases:
        build = functools.partial(KernelContest, kernel, each, peers={_COMPILE: _cumsum})
        yield Case(caption(kernel, each), "Running sums", (_COMPILE,), build)
    kernel = stock_program().kernel("gated_delta_rule")
    yield Case(caption(kernel, kernel.cases[-1]), "", (), functools.partial(_decode_step, kernel, kernel.cases[-1]))


def _decode_step(kernel: semantics.Kernel, workload: semantics.Case, device: str) -> Contest:
    contest = KernelContest(kernel, workload, device)
    contest.copied = contest.work.moved
    return contest

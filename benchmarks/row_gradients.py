"""Row kernels, forward plus backward: the derived gradients against the stock hand-written ones."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import kdsl
from benchmarks.contest import OURS, Call, Case, Contest, Inputs, WrongResult
from benchmarks.kernel_contest import caption, stock_program
from kdsl import kernels, reference, semantics
from kdsl.gradients import with_gradients
from kdsl.tuning.gradients import gradient_faults

_GROUP, _BY_HAND = "Derived gradients of row kernels", "hand-written"
_KERNELS, _ROWS = ("rms_norm", "layer_norm", "softmax", "cross_entropy", "act_and_mul"), 8192


class _Step(Contest):
    def __init__(self, name: str, workload: semantics.Case, device: str) -> None:
        stock = stock_program().kernel(name)
        text = re.sub(rf"^grad {name}\(.*", f"grad {name}", stock.span.source.text, flags=re.MULTILINE)
        self._kernel = with_gradients(semantics.load_text(text), [name]).kernel(name)
        self._derived = getattr(kdsl.loads(text), name)
        inputs: dict[str, Any] = reference.make_inputs(stock, workload, device)
        self._upstream = torch.randn_like(self._derived(**inputs))
        forwards = {OURS: self._derived, _BY_HAND: getattr(kernels, name)}
        super().__init__(device, inputs, {key: functools.partial(self._step, each) for key, each in forwards.items()})

    def _step(self, forward: Callable[..., Tensor], inputs: Inputs) -> Call:
        leaves = {name: inputs[name].detach().requires_grad_() for name in self._kernel.gradient_inputs}
        return lambda: torch.autograd.grad(forward(**{**inputs, **leaves}), list(leaves.values()), self._upstream)

    def check(self) -> None:
        """At the full size, `warm_up` has compared the two."""
        cases = reference.small_cases(self._kernel, 1)
        for _, fault in gradient_faults(self._kernel, self._derived, self.device, cases):
            raise WrongResult(fault)


def cases() -> Iterator[Case]:
    for kernel in map(stock_program().kernel, _KERNELS):
        workload = next(each for each in kernel.cases if each.values["M"] == _ROWS)
        yield Case(caption(kernel, workload), _GROUP, (_BY_HAND,), functools.partial(_Step, kernel.name, workload))

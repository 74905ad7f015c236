"""The kernels in examples/, with no table, against torch.compile of the same formulas."""

import functools
from collections.abc import Iterator

import torch

from benchmarks.contest import Call, Case, Inputs, WrongResult
from benchmarks.kernel_contest import ROOT, KernelContest, by_keyword, package_of
from examples import formulas
from kdsl import semantics
from kdsl.semantics import Kernel

SPECS = sorted(ROOT.glob("examples/*.kspec"))
_PEER = "torch.compile"


def _compiled(kernel: Kernel, inputs: Inputs) -> Call:
    formula = torch.compile(getattr(formulas, kernel.name), dynamic=False, fullgraph=True)
    if kernel.name == "image_text_attention":
        inputs = {**inputs, "mask": formulas.image_text_mask(inputs["image"], inputs["window"])}
    return by_keyword(kernel, formula)(inputs)


class _Example(KernelContest):
    def __init__(self, kernel: Kernel, workload: semantics.Case, device: str) -> None:
        super().__init__(kernel, workload, device, {_PEER: functools.partial(_compiled, kernel)}, package_of(*SPECS))

    def check(self) -> None:
        """The formula is the reference here, and warming up has compared the two."""
        if _PEER in self.not_run:
            raise WrongResult(f"{_PEER}: {self.not_run[_PEER]}")


def cases() -> Iterator[Case]:
    for kernel in semantics.load_files(SPECS).kernels:
        for each in kernel.cases:
            build = functools.partial(_Example, kernel, each)
            yield Case(f"`{kernel.name}` {each.label}", "The examples", (_PEER,), build)

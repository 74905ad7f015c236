"""The kernels in examples/, with no table, against torch.compile of the same formulas."""

import functools
import importlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks.contest import Call, Case, Inputs
from benchmarks.kernel_contest import ROOT, KernelContest, by_keyword
from kdsl import semantics
from kdsl.package import render_package, write_package
from kdsl.runtime import places
from kdsl.semantics import Kernel

SPECS = [*sorted(ROOT.glob("examples/*.kspec")), *sorted(ROOT.glob("examples/drafts/*.kspec"))]
_PEER = "torch.compile"


@functools.cache
def _program() -> semantics.Program:
    return semantics.load_files(SPECS)


@functools.cache
def _package(name: str) -> Path:
    """Of the one kernel, since each worker builds for itself. A worker's home is removed when the run ends."""
    places.home().mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(dir=places.home()))
    write_package(render_package(_program(), (_program().kernel(name),)), folder)
    return folder


def _functions_beside(kernel: Kernel) -> dict[str, Any]:
    path = kernel.span.source.path
    module = f"examples.drafts.{path.stem}" if path.parent.name == "drafts" else "examples.formulas"
    return vars(importlib.import_module(module))


def formulas_of(kernel: Kernel) -> list[Callable[..., Any]]:
    return [each for name, each in _functions_beside(kernel).items() if name.partition("_as_")[0] == kernel.name]


def prepared(kernel: Kernel, inputs: Inputs) -> Inputs:
    """The arguments of the kernel's formulas."""
    prepare = _functions_beside(kernel).get(f"prepare_{kernel.name}")
    return {**inputs, **prepare(**inputs)} if prepare else inputs


def _compiled(kernel: Kernel, formula: Callable[..., Any], inputs: Inputs) -> Call:
    return by_keyword(kernel, torch.compile(formula, dynamic=False, fullgraph=True))(prepared(kernel, inputs))


def _contest(kernel: Kernel, workload: semantics.Case, device: str) -> KernelContest:
    peers = {f"{_PEER}: {each.__name__}": functools.partial(_compiled, kernel, each) for each in formulas_of(kernel)}
    return KernelContest(kernel, workload, device, peers, _package(kernel.name))


def cases() -> Iterator[Case]:
    for kernel in _program().kernels:
        for each in kernel.cases:
            build = functools.partial(_contest, kernel, each)
            yield Case(f"`{kernel.name}` {each.label}", "Examples and first drafts", (_PEER,), build)

"""One shape to tune, in a form that can be sent to another process."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from kdsl import reference
from kdsl.runtime.layout import Layout
from kdsl.semantics import Case, Kernel, Program, load_files
from kdsl.semantics.kernel import Value
from kdsl.semantics.printing import show
from kdsl.tuning.capacity import shrunk, without_wide_gaps


@dataclass(frozen=True)
class Observed:
    """A call as it was seen, with none of its tensors."""

    values: Mapping[str, Value]
    given: frozenset[str]
    layouts: Mapping[str, Layout]
    lengths: Mapping[str, Any] = field(default_factory=dict)  # the contents of the tensors that bound a range, as lists


@dataclass(frozen=True)
class Job:
    specs: tuple[Path, ...]
    package: Path
    kernel: str
    label: str  # of one of the kernel's cases, unless the call was observed
    observed: Observed | None = None

    def __str__(self) -> str:
        return f"{self.kernel} {self.label}"

    def load(self) -> tuple[Kernel, Case]:
        kernel = program_of(self.specs).kernel(self.kernel)
        if self.observed is None:
            return kernel, shrunk(kernel, next(case for case in kernel.cases if case.label == self.label))
        return kernel, shrunk(kernel, Case(self.label, self.observed.values, self.observed.given))

    def make_inputs(self, kernel: Kernel, case: Case, device: torch.device) -> dict[str, Any]:
        inputs = reference.make_inputs(kernel, case, device)
        if self.observed is None:
            return inputs
        for tensor in (each for each in kernel.inputs if inputs[each.name] is not None):
            values = inputs[tensor.name]
            if tensor.name in self.observed.lengths:
                values = (
                    torch.tensor(self.observed.lengths[tensor.name], dtype=values.dtype)
                    .reshape(values.shape)
                    .to(device)
                )
            inputs[tensor.name] = _laid_out(values, self.observed.layouts[tensor.name], tensor.folded)
        return inputs

    def buffers(self, kernel: Kernel) -> dict[str, Layout]:
        """Of the outputs that the call was passed."""
        seen = self.observed.layouts if self.observed else {}
        return {each.name: without_wide_gaps(seen[each.name]) for each in kernel.outputs if each.name in seen}

    def data_digest(self, case: Case) -> str:
        """Lengths and scalars can change the work without changing a shape."""
        fills = [(fill.target.name, show(fill.value, depth=64)) for fill in case.fills]
        lengths = sorted(self.observed.lengths.items()) if self.observed else []
        return hashlib.sha256(repr((sorted(case.values.items()), fills, lengths)).encode()).hexdigest()[:12]


def program_of(specs: tuple[Path, ...]) -> Program:
    """Loaded again only if a file has changed."""
    return _program(specs, tuple(path.read_bytes() for path in specs))


@functools.lru_cache(maxsize=8)
def _program(specs: tuple[Path, ...], _texts: tuple[bytes, ...]) -> Program:
    return load_files(specs)


def _laid_out(values: torch.Tensor, seen: Layout, folded: bool) -> torch.Tensor:
    """The values with the strides and alignment that were seen, though a dimension or a gap may have shrunk."""
    shape = tuple(values.shape)
    if folded or not shape:
        kept = len(shape) - 1 if folded else 0
        shape = seen.shape[: len(seen.shape) - kept] + shape[len(shape) - kept :]
    return without_wide_gaps(replace(seen, shape=shape)).filled(values.reshape(shape))

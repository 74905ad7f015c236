"""One shape to tune, in a form that can be sent to another process."""

import functools
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from kdsl import reference
from kdsl.gradients import with_gradients
from kdsl.runtime.layout import Layout
from kdsl.semantics import Case, Kernel, Program, load_files
from kdsl.semantics.kernel import Value
from kdsl.semantics.printing import show
from kdsl.tuning.capacity import renumbered, shrunk, without_wide_gaps
from kdsl.tuning.contents import Contents


@dataclass(frozen=True)
class Observed:
    """A call as it was seen, with copies of only the tensors that cannot be made up."""

    values: Mapping[str, Value]
    given: frozenset[str]
    layouts: Mapping[str, Layout]
    contents: Mapping[str, Contents] = field(default_factory=dict)

    def shrunk(self, kernel: Kernel, label: str) -> tuple[Case, dict[str, torch.Tensor]]:
        case = Case(label, self.values, self.given)
        if not self.contents:
            return shrunk(kernel, case), {}
        return renumbered(kernel, case, {name: each.tensor() for name, each in self.contents.items()})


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
        return kernel, self.observed.shrunk(kernel, self.label)[0]

    def make_inputs(self, kernel: Kernel, case: Case, device: torch.device) -> dict[str, Any]:
        if self.observed is None:
            return reference.make_inputs(kernel, case, device)
        known = self.observed.shrunk(kernel, self.label)[1]
        # A tensor that a case gives a value is not drawn, which could fail where the call's own values are valid.
        inputs = reference.make_inputs(kernel, replace(case, values={**case.values, **dict.fromkeys(known, 0)}), device)
        for tensor in (each for each in kernel.inputs if inputs[each.name] is not None):
            seen = self.observed.layouts[tensor.name]
            if tensor.name in known:
                inputs[tensor.name] = without_wide_gaps(seen).filled(known[tensor.name].to(device))
            else:
                inputs[tensor.name] = _laid_out(inputs[tensor.name], seen, tensor.folded)
        return inputs

    def buffers(self, kernel: Kernel) -> dict[str, Layout]:
        """Of the outputs that the call was passed."""
        seen = self.observed.layouts if self.observed else {}
        return {each.name: without_wide_gaps(seen[each.name]) for each in kernel.outputs if each.name in seen}

    def data_digest(self, case: Case) -> str:
        """Lengths, subscripts and scalars can change the work without changing a shape."""
        fills = [(fill.target.name, show(fill.value, depth=64)) for fill in case.fills]
        kept = self.observed.contents if self.observed else {}
        contents = [(name, hashlib.sha256(each.data).hexdigest()) for name, each in sorted(kept.items())]
        return hashlib.sha256(repr((sorted(case.values.items()), fills, contents)).encode()).hexdigest()[:12]


def program_of(specs: tuple[Path, ...]) -> Program:
    """Loaded again only if a file has changed."""
    return _program(specs, tuple(path.read_bytes() for path in specs))


@functools.lru_cache(maxsize=8)
def _program(specs: tuple[Path, ...], _texts: tuple[bytes, ...]) -> Program:
    return with_gradients(load_files(specs))


def _laid_out(values: torch.Tensor, seen: Layout, folded: bool) -> torch.Tensor:
    """The values with the strides and alignment that were seen, though a dimension or a gap may have shrunk."""
    shape = tuple(values.shape)
    if folded or not shape:
        kept = len(shape) - 1 if folded else 0
        shape = seen.shape[: len(seen.shape) - kept] + shape[len(shape) - kept :]
    return without_wide_gaps(replace(seen, shape=shape)).filled(values.reshape(shape))

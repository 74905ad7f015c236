"""Tuning needs no more memory than a call can reach: not all of a cache's pages, nor what a slice was cut from."""

import math
from dataclasses import replace

from kdsl.runtime.layout import Layout
from kdsl.semantics import Case, Kernel, static
from kdsl.semantics.accesses import reads_of, write_of
from kdsl.semantics.expr import Expr, Index, Load, Size, Tensor, walk
from kdsl.semantics.kernel import expressions_of
from kdsl.semantics.workloads import size_fault
from kdsl.tuning.lengths import length_tensors

_SPARSEST = 4  # elements spanned for each one that is used
_LINE_BYTES = 128


def shrunk(kernel: Kernel, case: Case) -> Case:
    """A tensor of subscripts that a workload spells out is left as it is, and so is what it points into."""
    fixed = {tensor.name for tensor in length_tensors(kernel)} | {fill.target.name for fill in case.fills}
    for name in kernel.sizes:
        pointers = _pointers_into(kernel, Size(name))
        if pointers and fixed.isdisjoint(tensor.name for tensor in pointers):
            entries = sum(
                math.prod(static.evaluate(size, case.values, case.given) for size in each.shape) for each in pointers
            )
            smaller = replace(case, values={**case.values, name: min(int(case.values[name]), max(entries, 1))})
            case = smaller if size_fault(kernel, smaller) is None else case
    return case


def without_wide_gaps(layout: Layout) -> Layout:
    """Each stride keeps its place in the order and its alignment, and one that folds with the next still does."""
    if layout.span <= _SPARSEST * layout.count:
        return layout
    line, strides = _LINE_BYTES // layout.dtype.itemsize, list(layout.strides)
    old_reach = new_reach = 1  # of the dimensions so far
    for stride, size, at in sorted(zip(layout.strides, layout.shape, range(len(strides)), strict=True)):
        if size > 1 and stride:
            just_apart = new_reach + 1 + (stride - new_reach - 1) % line
            strides[at] = new_reach if stride == old_reach else min(stride, just_apart)
            old_reach, new_reach = size * stride, size * strides[at]
    return replace(layout, strides=tuple(strides))


def _pointers_into(kernel: Kernel, size: Size) -> set[Tensor]:
    """The tensors whose values subscript the dimensions of this size, if nothing else uses it."""
    if size in walk(*expressions_of(kernel.equations)) or any(size in walk(*output.shape) for output in kernel.outputs):
        return set()
    accesses = [access for equation in kernel.equations for access in (write_of(equation), *reads_of(equation))]
    pointers: set[Tensor] = set()
    for access in accesses:
        for at, (subscript, dimension) in enumerate(zip(access.subscripts, access.tensor.shape, strict=True)):
            if size in walk(dimension):
                loads = _loads_alone(subscript)
                if dimension is not size or not loads or (access.tensor.folded and at == 0):
                    return set()
                pointers.update(load.tensor for load in loads)
    return pointers


def _loads_alone(subscript: Expr) -> list[Load] | None:
    """The loads that a subscript is made of, or None if an index takes part too."""
    if isinstance(subscript, Load):
        return [subscript]
    parts = [None] if isinstance(subscript, Index) else [_loads_alone(child) for child in subscript.children]
    return None if None in parts else [load for part in parts for load in part or ()]

"""Tuning needs no more memory than a call can reach: not all of a cache's pages, nor what a slice was cut from."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace

import torch

from kdsl.runtime.layout import Layout
from kdsl.semantics import Case, Kernel, static
from kdsl.semantics.accesses import accesses_in
from kdsl.semantics.expr import ONE, Const, Expr, Index, Load, Op, Size, Tensor, walk
from kdsl.semantics.kernel import expressions_of
from kdsl.semantics.ops import COMPARISONS
from kdsl.semantics.workloads import size_fault
from kdsl.tuning.contents import subscripts_of
from kdsl.tuning.lengths import length_tensors

_SPARSEST = 4  # elements spanned for each one that is used
_LINE_BYTES = 128


def shrunk(kernel: Kernel, case: Case) -> Case:
    """For made-up subscripts. Those that a workload spells out are left as they are, with what they point into."""
    for name in kernel.sizes:
        case = _with_smaller(kernel, case, name)
    return case


def renumbered(kernel: Kernel, case: Case, known: Mapping[str, torch.Tensor]) -> tuple[Case, dict[str, torch.Tensor]]:
    """For a call's own subscripts. The pages that they name close up in order, and shared ones stay shared."""
    known = dict(known)
    for name in kernel.sizes:
        smaller, size = _with_smaller(kernel, case, name), int(case.values[name])
        is_known = any(Size(name) in walk(*each.shape) for each in kernel.inputs if each.name in known)
        if is_known or int(smaller.values[name]) * _SPARSEST > size or not (steps := _page_sizes(kernel, case, name)):
            continue
        pages = {each: known[each].long() // step for each, step in steps.items() if each in known}
        used = torch.cat([each[(each >= 0) & (each < size)] for each in pages.values()] or [torch.zeros(0)]).unique()
        for each, page in pages.items():  # padding and junk, which name no page, stay as they are
            moves = torch.where((page >= 0) & (page < size), page - torch.searchsorted(used, page), 0)
            known[each] = (known[each].long() - moves * steps[each]).to(known[each].dtype)
        case = smaller
    return case, known


def _with_smaller(kernel: Kernel, case: Case, name: str) -> Case:
    fixed = {tensor.name for tensor in length_tensors(kernel)} | {fill.target.name for fill in case.fills}
    pointers = {load.tensor for each in _subscripts_into(kernel, Size(name)) for load in _loads_alone(each) or ()}
    if not pointers or not fixed.isdisjoint(tensor.name for tensor in pointers):
        return case
    entries = sum(math.prod(static.evaluate(size, case.values, case.given) for size in each.shape) for each in pointers)
    smaller = replace(case, values={**case.values, name: min(int(case.values[name]), max(entries, 1))})
    return smaller if size_fault(kernel, smaller) is None else case


def _page_sizes(kernel: Kernel, case: Case, name: str) -> dict[str, int]:
    """For each tensor that points into a size, the S of `slot[t] // S`. Empty if lower numbers might not be valid."""
    steps: dict[Tensor, Expr] = {}
    for subscript in _subscripts_into(kernel, Size(name)):
        load, step = _as_quotient(subscript, "//")
        if not isinstance(load, Load) or steps.setdefault(load.tensor, step) is not step:
            return {}
    for subscript in subscripts_of(kernel):
        is_plain = isinstance(_as_quotient(subscript, "//", "%")[0], Load)
        if not is_plain and any(isinstance(node, Load) and node.tensor in steps for node in walk(subscript)):
            return {}
    if any(_tests_a_number(node, steps) for node in walk(*expressions_of(kernel.equations))):
        return {}
    return {tensor.name: int(static.evaluate(step, case.values, case.given)) for tensor, step in steps.items()}


def _tests_a_number(node: Expr, pointers: Collection[Tensor]) -> bool:
    """Such as `ids[t] != padding`, which new numbers would change. Negative padding keeps its number."""
    if not isinstance(node, Op) or node.op not in COMPARISONS:
        return False
    is_of_sign = any(isinstance(each, Const) and float(each.value) <= 0 for each in node.args)
    return not is_of_sign and any(load.tensor in pointers for each in node.args for load in _loads_alone(each) or ())


def _as_quotient(subscript: Expr, *ops: str) -> tuple[Expr, Expr]:
    if isinstance(subscript, Op) and subscript.op in ops and subscript.args[1].is_static:
        return subscript.args[0], subscript.args[1]
    return subscript, ONE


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


def _subscripts_into(kernel: Kernel, size: Size) -> set[Expr]:
    """Those of the dimensions of this size, if they are all loaded and nothing else uses it."""
    if size in walk(*expressions_of(kernel.equations)) or any(size in walk(*output.shape) for output in kernel.outputs):
        return set()
    accesses = accesses_in(kernel.equations)
    subscripts: set[Expr] = set()
    for access in accesses:
        for at, (subscript, dimension) in enumerate(zip(access.subscripts, access.tensor.shape, strict=True)):
            if size in walk(dimension):
                if dimension is not size or not _loads_alone(subscript) or (access.tensor.folded and at == 0):
                    return set()
                subscripts.add(subscript)
    return subscripts


def _loads_alone(subscript: Expr) -> list[Load] | None:
    """The loads that a subscript is made of, or None if an index takes part too."""
    if isinstance(subscript, Load):
        return [subscript]
    parts = [None] if isinstance(subscript, Index) else [_loads_alone(child) for child in subscript.children]
    return None if None in parts else [load for part in parts for load in part or ()]

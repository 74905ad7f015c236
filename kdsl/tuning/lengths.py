"""The integer tensors that bound a range, and so decide how much work a call is."""

from collections.abc import Iterator, Mapping

import torch

from kdsl.semantics import Kernel
from kdsl.semantics.expr import Expr, Index, Load, Op, Reduce, Tensor, loads_in, walk
from kdsl.semantics.kernel import expressions_of


def length_tensors(kernel: Kernel) -> set[Tensor]:
    return {tensor for tensor, _ in _bounds(kernel)}


def total_length(kernel: Kernel, tensors: Mapping[str, torch.Tensor]) -> int:
    """Ranks calls of one shape by their work. A tensor that only says where ranges start counts against it."""
    ends, total = {tensor for tensor, is_end in _bounds(kernel) if is_end}, 0
    for tensor in (each for each in length_tensors(kernel) if each.name in tensors):
        values = tensors[tensor.name].to("cpu", torch.int64).flatten()
        values = values if tensor.splits is None else values.diff()
        total += int(values.sum()) * (1 if tensor in ends else -1)
    return total


def _bounds(kernel: Kernel) -> Iterator[tuple[Tensor, bool]]:
    """Each with whether it is in an upper bound. `n if n < len[b]` counts as `n < len[b]` does."""
    nodes = list(walk(*expressions_of(kernel.equations)))
    bounds = [(each, each is node.hi) for node in nodes if isinstance(node, Index) for each in (node.lo, node.hi)]
    predicates = [each.predicate for each in kernel.equations]
    predicates += [node.predicate for node in nodes if isinstance(node, Reduce)]
    for bound, is_end in bounds:
        yield from ((load.tensor, is_end) for load in loads_in(bound) if load.is_integer)
    for node in walk(*predicates):
        if isinstance(node, Op) and node.op in ("<", "<=", ">", ">="):
            lesser, greater = node.args if node.op.startswith("<") else node.args[::-1]
            for load in (each for each in _terms(node) if isinstance(each, Load) and each.is_integer):
                limited = {each for each in _terms(node) if isinstance(each, Index)} - load.axes
                if limited:
                    is_end = load in _terms(greater) or not limited.isdisjoint(_terms(lesser))
                    yield from ((each.tensor, is_end) for each in loads_in(load) if each.is_integer)


def _terms(root: Expr) -> set[Expr]:
    """Its nodes, but none inside a load, an index or a reducer."""
    found, pending = set(), [root]
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += () if isinstance(node, Load | Index | Reduce) else node.children
    return found

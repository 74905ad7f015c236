"""A reducer over a group that is also read in smaller runs, as by a quantiser that packs several codes in a word.

It takes the indices of those runs. The group is then loaded once, and Triton lays out all its uses alike.
"""

import functools
from collections.abc import Iterator
from dataclasses import replace

from kdsl.analysis.slices import covers, slice_indices
from kdsl.semantics import build
from kdsl.semantics.expr import TRUE, ZERO, Expr, Index, Load, Reduce, loads_in, rewrite, walk
from kdsl.semantics.kernel import expressions_of
from kdsl.semantics.polynomial import polynomial
from kdsl.semantics.primitives import PRIMITIVES
from kdsl.transforms.rewriter import Equations, Rewriter

_KINDS = ("sum", "prod", "max", "min")


def with_shared_runs(equations: Equations, rewriter: Rewriter) -> Equations:
    loads = loads_in(*expressions_of(equations))
    return rewriter.apply(equations, lambda node: next(_regrouped(node, loads), node))


def _regrouped(node: Expr, loads: list[Load]) -> Iterator[Expr]:
    if not isinstance(node, Reduce) or node.kind not in _KINDS or node.predicate is not TRUE or len(node.indices) > 1:
        return
    (index,) = node.indices
    uses = [each for each in walk(node.body) if index in each.axes and isinstance(each, Load | Reduce)]
    if len(uses) != 1 or not isinstance(own := uses[0], Load) or not _is_whole(index):
        return
    if index in walk(node.body, skipping=[own]):
        return
    start = polynomial(own.subscripts[-1]) - polynomial(index)
    alike = (each for each in loads if (each.tensor, each.subscripts[:-1]) == (own.tensor, own.subscripts[:-1]))
    by_offset = {polynomial(each.subscripts[-1]) - start: each for each in alike if index not in each.axes}
    for indices in dict.fromkeys(tuple(slice_indices(each) or ()) for each in by_offset):
        runs = {offset: load for offset, load in by_offset.items() if tuple(slice_indices(offset) or ()) == indices}
        if indices and node.reach.isdisjoint(indices) and covers(runs, index.hi):
            terms = (rewrite(node.body, {own: each}.get) for each in runs.values())  # type: ignore[arg-type]
            body = functools.reduce(functools.partial(build.op, PRIMITIVES[node.kind].merge), terms)
            yield replace(node, indices=indices, body=body)


def _is_whole(index: Index) -> bool:
    return index.is_rectangular and index.lo is ZERO

"""A reducer over a group that is also read in smaller runs, as by a quantiser that packs several codes in a word.

It takes the indices of those runs. The group is then loaded once, and Triton lays out all its uses alike.
"""

import functools
from collections.abc import Iterator
from dataclasses import replace

from kdsl.semantics import build
from kdsl.semantics.expr import TRUE, ZERO, Expr, Index, Load, Reduce, loads_in, rewrite, walk
from kdsl.semantics.kernel import expressions_of
from kdsl.semantics.polynomial import Polynomial, polynomial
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
    for offset in by_offset:
        if (found := _runs(offset, index, by_offset)) and node.reach.isdisjoint(found[0]):
            terms = (rewrite(node.body, {own: each}.get) for each in found[1])  # type: ignore[arg-type]
            body = functools.reduce(functools.partial(build.op, PRIMITIVES[node.kind].merge), terms)
            yield replace(node, indices=found[0], body=body)


def _runs(
    offset: Polynomial, whole: Index, by_offset: dict[Polynomial, Load]
) -> tuple[tuple[Index, ...], list[Load]] | None:
    """The indices and loads that reach each point of the whole once: `Z * j + k`, or `2 * j` and `2 * j + 1`."""
    indices = [each for each in offset.atoms if isinstance(each, Index) and _is_whole(each)]
    for outer in indices:
        for inner in (each for each in indices if each is not outer):
            if offset == polynomial(inner.hi * outer + inner) and polynomial(whole.hi) == polynomial(
                inner.hi * outer.hi
            ):
                return (outer, inner), [by_offset[offset]]
        if (
            offset == polynomial(2 * outer)
            and polynomial(whole.hi) == polynomial(2 * outer.hi)
            and offset + 1 in by_offset
        ):
            return (outer,), [by_offset[offset], by_offset[offset + 1]]
    return None


def _is_whole(index: Index) -> bool:
    return index.is_rectangular and index.lo is ZERO

"""The arithmetic that a call's own masks and lengths leave."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from kdsl.analysis.contraction import is_matmul
from kdsl.reference import binding as reference_binding
from kdsl.reference.frames import Context, Frame, Points, sweep
from kdsl.semantics import Kernel
from kdsl.semantics.expr import TRUE, Expr, Index, Reduce, axes_in_order, conjuncts

_MOST_POINTS_TESTED = 2**33


def operations_of(kernel: Kernel, inputs: Mapping[str, Any]) -> int | None:
    """Two for each term of a matmul that the masks and lengths leave. None if there is none, or no telling."""
    call = reference_binding.bind(kernel, inputs)
    terms: dict[Reduce, float] = {}
    for equation in (each for each in kernel.equations if each.target in call.results):
        for matmul, conditions in _matmuls(call, equation.value, conjuncts(equation.predicate), set()):
            terms[matmul] = max(terms.get(matmul, 0), _count_terms(call, matmul, conditions))
    total = 2 * sum(terms.values())
    return int(total) if 0 < total < math.inf else None


_Guarded = tuple[Expr, tuple[Expr, ...]]


def _matmuls(
    call: reference_binding.Binding, node: Expr, conditions: tuple[Expr, ...], seen: set[_Guarded]
) -> Iterator[tuple[Reduce, tuple[Expr, ...]]]:
    """Each with the predicates around it, since a score is not needed where its key is hidden."""
    node = call.chosen(node)
    if (node, conditions) in seen:
        return
    seen.add((node, conditions))
    if isinstance(node, Reduce):
        conditions += conjuncts(node.predicate)
        if is_matmul(node) or node.kind == "attend":
            yield node, conditions
    for child in node.children:
        yield from _matmuls(call, child, conditions, seen)


def _count_terms(call: reference_binding.Binding, matmul: Reduce, conditions: tuple[Expr, ...]) -> float:
    """Only the indices that a mask or a varying bound mentions are gone through. The others multiply."""

    def points(indices: frozenset[Index]) -> int:
        return math.prod(max(call.static(i.hi) - call.static(i.lo), 0) for i in indices if i.is_rectangular)

    domain = matmul.reach.union(*(index.reach for index in matmul.indices))
    masks = [each for each in conditions if each.reach <= domain and not call.decide(each)]
    tested = axes_in_order(*masks, *(index for index in domain if not index.is_rectangular))
    if points(frozenset(tested)) > _MOST_POINTS_TESTED:
        return math.inf
    live = 0
    for block in sweep(Points(Frame(Context(call))), tested, TRUE):
        inside, size = block.where_possible(masks).inside, math.prod(block.frame.shape)
        live += size if inside is None else int(inside.value.sum()) * size // inside.value.numel()
    return live * points(domain.difference(tested))

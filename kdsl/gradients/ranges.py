"""Gives an index a range that depends on no other, and puts its limits in a predicate.

The adjoint of `k[j]` can then be summed over `i` even where the forward has `j <= i`.
"""

from dataclasses import replace

from kdsl.analysis.subscripts import whole_dimension
from kdsl.gradients.rewriting import Names, unlike
from kdsl.gradients.terms import Term, is_proved
from kdsl.semantics import build
from kdsl.semantics.accesses import guarded_children
from kdsl.semantics.expr import TRUE, ZERO, Expr, Index, Load, Reduce, Selection, conjuncts, loads_in, reducers_in
from kdsl.semantics.graph import descend
from kdsl.semantics.kernel import Equation
from kdsl.semantics.prover import Prover
from kdsl.semantics.states import state_reads
from kdsl.transforms.canonical.limits import Limit, loosened
from kdsl.transforms.segments import segments_of


def with_plain_ranges(equation: Equation, prover: Prover, names: Names) -> Equation:
    def in_reducer(_: Expr, node: Expr) -> Expr:
        if not isinstance(node, Reduce) or state_reads(node):
            return node
        own = tuple(filter(None, (node.predicate, node.body, node.value)))
        indices, predicate, (body, *value) = _widened(node.indices, own, prover, names)
        return replace(node, indices=indices, predicate=predicate, body=body, value=next(iter(value), None))

    value = names.rewritten(equation.value, in_reducer)
    if state_reads(equation.destination, value):  # it keeps the state's own range
        return replace(equation, value=value)
    own = (equation.predicate, equation.destination, value)
    indices, predicate, (destination, value) = _widened(equation.indices, own, prover, names)
    return replace(equation, subscripts=destination.children, value=value, indices=indices, predicate=predicate)


def _widened(
    indices: tuple[Index, ...], parts: tuple[Expr, ...], prover: Prover, names: Names
) -> tuple[tuple[Index, ...], Expr, tuple[Expr, ...]]:
    """The first of the parts is the predicate. It needs no other index to be bounded by those that it widens."""
    limits: list[Expr] = []
    for place, index in enumerate(indices):
        is_needed = any(index in each.reach for each in indices[place + 1 :])
        if index.is_rectangular or segments_of(index) or is_needed:
            continue
        wide = segment_around(index, index.name, Term(indices, (), ZERO), prover)
        loads = (each for each in descend(parts[1:], _always_evaluated) if isinstance(each, Load))
        wide = wide or next((whole_dimension(index, each) for each in loads if index in each.subscripts), None)
        wide = wide or _all_ranks(index, parts, prover)
        if wide is not None:
            wide = unlike(wide, *indices, *(each for part in parts for each in part.reach))
            limits += in_range(wide, index, prover)
            indices = (*indices[:place], wide, *indices[place + 1 :])
            parts = tuple(names.substituted(each, {index: wide}) for each in parts)
    return indices, build.all_of((*limits, *conjuncts(parts[0]))) if limits else parts[0], parts[1:]


def _all_ranks(index: Index, parts: tuple[Expr, ...], prover: Prover) -> Index | None:
    """For an index that is a selection's rank, so that one saved row serves every prefix or suffix of it."""
    if not any(isinstance(each, Selection) and each.rank is index for each in reducers_in(*parts)):
        return None
    end = loosened(Limit(index.hi, is_low=False), lambda limit: limit.value.is_static)
    return Index(index.name, ZERO, end.value) if end is not None and prover.nonnegative(index.lo) else None


def _always_evaluated(node: Expr) -> list[Expr]:
    if isinstance(node, Index) or (isinstance(node, Reduce) and not all(each.is_rectangular for each in node.indices)):
        return []
    return [child for child, guards in guarded_children(node) if not guards]


def in_range(value: Expr, index: Index, prover: Prover) -> list[Expr]:
    """What it takes for the value to be one of the index's."""
    last = index.hi.children[0] if index.hi.children and index.hi is index.hi.children[0] + 1 else None
    limits = (value >= index.lo, value < index.hi if last is None else value <= last)
    return [each for each in limits if each is not TRUE and not is_proved(each, prover)]


def segment_around(position: Expr, name: str, term: Term, prover: Prover) -> Index | None:
    """An index over the segment of a ragged batch that the position is sure to lie in."""
    known = prover.assuming(term.guard, term.indices)
    for start in loads_in(position):
        match start:
            case Load(offsets, (Index() as batch,)) if offsets.splits is not None:
                rows = Index(name, start, Load(offsets, (batch + 1,)))
                if segments_of(rows) and not in_range(position, rows, known):
                    return rows
    return None
